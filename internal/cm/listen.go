package cm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/sluice-rdma/sluice/internal/rcqp"
	"github.com/sluice-rdma/sluice/internal/survey"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// An Acceptor takes what a Listener produces. Its methods must not block.
type Acceptor interface {
	// Admit takes a place in the backlog, if there is one.
	Admit() bool
	// Established hands over a link, in the place that Admit took.
	Established(*Link)
	// Refused reports a request that came to nothing. admitted says that it had
	// a place, which is now free.
	Refused(peer netip.AddrPort, admitted bool, err error)
	// Failed reports that no more requests will come.
	Failed(err error)
}

// A Listener answers requests by itself, each on a goroutine of its own, so that
// a slow one holds up no other.
type Listener struct {
	cfg      Config
	bound    verbs.Listener
	acceptor Acceptor
	closing  chan struct{}

	// mu orders the start of a handshake against Close.
	mu         sync.Mutex
	closed     bool
	handshakes sync.WaitGroup
}

// Listen listens on addr. See verbs.Provider.Bind for v6only.
func Listen(ctx context.Context, addr netip.AddrPort, v6only bool, cfg Config, a Acceptor) (*Listener, error) {
	bounded, cancel := context.WithTimeout(ctx, 2*survey.Timeout)
	defer cancel()
	l := &Listener{cfg: cfg, acceptor: a, closing: make(chan struct{})}
	_, err := detach(bounded, func() (*Listener, error) { return l, l.listen(bounded, addr, v6only) }, (*Listener).Close)
	if err != nil {
		if ctx.Err() == nil && bounded.Err() != nil {
			err = timeoutError("the RDMA stack does not answer; a driver may be hung, so see the kernel log")
		}
		return nil, err
	}
	return l, nil
}

func (l *Listener) listen(ctx context.Context, addr netip.AddrPort, v6only bool) (err error) {
	p := l.cfg.Provider
	if err := survey.AnyUsable(ctx, p); err != nil {
		return err
	}
	if l.bound, err = p.Bind(addr, v6only); err != nil {
		return err
	}
	if port, tied, portErr := l.bound.Port(); tied {
		err = l.cfg.checkPort(port, portErr)
	} else if l.cfg.NoIWARP {
		// A wildcard listens on every device.
		devices, _ := survey.All(ctx, p)
		for _, d := range devices {
			if d.Limits.IWARP {
				err = ErrIWARP
			}
		}
	}
	if err == nil {
		err = l.bound.Listen((*handler)(l))
	}
	if err != nil {
		_ = l.bound.Close()
	}
	return err
}

// Addr returns the address that was bound.
func (l *Listener) Addr() netip.AddrPort { return l.bound.Addr() }

// Close frees the address and ends the handshakes that are under way.
func (l *Listener) Close() {
	l.mu.Lock()
	l.closed = true
	l.mu.Unlock()
	close(l.closing)
	_ = l.bound.Close()
	l.handshakes.Wait()
}

type handler Listener

func (h *handler) Dropped(err error) { h.acceptor.Refused(netip.AddrPort{}, false, err) }
func (h *handler) Failed(err error)  { h.acceptor.Failed(err) }

func (h *handler) Request(ep verbs.Endpoint, params verbs.ConnParams) {
	l := (*Listener)(h)
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		go reject(ep, refusedClosing)
		return
	}
	l.handshakes.Go(func() { l.answer(ep, params) })
}

func reject(ep verbs.Endpoint, why refusal) {
	_ = ep.Reject(why.encode()) // the peer may be gone
	_ = ep.Destroy()            // nothing was posted
}

var errBacklog = errors.New("the backlog is full; call Accept sooner or raise ListenConfig.Backlog")

func (l *Listener) answer(ep verbs.Endpoint, params verbs.ConnParams) {
	peer := ep.RemoteAddr()
	why := refusedInvalid
	h, err := parseHello(params.Private)
	if err == nil {
		why, err = h.check()
	}
	if err == nil && !l.acceptor.Admit() {
		why, err = refusedBacklog, errBacklog
	}
	if err != nil {
		l.acceptor.Refused(peer, false, err)
		reject(ep, why)
		return
	}

	q, err := rcqp.New(ep, l.cfg.Queues)
	if err != nil {
		if why = refusedDevice; errors.Is(err, syscall.ENOMEM) || errors.Is(err, syscall.EPERM) {
			why = refusedMemory
		}
		l.acceptor.Refused(peer, true, err)
		reject(ep, why)
		return
	}
	link := &Link{QP: q, Peer: h.peer, Window: int(h.window)}
	// Both directions use one depth, which neither the handshake nor the fabric may exceed.
	link.Peer.ReadDepth = min(q.ReadDepth(), h.peer.ReadDepth, max(1, params.ReadDepth))
	if err := l.accept(link); err != nil {
		link.Abort()
		l.acceptor.Refused(peer, true, err)
		return
	}
	l.acceptor.Established(link)
}

func (l *Listener) accept(link *Link) error {
	q := link.QP
	if err := q.Broken(); err != nil {
		_ = q.Endpoint().Reject(refusedDevice.encode())
		return err
	}
	if err := q.Endpoint().Accept(l.cfg.params(q, link.Peer.ReadDepth)); err != nil {
		return err
	}
	timeout := time.NewTimer(handshakeTimeout)
	defer timeout.Stop()
	select {
	case ev := <-q.Outcome():
		return ev.Err
	case <-timeout.C:
		return fmt.Errorf("the peer did not finish the handshake within %v", handshakeTimeout)
	case <-l.closing:
		return net.ErrClosed
	}
}
