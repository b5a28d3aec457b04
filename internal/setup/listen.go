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

// An Acceptor takes what a Keeper produces. Its methods must not block.
type Acceptor interface {
	// Admit takes a place in the backlog for a valid request. It fails with ErrBacklog,
	// ErrNoTie, ErrUntied or ErrNoSession.
	Admit(Request) (Admission, error)
	// Refused reports a request that came to nothing.
	Refused(peer netip.AddrPort, err error)
}

// A Request is what an Acceptor is asked about.
type Request struct {
	Local, Remote netip.AddrPort
	Bond          Bond
	// Stranger is as in verbs.Endpoint.
	Stranger error
}

// An Admission is the answer to a Request. One of its functions is called, and possibly
// after the Keeper has closed, because that does not wait for a driver.
type Admission struct {
	Bond        Bond
	Established func(*Path)
	Failed      func()
}

// The reasons that an Acceptor has to refuse.
var (
	ErrBacklog   = errors.New("the backlog is full; call Accept sooner or raise Backlog")
	ErrNoTie     = errors.New("the dialer needs a tie, and this listener has no TCP port")
	ErrUntied    = errors.New("this listener takes only connections that are tied to TCP")
	ErrNoSession = errors.New("the listener has no connection that this path could belong to")
)

func refusalFor(err error) refusal {
	switch {
	case errors.Is(err, ErrNoTie):
		return refusedNoTie
	case errors.Is(err, ErrUntied):
		return refusedUntied
	case errors.Is(err, ErrNoSession):
		return refusedJoin
	}
	return refusedBacklog
}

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
	if l.closed {
		go l.reject(ep, refusedClosing)
		return
	}
	go l.answer(ep, params)
}

func (l *binding) version() uint8 { return Offer{Messages: l.cfg.Messages}.version() }

func (l *binding) reject(ep verbs.Endpoint, why refusal) { rejectWith(ep, why.encode(l.version())) }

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
	local, peer := hostaddr.AddZones(ep.LocalAddr(), ep.RemoteAddr(), l.ip.Zone())
	if local != ep.LocalAddr() || peer != ep.RemoteAddr() {
		ep = zonedEndpoint{ep, local, peer}
	}
	why := refusedInvalid
	h, err := parseHello(params.Private)
	if err == nil {
		why, err = h.check(l.version())
	}
	// A port that cannot be asked fails below, if it matters.
	port, _ := ep.Port()
	if err == nil {
		why, err = refusedMTU, checkMTU(h.MTU, mtuOf(port))
	}
	var admission Admission
	if err == nil {
		admission, err = l.acceptor.Admit(Request{local, peer, h.Bond, ep.Stranger()})
		why = refusalFor(err)
	}
	if err != nil {
		l.acceptor.Refused(peer, err)
		rejectWith(ep, why.encodeWithMTU(l.version(), mtuOf(port)))
		return
	}
	failed := func(err error) {
		admission.Failed()
		l.acceptor.Refused(peer, err)
	}
	var reply []byte
	if l.cfg.Screen != nil {
		reply, err = l.cfg.Screen(peer, h.Messages.Data)
	}
	if err != nil {
		failed(err)
		rejectWith(ep, encodeReason(err.Error()))
		return
	}

	path, err := newPath(ep, &l.cfg, mtuOf(port))
	if err != nil {
		why = refusedDevice
		if errors.Is(err, syscall.ENOMEM) || errors.Is(err, syscall.EPERM) {
			why = refusedMemory
		}
		failed(err)
		l.reject(ep, why)
		return
	}
	// Both directions use one depth, which neither the handshake nor the fabric may exceed.
	depth := min(path.Own.Link.ReadDepth, h.Link.ReadDepth, max(1, params.ReadDepth))
	path.Peer, path.Own.Bond = h.Offer, admission.Bond
	path.Own.Link.ReadDepth, path.Peer.Link.ReadDepth = depth, depth
	if reply != nil {
		path.Own.Messages.Data = reply
	}
	if err := l.accept(path); err != nil {
		path.Abort()
		failed(err)
		return
	}
	path.Link.Start(path.Peer.Link, false)
	admission.Established(path)
}

func (l *binding) accept(path *Path) error {
	ep := path.Link.Endpoint()
	if err := path.Link.Err(); err != nil {
		_ = ep.Reject(refusedDevice.encode(l.version()))
		return err
	}
	select {
	case <-l.closing:
		_ = ep.Reject(refusedClosing.encode(l.version()))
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
