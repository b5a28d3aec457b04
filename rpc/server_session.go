package rpc

import (
	"bytes"
	"context"
	"math"
	"net"
	"sync"
	"time"

	"go.uber.org/atomic"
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
	// The 64-bit atomics come first, which aligns them on 32-bit systems.

	// inlined counts the calls that have run on the read loop. inline is the number
	// of the one that runs there now, or zero; whoever resets it to zero, the
	// returning handler or Tick, owns the read loop. seen is inlined at the last Tick.
	inline, inlined, seen atomic.Uint64
	// promised is the writer's room that replies have been given, and have yet to take.
	promised atomic.Int64

	session // next, for its own 64-bit atomics
	server  *Server
	// copies is what the copies of streams' messages hold of the server's memory, whose mu guards it.
	copies int64
	// excess says that the connection is beyond MaxConnections.
	excess bool
	// The handshake sets these. values is nil without Authenticate.
	client *Peer
	values context.Context
	// replyTurn is held from finding room in the writer until the reply is queued.
	replyTurn sync.Mutex
	// running counts the read loop and the calls, and finished is closed after them.
	running  sync.WaitGroup
	finished chan struct{}

	// spare is for the next call, and belongs to the goroutine with the reader role.
	spare *serverCall
	// watching says that a Tick is due.
	watching atomic.Bool
	// onLoop is the handler that last ran on the read loop.
	onLoop atomic.Pointer[handler]

	// The session's mu guards these. calls has the streams too, of which there are openStreams.
	calls                   table[*serverCall]
	openStreams             int
	arrivals                arrivals
	handshakeDone, draining bool
	grace                   *time.Timer
}

func newServerSession(c net.Conn, server *Server) *serverSession {
	s := &serverSession{server: server, finished: make(chan struct{})}
	s.share, s.arrivals.memory = &share{memory: server.memory, limit: server.cfg.MaxBytesInFlight, transit: s.progress.Load}, server.memory
	s.tick.Func = s.onTick
	s.init(c, &server.cfg.Config, &server.stats, server.clock, s.cancelCalls)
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

func (s *serverSession) readLoop() {
	read := s.conn.Read
	for {
		var f frame
		ok, err := s.in.next(&f)
		var c *serverCall
		switch {
		case err != nil:
		case !ok:
			s.out.flush()
			s.yieldToWoken()
			s.prepareCall()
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
			kept := s.runInline(c)
			if !kept {
				return
			}
		default:
			s.woke = true
			go c.serve()
		}
	}
}

// runInline runs a call on the read loop. It reports false if Tick has given the
// loop to another goroutine meanwhile.
func (s *serverSession) runInline(c *serverCall) (kept bool) {
	if s.onLoop.Load() != c.handler {
		s.onLoop.Store(c.handler)
	}
	number := s.inlined.Add(1)
	s.inline.Store(number)
	if !s.watching.Load() {
		s.watch()
	}
	// If the handler ends the goroutine, the tick finds the number still there.
	c.run(func() bool {
		kept = s.inline.CompareAndSwap(number, 0)
		return kept
	})
	return kept
}

// watch asks for a Tick, unless one is due.
func (s *serverSession) watch() {
	due := s.watching.Swap(true)
	if !due {
		s.tick.Start(s.clock)
	}
}

// onTick starts a new read loop if one handler has held the old one since the last Tick.
func (s *serverSession) onTick() {
	number := s.inlined.Load()
	previous := s.seen.Swap(number)
	if previous != number {
		s.tick.Start(s.clock)
		return
	}
	s.watching.Store(false)
	stuck := s.inline.CompareAndSwap(number, 0)
	if stuck {
		s.onLoop.Load().took(2 * tickPeriod) // or each further call would stall the loop too
		go s.readLoop()
	} else if s.inlined.Load() != number {
		s.watch() // a call began while watching was still set
	}
}

// prepareCall does what it can for the next call, at best while the client is still busy.
func (s *serverSession) prepareCall() {
	if s.spare == nil {
		s.spare = serverCalls.Get().(*serverCall)
		s.spare.callContext = &callContext{s: s}
	}
}

func (s *serverSession) callArrived(f frame) (*serverCall, error) {
	var m message
	err := m.parse(f, s.cfg.MaxHeaderSize)
	if err != nil {
		return nil, err
	}
	s.prepareCall()
	c := s.spare
	s.spare, c.id, c.handler = nil, f.id, (*s.server.handlers.Load())[string(m.name)]
	c.size, c.cost = m.size, costOf(m.headerSize(), m.size)
	deferred := f.flags&flagDeferred != 0
	c.sizes.request.Store(m.size)
	if f.flags&flagStream != 0 {
		if m.size != 0 || deferred {
			return nil, violation("it opened a stream with a body")
		}
		c.acceptStream()
	}
	c.metadata, err = parseMetadata(m.metadata)
	if err != nil {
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
	case c.stream == nil && c.handler.stream != nil:
		c.refusal = errorf(Unimplemented, "the method %.200q is a stream; use OpenStream", m.name)
	case c.stream != nil && c.handler.stream == nil:
		c.refusal = errorf(Unimplemented, "the method %.200q is not a stream; use Call", m.name)
	case m.size > s.cfg.MaxBodySize || c.handler.plain != nil && m.size > math.MaxInt:
		c.refusal = errorf(ResourceExhausted, "the request is %d bytes, and the server's MaxBodySize is %d", m.size, s.cfg.MaxBodySize)
	case !deferred:
		c.body, c.refusal, err = s.copyInline(&m, f.flags)
		if err != nil {
			return nil, err
		}
	}
	return c, s.open(c, f.flags)
}

func (s *serverSession) open(c *serverCall, flags frameFlags) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	_, reused := s.calls.get(c.id)
	switch cfg := &s.server.cfg; {
	case s.err != nil:
		return s.err
	case reused || c.id&messageSource != 0:
		return violation("it used the id of an open call")
	case c.stream != nil && s.openStreams >= cfg.MaxStreams:
		return violation("it has more streams open than it was allowed")
	case c.stream == nil && s.calls.len-s.openStreams >= cfg.MaxCalls:
		return violation("it has more calls in flight than it was allowed")
	case s.draining:
		c.refusal = errDraining
	case c.refusal == nil && !s.arrivals.take(c.cost):
		c.refusal = errNoMemory
	}
	if c.refusal != nil { // it keeps its slot until it is answered, and nothing else
		c.header, c.body, c.metadata = nil, nil, nil
	} else if flags&flagDeferred != 0 {
		c.remote = s.newRemoteBody(c.id, c.size, flags)
	}
	s.calls.add(c.id, c)
	if c.stream != nil {
		s.openStreams++
		s.addStream(c.stream)
	}
	s.running.Add(1)
	s.stats.calls.Add(1)
	return nil
}

// awaitReplyTurn locks replyTurn and waits for room in the writer, or drops a client
// that has stopped reading. Without turns, any number of replies could find the same room.
func (s *serverSession) awaitReplyTurn() {
	s.replyTurn.Lock()
	if !s.out.hasRoom(callQueueLimit) {
		defer s.expectReading("its replies").stop()
		s.out.awaitRoom(callQueueLimit, nil)
	}
}

// release ends a call's slot. The caller holds mu.
func (s *serverSession) release(c *serverCall) {
	s.calls.remove(c.id)
	if c.stream != nil {
		s.openStreams--
		delete(s.streams, c.id)
	}
	if c.refusal == nil {
		s.arrivals.give(c.cost)
	}
	s.closeIfDrained()
}

func (s *serverSession) endArrived(f frame) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c, _ := s.calls.get(f.id)
	if c == nil || c.ended {
		return // it crossed the reply
	}
	c.ended = true
	// An expired call is left to its own deadline, so that the handler sees DeadlineExceeded rather than
	// Canceled. That is about now, unless the call was held up on its way.
	if f.flags&flagExpired == 0 || c.deadline.IsZero() || time.Until(c.deadline) > s.cfg.StallTimeout/stallSteps {
		c.cancel()
	}
	if c.onEnd != nil {
		c.onEnd()
		s.release(c)
	}
}

func (s *serverSession) drain() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.draining {
		return
	}
	s.draining = true
	if s.handshakeDone {
		s.out.send(kindGoAway, 0, 0)
	}
	s.closeIfDrained()
}

func (s *serverSession) closeIfDrained() {
	if !s.draining || s.calls.len > 0 || s.grace != nil || s.err != nil {
		return
	}
	s.grace = time.AfterFunc(drainGrace, func() {
		defer s.expectReading("its last replies").stop()
		s.out.awaitWritten()
		s.fail(ErrServerClosed)
	})
}

func (s *serverSession) cancelCalls() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for c := range s.calls.values {
		c.cancel()
	}
	if s.grace != nil {
		s.grace.Stop()
	}
	go func() {
		<-s.closed
		s.running.Wait()
		s.mu.Lock()
		s.arrivals.give(s.arrivals.held)
		s.mu.Unlock()
		s.server.forget(s)
		close(s.finished)
	}()
}
