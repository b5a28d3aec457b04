//go:build linux

package conn_test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/engine"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

func init() {
	// It says how many bytes came before the end of the stream, which must be orderly.
	roles["counter"] = dialingRole(func(c net.Conn, _ int) error {
		got, err := io.ReadAll(c)
		if err := errors.Join(err, sameBytes(got, noise(0, len(got)))); err != nil {
			return err
		}
		_, err = fmt.Println(len(got))
		return err
	})
	roles["scribbler"] = dialingRole(func(c net.Conn, size int) error {
		data := noise(0, size)
		for ; len(data) > 0; data = data[100:] {
			if err := put(c, data[:100]); err != nil {
				return err
			}
		}
		return nil
	})
}

// fill writes pieces of size until the connection takes no more, and returns how much it took.
func fill(t *testing.T, c duplex, size int) (total int) {
	data := noise(0, 8<<20)
	for {
		noError(t, c.SetWriteDeadline(time.Now().Add(5*moment)))
		n, err := c.Write(data[total:][:size])
		total += n
		if errors.Is(err, os.ErrDeadlineExceeded) {
			return total
		}
		noError(t, err)
	}
}

// With liveness off and a long CloseTimeout, a call that needed the peer would not return.
func TestCloseNeedsNoPeer(t *testing.T) {
	ends := map[string]func(duplex) error{
		"Close":      duplex.Close,
		"CloseWrite": duplex.CloseWrite,
		"both":       func(c duplex) error { return errors.Join(c.CloseWrite(), c.Close()) },
	}
	onFabric(t, func(t *testing.T, s stack) {
		if s.config.RecvDepth == 3 && (testenv.InVM() || testenv.Modelled()) {
			t.Skip("three receives leave no credit to hold back")
		}
		s.config.LivenessTimeout, s.config.CloseTimeout = -1, time.Hour
		for name, end := range ends {
			for _, size := range []int{0, 100, 5000} {
				if testenv.InVM() && (size == 100) != (name == "both") {
					continue
				}
				t.Run(fmt.Sprint(name, " after writes of ", size), func(t *testing.T) {
					peer, c := s.startPeer(t, "counter", 0)
					testenv.Eventually(t, func() error { return heardFrom(c) })
					peer.freeze(t)
					total := 0
					if size > 0 {
						total = fill(t, c, size)
					}
					noError(t, spawn(func() error { return end(c) }).wait(t))
					// This is what the exit of the process does to a connection.
					engine.Of(c.(*conn.Conn)).Abort(net.ErrClosed)
					noError(t, errors.Join(peer.Process.Signal(syscall.SIGCONT), peer.Wait()))
					if got := peer.out.String(); got != fmt.Sprintln(total) {
						t.Errorf("the peer read %q bytes of %d", got, total)
					}
				})
			}
		}
	})
}

// heardFrom waits for the end of the dial at a peer.
func heardFrom(c duplex) error {
	if c.(*conn.Conn).Stats().MessagesReceived == 0 {
		return errors.New("the dialer's first frame has not come")
	}
	return nil
}

func TestBareExitLosesNothingOnSharedMemory(t *testing.T) {
	if testenv.InVM() || testenv.Modelled() {
		t.Skip("a device holds no more than it has credits for")
	}
	onFabric(t, func(t *testing.T, s stack) {
		const size = 6400
		for range 10 {
			peer, c := s.startPeer(t, "scribbler", size)
			noError(t, errors.Join(peer.Wait(), get(c, noise(0, size))))
			wantFatal(t, readError(c), "read", syscall.ECONNRESET)
		}
	})
}

func TestCloseReportsBytesThatCannotLeave(t *testing.T) {
	onDefaultFabric(t, func(t *testing.T, s stack) {
		f := newFaultyStack(t, faulty.Profile{CopiesViews: true})
		f.config.LivenessTimeout, f.config.CloseTimeout = -1, 5*moment
		for _, end := range []func(duplex) error{duplex.Close, duplex.CloseWrite} {
			a, b := f.pair(t)
			wantWorking(t, a, b)
			for _, ep := range f.Endpoints() {
				ep.Silence()
			}
			noError(t, errors.Join(put(a, []byte("never acknowledged")), b.SetLinger(0)))
			if err := asOpError(t, end(a), "close"); !strings.Contains(err.Error(), "may be lost") {
				t.Errorf("got %v", err)
			}
		}
	})
}
