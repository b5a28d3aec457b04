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
	"syscall"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/desk"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/wire"
)

// A Listener is a TCP listener whose connections can join fast paths. It implements
// [net.Listener], and is safe for concurrent use. One that becomes unreachable is closed.
type Listener struct {
	// The listener's goroutines refer to l, and not to this.
	l       *listener
	cleanup runtime.Cleanup
}

type listener struct {
	// refused comes first for alignment.
	refused atomic.Uint64

	// These never change once Listen has returned.
	*settings
	tcp     *net.TCPListener
	addr    net.Addr
	family  setup.Family
	backlog int
	// rebinding is held while keepers are closed or replaced. binding ends at Close, so that
	// this does not wait for a bind.
	rebinding   sync.Mutex
	binding     context.Context
	stopBinding context.CancelFunc

	// mu guards the fields below. changed is broadcast when queue, inKernel or closed do.
	mu      sync.Mutex
	changed sync.Cond
	closed  bool
	// shared says that other processes may serve the TCP port too, and reusesPort that they
	// would do so with sockets of their own.
	shared, reusesPort bool
	// accepts and gaveFile say that Accept and File have been called, and standing that beside
	// waits for the first.
	accepts, standing, gaveFile bool
	accepted                    [RDMA + 1]uint64
	beside, anywhere            binding
	desk                        *desk.Desk
	deskErr                     error

	// conns has the open connections, and names those whose dialer has proved itself.
	conns map[ends]*connection
	names map[wire.ID]*connection
	// expected has the calls that are announced, with the connection that each is about.
	expected map[netip.AddrPort]*connection
	intake
}

func (l *listener) start(ctx context.Context) *Listener {
	public := &Listener{l: l}
	public.cleanup = runtime.AddCleanup(public, func(l *listener) { go l.close() }, l)
	stats := public.Stats()
	for _, f := range stats.Fallbacks {
		l.logMissing(ctx, slog.LevelInfo, l.addr, f)
	}
	l.log.DebugContext(ctx, "sluice: listening", "local", l.addr, "transports", fmt.Sprintf("%v", stats.Transports))
	l.offer(false) // which has the devices asked for their addresses
	l.mu.Lock()
	defer l.mu.Unlock()
	l.scheduleTend()
	return public
}

// ListenerStats describes a listener at one moment.
type ListenerStats struct {
	// Transports are those that it listens on now, and Fallbacks says why not on others.
	Transports []Transport
	Fallbacks  []Fallback
	// Accepted counts the connections that Accept has returned: under TCP until they join a fast
	// path, and then under that.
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
	for _, t := range [...]Transport{SHM, RDMA} {
		switch err := l.lacks(t); {
		case err == nil:
			s.Transports = append(s.Transports, t)
		case errors.Is(err, setup.ErrLoopback), !l.allowed.has(t) && (l.network == "rdma" || l.network == "shm"):
		default:
			s.Fallbacks = append(s.Fallbacks, fallbackFor(t, err))
		}
	}
	if !l.demands() {
		s.Transports = append(s.Transports, TCP)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for t := TCP; t <= RDMA; t++ {
		if n := l.accepted[t]; n > 0 || slices.Contains(s.Transports, t) {
			s.Accepted[t] = n
		}
	}
	if !l.closed {
		s.Waiting = l.waiting()
	}
	return s
}

// Addr returns a [*net.TCPAddr], which the caller must not change.
func (ln *Listener) Addr() net.Addr { return ln.l.addr }

func (l *listener) opError(op string, err error) error {
	return &net.OpError{Op: op, Net: l.network, Addr: l.addr, Err: err}
}

// Accept returns the next connection, a [*Conn]. Its errors are those of package net's: a failure
// of a fast path is counted and logged, and never returned.
func (ln *Listener) Accept() (net.Conn, error) {
	defer runtime.KeepAlive(ln)
	l := ln.l
	c, err := l.next()
	if err != nil {
		return nil, l.opError("accept", err)
	}
	l.log.Debug("sluice: accepted", "local", c.local, "remote", c.remote)
	return c.public(), nil
}

// SetDeadline is as in [net.TCPListener].
func (ln *Listener) SetDeadline(t time.Time) error {
	defer runtime.KeepAlive(ln)
	l := ln.l
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return l.opError("set", net.ErrClosed)
	}
	l.deadline = t
	if !l.borrowed {
		return l.tcp.SetDeadline(t)
	}
	return nil
}

// File returns a copy of the TCP socket, as in [net.TCPListener], for a new process to pass
// to [ListenConfig.Adopt].
//
// If Accept has never been called, the listener leaves all later dials, on every transport, to
// the processes that get the file, until its own first Accept.
func (ln *Listener) File() (*os.File, error) {
	defer runtime.KeepAlive(ln)
	l := ln.l
	f, err := l.tcp.File()
	if err != nil {
		return nil, err
	}
	l.mu.Lock()
	l.shared, l.reusesPort, l.gaveFile = true, false, true
	l.mu.Unlock()
	l.standBy()
	return f, nil
}

// SyscallConn is as in [net.TCPListener].
func (ln *Listener) SyscallConn() (syscall.RawConn, error) { return ln.l.tcp.SyscallConn() }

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
	l.mu.Lock()
	reusesPort := l.reusesPort && l.accepts
	l.mu.Unlock()
	if reusesPort { // the kernel resets what is queued, although another socket could serve it
		l.drain()
	}
	l.mu.Lock()
	again, shared := l.closed, l.shared
	l.closed = true
	l.stopWatching()
	l.changed.Broadcast()
	l.mu.Unlock()
	if again {
		return l.opError("close", net.ErrClosed)
	}
	if shared {
		time.AfterFunc(holdLimit, l.resetWaiting)
	} else {
		l.resetWaiting()
	}
	err := l.tcp.Close()
	l.unbind()
	return err
}
