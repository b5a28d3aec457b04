package setup

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/hostaddr"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// An Acceptor takes what a Keeper produces.
type Acceptor interface {
	// Admit judges a valid request. Its error is a Refusal. It may block.
	Admit(Request) (Admission, error)
	// Refused reports a request that came to nothing. It must not block.
	Refused(peer netip.AddrPort, err error)
}

// A Request is what an Acceptor is asked about.
type Request struct {
	Local, Remote netip.AddrPort
	Claim         Claim
}

// An Admission is the answer to a Request. Established may be called after the Keeper has
// closed, because that does not wait for a driver.
type Admission struct {
	Claim       Claim
	Established func(*Path)
}

// maxAnswering bounds the requests that one address handles at once.
const maxAnswering = 1024

// A binding is one bound address. It answers requests by itself, each on a goroutine of
// its own, so that a slow one holds up no other.
type binding struct {
	ip       netip.Addr
	cfg      Config
	acceptor Acceptor
	bound    verbs.Listener
	// port is the one that the address was on when it was bound, if it is tied to one.
	port verbs.PortInfo
	tied bool
	// wake is the Keeper's, which reads failure then.
	wake    chan<- struct{}
	failure atomic.Error
	closing chan struct{}
	// answering counts the requests that have a goroutine.
	answering atomic.Int32

	// using orders the calls on bound.
	using sync.Mutex
	// mu orders the start of a handshake against close. Writing closed takes both locks.
	mu     sync.Mutex
	closed bool
}

func (l *binding) listen(addr netip.AddrPort, family Family) (err error) {
	if err := checkZone(addr.Addr()); err != nil {
		return err
	}
	p := l.cfg.Provider
	l.bound, err = p.Bind(addr, family == IPv6)
	if errors.Is(err, syscall.EAFNOSUPPORT) && addr.Addr() == netip.IPv6Unspecified() && family == AnyFamily {
		l.bound, err = p.Bind(netip.AddrPortFrom(netip.IPv4Unspecified(), addr.Port()), false)
	}
	if err != nil {
		return err
	}
	l.port, l.tied, err = l.bound.Port()
	if l.tied {
		err = l.cfg.checkPort(l.port, err)
	}
	if err == nil {
		err = l.bound.Listen((*handler)(l))
	}
	if err != nil {
		l.close()
	}
	return err
}

// check says why the binding cannot serve now.
func (l *binding) check() error {
	l.using.Lock()
	defer l.using.Unlock()
	if err := l.failure.Load(); err != nil || l.closed || !l.tied {
		return err
	}
	port, _, err := l.bound.Port()
	return l.cfg.checkPort(port, err)
}

// moved reports whether the address has left its port, of which the kernel says nothing.
func (l *binding) moved() bool {
	if !l.tied {
		return false
	}
	trial, err := l.cfg.Provider.Bind(netip.AddrPortFrom(l.ip, 0), false)
	if err != nil {
		return !mayPass(err)
	}
	defer trial.Close()
	port, _, err := trial.Port()
	return err == nil && (port.Device != l.port.Device || port.Number != l.port.Number)
}

// close frees the address and ends the handshakes that are under way. It may be called twice.
func (l *binding) close() {
	l.using.Lock()
	defer l.using.Unlock()
	if l.closed {
		return
	}
	l.mu.Lock()
	l.closed = true
	l.mu.Unlock()
	close(l.closing)
	_ = l.bound.Close()
}

type handler binding

func (h *handler) Dropped(err error) { h.acceptor.Refused(netip.AddrPort{}, err) }

func (h *handler) Failed(err error) {
	h.failure.Store(err)
	select {
	case h.wake <- struct{}{}:
	default:
	}
}

func (h *handler) Request(ep verbs.Endpoint, params verbs.ConnParams) {
	l := (*binding)(h)
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case l.closed:
		go l.reject(ep, refusedClosing)
	case l.answering.Load() >= maxAnswering:
		go l.reject(ep, Busy)
	default:
		l.answering.Inc()
		go l.answer(ep, params)
	}
}

func (l *binding) reject(ep verbs.Endpoint, why Refusal) { rejectWith(ep, why.encode(0)) }

func rejectWith(ep verbs.Endpoint, private []byte) {
	_ = ep.Reject(private) // the peer may be gone
	_ = ep.Destroy()       // nothing was posted
}

// A zonedEndpoint has the zones that rdma_cm leaves out of a request's addresses.
type zonedEndpoint struct {
	verbs.Endpoint
	local, remote netip.AddrPort
}

func (e zonedEndpoint) LocalAddr() netip.AddrPort  { return e.local }
func (e zonedEndpoint) RemoteAddr() netip.AddrPort { return e.remote }

func (l *binding) answer(ep verbs.Endpoint, params verbs.ConnParams) {
	defer l.answering.Dec()
	local, peer := hostaddr.AddZones(ep.LocalAddr(), ep.RemoteAddr(), l.ip.Zone())
	if local != ep.LocalAddr() || peer != ep.RemoteAddr() {
		ep = zonedEndpoint{ep, local, peer}
	}
	why := refusedInvalid
	h, err := parseHello(params.Private)
	if err == nil {
		why, err = h.check()
	}
	// A port that cannot be asked fails below, if it matters.
	port, _ := ep.Port()
	if err == nil {
		why, err = refusedMTU, checkMTU(h.MTU, mtuOf(port))
	}
	var admission Admission
	if err == nil {
		admission, err = l.acceptor.Admit(Request{local, peer, h.Claim})
		why, _ = errors.AsType[Refusal](err)
	}
	if err != nil {
		if why != Expected {
			l.acceptor.Refused(peer, err)
		}
		rejectWith(ep, why.encode(mtuOf(port)))
		return
	}
	path, err := newPath(ep, &l.cfg, mtuOf(port))
	if err != nil {
		why = refusedDevice
		if errors.Is(err, syscall.ENOMEM) || errors.Is(err, syscall.EPERM) {
			why = refusedMemory
		}
		l.acceptor.Refused(peer, err)
		l.reject(ep, why)
		return
	}
	// Both directions use one depth, which neither the handshake nor the fabric may exceed.
	depth := min(path.Own.Link.ReadDepth, h.Link.ReadDepth, max(1, params.ReadDepth))
	path.Peer, path.Own.Claim = h.Offer, admission.Claim
	path.Own.Link.ReadDepth, path.Peer.Link.ReadDepth = depth, depth
	if err := l.accept(path); err != nil {
		path.Abort()
		l.acceptor.Refused(peer, err)
		return
	}
	path.Link.Start(path.Peer.Link)
	admission.Established(path)
}

func (l *binding) accept(path *Path) error {
	ep := path.Link.Endpoint()
	if err := path.Link.Err(); err != nil {
		_ = ep.Reject(refusedDevice.encode(0))
		return err
	}
	select {
	case <-l.closing:
		_ = ep.Reject(refusedClosing.encode(0))
		return net.ErrClosed
	default:
	}
	if err := ep.Accept(path.params()); err != nil {
		return err
	}
	timeout := time.NewTimer(handshakeTimeout)
	defer timeout.Stop()
	select {
	case ev := <-path.outcome:
		return ev.Err
	case <-timeout.C:
		return fmt.Errorf("the peer did not finish the handshake within %v", handshakeTimeout)
	case <-l.closing:
		return net.ErrClosed
	}
}
