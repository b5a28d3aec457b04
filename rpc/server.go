package rpc

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/coarse"
)

// A Server serves calls on any number of listeners. It is safe for concurrent use.
type Server struct {
	stats counters // first, for the alignment of its 64-bit atomics

	cfg ServerConfig
	// handlers is copied on write, so that calls look up their method without a lock.
	handlers atomic.Pointer[map[string]*handler]
	closing  chan struct{}
	clock    *coarse.Clock
	memory   *memory
	// warnWrapped says once that a wrapper has turned READ off.
	warnWrapped sync.Once

	// mu guards the fields below, and the replacing of handlers.
	mu        sync.Mutex
	invalid   error
	closed    bool
	listeners map[*net.Listener]struct{}
	sessions  map[*serverSession]struct{}
	// excess counts the sessions that are only there to refuse a client beyond MaxConnections.
	excess int
}

// NewServer returns a server with no methods. A nil cfg means the defaults.
func NewServer(cfg *ServerConfig) *Server {
	s := &Server{closing: make(chan struct{}), listeners: map[*net.Listener]struct{}{}, sessions: map[*serverSession]struct{}{}}
	s.cfg, s.invalid = completeServerConfig(cfg)
	s.clock, s.memory = coarse.New(tickPeriod), &memory{limit: s.cfg.MaxMemory, patience: s.cfg.StallTimeout}
	s.handlers.Store(&map[string]*handler{})
	return s
}

// HandleFunc serves method with f, in place of any earlier handler; a nil f
// removes the method. It may be called while the server runs.
//
// Calls run concurrently. f may keep req, and must not change the slice that it
// returns afterwards. ctx ends with the caller's, with the connection, and when f
// returns. A panic fails that call with [Internal], and only the log has its value.
func (s *Server) HandleFunc(method string, f func(ctx context.Context, req []byte) ([]byte, error)) {
	s.handle(&handler{method: method, plain: f})
}

// HandleBuffers is like [Server.HandleFunc] for the buffer form. f sees the
// request's header and size first, and pulls as much of the body as it wants.
func (s *Server) HandleBuffers(method string, f func(ctx context.Context, req *Request) (Response, error)) {
	s.handle(&handler{method: method, buffers: f})
}

func (s *Server) handle(h *handler) {
	s.mu.Lock()
	defer s.mu.Unlock()
	handlers := maps.Clone(*s.handlers.Load())
	if h.plain == nil && h.buffers == nil && h.stream == nil {
		delete(handlers, h.method)
	} else {
		h.debt.Store(firstDebt)
		h.shown = make(chan struct{})
		handlers[h.method] = h
	}
	s.handlers.Store(&handlers)
}

// Serve accepts connections until l fails or the server is closed, when it
// returns [ErrServerClosed]. It closes l.
func (s *Server) Serve(l net.Listener) error {
	defer l.Close()
	s.mu.Lock()
	err := s.invalid
	if s.closed {
		err = ErrServerClosed
	} else if err == nil {
		s.listeners[&l] = struct{}{}
	}
	s.mu.Unlock()
	if err != nil {
		return err
	}
	defer func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		delete(s.listeners, &l)
	}()

	for pause := time.Duration(0); ; {
		c, err := l.Accept()
		if err == nil {
			s.adopt(c)
			pause = 0
			continue
		}
		var transient interface{ Temporary() bool } // such as running out of descriptors
		temporary := errors.As(err, &transient) && transient.Temporary()
		if temporary {
			pause = min(max(2*pause, 5*time.Millisecond), time.Second)
			select {
			case <-time.After(pause):
				continue
			case <-s.closing:
			}
		}
		select {
		case <-s.closing:
			return ErrServerClosed
		default:
			return fmt.Errorf("rpc: %w", err)
		}
	}
}

// maxExcess is how many clients beyond MaxConnections can be told so at once.
const maxExcess = 128

func (s *Server) turnAway(c net.Conn) {
	defer c.Close()
	if s.cfg.Logger != nil {
		s.cfg.Logger.Warn("rpc: connection refused", "remote", c.RemoteAddr(), "error", s.errFull().Message)
	}
}

func (s *Server) errFull() *Error {
	return errorf(Unavailable, "the server has its MaxConnections of %d; try again later, or raise that", s.cfg.MaxConnections)
}

func (s *Server) adopt(c net.Conn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	full := len(s.sessions)-s.excess >= s.cfg.MaxConnections
	if s.closed {
		go c.Close()
		return
	}
	if full && s.excess == maxExcess {
		go s.turnAway(c)
		return
	}
	ss := newServerSession(c, s)
	if full {
		ss.excess = true
		s.excess++
	}
	s.sessions[ss] = struct{}{}
	go ss.start()
}

func (s *Server) forget(ss *serverSession) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.sessions, ss)
	if ss.excess {
		s.excess--
	}
}

// stop closes the listeners, and returns the sessions that are left.
func (s *Server) stop() []*serverSession {
	s.mu.Lock()
	if !s.closed {
		s.closed = true
		close(s.closing)
	}
	listeners, sessions := slices.Collect(maps.Keys(s.listeners)), slices.Collect(maps.Keys(s.sessions))
	s.mu.Unlock()
	for _, l := range listeners {
		_ = (*l).Close() // Serve may have been first
	}
	return sessions
}

// Shutdown stops accepting, tells the clients to make no more calls, and waits
// for the calls in flight, their replies and the open streams; see [Draining]. If ctx ends first, it returns ctx's
// error and leaves the rest running; [Server.Close] ends them.
func (s *Server) Shutdown(ctx context.Context) error {
	sessions := s.stop()
	for _, ss := range sessions {
		ss.drain()
	}
	for _, ss := range sessions {
		select {
		case <-ss.finished:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// closeGrace is how long Close waits for the connections' own Close. One that takes longer is
// waiting for its client, as TLS does to send its last alert, and goes on in the background.
const closeGrace = 100 * time.Millisecond

// Close closes the listeners and the connections without draining them. It cancels
// the contexts of the handlers that are running, and waits neither for them nor for
// any client.
func (s *Server) Close() error {
	sessions := s.stop()
	for _, ss := range sessions {
		ss.fail(ErrServerClosed)
	}
	grace := time.NewTimer(closeGrace)
	defer grace.Stop()
	for _, ss := range sessions {
		select {
		case <-ss.closed:
		case <-grace.C:
			return nil
		}
	}
	return nil
}

// Stats returns the server's counters.
func (s *Server) Stats() Stats {
	stats := s.stats.snapshot()
	stats.Memory = s.memory.inUse()
	s.mu.Lock()
	defer s.mu.Unlock()
	stats.Connections = len(s.sessions) - s.excess
	return stats
}
