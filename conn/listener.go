package conn

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sluice-rdma/sluice/internal/cm"
	"github.com/sluice-rdma/sluice/internal/fifo"
	"github.com/sluice-rdma/sluice/internal/hostaddr"
)

// A Listener holds one port on several transports. It implements [net.Listener],
// and is safe for concurrent use.
type Listener struct {
	*settings
	network string
	addr    net.Addr
	tcp     *net.TCPListener
	others  []*cm.Listener
	// working counts the others that have not failed.
	working    atomic.Int32
	transports []Transport
	fallbacks  []Fallback
	accepted   [RDMA + 1]atomic.Uint64
	refused    atomic.Uint64
	running    sync.WaitGroup

	// mu guards the fields below, and changed tells of any change to them.
	mu      sync.Mutex
	changed sync.Cond
	ready   fifo.Queue[accepted]
	// room is what is left of the backlog, after handshakes and waiting connections.
	room, backlog int
	// tcpQueued says that ready has a TCP connection. The others stay in the
	// kernel's backlog meanwhile.
	tcpQueued bool
	// err is returned by every Accept once ready is empty.
	err      error
	closed   bool
	deadline time.Time
	timer    *time.Timer
}

type accepted struct {
	c   *Conn
	err error // from the TCP listener
}

func newListener(network string, s *settings, backlog int) *Listener {
	l := &Listener{settings: s, network: network, room: backlog, backlog: backlog}
	l.changed.L = &l.mu
	return l
}

// plain reports whether there is nothing to join.
func (l *Listener) plain() bool { return len(l.others) == 0 }

func (l *Listener) start(ctx context.Context) {
	for _, f := range l.fallbacks {
		l.log.InfoContext(ctx, "sluice: not listening on a transport", "local", l.addr, "transport", f.Transport.String(), "reason", string(f.Reason), "detail", f.Detail)
	}
	l.log.DebugContext(ctx, "sluice: listening", "local", l.addr, "transports", fmt.Sprintf("%v", l.transports))
	if l.tcp != nil && !l.plain() {
		l.running.Go(l.queueTCP)
	}
}

func (l *Listener) acceptTCP() accepted {
	tcp, err := l.tcp.AcceptTCP()
	if err != nil {
		return accepted{err: err}
	}
	c := newTCPConn(l.network, tcp)
	if remote, ok := c.remote.(*net.TCPAddr); ok {
		c.fallbacks = l.whyTCP(addrPortOf(remote).Addr())
	}
	return accepted{c: c}
}

// whyTCP is about the transport that would have suited the client best.
func (l *Listener) whyTCP(client netip.Addr) []Fallback {
	best := RDMA
	if hostaddr.IsLocal(client) {
		best = SHM
	}
	if i := slices.IndexFunc(l.fallbacks, func(f Fallback) bool { return f.Transport == best }); i >= 0 {
		return l.fallbacks[i : i+1]
	}
	return []Fallback{{best, PeerChoice, "the client dialled TCP; have it use conn.Dial, whose Fallbacks then say more"}}
}

func (l *Listener) queueTCP() {
	for open := true; open; {
		a := l.acceptTCP()
		l.mu.Lock()
		l.ready.Push(a)
		l.tcpQueued = true
		l.changed.Broadcast()
		for l.tcpQueued && !l.closed {
			l.changed.Wait()
		}
		open = !l.closed
		l.mu.Unlock()
	}
}

// ListenerStats describes a listener at one moment.
type ListenerStats struct {
	// Transports are those that it listens on, and Fallbacks says why not on others.
	Transports []Transport
	Fallbacks  []Fallback
	// Accepted counts the connections that Accept has returned.
	Accepted map[Transport]uint64
	// Waiting is the number of connections on RDMA and shared memory in the backlog,
	// and Refused counts the requests there that came to nothing.
	Waiting int
	Refused uint64
}

// Stats returns the listener's transports and counters.
func (l *Listener) Stats() ListenerStats {
	s := ListenerStats{
		Transports: slices.Clone(l.transports), Fallbacks: slices.Clone(l.fallbacks),
		Accepted: map[Transport]uint64{}, Refused: l.refused.Load(),
	}
	for _, t := range l.transports {
		s.Accepted[t] = l.accepted[t].Load()
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.closed {
		s.Waiting = l.backlog - l.room
	}
	return s
}

// Addr returns a [*net.TCPAddr], which the caller must not change.
func (l *Listener) Addr() net.Addr { return l.addr }

func (l *Listener) opError(op string, err error) error {
	return &net.OpError{Op: op, Net: l.network, Addr: l.addr, Err: err}
}

// Accept returns the next connection, a [*Conn]. The failure of a single
// connection is counted and logged, and never returned.
func (l *Listener) Accept() (net.Conn, error) {
	var a accepted
	if l.plain() {
		a = l.acceptTCP()
	} else {
		a = l.next()
	}
	if a.err != nil {
		return nil, a.err
	}
	l.accepted[a.c.transport].Add(1)
	l.log.Debug("sluice: accepted", "local", a.c.local, "remote", a.c.remote, "transport", a.c.transport.String())
	return a.c, nil
}

func (l *Listener) next() accepted {
	l.mu.Lock()
	defer l.mu.Unlock()
	for ; ; l.changed.Wait() {
		switch {
		case l.closed:
			return accepted{err: l.opError("accept", net.ErrClosed)}
		case !l.deadline.IsZero() && time.Until(l.deadline) <= 0:
			return accepted{err: l.opError("accept", os.ErrDeadlineExceeded)}
		case l.ready.Len() > 0:
			a := l.ready.Pop()
			if a.c != nil && a.c.tcp == nil {
				l.room++
			} else {
				l.tcpQueued = false
				l.changed.Broadcast()
			}
			return a
		case l.err != nil:
			return accepted{err: l.opError("accept", l.err)}
		}
	}
}

// update changes the guarded fields.
func (l *Listener) update(f func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	f()
	l.changed.Broadcast()
}

// SetDeadline is as in [net.TCPListener].
func (l *Listener) SetDeadline(t time.Time) (err error) {
	if l.plain() {
		return l.tcp.SetDeadline(t)
	}
	l.update(func() {
		if l.timer != nil {
			l.timer.Stop()
		}
		if l.deadline = t; l.closed {
			err = l.opError("set", net.ErrClosed)
		} else if !t.IsZero() {
			l.timer = time.AfterFunc(time.Until(t), func() { l.update(func() {}) })
		}
	})
	return err
}

// Close resets the connections that have not been accepted, as TCP does.
func (l *Listener) Close() error {
	var again bool
	l.update(func() {
		if again, l.closed = l.closed, true; l.timer != nil {
			l.timer.Stop()
		}
	})
	if again {
		return l.opError("close", net.ErrClosed)
	}
	if l.tcp != nil {
		_ = l.tcp.Close()
	}
	for _, other := range l.others {
		other.Close()
	}
	l.running.Wait()

	// Nothing adds to ready any more, and Accept does not look at it.
	var resets sync.WaitGroup
	for l.ready.Len() > 0 {
		if c := l.ready.Pop().c; c != nil {
			_ = c.SetLinger(0)
			resets.Go(func() { _ = c.Close() })
		}
	}
	resets.Wait()
	return nil
}

// An acceptor takes the connections of one transport.
type acceptor struct {
	l         *Listener
	transport Transport
}

func (a *acceptor) Admit() bool {
	a.l.mu.Lock()
	defer a.l.mu.Unlock()
	if a.l.room == 0 {
		return false
	}
	a.l.room--
	return true
}

func (a *acceptor) Established(link *cm.Link) {
	c := newStreamConn(a.l.network, a.transport, link, a.l.settings)
	a.l.update(func() { a.l.ready.Push(accepted{c: c}) })
}

func (a *acceptor) Refused(peer netip.AddrPort, admitted bool, err error) {
	a.l.refused.Add(1)
	record(func() { ledger.refused++ })
	a.warn("sluice: request refused", "remote", peer, "error", err)
	if admitted {
		a.l.update(func() { a.l.room++ })
	}
}

// warn may be called on the goroutine that all connections share, which must
// not wait for a log.
func (a *acceptor) warn(message string, args ...any) {
	if log := a.l.log; log.Enabled(context.Background(), slog.LevelWarn) {
		go log.Warn(message, append(args, "transport", a.transport.String())...)
	}
}

func (a *acceptor) Failed(err error) {
	a.warn("sluice: a listener failed", "error", err)
	if a.l.working.Add(-1) == 0 && a.l.tcp == nil {
		a.l.update(func() { a.l.err = err })
	}
}
