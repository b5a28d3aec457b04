package cm

import (
	"cmp"
	"context"
	"log/slog"
	"net"
	"net/netip"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/engine"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/rcqp"
)

// A Listener answers dials by itself, and holds the connections for Accept. If it loses
// its device or address, it binds again as soon as it can. It is safe for concurrent use.
type Listener struct {
	*settings
	bound *setup.Keeper
	// places has an item for each connection in its handshake or in ready.
	places chan struct{}
	ready  chan *rcqp.QP
	// ended is done after Close.
	ended  context.Context
	end    context.CancelFunc
	closed atomic.Bool
}

// Listen listens on address. A nil cfg means the defaults. ctx bounds only the call.
func Listen(ctx context.Context, network, address string, cfg *Config) (*Listener, error) {
	l, err := listen(ctx, network, address, cfg)
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: network, Err: err}
	}
	return l, nil
}

func listen(ctx context.Context, network, address string, cfg *Config) (*Listener, error) {
	s, err := cfg.settings(network)
	if err != nil {
		return nil, err
	}
	addr, err := setup.AnyFamily.ListenAddr(ctx, address)
	if err != nil {
		return nil, err
	}
	if err := cmp.Or(ctx.Err(), s.checkAddr(addr)); err != nil {
		return nil, err
	}
	l := &Listener{settings: s, places: make(chan struct{}, s.backlog), ready: make(chan *rcqp.QP, s.backlog)}
	l.ended, l.end = context.WithCancel(context.Background())
	s.setup.Changed = s.logChange
	l.bound, err = setup.Listen(ctx, addr, setup.AnyFamily, s.setup, (*acceptor)(l))
	return l, err
}

func (s *settings) logChange(addr netip.AddrPort, err error) {
	if err != nil {
		s.log.Warn("sluice: not listening on a transport", "local", addr, "transport", s.network, "error", err)
		return
	}
	s.log.Info("sluice: now listening on a transport", "local", addr, "transport", s.network)
}

// Addr returns a [*net.TCPAddr].
func (l *Listener) Addr() net.Addr { return net.TCPAddrFromAddrPort(l.bound.Addr()) }

func (l *Listener) opError(op string, err error) error {
	return &net.OpError{Op: op, Net: l.network, Addr: l.Addr(), Err: err}
}

// Accept returns the next connection, unless ctx ends first. The failure of a single
// request is logged, and never returned.
func (l *Listener) Accept(ctx context.Context) (*rcqp.QP, error) {
	if l.closed.Load() {
		return nil, l.opError("accept", net.ErrClosed)
	}
	if err := ctx.Err(); err != nil {
		return nil, l.opError("accept", err)
	}
	select {
	case q := <-l.ready:
		<-l.places
		return q, nil
	case <-ctx.Done():
		return nil, l.opError("accept", ctx.Err())
	case <-l.ended.Done():
		return nil, l.opError("accept", net.ErrClosed)
	}
}

// Close frees the address, and resets the connections that have not been accepted.
func (l *Listener) Close() error {
	if l.closed.Swap(true) {
		return l.opError("close", net.ErrClosed)
	}
	l.end()
	l.bound.Close()
	l.resetReady()
	return nil
}

func (l *Listener) resetReady() {
	for {
		select {
		case q := <-l.ready:
			_ = engine.Of(q).SetLinger(0) // which fails only after Close
			_ = q.Close()
		default:
			return
		}
	}
}

// An acceptor is the Listener as package setup sees it.
type acceptor Listener

func (a *acceptor) Admit(setup.Request) (setup.Admission, error) {
	select {
	case a.places <- struct{}{}:
		return setup.Admission{Established: a.established, Failed: func() { <-a.places }}, nil
	default:
		return setup.Admission{}, setup.ErrBacklog
	}
}

func (a *acceptor) established(path *setup.Path) {
	a.ready <- a.start(path)
	if a.closed.Load() { // and Close may have looked already
		(*Listener)(a).resetReady()
	}
}

func (a *acceptor) Refused(peer netip.AddrPort, err error) {
	if a.log.Enabled(a.ended, slog.LevelWarn) { // the caller must not wait for a log
		go a.log.Warn("sluice: request refused", "remote", peer, "transport", a.network, "error", err)
	}
}
