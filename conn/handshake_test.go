//go:build unix

package conn_test

import (
	"bytes"
	"context"
	"net/netip"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

type heldRequest struct {
	endpoint verbs.Endpoint
	params   verbs.ConnParams
}

// A muteListener takes connection requests and never answers them.
type muteListener chan heldRequest

func (m muteListener) Request(ep verbs.Endpoint, peer verbs.ConnParams) {
	peer.Private = bytes.Clone(peer.Private)
	m <- heldRequest{ep, peer}
}
func (muteListener) Dropped(error) {}
func (muteListener) Failed(error)  {}

func listenMute(t *testing.T, s stack) (m muteListener, address string) {
	t.Helper()
	l, err := testenv.Current().Provider(t).Bind(netip.MustParseAddrPort(s.anyPort()), false)
	noError(t, err)
	m = make(muteListener, 16)
	t.Cleanup(func() {
		_ = l.Close()
		for len(m) > 0 {
			noError(t, (<-m).endpoint.Destroy())
		}
	})
	noError(t, l.Listen(m))
	return m, l.Addr().String()
}

// cancelledHello cancels a dial in mid-handshake, and returns what it had sent.
func cancelledHello(t *testing.T, s stack) verbs.ConnParams {
	t.Helper()
	m, address := listenMute(t, s)
	ctx, cancel := context.WithCancel(s.ctx)
	defer cancel()
	dialer := spawn(func() error { _, err := s.dialFrom(ctx, nil, address); return err })
	select {
	case err := <-dialer:
		t.Fatalf("a dial that has no answer returned %v", err)
	case request := <-m:
		cancel()
		wantFatal(t, dialer.wait(t), "dial", context.Canceled)
		noError(t, request.endpoint.Destroy())
		return request.params
	}
	return verbs.ConnParams{}
}

func TestUnansweredDialIsCancellable(t *testing.T) {
	onDefaultFabric(t, func(t *testing.T, s stack) {
		if hello := cancelledHello(t, s); hello.ReadDepth < 1 {
			t.Errorf("the dialer offered a READ depth of %d", hello.ReadDepth)
		}
	})
}

func TestUnansweredDialTimesOut(t *testing.T) {
	onDefaultFabric(t, func(t *testing.T, s stack) {
		_, address := listenMute(t, s)
		d, start := s.dialer(), time.Now()
		d.Timeout = 10 * moment
		err := spawn(func() error { _, err := d.DialContext(s.ctx, s.network, address); return err }).wait(t)
		if !asOpError(t, err, "dial", context.DeadlineExceeded).Timeout() || time.Since(start) < d.Timeout {
			t.Errorf("got %v after %v, want a timeout after %v", err, time.Since(start), d.Timeout)
		}
	})
}

// firstEvent keeps the outcome of a handshake.
type firstEvent chan verbs.Event

func (firstEvent) Completions() {}

func (f firstEvent) Event(e verbs.Event) {
	select {
	case f <- e:
	default:
	}
}

// sayHello connects a bare endpoint that does nothing after its handshake.
func sayHello(t *testing.T, address string, hello verbs.ConnParams) verbs.Event {
	t.Helper()
	ep, err := testenv.Current().Provider(t).Resolve(t.Context(), netip.AddrPort{}, netip.MustParseAddrPort(address))
	noError(t, err)
	t.Cleanup(func() { noError(t, ep.Destroy()) })
	_, err = ep.CreateCQ(8)
	noError(t, err)
	outcome := make(firstEvent, 1)
	_, _, err = ep.CreateQP(verbs.Caps{SendDepth: 4, RecvDepth: 4}, outcome)
	noError(t, err)
	noError(t, ep.Connect(hello))
	select {
	case e := <-outcome:
		return e
	case <-time.After(testenv.Patience):
		t.Fatal("the listener did not answer")
		return verbs.Event{}
	}
}

func TestBadHandshakesDoNotEndAccept(t *testing.T) {
	onDefaultFabric(t, func(t *testing.T, s stack) {
		good := cancelledHello(t, s).Private
		l := s.listen(t)
		for _, private := range [][]byte{nil, good[:3], noise(1, verbs.MaxPrivateSize), append([]byte{^good[0]}, good[1:]...)} {
			if e := sayHello(t, l.Addr().String(), verbs.ConnParams{Private: private, ReadDepth: 1}); e.Kind != verbs.Rejected {
				t.Errorf("the handshake %x gave %+v, want a rejection", private, e)
			}
		}
		wantWorking(t, s.dial(t, l.Addr().String()), s.accept(t, l))
	})
}

func TestSilentDialersDoNotBlockAccept(t *testing.T) {
	onDefaultFabric(t, func(t *testing.T, s stack) {
		hello := cancelledHello(t, s)
		s.config.CloseTimeout = moment // the silent ones acknowledge nothing
		l := s.listen(t)
		for range 3 {
			if e := sayHello(t, l.Addr().String(), hello); e.Kind != verbs.Established {
				t.Fatalf("a sound handshake gave %+v", e)
			}
		}
		c := s.dial(t, l.Addr().String())
		wantWorking(t, c, acceptPeerOf(t, s, l, c))
	})
}
