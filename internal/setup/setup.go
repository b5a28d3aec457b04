// Package setup makes paths: it resolves, connects, listens, accepts and rejects, with
// Sluice's handshake in the private data.
package setup

import (
	"context"
	"errors"
	"net/netip"
	"sync"
	"time"

	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/link"
	"github.com/sluice-rdma/sluice/internal/probe"
	"github.com/sluice-rdma/sluice/internal/tie"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// handshakeTimeout bounds a handshake on both ends. The kernel alone would wait
// for over a minute.
const handshakeTimeout = 15 * time.Second

// Config is what one end brings to a connection.
type Config struct {
	// Provider comes from Open if it is nil. A Keeper calls that until it succeeds.
	Provider verbs.Provider
	Open     func() (verbs.Provider, error)
	// RDMA says that devices and their addresses come and go, and SomeDevices that the
	// provider leaves some devices alone.
	RDMA, SomeDevices bool
	Queues            link.Config
	// Window is the number of bytes that the peer may send at first.
	Window int
	// NoIWARP refuses iWARP devices, which share TCP's ports.
	NoIWARP bool
	// Messages is nil for a byte stream.
	Messages *Messages
	// Screen, if set, is asked about each valid request for a message connection. It returns
	// the data to answer with, or an error whose text is the reason for the dialer.
	Screen func(peer netip.AddrPort, data []byte) ([]byte, error)
	// Bond, if set, is asked by Dial what each request is to say, once it has an endpoint.
	Bond func(verbs.Endpoint) (Bond, error)
	// Requesting, if set, is called by Dial before each request: this host has done its part.
	Requesting func()
	// Changed, if set, is told by a Keeper of each new value of Err after Keep has returned.
	Changed func(addr netip.AddrPort, err error)
}

// On returns cfg with the provider of set for RDMA, or else for shared memory.
func (cfg Config) On(set backend.Set, rdma bool, options verbs.Options) Config {
	cfg.Open = set.OpenSHM
	if rdma {
		cfg.Open = func() (verbs.Provider, error) { return set.OpenRDMA(options) }
		cfg.RDMA, cfg.SomeDevices = true, options.Devices != ""
	}
	return cfg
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
	// unsent is a note that waits for room, and opened says that one has gone.
	unsent tie.Note
	opened bool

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
	p.Link, p.Own = l, Offer{Link: l.Params(), Window: cfg.Window, MTU: mtu, Messages: cfg.Messages.withToken(), Wills: l.SharedMemory() != nil}
	return p, nil
}

// Wills reports whether the peer will look in shared memory for what this end could not send.
func (p *Path) Wills() bool { return p.Own.Wills && p.Peer.Wills }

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
	remains := p.Link.Stop()
	remains.Disconnect()
	_ = remains.Destroy() // which keeps the buffers if it fails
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
var ErrIWARP = errors.New("the device is iWARP, which shares TCP's ports; use the network \"rdma\", or leave tcp out of the allowed transports")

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
	return verbs.ConnParams{Private: newHello(p.Own).encode(), ReadDepth: p.Own.Link.ReadDepth, Expendable: p.Own.Bond.Kind != Untied}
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
