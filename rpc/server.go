package rpc

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// A Server serves calls on any number of listeners. It is safe for concurrent use.
type Server struct {
	cfg   ServerConfig
	stats counters
	// handlers is replaced and never changed.
	handlers atomic.Pointer[map[string]*handler]
	closing  chan struct{}

	// mu guards the fields below, and the replacing of handlers.
	mu        sync.Mutex
	invalid   error
	closed    bool
	listeners map[*net.Listener]struct{}
	sessions  map[*serverSession]struct{}
}

// NewServer returns a server with no methods. A nil cfg means the defaults.
func NewServer(cfg *ServerConfig) *Server {
	s := &Server{closing: make(chan struct{}), listeners: map[*net.Listener]struct{}{}, sessions: map[*serverSession]struct{}{}}
	s.cfg, s.invalid = completeServerConfig(cfg)
	s.handlers.Store(&map[string]*handler{})
	return s
}

// HandleFunc serves method with f, in place of any earlier handler; a nil f
// removes the method. It may be called while the server runs.
//
// Calls run concurrently. f may keep req, and must not change the slice that it
// returns afterwards. ctx ends with the caller's, with the connection, and when f
// returns. A panic fails that call with [Internal], and is logged.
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
	if handlers[h.method] = h; h.plain == nil && h.buffers == nil {
		delete(handlers, h.method)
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
		var passing interface{ Temporary() bool } // as running out of descriptors is
		temporary := errors.As(err, &passing) && passing.Temporary()
		if pause = min(max(2*pause, 5*time.Millisecond), time.Second); temporary {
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

func (s *Server) adopt(c net.Conn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		go c.Close()
		return
	}
	ss := newServerSession(c, s)
	s.sessions[ss] = struct{}{}
	go ss.start()
}

func (s *Server) forget(ss *serverSession) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.sessions, ss)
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
// for the calls in flight and their replies. If ctx ends first, it returns ctx's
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

// Close closes the listeners and the connections at once. It cancels the contexts
// of the handlers that are running, and does not wait for them.
func (s *Server) Close() error {
	sessions := s.stop()
	for _, ss := range sessions {
		ss.fail(ErrServerClosed)
	}
	for _, ss := range sessions {
		<-ss.closed
	}
	return nil
}

// Stats returns the server's counters.
func (s *Server) Stats() Stats { return s.stats.snapshot() }
