package rpc

import (
	"bytes"
	"cmp"
	"math"
	"net"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

// drainGrace is how long a drained connection waits for its client to close it.
// A call may be on its way, and closing over unread input would reset the
// connection, and could lose the last replies.
const drainGrace = time.Second

// A serverSession is a server's end of one connection.
//
// A handler that has always been quick runs on the read loop itself, which saves
// a goroutine for each call. If one does not return within two ticks, another
// goroutine takes over the loop.
type serverSession struct {
	session
	server *Server
	// These bound the large plain requests, and the replies that wait to be pulled.
	requests, replies budget
	replyTurn         sync.Mutex
	// running counts the read loop and the calls, and finished is closed after them.
	running  sync.WaitGroup
	finished chan struct{}

	// inline numbers the handler that runs on the read loop, or is zero.
	inline   atomic.Uint64
	inlined  atomic.Uint64
	watching atomic.Bool
	seen     atomic.Uint64 // inlined at the last tick
	// onLoop is the handler that last ran on the read loop.
	onLoop atomic.Pointer[handler]

	// The session's mu guards these.
	calls             map[uint64]*serverCall
	cost              int64
	greeted, draining bool
	grace             *time.Timer
}

func newServerSession(c net.Conn, server *Server) *serverSession {
	s := &serverSession{server: server, calls: map[uint64]*serverCall{}, finished: make(chan struct{})}
	for _, b := range []*budget{&s.requests, &s.replies} {
		b.maxCalls, b.maxBytes = math.MaxInt, server.cfg.MaxBytesInFlight
	}
	s.init(c, &server.cfg.Config, &server.stats, s.cancelCalls)
	s.running.Add(1)
	return s
}

func (s *serverSession) start() {
	if err := s.handshake(); err != nil {
		s.fail(err)
		s.running.Done()
		return
	}
	s.readLoop()
}

func (s *serverSession) handshake() error {
	defer s.boundHandshake().Stop()
	cfg := &s.server.cfg
	own, readOff := s.offer()
	own.maxCalls, own.maxBytes = cfg.MaxCalls, cfg.MaxBytesInFlight
	if !cfg.DisableCompression {
		own.features |= featureSnappy | featureZstd
	}
	readErr := s.readPreface()
	// Even a peer that cannot be served learns what it has reached.
	if _, err := s.conn.Write(own.encode()); err != nil || readErr != nil {
		return cmp.Or(readErr, err)
	}
	s.agree(own, readOff)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.greeted = true; s.draining {
		s.out.send(kindGoAway, 0, 0)
	}
	return nil
}

func (s *serverSession) readLoop() {
	spawned := false
	for read := s.conn.Read; ; {
		f, ok, err := s.in.next()
		var c *serverCall
		switch {
		case err != nil:
		case !ok:
			s.out.flush()
			if spawned && s.stream != nil && s.stream.Brisk() {
				runtime.Gosched() // the handlers come before the spin
			}
			spawned = false
			_, err = s.in.fill(read)
		case f.kind == kindCall:
			c, err = s.callArrived(f)
		case f.kind == kindEnd:
			s.endArrived(f)
		default:
			err = s.handleTransfer(f)
		}
		switch {
		case err != nil:
			s.readFailed(err)
			s.running.Done()
			return
		case c == nil:
		case c.mayRunInline():
			if !s.runInline(c) {
				return
			}
		default:
			spawned = true
			go c.serve()
		}
	}
}

// runInline reports whether the caller still has the read loop afterwards.
func (s *serverSession) runInline(c *serverCall) (kept bool) {
	if s.onLoop.Load() != c.handler {
		s.onLoop.Store(c.handler)
	}
	number := s.inlined.Add(1)
	s.inline.Store(number)
	if !s.watching.Load() && !s.watching.Swap(true) {
		watchClock.Next(s)
	}
	// If the handler ends the goroutine, the tick finds the number still there.
	c.run(func() bool {
		kept = s.inline.CompareAndSwap(number, 0)
		return kept
	})
	return kept
}

// Tick takes the read loop from a handler that is not as quick as it was.
func (s *serverSession) Tick() {
	number := s.inlined.Load()
	if s.seen.Swap(number) != number {
		watchClock.Next(s)
		return
	}
	s.watching.Store(false)
	if s.inline.CompareAndSwap(number, 0) {
		s.onLoop.Load().streak.Store(0) // or each further call would stall the loop too
		go s.readLoop()
	} else if s.inlined.Load() != number && !s.watching.Swap(true) {
		watchClock.Next(s)
	}
}

func (s *serverSession) callArrived(f frame) (*serverCall, error) {
	m, err := parseMessage(f, s.cfg.MaxHeaderSize)
	if err != nil {
		return nil, err
	}
	c := &serverCall{s: s, id: f.id, handler: (*s.server.handlers.Load())[string(m.name)], deferred: f.flags&flagDeferred != 0}
	c.conn, c.size, c.cost = s.conn, m.size, costOf(m.headerSize(), m.size)
	if c.metadata, err = parseMetadata(m.metadata); err != nil {
		return nil, err
	}
	if m.word != 0 {
		c.deadline = time.Now().Add(time.Duration(min(m.word, math.MaxInt64)))
	}
	if len(m.header) > 0 {
		c.header = bytes.Clone(m.header)
	}
	switch {
	case c.handler == nil:
		c.refusal = errorf(Unimplemented, "the server has no method %.200q", m.name)
	case m.size > s.cfg.MaxBodySize || c.handler.plain != nil && m.size > math.MaxInt:
		c.refusal = errorf(ResourceExhausted, "the request is %d bytes, and the server's MaxBodySize is %d", m.size, s.cfg.MaxBodySize)
	case !c.deferred:
		c.body = make([]byte, m.size)
		intact, err := s.codec.decode(c.body, m.chunk(f.flags))
		if err != nil {
			return nil, err
		}
		if s.stats.receivedByStream.Add(uint64(m.size)); !intact {
			c.refusal = errChecksum
		}
	}
	return c, s.open(c)
}

func (s *serverSession) open(c *serverCall) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch cfg := &s.server.cfg; {
	case s.err != nil:
		return s.err
	case s.calls[c.id] != nil:
		return violation("it used the id of an open call")
	case len(s.calls) >= cfg.MaxCalls, s.cost > 0 && s.cost+c.cost > cfg.MaxBytesInFlight:
		return violation("it has more calls or bytes in flight than it was allowed")
	case s.draining:
		c.refusal = errDraining
	}
	s.calls[c.id] = c
	s.cost += c.cost
	s.running.Add(1)
	s.stats.calls.Add(1)
	return nil
}

// awaitReplyTurn locks replyTurn and waits for room in the writer, or drops a client
// that has stopped reading. Without turns, any number of replies could find the same room.
func (s *serverSession) awaitReplyTurn() {
	s.replyTurn.Lock()
	if !s.out.hasRoom(callBacklog) {
		defer s.watchProgress(&s.out.writes, "read its replies")()
		s.out.awaitRoom(callBacklog, nil)
	}
}

// release ends a call's slot. The caller holds mu.
func (s *serverSession) release(c *serverCall) {
	delete(s.calls, c.id)
	s.cost -= c.cost
	s.closeIfDrained()
}

func (s *serverSession) endArrived(f frame) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.calls[f.id]
	if c == nil || c.ended {
		return // it crossed the reply
	}
	c.ended = true
	// The deadline here is later by the call's time on the way. Leaving the end to
	// it gives the handler the right reason.
	if f.flags&flagExpired == 0 || c.deadline.IsZero() {
		c.cancel()
	}
	if c.pulled != nil {
		close(c.pulled)
		s.release(c)
	}
}

func (s *serverSession) drain() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.draining {
		return
	}
	if s.draining = true; s.greeted {
		s.out.send(kindGoAway, 0, 0)
	}
	s.closeIfDrained()
}

func (s *serverSession) closeIfDrained() {
	if !s.draining || len(s.calls) > 0 || s.grace != nil || s.err != nil {
		return
	}
	s.grace = time.AfterFunc(drainGrace, func() {
		defer s.watchProgress(&s.out.writes, "read its last replies")()
		s.out.awaitWritten()
		s.fail(ErrServerClosed)
	})
}

func (s *serverSession) cancelCalls() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range s.calls {
		c.cancel()
	}
	if s.grace != nil {
		s.grace.Stop()
	}
	go func() {
		<-s.closed
		s.running.Wait()
		s.server.forget(s)
		close(s.finished)
	}()
}
