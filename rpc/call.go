package rpc

import (
	"bytes"
	"context"
	"math"
	"sync"
	"time"
)

// A call is one call as its client sees it. Until the answer comes, the read loop
// may claim it and fill in the outcome.
type call struct {
	method  string
	request Message
	plain   [1][]byte // request.Body in the plain form
	buffers bool
	into    segments
	// name is method as bytes. Its capacity is reused when the call is recycled.
	name []byte

	// answered was made for the client numbered owner. No other uses it, since that may be in
	// another bubble of package testing/synctest.
	answered chan struct{}
	owner    uint64
	reply    Reply
	body     []byte
	deferred bool
	err      *Error
	// counted says that the session's woken counts this caller, who must call Done.
	counted bool
}

var calls = sync.Pool{New: func() any { return new(call) }}

func (c *Client) newCall(method string) *call {
	call := calls.Get().(*call)
	if call.owner != c.number {
		call.answered, call.owner = make(chan struct{}, 1), c.number
	}
	call.method, call.name = method, append(call.name[:0], method...)
	return call
}

func (c *call) recycle() {
	*c = call{answered: c.answered, owner: c.owner, name: c.name}
	calls.Put(c)
}

// A slot is a call or a stream as the server counts it, which lasts until the server has
// answered even if the caller has gone.
type slot struct {
	// Both are nil once the reply has come, or the caller has given up.
	call   *call
	stream *Stream

	budget *budget
	cost   int64
	// pulling says that the caller has the answer, and is pulling what goes with it.
	pulling bool
}

// check says why a call cannot be made, or returns nil.
func (s *clientSession) check(ctx context.Context, m *message, size int64) *Error {
	switch {
	case ctx.Err() != nil:
		return interrupted(ctx)
	case m.headerSize() > s.peer.maxHeader:
		return errorf(ResourceExhausted, "the method, metadata and header are %d bytes, and the server's MaxHeaderSize is %d", m.headerSize(), s.peer.maxHeader)
	case size > s.peer.maxBody:
		return errorf(ResourceExhausted, "the request is %d bytes, and the server's MaxBodySize is %d", size, s.peer.maxBody)
	}
	return nil
}

// call makes one call. taken says whether it got as far as the connection.
func (s *clientSession) call(ctx context.Context, c *call) (taken bool, err *Error) {
	c.reply, c.body, c.deferred, c.err = Reply{}, nil, false, nil
	var m message
	m.name, m.header, m.metadata = c.name, c.request.Header, appendMetadata(nil, outgoingMetadata(ctx))
	body := segments(c.request.Body)
	if err := s.check(ctx, &m, body.size()); err != nil {
		return false, err.unsent()
	}
	id, isReader, err := s.admit(ctx, slot{call: c, budget: s.callSlots, cost: costOf(m.headerSize(), body.size())})
	if err != nil {
		return false, err.unsent()
	}

	if deadline, ok := ctx.Deadline(); ok {
		m.word = uint64(max(1, time.Until(deadline)))
	}
	flags, held := s.attach(&m, body)
	if flags&flagDeferred != 0 {
		src := s.openSource(id, body, c.buffers)
		defer s.closeSource(id, src, ctx.Done())
	}
	s.sendCall(flags, id, &m)
	held.recycle()
	if isReader {
		s.readOwnReply(c)
	}
	answered := s.awaitAnswer(ctx, id, c)
	if !answered {
		return true, interrupted(ctx)
	}
	if c.counted {
		c.counted = false
		s.woken.Done()
	}
	if c.deferred {
		return true, s.pullReply(ctx, id, c)
	}
	return true, c.err
}

// costOf is what a call counts against MaxBytesInFlight when it arrives.
func costOf(header int, body int64) int64 {
	if body > chunkSize {
		body = 0
	}
	return int64(header) + body
}

// admit waits for the server's limits, and gives the slot its id. isReader says
// that the caller has taken the reader role.
func (s *clientSession) admit(ctx context.Context, sl slot) (id uint64, isReader bool, err *Error) {
	if err := sl.budget.take(ctx, sl.cost); err != nil {
		return 0, false, err
	}
	ready := s.out.hasRoom(callQueueLimit) || s.out.awaitRoom(callQueueLimit, ctx.Done())
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.err != nil:
		err = s.err
	case s.draining:
		err = errDraining
	case !ready:
		err = interrupted(ctx)
	default:
		s.lastID++
		s.slots[s.lastID] = sl
		if sl.stream != nil {
			sl.stream.id = s.lastID
			s.addStream(sl.stream)
		}
		isReader, s.readerTaken = !s.readerTaken, true
		return s.lastID, isReader, nil
	}
	sl.budget.give(sl.cost)
	return 0, false, err
}

// endFlags returns those of the End that ctx has caused.
func endFlags(ctx context.Context) frameFlags {
	if deadline, ok := ctx.Deadline(); ok && time.Until(deadline) <= 0 {
		return flagExpired
	}
	return 0
}

// awaitAnswer waits for the reply. If ctx ends first, it cancels the call and
// reports false.
func (s *clientSession) awaitAnswer(ctx context.Context, id uint64, c *call) bool {
	done := ctx.Done()
	if done == nil || len(c.answered) > 0 {
		<-c.answered
		return true
	}
	select {
	case <-c.answered:
		return true
	case <-done:
	}
	s.mu.Lock()
	sl := s.slots[id]
	if sl.call == nil { // it is being answered this moment
		s.mu.Unlock()
		<-c.answered
		return true
	}
	defer s.mu.Unlock()
	sl.call = nil
	s.slots[id] = sl
	// Under the lock, so that the server hears of it before the slot's next call.
	s.out.send(kindEnd, endFlags(ctx), id)
	return false
}

func (s *clientSession) replyArrived(f frame) error {
	var m message
	err := m.parse(f, s.cfg.MaxHeaderSize)
	if err != nil {
		return err
	}
	deferred := f.flags&flagDeferred != 0
	s.mu.Lock()
	sl, ok := s.slots[f.id]
	if !ok || sl.pulling {
		s.mu.Unlock()
		return violation("it answered a call that was not open")
	}
	c := sl.call
	if (c != nil || sl.stream != nil) && deferred {
		s.slots[f.id] = slot{budget: sl.budget, cost: sl.cost, pulling: true}
	} else {
		// The session may drain and end now, which must not hide how the stream ended.
		delete(s.streams, f.id)
		s.free(f.id, sl)
	}
	s.mu.Unlock()
	if sl.stream != nil {
		s.woke = true
		sl.stream.replyArrived(statusOf(&m, f.flags), deferred)
	}
	if c == nil {
		return nil
	}
	c.deferred = deferred
	err = s.takeReply(c, f.flags, &m)
	if err != nil {
		c.err = unavailable(err)
	}
	c.counted = true
	s.woken.Add(1)
	c.answered <- struct{}{}
	return err
}

func (s *clientSession) takeReply(c *call, flags frameFlags, m *message) (err error) {
	c.err = statusOf(m, flags)
	if c.err != nil {
		return nil
	}
	c.reply.Size = m.size
	if len(m.header) > 0 {
		c.reply.Header = bytes.Clone(m.header)
	}
	switch {
	case c.buffers && m.size > c.into.size():
		c.err = errorf(ResourceExhausted, "the reply is %d bytes, and the buffers for it hold %d", m.size, c.into.size())
	case !c.buffers && m.size > min(s.cfg.MaxBodySize, math.MaxInt):
		c.err = errorf(ResourceExhausted, "the reply is %d bytes, and the client's MaxBodySize is %d", m.size, s.cfg.MaxBodySize)
	case !c.deferred:
		var intact bool
		if c.buffers {
			intact, err = s.codec.decodeInto(c.into, m.chunk(flags))
			s.stats.receivedByStream.Add(uint64(m.size))
		} else {
			c.body, intact, err = s.copyInline(m, flags)
		}
		if !intact {
			c.err = errChecksum
		}
	}
	return err
}

func (s *clientSession) pullReply(ctx context.Context, id uint64, c *call) (err *Error) {
	size := c.reply.Size
	switch {
	case c.err != nil:
		s.finish(id)
		return c.err
	case c.buffers:
		defer s.finish(id)
		return s.pullRange(ctx, id, size, 0, c.into.slice(0, size))
	}
	c.body, err = detach(ctx, func() ([]byte, *Error) {
		defer s.finish(id)
		return s.pullPlain(ctx, id, size, new(loan))
	})
	return err
}

// finish tells the server that its reply is no longer needed.
func (s *clientSession) finish(id uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if sl, ok := s.slots[id]; ok {
		s.out.send(kindEnd, 0, id)
		s.free(id, sl)
	}
}
