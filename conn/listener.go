package conn

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/tie"
)

// A Listener holds one port on several transports. It implements [net.Listener],
// and is safe for concurrent use. One that becomes unreachable is closed.
type Listener struct {
	// The listener's goroutines refer to l, and not to this.
	l       *listener
	cleanup runtime.Cleanup
}

type listener struct {
	// The 64-bit counters come first for alignment.
	accepted [RDMA + 1]atomic.Uint64
	refused  atomic.Uint64

	*settings
	network string
	addr    net.Addr
	tcp     *net.TCPListener
	// shared says that other processes may serve the TCP port too, and reusesPort that they
	// would do so with sockets of their own.
	shared, reusesPort atomic.Bool
	running            sync.WaitGroup
	// life ends the handshakes that are under way.
	life context.Context
	end  context.CancelFunc
	// rebinding is held while keepers are closed or replaced. open ends at Close, so that
	// this does not wait for a bind.
	rebinding   sync.Mutex
	open        context.Context
	stopBinding context.CancelFunc

	backlog backlog
	// The backlog's lock guards the fields below.
	announced map[uint16][]*announcement // by the dialer's port
	sessions  map[tie.ID]*session
	joining   int
	searches  []chan<- bool
	// failing says that the backlog may hold an error of the TCP listener.
	failing bool
	use     listenerUse
	// fast needs the lock once Listen has returned.
	fast []fastTransport
}

func newListener(network string, s *settings, size int) *listener {
	l := &listener{settings: s, network: network, announced: map[uint16][]*announcement{}, sessions: map[tie.ID]*session{}}
	l.life, l.end = context.WithCancel(context.Background())
	l.open, l.stopBinding = context.WithCancel(l.life)
	l.backlog.room, l.backlog.size, l.backlog.changed.L = size, size, &l.backlog.mu
	return l
}

// A fastTransport is RDMA or SHM on a listener. Without a keeper, off says why.
type fastTransport struct {
	transport Transport
	keeper    *setup.Keeper
	off       Fallback
	// released says that the keeper is closed for a standby.
	released bool
}

// fallback says why the listener is not on the transport now, if it is not.
func (f fastTransport) fallback() (_ Fallback, missing bool) {
	if f.keeper == nil {
		return f.off, true
	}
	if f.released {
		return Fallback{f.transport, Disabled, "File was called before Accept, so the listener leaves it to other processes until its first Accept"}, true
	}
	if err := f.keeper.Err(); err != nil {
		return fallbackFor(f.transport, err), true
	}
	return Fallback{}, false
}

// plain reports whether the listener has only a TCP socket, and can never gain more.
func (l *listener) plain() bool {
	return !l.upgrades && !slices.ContainsFunc(l.fastTransports(), func(f fastTransport) bool { return f.keeper != nil })
}

func (l *listener) logMissing(ctx context.Context, level slog.Level, addr net.Addr, f Fallback) {
	l.log.Log(ctx, level, "sluice: not listening on a transport", "local", addr, "transport", f.Transport.String(), "reason", string(f.Reason), "detail", f.Detail)
}

func (l *listener) logChange(t Transport, addr netip.AddrPort, err error) {
	local := net.TCPAddrFromAddrPort(addr)
	if err != nil {
		l.logMissing(context.Background(), slog.LevelWarn, local, fallbackFor(t, err))
		return
	}
	l.log.Info("sluice: now listening on a transport", "local", local, "transport", t.String())
}

func (l *listener) start(ctx context.Context) *Listener {
	public := &Listener{l: l}
	public.cleanup = runtime.AddCleanup(public, func(l *listener) { go l.close() }, l)
	stats := public.Stats()
	for _, f := range stats.Fallbacks {
		l.logMissing(ctx, slog.LevelInfo, l.addr, f)
	}
	l.log.DebugContext(ctx, "sluice: listening", "local", l.addr, "transports", fmt.Sprintf("%v", stats.Transports))
	if l.tcp != nil && !l.plain() {
		l.running.Go(l.acceptSockets)
	}
	return public
}

// ListenerStats describes a listener at one moment.
type ListenerStats struct {
	// Transports are those that it listens on now, and Fallbacks says why not on others.
	Transports []Transport
	Fallbacks  []Fallback
	// Accepted counts the connections that Accept has returned.
	Accepted map[Transport]uint64
	// Waiting is how much of [ListenConfig.Backlog] is in use, and Refused counts the
	// handshakes that came to nothing.
	Waiting int
	Refused uint64
}

// Stats returns the listener's transports and counters.
func (ln *Listener) Stats() ListenerStats {
	l := ln.l
	s := ListenerStats{Accepted: map[Transport]uint64{}, Refused: l.refused.Load()}
	for _, fast := range l.fastTransports() {
		if f, missing := fast.fallback(); missing {
			s.Fallbacks = append(s.Fallbacks, f)
		} else {
			s.Transports = append(s.Transports, fast.transport)
		}
	}
	if l.tcp != nil && l.allowed.has(TCP) {
		s.Transports = append(s.Transports, TCP)
	}
	for t := TCP; t <= RDMA; t++ {
		if n := l.accepted[t].Load(); n > 0 || slices.Contains(s.Transports, t) {
			s.Accepted[t] = n
		}
	}
	b := &l.backlog
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.state == listening {
		s.Waiting = b.size - b.room
	}
	return s
}

// Addr returns a [*net.TCPAddr], which the caller must not change.
func (ln *Listener) Addr() net.Addr { return ln.l.addr }

func (l *listener) opError(op string, err error) error {
	return &net.OpError{Op: op, Net: l.network, Addr: l.addr, Err: err}
}

// Accept returns the next connection, a [*Conn], in the order of the dials. One whose
// handshake takes over half a second is passed by later ones. The failure of a single
// connection is counted and logged, and never returned. Nor is the loss of a device: Accept
// waits on while the listener binds again.
func (ln *Listener) Accept() (net.Conn, error) {
	defer runtime.KeepAlive(ln)
	l := ln.l
	c, err := l.next()
	if err != nil {
		return nil, err
	}
	l.accepted[c.transport].Inc()
	l.log.Debug("sluice: accepted", "local", c.local, "remote", c.remote, "transport", c.transport.String())
	return c, nil
}

func (l *listener) next() (*Conn, error) {
	if l.plain() {
		tcp, err := l.tcp.AcceptTCP()
		if err != nil {
			return nil, err
		}
		return l.plainConn(tcp), nil
	}
	l.noteAccept()
	p, err := l.backlog.next()
	if err != nil {
		return nil, l.opError("accept", err)
	}
	return p.c, p.err
}

// SetDeadline is as in [net.TCPListener].
func (ln *Listener) SetDeadline(t time.Time) (err error) {
	defer runtime.KeepAlive(ln)
	l := ln.l
	if l.plain() {
		return l.tcp.SetDeadline(t)
	}
	l.backlog.update(func() {
		l.backlog.deadline = t
		if l.backlog.state != listening {
			err = l.opError("set", net.ErrClosed)
		}
	})
	return err
}

// File returns a copy of the TCP socket, as in [net.TCPListener], for a new process to pass
// to [ListenConfig.Adopt].
//
// If Accept has never been called, the listener leaves all later dials, on every transport, to
// the processes that get the file, until its own first Accept.
func (ln *Listener) File() (*os.File, error) {
	defer runtime.KeepAlive(ln)
	l := ln.l
	if l.tcp == nil {
		return nil, l.opError("file", fmt.Errorf("%w: the listener has no TCP socket; listen on the network \"tcp\" or \"sluice\"", errors.ErrUnsupported))
	}
	l.shared.Store(true)
	l.reusesPort.Store(false)
	f, err := l.tcp.File()
	if err == nil {
		l.standBy()
	}
	return f, err
}

// Close frees the port, and resets the connections that have not been accepted, as TCP does.
//
// After [ListenConfig.Adopt] or [Listener.File], or with SO_REUSEPORT, another process may
// go on serving the port, and cannot get the connections that wait here. So Accept still
// returns those, for two seconds at most: call it until it fails.
func (ln *Listener) Close() error {
	ln.cleanup.Stop()
	return ln.l.close()
}

func (l *listener) close() error {
	b := &l.backlog
	again, next := false, closed
	if l.shared.Load() {
		next = draining
	}
	b.update(func() {
		again = b.state != listening
		if !again {
			b.state = next
			b.arriving++ // for what is being accepted just now
		}
	})
	if again {
		return l.opError("close", net.ErrClosed)
	}
	if l.tcp != nil {
		l.closeSocket()
	}
	l.closeFast()
	b.update(func() { b.arriving-- })
	if next == draining {
		time.AfterFunc(holdLimit, l.finish)
	} else {
		l.finish()
	}
	return nil
}

// finish closes the backlog first, or Accept could get a socket whose tie has been cut short.
func (l *listener) finish() {
	l.backlog.close()
	l.end()
}
