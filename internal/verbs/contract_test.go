// These tests are the contract of a provider. They run on softqp, and inside
// lab/rdma-vm on the kernel's Soft-RoCE or Soft-iWARP. This file has devices and
// connections; messages and READs have their own.
package verbs_test

import (
	"errors"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"testing"

	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

func TestDevices(t *testing.T) {
	p := provider(t)
	names, err := p.Devices()
	must(t, err)
	a, b := pair(t)
	dev := a.Device()
	if dev != b.Device() || !slices.Contains(names, dev.Name()) {
		t.Fatalf("the ends are on %s and %s, of %q", dev.Name(), b.Device().Name(), names)
	}
	info, err := p.Query(dev.Name())
	must(t, err)
	l := dev.Limits()
	if info.Limits != l || l.MaxQueueDepth < caps.SendDepth || l.MaxCQDepth < 2*caps.SendDepth || l.MaxReadDepth < readDepth {
		t.Errorf("Query gives %+v and the device %+v", info.Limits, l)
	}
	windows := verbs.ExactWindows
	if testenv.InVM() {
		windows = map[string]verbs.WindowSupport{"rxe": verbs.LooseWindows, "siw": verbs.NoWindows}[fabric.Name]
	}
	if l.Windows != windows || l.IWARP != (fabric.Name == "siw") || l.KernelDriven != testenv.InVM() || !l.Pins {
		t.Errorf("%s has the limits %+v", dev.Name(), l)
	}
	port, err := a.Port()
	must(t, err)
	if port.State != verbs.PortActive || port.MTU < 256 || port.Device != dev.Name() || !slices.Contains(info.Ports, port) {
		t.Errorf("the endpoint is on %+v, of %+v", port, info.Ports)
	}
	bound, tied, err := listen(t, anyPort(fabric.Host)).Port()
	if bound != port || !tied || err != nil {
		t.Errorf("the listener is on %+v (%v, %v), want %+v", bound, tied, err, port)
	}
	if _, err := p.Query("absent0"); !errors.Is(err, syscall.ENODEV) {
		t.Errorf("querying an unknown device gave %v", err)
	}
}

func TestHandshake(t *testing.T) {
	for name, host := range map[string]string{"IPv4": fabric.Host, "IPv6": fabric.Host6} {
		t.Run(name, func(t *testing.T) {
			question, answer := randomBytes(verbs.MaxPrivateSize), randomBytes(verbs.MaxPrivateSize)
			s := listen(t, anyPort(host))
			a := resolve(t, netip.AddrPort{}, s.Addr())
			a.connect(question)
			b, params := s.take()
			checkPrivate(t, params.Private, question)
			if params.ReadDepth != readDepth {
				t.Errorf("the request has a READ depth of %d, want %d", params.ReadDepth, readDepth)
			}
			b.accept(answer)
			checkPrivate(t, a.expectEvent(verbs.Established).Private, answer)
			b.expectEvent(verbs.Established)

			if a.RemoteAddr() != s.Addr() || b.LocalAddr() != s.Addr() || a.LocalAddr() != b.RemoteAddr() || a.LocalAddr().Port() == 0 {
				t.Errorf("on a listener at %v, the dialer has %v to %v and its peer %v to %v",
					s.Addr(), a.LocalAddr(), a.RemoteAddr(), b.LocalAddr(), b.RemoteAddr())
			}
			a.peer, b.peer = b, a
			a.transfer([]byte("ping"))
			b.transfer([]byte("pong"))
		})
	}
}

func TestWildcardListener(t *testing.T) {
	for wildcard, hosts := range map[string][]string{"0.0.0.0": {fabric.Host}, "::": {fabric.Host, fabric.Host6}} {
		t.Run(wildcard, func(t *testing.T) {
			s := listen(t, anyPort(wildcard))
			for _, host := range hosts {
				target := netip.AddrPortFrom(netip.MustParseAddr(host), s.Addr().Port())
				if a, b := s.dial(netip.AddrPort{}, target); b.LocalAddr() != target || b.RemoteAddr() != a.LocalAddr() {
					t.Errorf("%v dialled %v, and its peer has %v to %v", a.LocalAddr(), target, b.LocalAddr(), b.RemoteAddr())
				}
			}
		})
	}
}

// In the VM the second address is on a second device, at the far end of a cable.
func TestDialFromAnotherAddress(t *testing.T) {
	source := anyPort("127.0.0.2")
	if testenv.InVM() {
		source = anyPort(os.Getenv("RDMA_PEER_ADDR"))
	}
	s := listen(t, anyPort(fabric.Host))
	a, b := s.dial(source, s.Addr())
	b.transfer([]byte("back"))
	if b.RemoteAddr().Addr() != source.Addr() {
		t.Errorf("the dialer appears as %v, want %v", b.RemoteAddr(), source.Addr())
	}
	if (a.Device() != b.Device()) != testenv.InVM() {
		t.Errorf("the ends are on %s and %s", a.Device().Name(), b.Device().Name())
	}
}

func TestReject(t *testing.T) {
	s := listen(t, anyPort(fabric.Host))
	a := resolve(t, netip.AddrPort{}, s.Addr())
	a.connect([]byte("may I"))
	b, _ := s.take()
	reason := randomBytes(verbs.MaxPrivateSize)
	must(t, b.Reject(reason))
	b.destroy()
	checkPrivate(t, a.expectEvent(verbs.Rejected).Private, reason)
	s.dial(netip.AddrPort{}, s.Addr())
}

func TestRequestDestroyedUnanswered(t *testing.T) {
	s := listen(t, anyPort(fabric.Host))
	a := resolve(t, netip.AddrPort{}, s.Addr())
	a.connect(nil)
	b, _ := s.take()
	b.destroy()
	a.expectEvent(verbs.Rejected)
}

func TestDialerGivesUp(t *testing.T) {
	s := listen(t, anyPort(fabric.Host))
	a := resolve(t, netip.AddrPort{}, s.Addr())
	a.connect(nil)
	b, _ := s.take()
	b.createQueues() // on RoCE this gives EINVAL once the dialer has gone
	a.destroy()
	if b.Accept(verbs.ConnParams{ReadDepth: readDepth}) == nil {
		for await(t, b.events, "end of the connection").Kind == verbs.Established {
			t.Log("established with a dialer that has gone")
		}
	}
	s.dial(netip.AddrPort{}, s.Addr())
}

// Each fabric refuses at a different step.
func TestNoListener(t *testing.T) {
	s := listen(t, anyPort(fabric.Host))
	must(t, s.Close())
	ep, err := provider(t).Resolve(t.Context(), netip.AddrPort{}, s.Addr())
	if err == nil {
		a := newEnd(t, ep)
		a.createQueues()
		if err = a.Connect(verbs.ConnParams{ReadDepth: readDepth}); err == nil {
			checkPrivate(t, a.expectEvent(verbs.Rejected).Private, nil)
			return
		}
	}
	if !errors.Is(err, syscall.ECONNREFUSED) {
		t.Fatalf("got %v, want ECONNREFUSED", err)
	}
}

func TestAddressInUse(t *testing.T) {
	s := listen(t, anyPort(fabric.Host))
	if l, err := provider(t).Bind(s.Addr(), false); !errors.Is(err, syscall.EADDRINUSE) {
		t.Fatalf("a second Bind gave %v, %v", l, err)
	}
	must(t, s.Close())
	listen(t, s.Addr()).dial(netip.AddrPort{}, s.Addr())
}

func TestConnectionOutlivesListener(t *testing.T) {
	s := listen(t, anyPort(fabric.Host))
	a, b := s.dial(netip.AddrPort{}, s.Addr())
	must(t, s.Close())
	a.transfer([]byte("still"))
	b.transfer([]byte("here"))
}

func TestCreateQPAgainAfterFailure(t *testing.T) {
	s := listen(t, anyPort(fabric.Host))
	a := resolve(t, netip.AddrPort{}, s.Addr())
	_, err := a.CreateCQ(caps.SendDepth + caps.RecvDepth)
	must(t, err)
	for _, want := range []verbs.Caps{
		{SendDepth: 4, RecvDepth: 4, InlineSize: 1 << 20},
		{SendDepth: a.Device().Limits().MaxQueueDepth + 1, RecvDepth: 4},
	} {
		if _, _, err := a.CreateQP(want, a); !errors.Is(err, syscall.EINVAL) {
			t.Fatalf("creating a QP with %+v gave %v, want EINVAL", want, err)
		}
	}
	a.qp, _, err = a.CreateQP(caps, a)
	must(t, err)
	must(t, a.Connect(verbs.ConnParams{ReadDepth: readDepth}))
	b, _ := s.take()
	b.accept(nil)
	a.expectEvent(verbs.Established)
	a.peer, b.peer = b, a
	a.transfer([]byte("third time"))
}

func TestDisconnect(t *testing.T) {
	for _, first := range []string{"dialer", "listener"} {
		t.Run(first, func(t *testing.T) {
			a, b := pair(t)
			if first == "listener" {
				a, b = b, a
			}
			a.recv(8, 1, 2)
			b.recv(8, 1, 2)
			a.Disconnect()
			b.expectEvent(verbs.Disconnected)
			b.Disconnect()
			for _, e := range []*end{a, b} {
				e.expect(1, verbs.Flushed)
				e.expect(2, verbs.Flushed)
			}
		})
	}
}

func TestDestroyTellsThePeer(t *testing.T) {
	a, b := pair(t)
	a.gone = true
	must(t, a.Destroy())
	for _, r := range a.regions {
		must(t, a.Device().Deregister(r))
	}
	b.expectEvent(verbs.Disconnected)
}

func TestDisconnectBeforeConnectFlushes(t *testing.T) {
	a := resolve(t, netip.AddrPort{}, listen(t, anyPort(fabric.Host)).Addr())
	a.createQueues()
	a.recv(8, 1)
	a.Disconnect()
	a.expect(1, verbs.Flushed)
}
