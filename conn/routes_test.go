package conn

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

func routeToPort(port int) route {
	return route{transport: RDMA, to: netip.AddrPortFrom(netip.MustParseAddr("127.0.0.1"), uint16(port))}
}

// tries reports whether a join that would end with err is let through.
func (r route) tries(why motive, err error) (tried bool) {
	_ = r.try(why, func() error {
		tried = true
		return err
	})
	return tried
}

func withOwnRoutes(t *testing.T, test func(*testing.T)) {
	ForgetFailures()
	defer ForgetFailures()
	synctest.Test(t, test)
}

func TestFailuresAreRememberedForLongerEachTime(t *testing.T) {
	for cause, first := range map[error]time.Duration{syscall.ECONNREFUSED: firstMemory, syscall.ETIMEDOUT: firstMemory, syscall.ENODEV: hostMemory} {
		withOwnRoutes(t, func(t *testing.T) {
			r := routeToPort(1)
			for memory, failures := first, 0; failures < 10; memory, failures = min(2*memory, lastPause), failures+1 {
				if !r.tries(byTraffic, cause) {
					t.Fatalf("%v: still remembered after failure %d", cause, failures)
				}
				time.Sleep(memory - time.Nanosecond)
				if err := r.try(byQuestion, nil); !errors.Is(err, cause) || !routeToPort(2).tries(byTraffic, nil) {
					t.Fatalf("%v: after failure %d a join gives %v, or another port is covered", cause, failures, err)
				}
				time.Sleep(time.Nanosecond)
			}
			if !r.tries(byTraffic, nil) || len(routes.known) != 0 {
				t.Errorf("%v: a success left %d routes", cause, len(routes.known))
			}
		})
	}
}

func TestJoinIsSoonTriedAgainAfterASuspension(t *testing.T) {
	for _, err := range []error{errSuspended, refusedBy(setup.Unwilling)} {
		c := new(connection)
		for range 20 {
			c.joinEnded(nil, err)
		}
		if c.pause > lostPause {
			t.Errorf("after %q the pause is %v", err, c.pause)
		}
	}
}

func TestPassingFailuresAreNotRemembered(t *testing.T) {
	withOwnRoutes(t, func(t *testing.T) {
		for _, cause := range []error{context.Canceled, net.ErrClosed, syscall.ENOMEM, syscall.EMFILE, refusedBy(setup.Busy), refusedBy(setup.Unknown), nil} {
			if !routeToPort(1).tries(byTraffic, cause) {
				t.Errorf("the failure before %v was remembered", cause)
			}
		}
	})
}

func TestOverlappingFailuresCountOnceAndAreFew(t *testing.T) {
	withOwnRoutes(t, func(t *testing.T) {
		r, under := routeToPort(1), make(chan struct{}, 10)
		for range cap(under) {
			go r.try(byTraffic, func() error { //nolint:errcheck // the next try shows it
				under <- struct{}{}
				time.Sleep(time.Second)
				return syscall.ETIMEDOUT
			})
		}
		time.Sleep(time.Second + firstMemory)
		if len(under) != maxUnasked || !r.tries(byTraffic, nil) {
			t.Errorf("%d tried at once, or each made the memory longer", len(under))
		}
	})
}

func TestRememberedFailuresAreBounded(t *testing.T) {
	withOwnRoutes(t, func(t *testing.T) {
		for port := range maxRoutes + 10 {
			routeToPort(port).tries(byTraffic, syscall.ECONNREFUSED)
		}
		if len(routes.known) > maxRoutes || routeToPort(maxRoutes+9).tries(byTraffic, nil) {
			t.Errorf("there are %d, or the newest is not among them", len(routes.known))
		}
	})
}

func TestAPortThatComesUpEndsTheMemoryOfFailures(t *testing.T) {
	withOwnRoutes(t, func(t *testing.T) {
		r := routeToPort(1)
		r.tries(byTraffic, syscall.ENETDOWN)
		verbs.PortsActivated.Add(1)
		if !r.tries(byTraffic, syscall.ENETDOWN) || r.tries(byTraffic, nil) {
			t.Error("want one more try, and no other")
		}
	})
}
