package cm

import (
	"cmp"
	"context"
	"errors"
	"net"
	"slices"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/message"
	"github.com/sluice-rdma/sluice/rcqp"
)

// A Listener answers dials by itself, and holds the connections for Accept. If it loses
// its device or address, it binds again as soon as it can. It is safe for concurrent use.
type Listener struct {
	*settings
	network string
	inner   net.Listener
	// greeting has an item for each handshake, and places one for each connection that is admitted
	// and not yet accepted.
	greeting, places chan struct{}
	ready            chan *rcqp.QP
	// ended is done after Close.
	ended  context.Context
	end    context.CancelFunc
	closed atomic.Bool
}

// maxHandshakes is how many a listener has under way. Other dials wait in the kernel's backlog.
const maxHandshakes = 1024

// Listen listens on address. A nil cfg means the defaults. ctx bounds only the call.
func Listen(ctx context.Context, network, address string, cfg *Config) (*Listener, error) {
	s, err := cfg.settings(network)
	if err := cmp.Or(err, ctx.Err()); err != nil {
		return nil, &net.OpError{Op: "listen", Net: network, Err: err}
	}
	inner, err := (&conn.ListenConfig{Config: s.conn}).Listen(ctx, network, address)
	if err != nil {
		return nil, err
	}
	l := &Listener{
		settings: s, network: network, inner: inner,
		greeting: make(chan struct{}, maxHandshakes), places: make(chan struct{}, s.backlog), ready: make(chan *rcqp.QP, s.backlog),
	}
	l.ended, l.end = context.WithCancel(context.Background())
	go l.run()
	return l, nil
}

func (l *Listener) run() {
	for {
		l.greeting <- struct{}{}
		c, err := l.inner.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil { // the process is out of descriptors
			l.log.Warn("sluice: request refused", "error", err)
			time.Sleep(100 * time.Millisecond)
			<-l.greeting
			continue
		}
		go func() {
			defer func() { <-l.greeting }()
			if err := l.answer(c.(*conn.Conn)); err != nil {
				_ = c.Close()
				if !errors.Is(err, message.ErrNoHello) && !l.closed.Load() { // a probe that only connects is no fault
					l.log.Warn("sluice: request refused", "remote", c.RemoteAddr(), "error", err)
				}
			}
		}()
	}
}

var errBacklog = errors.New("the backlog is full; call Accept sooner")

func (l *Listener) answer(c *conn.Conn) (err error) {
	stop := context.AfterFunc(l.ended, func() { _ = c.Close() })
	defer stop()
	_ = c.SetDeadline(time.Now().Add(handshakeLimit)) // the next call finds c closed
	cfg := l.newConfig()
	cfg.Peer, err = message.ReadHello(c)
	if err != nil {
		return err
	}
	cfg.Own.Data, err = l.screen(c.RemoteAddr(), cfg.Peer)
	if err != nil {
		refusal := message.Rejection(err.Error())
		refusal.Busy = errors.Is(err, errBacklog)
		_, _ = c.Write(refusal.Append(nil)) // the dialer may be gone
		return err
	}
	stop()
	// The place comes before the answer, so that connections are accepted in the order of their dials.
	q := start(c, cfg)
	message.Of(q).Open(cfg.Own.Append(nil), func() {
		l.ready <- q
		if l.closed.Load() { // and Close may have looked already
			go l.resetReady()
		}
	})
	return nil
}

// screen returns the data to answer with, and takes a place.
func (l *Listener) screen(from net.Addr, peer message.Hello) ([]byte, error) {
	if peer.Rejects {
		return nil, errors.New("the handshake is invalid")
	}
	select {
	case l.places <- struct{}{}:
	default:
		return nil, errBacklog
	}
	if l.admit == nil {
		return l.message.Own.Data, nil
	}
	reply, err := l.admit(from, slices.Clone(peer.Data))
	err = cmp.Or(err, checkData("reply of Admit", reply))
	if err != nil {
		<-l.places
	}
	if reply == nil {
		reply = l.message.Own.Data
	}
	return slices.Clone(reply), err
}

// Addr returns a [*net.TCPAddr].
func (l *Listener) Addr() net.Addr { return l.inner.Addr() }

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
	l.resetReady()
	l.end()
	return l.inner.Close()
}

func (l *Listener) resetReady() {
	for {
		select {
		case q := <-l.ready:
			message.Of(q).Stream().Abort()
			_ = q.Close()
		default:
			return
		}
	}
}
