//go:build linux

package conn_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/survey"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// These tests inject five failures that are common on RDMA hardware.

// A failureHost is one end of a connection, with a device of its own.
type failureHost struct {
	*faulty.Provider
	ctx    context.Context
	config conn.Config
}

func failureNewHost(t *testing.T, profile faulty.Profile) *failureHost {
	p := faulty.Wrap(testenv.Current().Provider(t), profile)
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	ctx = backend.With(ctx, backend.Override{RDMA: p, SHM: p, Pool: testenv.NewPool(t, 0)})
	t.Cleanup(func() {
		cancel()
		p.Release()
		if err := p.Violations(); err != nil {
			t.Error(err)
		}
	})
	return &failureHost{Provider: p, ctx: ctx}
}

func (h *failureHost) listen(t *testing.T) (net.Listener, error) {
	fabric := testenv.Current()
	l, err := (&conn.ListenConfig{Config: h.config}).Listen(h.ctx, fabric.Network, fabric.AnyPort())
	if err == nil {
		t.Cleanup(func() { _ = l.Close() })
	}
	return l, err
}

func (h *failureHost) dial(t *testing.T, l net.Listener) (net.Conn, error) {
	c, err := (&conn.Dialer{Config: h.config}).DialContext(h.ctx, testenv.Current().Network, l.Addr().String())
	if err == nil {
		failureAdopt(t, c)
	}
	return c, err
}

func failureAdopt(t *testing.T, c net.Conn) {
	t.Cleanup(func() { _ = c.Close() })
	failureMust(t, c.SetDeadline(time.Now().Add(testenv.Patience)))
}

func failureMust(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func failureWant(t *testing.T, err, cause error, phrases ...string) {
	t.Helper()
	if !errors.Is(err, cause) {
		t.Fatalf("got %v, want %v", err, cause)
	}
	for _, phrase := range phrases {
		if !strings.Contains(err.Error(), phrase) {
			t.Errorf("%q does not mention %q", err, phrase)
		}
	}
}

func failureConnect(t *testing.T, client, server *failureHost) (dialed, accepted net.Conn) {
	t.Helper()
	l, err := server.listen(t)
	failureMust(t, err)
	dialed, err = client.dial(t, l)
	failureMust(t, err)
	accepted, err = l.Accept()
	failureMust(t, err)
	failureAdopt(t, accepted)
	return dialed, accepted
}

// failureExchange streams both ways at once, in writes on both sides of every
// inline size and frame size.
func failureExchange(t *testing.T, a, b net.Conn) {
	t.Helper()
	data := make([]byte, 512<<10)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data) // it cannot fail
	results := make(chan error, 4)
	for _, c := range []net.Conn{a, b} {
		go func() {
			for rest, size := data, 1; len(rest) > 0; size += 1 + size/8 {
				n, err := c.Write(rest[:min(size, len(rest))])
				if err != nil {
					results <- err
					return
				}
				rest = rest[n:]
			}
			results <- c.(*conn.Conn).CloseWrite()
		}()
		go func() {
			got, err := io.ReadAll(c)
			if err == nil && !bytes.Equal(got, data) {
				err = fmt.Errorf("got %d bytes that are not the %d sent", len(got), len(data))
			}
			results <- err
		}()
	}
	for range cap(results) {
		failureMust(t, <-results)
	}
}

// failureStreams puts the profile on each end and on both.
func failureStreams(t *testing.T, profiles map[string]faulty.Profile) {
	for name, p := range profiles {
		for where, ends := range map[string][2]faulty.Profile{"dialer": {p, {}}, "listener": {{}, p}, "both": {p, p}} {
			t.Run(name+"/"+where, func(t *testing.T) {
				a, b := failureConnect(t, failureNewHost(t, ends[0]), failureNewHost(t, ends[1]))
				failureExchange(t, a, b)
			})
		}
	}
}

// failureRefused expects a profile that is too small to work to be refused, by
// whichever end has it.
func failureRefused(t *testing.T, profile faulty.Profile) {
	for _, ends := range [][2]faulty.Profile{{profile, {}}, {{}, profile}} {
		client, server := failureNewHost(t, ends[0]), failureNewHost(t, ends[1])
		l, err := server.listen(t)
		failureMust(t, err)
		_, err = client.dial(t, l)
		if opErr, ok := errors.AsType[*net.OpError](err); !ok || opErr.Timeout() {
			t.Errorf("the dial gave %v, want a refusal", err)
		}
		t.Log(err)
	}
}

func TestFailureQPLargerThanTheCardAllows(t *testing.T) {
	claims1024 := func(l *verbs.Limits) { l.InlineSize = 1024 }
	failureStreams(t, map[string]faulty.Profile{
		"inline 96":       {InlineLimit: 96, EditLimits: claims1024, CopiesViews: true},
		"no inline":       {InlineLimit: faulty.NoInline, EditLimits: claims1024, CopiesViews: true},
		"depth 3":         {QueueDepthLimit: 3},
		"depth lowered":   {QueueDepthLimit: 5, LowersDepth: true},
		"inline and size": {InlineLimit: 48, QueueDepthLimit: 7, CopiesViews: true},
	})
	t.Run("too shallow", func(t *testing.T) {
		failureRefused(t, faulty.Profile{QueueDepthLimit: 2})
		failureRefused(t, faulty.Profile{QueueDepthLimit: 2, LowersDepth: true})
	})
}

func TestFailureTinyCQ(t *testing.T) {
	failureStreams(t, map[string]faulty.Profile{
		"4 entries": {CQDepthLimit: 4},
		"9 entries": {CQDepthLimit: 9, CopiesViews: true},
	})
	t.Run("too small", func(t *testing.T) { failureRefused(t, faulty.Profile{CQDepthLimit: 3}) })
}

func TestFailureSilentPeer(t *testing.T) {
	for name, call := range map[string]func(net.Conn) error{
		"Read": func(c net.Conn) error {
			_, err := c.Read(make([]byte, 1))
			return err
		},
		"Write": func(c net.Conn) error {
			_, err := c.Write(make([]byte, 16<<20))
			return err
		},
	} {
		// Either the peer stops, or this end's own sends are stuck with no error.
		for _, silent := range []string{"peer", "own device"} {
			t.Run(name+"/"+silent, func(t *testing.T) {
				client, server := failureNewHost(t, faulty.Profile{}), failureNewHost(t, faulty.Profile{})
				client.config.LivenessTimeout = 500 * time.Millisecond
				server.config = conn.Config{LivenessTimeout: -1, CloseTimeout: 100 * time.Millisecond}
				c, _ := failureConnect(t, client, server)
				if silent == "peer" {
					server.Endpoints()[0].Silence()
				} else {
					client.Endpoints()[0].Silence()
				}
				failureWant(t, call(c), syscall.ECONNRESET, c.RemoteAddr().String(), "liveness timeout")
			})
		}
	}
}

var failureSickDevices = []faulty.SickDevice{{Name: "hung0", Hangs: true}, {Name: "busy0"}}

func TestFailureSickDeviceBesideASoundOne(t *testing.T) {
	profile := faulty.Profile{SickDevices: failureSickDevices}
	client, server := failureNewHost(t, profile), failureNewHost(t, profile)
	// Waiting for the hung device would outlast this, which is no deadline that a
	// survey could plan for.
	for _, h := range []*failureHost{client, server} {
		var cancel context.CancelFunc
		h.ctx, cancel = context.WithCancel(h.ctx)
		defer time.AfterFunc(survey.Timeout, cancel).Stop()
	}
	a, b := failureConnect(t, client, server)
	failureExchange(t, a, b)
}

// failureBothCalls checks what Listen and Dial give on a host with the profile.
func failureBothCalls(t *testing.T, profile faulty.Profile, timeout time.Duration, cause error, phrases ...string) {
	l, err := failureNewHost(t, faulty.Profile{}).listen(t)
	failureMust(t, err)
	for _, call := range []string{"Listen", "Dial"} {
		t.Run(call, func(t *testing.T) {
			t.Parallel()
			h := failureNewHost(t, profile)
			ctx, cancel := context.WithTimeout(h.ctx, timeout)
			defer cancel()
			h.ctx = ctx
			var err error
			if call == "Listen" {
				_, err = h.listen(t)
			} else {
				_, err = h.dial(t, l)
			}
			failureWant(t, err, cause, phrases...)
		})
	}
}

func TestFailureHungDriver(t *testing.T) {
	const timeout = 200 * time.Millisecond
	t.Run("listing", func(t *testing.T) {
		failureBothCalls(t, faulty.Profile{ListingHangs: true}, timeout, context.DeadlineExceeded)
	})
	t.Run("opening", func(t *testing.T) {
		failureBothCalls(t, faulty.Profile{OpeningHangs: true}, timeout, context.DeadlineExceeded)
	})
	noOther := faulty.Profile{SickDevices: failureSickDevices, EditPort: func(p *verbs.PortInfo) { p.State = verbs.PortDown }}
	t.Run("no other device", func(t *testing.T) {
		t.Parallel()
		failureBothCalls(t, noOther, testenv.Patience, syscall.EBUSY, "device hung0", "device busy0", "kernel log")
	})
	t.Run("no other device and a short deadline", func(t *testing.T) {
		t.Parallel()
		failureBothCalls(t, noOther, survey.Timeout-time.Second, context.DeadlineExceeded, "device hung0")
	})
}

func TestFailureReadDepthIsNeverZero(t *testing.T) {
	for name, tc := range map[string]struct {
		client, server faulty.Profile
		want           int
	}{
		"shallow dialer":   {faulty.Profile{ReadDepthLimit: 1}, faulty.Profile{}, 1},
		"shallow listener": {faulty.Profile{}, faulty.Profile{ReadDepthLimit: 1}, 1},
		"both limited":     {faulty.Profile{ReadDepthLimit: 3}, faulty.Profile{ReadDepthLimit: 2}, 2},
	} {
		t.Run(name, func(t *testing.T) {
			client, server := failureNewHost(t, tc.client), failureNewHost(t, tc.server)
			a, b := failureConnect(t, client, server)
			offered, agreed := client.ReadDepths(), server.ReadDepths()
			if len(offered) != 1 || offered[0] < tc.want || !slices.Equal(agreed, []int{tc.want}) {
				t.Errorf("the dialer offered %v and the listener agreed to %v, want %d", offered, agreed, tc.want)
			}
			failureExchange(t, a, b)
		})
	}
}

// Such a device cannot be given a depth above zero, and the stream needs none.
func TestFailureDeviceWithoutRead(t *testing.T) {
	failureStreams(t, map[string]faulty.Profile{"no READ": {EditLimits: func(l *verbs.Limits) { l.MaxReadDepth = 0 }}})
}

// Resolving hangs on such a port, as it does on hardware, so the answer has to
// come without it.
func TestFailurePortNotConfigured(t *testing.T) {
	for phrase, edit := range map[string]func(*verbs.PortInfo){
		"INIT":        func(p *verbs.PortInfo) { p.State = verbs.PortInit },
		"ARMED":       func(p *verbs.PortInfo) { p.State = verbs.PortArmed },
		"invalid MTU": func(p *verbs.PortInfo) { p.MTU = 0 },
	} {
		t.Run(phrase, func(t *testing.T) {
			profile := faulty.Profile{EditPort: edit, OpeningHangs: true}
			failureBothCalls(t, profile, testenv.Patience, syscall.ENETDOWN, phrase, "port 1 of", "subnet manager")
		})
	}
}
