//go:build linux

package conn_test

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"testing"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/probe"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// These tests inject failures that are common on RDMA hardware.

// exchange streams both ways at once, in writes on both sides of every inline
// size and frame size.
func exchange(t *testing.T, a, b duplex) {
	t.Helper()
	data := noise(0, scaled(512<<10))
	var tasks []task
	for _, c := range []duplex{a, b} {
		tasks = append(tasks, spawn(func() error { return getLast(c, data) }), spawn(func() error {
			for rest, size := data, 1; len(rest) > 0; size += 1 + size/8 {
				n := min(size, len(rest))
				if err := put(c, rest[:n]); err != nil {
					return err
				}
				rest = rest[n:]
			}
			return c.CloseWrite()
		}))
	}
	waitAll(t, tasks...)
}

// streamWithProfiles puts the profile on each end and on both.
func streamWithProfiles(t *testing.T, profiles map[string]faulty.Profile) {
	for name, p := range profiles {
		for where, ends := range map[string][2]faulty.Profile{"dialer": {p, {}}, "listener": {{}, p}, "both": {p, p}} {
			t.Run(name+"/"+where, func(t *testing.T) {
				t.Parallel()
				a, b := connect(t, newFaultyStack(t, ends[0]).stack, newFaultyStack(t, ends[1]).stack)
				exchange(t, a, b)
			})
		}
	}
}

// wantProfileRefused expects a profile that is too small to work to be refused, by
// whichever end has it.
func wantProfileRefused(t *testing.T, profile faulty.Profile) {
	for _, ends := range [][2]faulty.Profile{{profile, {}}, {{}, profile}} {
		client, server := newFaultyStack(t, ends[0]), newFaultyStack(t, ends[1])
		_, err := client.tryDial(server.listen(t).Addr().String())
		if opErr, ok := errors.AsType[*net.OpError](err); !ok || opErr.Timeout() {
			t.Errorf("the dial gave %v, want a refusal", err)
		}
	}
}

func TestFailureQPLargerThanTheCardAllows(t *testing.T) {
	claims1024 := func(l *verbs.Limits) { l.InlineSize = 1024 }
	streamWithProfiles(t, map[string]faulty.Profile{
		"inline 96":       {InlineLimit: 96, EditLimits: claims1024},
		"no inline":       {InlineLimit: faulty.NoInline, EditLimits: claims1024},
		"depth 3":         {QueueDepthLimit: 3},
		"depth lowered":   {QueueDepthLimit: 5, LowersDepth: true},
		"inline and size": {InlineLimit: 48, QueueDepthLimit: 7},
	})
	t.Run("too shallow", func(t *testing.T) {
		wantProfileRefused(t, faulty.Profile{QueueDepthLimit: 2})
		wantProfileRefused(t, faulty.Profile{QueueDepthLimit: 2, LowersDepth: true})
	})
}

func TestFailureTinyCQ(t *testing.T) {
	streamWithProfiles(t, map[string]faulty.Profile{
		"4 entries": {CQDepthLimit: 4},
		"9 entries": {CQDepthLimit: 9},
	})
	t.Run("too small", func(t *testing.T) { wantProfileRefused(t, faulty.Profile{CQDepthLimit: 3}) })
}

var sickDevices = []faulty.SickDevice{{Name: "hung0", Hangs: true}, {Name: "busy0"}}

func TestFailureSickDeviceBesideASoundOne(t *testing.T) {
	profile := faulty.Profile{SickDevices: sickDevices}
	client, server := newFaultyStack(t, profile), newFaultyStack(t, profile)
	// Waiting for the hung device would outlast this timer. It is not a deadline,
	// because the probe would shorten its wait to meet one.
	for _, h := range []*faultyStack{client, server} {
		var cancel context.CancelFunc
		h.ctx, cancel = context.WithCancel(h.ctx)
		defer time.AfterFunc(probe.Timeout, cancel).Stop()
	}
	a, b := connect(t, client.stack, server.stack)
	exchange(t, a, b)
}

// wantListenAndDialError checks what Listen and Dial give on a host with the profile.
func wantListenAndDialError(t *testing.T, profile faulty.Profile, timeout time.Duration, cause error, phrases ...string) {
	l := newFaultyStack(t, faulty.Profile{}).listen(t)
	for _, call := range []string{"Listen", "Dial"} {
		t.Run(call, func(t *testing.T) {
			t.Parallel()
			h := newFaultyStack(t, profile)
			ctx, cancel := context.WithTimeout(h.ctx, timeout)
			defer cancel()
			h.ctx = ctx
			var err error
			if call == "Listen" {
				_, err = h.tryListen(h.anyPort())
			} else {
				_, err = h.tryDial(l.Addr().String())
			}
			wantError(t, err, cause, phrases...)
		})
	}
}

func TestFailureHungDriver(t *testing.T) {
	t.Parallel() // it waits for a limit
	const timeout = 200 * time.Millisecond
	t.Run("listing", func(t *testing.T) {
		wantListenAndDialError(t, faulty.Profile{ListingHangs: true}, timeout, context.DeadlineExceeded)
	})
	t.Run("opening", func(t *testing.T) {
		wantListenAndDialError(t, faulty.Profile{OpeningHangs: true}, timeout, context.DeadlineExceeded)
	})
	noOther := faulty.Profile{SickDevices: sickDevices, EditPort: func(p *verbs.PortInfo) { p.State = verbs.PortDown }}
	t.Run("no other device", func(t *testing.T) {
		t.Parallel()
		wantListenAndDialError(t, noOther, testenv.Patience, syscall.EBUSY, "device hung0", "device busy0", "kernel log")
	})
	t.Run("no other device and a short deadline", func(t *testing.T) {
		t.Parallel()
		wantListenAndDialError(t, noOther, probe.Timeout-time.Second, context.DeadlineExceeded, "device hung0")
	})
}

func TestFailureReadDepthIsNeverZero(t *testing.T) {
	for name, tc := range map[string]struct {
		client, server faulty.Profile
		wary           bool
		want           int
	}{
		"shallow dialer":           {faulty.Profile{ReadDepthLimit: 1}, faulty.Profile{}, false, 1},
		"shallow listener":         {faulty.Profile{}, faulty.Profile{ReadDepthLimit: 1}, false, 1},
		"both limited":             {faulty.Profile{ReadDepthLimit: 3}, faulty.Profile{ReadDepthLimit: 2}, false, 2},
		"iWARP with TrustPeers":    {faulty.Devices["erdma"], faulty.Devices["erdma"], false, 16},
		"iWARP without TrustPeers": {faulty.Devices["erdma"], faulty.Devices["erdma"], true, 1},
	} {
		t.Run(name, func(t *testing.T) {
			client, server := newFaultyStack(t, tc.client), newFaultyStack(t, tc.server)
			client.ctx = backend.WithTrust(client.ctx, !tc.wary)
			a, b := connect(t, client.stack, server.stack)
			offered, agreed := client.ReadDepths(), server.ReadDepths()
			if len(offered) == 0 || slices.Min(offered) < tc.want || !slices.Equal(agreed, []int{tc.want}) {
				t.Errorf("the dialer offered %v and the listener agreed to %v, want %d", offered, agreed, tc.want)
			}
			exchange(t, a, b)
		})
	}
}

// Such a device cannot be given a depth above zero, and the stream needs none.
func TestFailureDeviceWithoutRead(t *testing.T) {
	streamWithProfiles(t, map[string]faulty.Profile{"no READ": {EditLimits: func(l *verbs.Limits) { l.MaxReadDepth = 0 }}})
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
			wantListenAndDialError(t, profile, testenv.Patience, syscall.ENETDOWN, phrase, "port 1 of", "subnet manager")
		})
	}
}

func TestOnlyALargerMTUOnRoCEIsRefused(t *testing.T) {
	if testenv.InVM() {
		t.Skip("lab/hosts does this to real devices")
	}
	alone(t)
	with := func(mtu int, infiniBand, iWARP bool) stack {
		return newFaultyStack(t, faulty.Profile{EditPort: func(p *verbs.PortInfo) {
			p.MTU, p.InfiniBand, p.IWARP = mtu, infiniBand, iWARP
		}}).stack
	}
	_, err := with(4096, false, false).tryDial(with(1024, false, false).listen(t).Addr().String())
	wantError(t, err, syscall.ECONNREFUSED, "MTU is 4096", "only 1024", "ip link set")

	for _, ends := range [][2]stack{
		{with(1024, false, false), with(4096, false, false)},
		{with(4096, true, false), with(1024, true, false)},
		{with(4096, false, true), with(1024, false, true)},
	} {
		a, b := connect(t, ends[0], ends[1])
		wantWorking(t, a, b)
	}
}

// A staleProvider's first requests are rejected as stale.
type staleProvider struct {
	*faulty.Provider
	left *atomic.Int32
}

func (p staleProvider) Resolve(ctx context.Context, local, remote netip.AddrPort) (verbs.Endpoint, error) {
	ep, err := p.Provider.Resolve(ctx, local, remote)
	if err != nil || p.left.Dec() < 0 {
		return ep, err
	}
	return staleEndpoint{ep.(*faulty.Endpoint)}, nil
}

type staleEndpoint struct{ *faulty.Endpoint }

func (e staleEndpoint) Connect(verbs.ConnParams) error {
	e.Inject(verbs.Event{Kind: verbs.Rejected, Err: verbs.ErrStale})
	return nil
}

func TestStaleRejectionIsRetriedOnce(t *testing.T) {
	if onIWARP() {
		t.Skip("iWARP has no stale connections")
	}
	alone(t)
	client, server := newFaultyStack(t, faulty.Profile{}), newFaultyStack(t, faulty.Profile{})
	p, l := staleProvider{client.Provider, atomic.NewInt32(3)}, server.listen(t)
	client.backend.RDMA = p
	_, err := client.tryDial(l.Addr().String())
	wantError(t, err, syscall.ECONNREFUSED, "stale")
	wantWorking(t, client.dial(t, l.Addr().String()), server.accept(t, l))
}

func TestEveryCardAtTheSmallestDepths(t *testing.T) {
	aloneOnHost(t)
	for name, profile := range faulty.Devices {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			for _, network := range rdmaNetworks() {
				a, b := newFaultyStack(t, profile).on(network).smallest().pair(t)
				wantFastPathInUse(t, a, b)
			}
		})
	}
}

// A clashingProvider's first picks of a free port turn out to be taken.
type clashingProvider struct {
	verbs.Provider
	binds, dials *atomic.Int32
}

func (p clashingProvider) Bind(addr netip.AddrPort, v6only bool) (verbs.Listener, error) {
	if addr.Port() == 0 && p.binds.Dec() >= 0 {
		return nil, syscall.EADDRINUSE
	}
	return p.Provider.Bind(addr, v6only)
}

func (p clashingProvider) Resolve(ctx context.Context, local, remote netip.AddrPort) (verbs.Endpoint, error) {
	if p.dials.Dec() >= 0 {
		return nil, syscall.EADDRINUSE
	}
	return p.Provider.Resolve(ctx, local, remote)
}

func TestPortThatTCPHasIsPickedAgain(t *testing.T) {
	alone(t)
	s := rdmaStack()
	s.backend.RDMA = clashingProvider{testenv.RDMA().Provider(t), atomic.NewInt32(2), atomic.NewInt32(2)}
	a, b := s.pair(t)
	wantWorking(t, a, b)
}
