// Package setup makes links through rdma_cm: it resolves, connects, listens, accepts and rejects, with
// Sluice's handshake in the private data.
package setup

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/sluice-rdma/sluice/internal/link"
	"github.com/sluice-rdma/sluice/internal/probe"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// handshakeTimeout bounds a handshake on both ends. The kernel alone would wait
// for over a minute.
const handshakeTimeout = 15 * time.Second

// Config is what one end brings to a connection.
type Config struct {
	// Provider comes from Open, which a Keeper calls until it succeeds.
	Provider verbs.Provider
	Open     func() (verbs.Provider, error)
	// SomeDevices says that the provider leaves some devices alone.
	SomeDevices bool
	Queues      link.Config
	// NoIWARP refuses iWARP devices, which share TCP's ports.
	NoIWARP bool
	// Wary says that TrustPeers is not set, so iWARP will move no memory. A dial then asks it for one
	// READ in flight, since cxgb4 draws those of all connections from one small stock.
	Wary bool
	// Claim is asked by Dial what each request is to say, once it knows the two addresses.
	Claim func(local, remote netip.AddrPort) Claim
	// Changed, if set, is told by a Keeper of each new value of Err after Keep has returned.
	Changed func(addr netip.AddrPort, err error)
}

// A Path is an established link that no stream has moved to yet.
type Path struct {
	Link *link.Link
	// Own and Peer are what the two ends said in the handshake.
	Own, Peer Offer
	Dialer    bool
	// outcome gets the first event, which ends the handshake.
	outcome chan verbs.Event
	// stirred gets a value after each event that comes while there is no handler.
	stirred chan struct{}

	// mu guards the fields below.
	mu       sync.Mutex
	answered bool
	// lost is the first loss that came while there was no handler.
	lost    error
	handler verbs.Handler
}

// newPath creates the queues of ep, as link.New does.
func newPath(ep verbs.Endpoint, cfg *Config, mtu int) (*Path, error) {
	p := &Path{outcome: make(chan verbs.Event, 1), stirred: make(chan struct{}, 1)}
	l, err := link.New(ep, (*relay)(p), cfg.Queues)
	if err != nil {
		return nil, err
	}
	p.Link, p.Own = l, Offer{Link: l.Params(), MTU: mtu}
	if cfg.Wary && ep.Device().Limits().IWARP {
		p.Own.Link.ReadDepth = min(p.Own.Link.ReadDepth, 1)
	}
	return p, nil
}

// AwaitProbe waits for the dialer's first frame, or at the dialer, for the listener to Open.
func (p *Path) AwaitProbe(ctx context.Context) error {
	l, pause := p.Link, handshakeTimeout
	if p.Dialer {
		l.Probe()
		if l.Endpoint().Device().Limits().IWARP {
			pause = 50 * time.Millisecond
		}
	}
	for {
		l.Arm()
		for l.Poll() && ctx.Err() == nil {
		}
		p.mu.Lock()
		err := cmp.Or(l.Err(), p.lost, ctx.Err())
		p.mu.Unlock()
		if err != nil || l.PeerOpen() || !p.Dialer && l.Counters.FramesReceived > 0 {
			return err
		}
		select {
		case <-p.stirred:
		case <-ctx.Done():
		case <-time.After(pause):
			pause *= 2
			if p.Dialer {
				l.Probe()
			}
		}
	}
}

// Forward passes the link's events to h from now on. If the link has been lost already,
// it says why.
func (p *Path) Forward(h verbs.Handler) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.handler = h
	return p.lost
}

// Abort ends a path that will not be started, and waits for its teardown.
func (p *Path) Abort() {
	p.Link.Lose(net.ErrClosed)
	_ = p.Link.Stop(new(sync.Mutex)).Destroy() // which keeps the buffers if it fails
}

// A relay is the Path as its provider sees it.
type relay Path

func (r *relay) Completions() {
	r.mu.Lock()
	h := r.handler
	r.mu.Unlock()
	if h != nil {
		h.Completions()
	} else {
		r.stir()
	}
}

func (r *relay) stir() {
	select {
	case r.stirred <- struct{}{}:
	default:
	}
}

func (r *relay) Event(ev verbs.Event) {
	r.mu.Lock()
	h := r.handler
	if !r.answered {
		r.answered = true
		r.outcome <- ev
	}
	if r.lost == nil {
		r.lost = ev.Err
	}
	r.mu.Unlock()
	if h != nil {
		h.Event(ev)
	} else {
		r.stir()
	}
}

// ErrIWARP says that the device was refused because of Config.NoIWARP.
var ErrIWARP = errors.New("the device is iWARP, which shares TCP's ports; use the network \"sluice\" or \"rdma\" at both ends")

func (cfg *Config) checkPort(port verbs.PortInfo, err error) error {
	if err != nil {
		return err
	}
	if cfg.NoIWARP && port.IWARP {
		return ErrIWARP
	}
	return probe.CheckPort(port)
}

func (p *Path) params() verbs.ConnParams {
	return verbs.ConnParams{Private: hello{Offer: p.Own}.encode(), ReadDepth: p.Own.Link.ReadDepth}
}

// detach runs f, which may hang in the kernel, and returns when it ends or ctx
// does. In that case, undo gets a result that comes too late.
func detach[T any](ctx context.Context, f func() (T, error), undo func(T)) (T, error) {
	type result struct {
		value T
		err   error
	}
	done := make(chan result)
	go func() {
		value, err := f()
		select {
		case done <- result{value, err}:
		case <-ctx.Done():
			if err == nil {
				undo(value)
			}
		}
	}()
	select {
	case r := <-done:
		return r.value, r.err
	case <-ctx.Done():
		var none T
		return none, ctx.Err()
	}
}
