package rpc

import (
	"bytes"
	"cmp"
	"container/list"
	"context"
	"math"
	"sync"
	"time"

	"github.com/sluice-rdma/sluice/internal/vector"
)

// A call is one call as its client sees it. Until the answer comes, the read loop
// may claim it and fill in the outcome.
type call struct {
	method  string
	request Message
	plain   [1][]byte // request.Body in the plain form
	buffers bool
	into    [][]byte
	// source is the request if that is large.
	source *source
	// name is method as bytes. Its capacity is reused when the call is recycled.
	name []byte

	// answered was made for the client numbered owner. No other uses it, since that may be in
	// another bubble of package testing/synctest.
	answered chan struct{}
	owner    uint64
	reply    Reply
	body     []byte
	// remote is the reply if that is large.
	remote *remoteBody
	err    *Error
	// counted says that the session's woken counts this caller, who must call Done.
	counted bool
	// readByCaller says that the caller has read the answer itself, so that answered gets nothing.
	readByCaller bool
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

	places *places
	// pulling says that the caller has the answer, and is pulling what goes with it.
	pulling bool
}

// places keeps a client within the server's MaxCalls or MaxStreams. The session's mu guards it.
type places struct {
	setting string
	free    int
	waiting list.List // of *claim
	// turns counts the places that have gone to a claim.
	turns uint64
}

func (p *places) give() {
	if p.waiting.Len() == 0 {
		p.free++
		return
	}
	p.turns++
	oldest(&p.waiting).decide(&p.waiting, nil)
}

// awaitPlace needs mu, and drops it while it waits.
func (s *clientSession) awaitPlace(ctx context.Context, p *places) *Error {
	c, patience, forCall := newClaim(&p.waiting), s.cfg.StallTimeout, p == &s.callPlaces
	s.mu.Unlock()
	defer s.mu.Lock()
	// A caller may wait until its deadline, unless it is a handler, which may be holding the place itself.
	if deadline, ok := ctx.Deadline(); ok && forCall && ctx.Value(incomingKey{}) == nil {
		patience = max(patience, time.Until(deadline.Add(patience)))
	}
	activity := func() uint64 {
		s.mu.Lock()
		defer s.mu.Unlock()
		if forCall {
			return p.turns + s.progress.Load()
		}
		return p.turns
	}
	return c.await(ctx, p.setting, patience, activity, func(err *Error) {
		s.mu.Lock()
		defer s.mu.Unlock()
		c.decide(&p.waiting, err)
	})
}

// check says why a call cannot be made, or returns nil.
func (s *clientSession) check(ctx context.Context, m *message) *Error {
	switch {
	case ctx.Err() != nil:
		return interrupted(ctx)
	case m.headerSize() > s.peer.maxHeader:
		return errorf(ResourceExhausted, "the method, metadata and header are %d bytes, and the server's MaxHeaderSize is %d", m.headerSize(), s.peer.maxHeader)
	case m.size > s.peer.maxBody:
		return errorf(ResourceExhausted, "the request is %d bytes, and the server's MaxBodySize is %d", m.size, s.peer.maxBody)
	}
	return nil
}

// call makes one call. taken says whether it got as far as the connection.
func (s *clientSession) call(ctx context.Context, c *call) (taken bool, err *Error) {
	c.reply, c.body, c.source, c.remote, c.err, c.readByCaller = Reply{}, nil, nil, nil, nil, false
	var m message
	m.name, m.header, m.metadata = c.name, c.request.Header, appendMetadata(nil, outgoingMetadata(ctx))
	m.size = vector.Size(c.request.Body)
	if err := s.check(ctx, &m); err != nil {
		return false, err.unsent()
	}
	if m.size > chunkSize {
		c.source = s.newSource(ctx, c.request.Body, c.buffers)
		defer c.source.close()
	}
	id, isReader, err := s.admit(ctx, slot{call: c, places: &s.callPlaces})
	if err != nil {
		return false, err.unsent()
	}
	if deadline, ok := ctx.Deadline(); ok {
		m.word = uint64(max(1, time.Until(deadline)))
	}
	fault := s.sendCall(id, c, &m)
	if isReader && c.source == nil && fault == nil {
		s.readOwnReply(c)
	} else if isReader {
		go s.readLoopFunc()
	}
	if fault != nil {
		s.withdraw(id, c)
		return true, errFault.unsent()
	}
	if c.source != nil {
		c.source.serve()
	}
	answered := c.readByCaller || s.awaitAnswer(ctx, id, c)
	if !answered {
		return true, interrupted(ctx)
	}
	if c.source != nil && c.source.faulted {
		c.err = errFault
	}
	if c.remote != nil {
		return true, s.fetchReply(ctx, id, c)
	}
	return true, c.err
}

// withdraw undoes admit for a call that was not sent.
func (s *clientSession) withdraw(id uint64, c *call) {
	s.mu.Lock()
	sl, _ := s.slots.get(id)
	if sl.call != nil {
		s.free(id, sl)
	}
	s.mu.Unlock()
	if sl.call == nil {
		s.awaitAnswer(context.Background(), id, c) // the session has failed, or its peer has guessed the id
		c.remote.dropPush()
	}
}

// costOf is what a call or a message counts when it arrives.
func costOf(header int, body int64) int64 {
	if body > chunkSize {
		body = 0
	}
	return int64(header) + body
}

// admit waits for the server's limits, and gives the slot its id. isReader says
// that the caller has taken the reader role.
func (s *clientSession) admit(ctx context.Context, sl slot) (id uint64, isReader bool, err *Error) {
	ready := s.out.hasRoom(callQueueLimit) || s.out.awaitRoom(callQueueLimit, ctx.Done())
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.err != nil || s.retired != nil:
	case !ready:
		err = interrupted(ctx)
	case sl.places.free > 0:
		sl.places.free--
	default:
		err = s.awaitPlace(ctx, sl.places)
	}
	err = cmp.Or(err, s.err, s.retired)
	if err != nil {
		return 0, false, err
	}
	s.lastID++
	s.slots.add(s.lastID, sl)
	if sl.stream != nil {
		sl.stream.id = s.lastID
		s.addStream(sl.stream)
	}
	isReader, s.readerTaken = !s.readerTaken, true
	return s.lastID, isReader, nil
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
	if done := ctx.Done(); done == nil || len(c.answered) > 0 {
		<-c.answered
	} else {
		select {
		case <-c.answered:
		case <-done:
			if s.abandon(ctx, id) {
				return false
			}
			<-c.answered
		}
	}
	if c.counted {
		c.counted = false
		s.woken.Done()
	}
	return true
}

// abandon reports false if the call is being answered this moment.
func (s *clientSession) abandon(ctx context.Context, id uint64) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	sl, _ := s.slots.get(id)
	if sl.call == nil {
		return false
	}
	sl.call = nil
	s.slots.replace(id, sl)
	// Under the lock, so that the server hears of it before the slot's next call.
	s.out.send(kindEnd, endFlags(ctx), id)
	return true
}

func (s *clientSession) replyArrived(f frame, own *call) error {
	var m message
	err := m.parse(f, s.cfg.MaxHeaderSize)
	if err != nil {
		return err
	}
	deferred := f.flags&flagDeferred != 0
	s.mu.Lock()
	sl, ok := s.slots.get(f.id)
	if !ok || sl.pulling {
		s.mu.Unlock()
		return violation("it answered a call that was not open")
	}
	c := sl.call
	if c != nil && c.source != nil {
		c.source.stop()
		s.pushes[c.method] = f.flags&flagPrompt != 0
	}
	if c != nil && deferred {
		c.remote = s.newRemoteBody(f.id, m.size, f.flags)
	}
	if (c != nil || sl.stream != nil) && deferred {
		s.slots.replace(f.id, slot{places: sl.places, pulling: true})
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
	err = s.takeReply(c, f.flags, &m)
	if err != nil {
		c.err = unavailable(err)
	}
	if c == own {
		c.readByCaller = true
		return err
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
	case c.buffers && m.size > vector.Size(c.into):
		c.err = errorf(ResourceExhausted, "the reply is %d bytes, and the buffers for it hold %d", m.size, vector.Size(c.into))
	case !c.buffers && m.size > min(s.cfg.MaxBodySize, math.MaxInt):
		c.err = errorf(ResourceExhausted, "the reply is %d bytes, and the client's MaxBodySize is %d", m.size, s.cfg.MaxBodySize)
	case c.remote != nil:
	case c.buffers:
		c.err, err = s.codec.decodeInto(c.into, m.chunk(flags))
		s.stats.receivedByStream.Add(uint64(m.size))
	default:
		c.body, c.err, err = s.copyInline(m, flags)
	}
	return err
}

func (s *clientSession) fetchReply(ctx context.Context, id uint64, c *call) (err *Error) {
	defer s.finish(id)
	defer c.remote.dropPush()
	switch {
	case c.err != nil:
		return c.err
	case c.buffers:
		return c.remote.fetch(ctx, 0, c.into, c.reply.Size)
	}
	c.body, err = c.remote.fetchAll(ctx)
	return err
}

// finish tells the server that its reply is no longer needed.
func (s *clientSession) finish(id uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if sl, ok := s.slots.get(id); ok {
		s.out.send(kindEnd, 0, id)
		s.free(id, sl)
	}
}
