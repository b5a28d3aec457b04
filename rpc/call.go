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
	// name is method as bytes, and keeps its room.
	name []byte

	answered chan struct{}
	reply    Reply
	body     []byte
	deferred bool
	err      *Error
	// counted says that the caller is among the session's woken.
	counted bool
}

var calls = sync.Pool{New: func() any { return &call{answered: make(chan struct{}, 1)} }}

func newCall(method string) *call {
	c := calls.Get().(*call)
	c.method, c.name = method, append(c.name[:0], method...)
	return c
}

func (c *call) recycle() {
	*c = call{answered: c.answered, name: c.name}
	calls.Put(c)
}

// A slot is a call as the server counts it, which lasts until the server has
// answered even if the caller has gone.
type slot struct {
	call *call // nil once it has been claimed or given up
	cost int64
	// pulling says that the caller has the answer, and is pulling its body.
	pulling bool
}

// call makes one call. taken says whether it got as far as the connection.
func (s *clientSession) call(ctx context.Context, c *call) (taken bool, err *Error) {
	if ctx.Err() != nil {
		return false, interrupted(ctx).unsent()
	}
	c.reply, c.body, c.deferred, c.err = Reply{}, nil, false, nil
	m := message{name: c.name, header: c.request.Header, metadata: appendMetadata(nil, outgoingMetadata(ctx))}
	body := segments(c.request.Body)
	if size := m.headerSize(); size > s.peer.maxHeader {
		return false, errorf(ResourceExhausted, "the method, metadata and header are %d bytes, and the server's MaxHeaderSize is %d", size, s.peer.maxHeader).unsent()
	}
	if size := body.size(); size > s.peer.maxBody {
		return false, errorf(ResourceExhausted, "the request is %d bytes, and the server's MaxBodySize is %d", size, s.peer.maxBody).unsent()
	}
	cost := costOf(m.headerSize(), body.size())
	id, leads, err := s.admit(ctx, c, cost)
	if err != nil {
		return false, err.unsent()
	}

	if deadline, ok := ctx.Deadline(); ok {
		m.word = uint64(max(1, time.Until(deadline)))
	}
	flags, held := s.attach(&m, body)
	if flags&flagDeferred != 0 {
		defer s.closeSource(id, s.openSource(id, body, c.buffers), ctx.Done())
	}
	s.sendCall(flags, id, &m)
	held.recycle()
	if leads {
		s.lead(c)
	}
	if !s.awaitAnswer(ctx, id, c) {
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

// admit waits for the server's limits, and gives the call its slot. leads says
// that the caller now has the reader's role.
func (s *clientSession) admit(ctx context.Context, c *call, cost int64) (id uint64, leads bool, err *Error) {
	admitted := s.budget.tryTake(cost) || s.budget.take(cost, ctx.Done(), s.retired)
	ready := admitted && (s.out.hasRoom(callBacklog) || s.out.awaitRoom(callBacklog, ctx.Done()))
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
		s.slots[s.lastID] = slot{call: c, cost: cost}
		leads, s.reading = !s.reading, true
		return s.lastID, leads, nil
	}
	if admitted {
		s.budget.give(cost)
	}
	return 0, false, err
}

// awaitAnswer reports false if it gave the call up.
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
	var flags frameFlags
	if deadline, ok := ctx.Deadline(); ok && time.Until(deadline) <= 0 {
		flags = flagExpired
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
	s.out.send(kindEnd, flags, id)
	return false
}

func (s *clientSession) replyArrived(f frame) error {
	m, err := parseMessage(f, s.cfg.MaxHeaderSize)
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
	if c != nil && deferred {
		s.slots[f.id] = slot{cost: sl.cost, pulling: true}
	} else {
		s.free(f.id, sl)
	}
	s.mu.Unlock()
	if c == nil {
		return nil
	}
	c.deferred = deferred
	if err = s.takeReply(c, f.flags, &m); err != nil {
		c.err = unavailable(err)
	}
	c.counted = true
	s.woken.Add(1)
	c.answered <- struct{}{}
	return err
}

func (s *clientSession) takeReply(c *call, flags frameFlags, m *message) (err error) {
	if m.word != 0 {
		c.err = &Error{Code: Code(min(m.word, math.MaxUint32)), Message: string(m.name), notSent: flags&flagNotRun != 0}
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
		} else {
			c.body = make([]byte, m.size)
			intact, err = s.codec.decode(c.body, m.chunk(flags))
		}
		if s.stats.receivedByStream.Add(uint64(m.size)); !intact {
			c.err = errChecksum
		}
	}
	return err
}

func (s *clientSession) pullReply(ctx context.Context, id uint64, c *call) *Error {
	size := c.reply.Size
	pullInto := func(dst segments) *Error {
		defer s.finish(id)
		return s.pullRange(ctx, id, size, 0, dst)
	}
	switch {
	case c.err != nil:
		s.finish(id)
		return c.err
	case c.buffers:
		return pullInto(c.into.slice(0, size))
	}
	// A plain call returns at once, and leaves the body to a READ that is in flight.
	body := make([]byte, size)
	if ctx.Done() == nil {
		c.body = body
		return pullInto(segments{body})
	}
	pulled := make(chan *Error, 1)
	go func() { pulled <- pullInto(segments{body}) }()
	select {
	case err := <-pulled:
		c.body = body
		return err
	case <-ctx.Done():
		return interrupted(ctx)
	}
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
