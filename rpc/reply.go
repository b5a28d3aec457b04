package rpc

import (
	"context"
	"strconv"

	"github.com/sluice-rdma/sluice/internal/vector"
)

// finish replies, and waits until the reply's memory is free. hold says that the caller is the read
// loop, and that the reply is small and has room.
func (c *serverCall) finish(err error, flags frameFlags, hold bool) {
	s := c.s
	defer s.running.Done()
	defer c.recycle()
	defer c.release()
	defer func() {
		if c.promised > 0 {
			s.promised.Sub(c.promised)
		}
	}()
	holds := c.end(true)
	c.body = nil
	if c.remote != nil {
		c.remote.dropPush()
		if c.remote.prompt {
			flags |= flagPrompt
		}
	}
	m := message{header: c.response.Header, size: vector.Size(c.response.Body)}
	if holds || m.size > chunkSize || !hold {
		defer c.endHolding()
	}
	switch {
	case c.stream != nil:
		c.finishStream(err, flags)
		return
	case err != nil:
	case len(m.header) > s.peer.maxHeader:
		err = errorf(ResourceExhausted, "the reply's header is %d bytes, and the client's MaxHeaderSize is %d", len(m.header), s.peer.maxHeader)
	case !c.countReply(c.noteReply(m.size), len(m.header), hold):
		err = errNoRoomForReply
	}
	if c.refusal == nil && !c.handler.known.Load() {
		c.answeredFirst()
	}
	if err != nil { // the wait for the client must not keep what nothing counts
		m = c.countedStatus(err, hold)
		c.release()
	}
	if m.size <= chunkSize {
		c.reply(flags, &m, hold)
		return
	}
	src := s.newSource(s.life, c.response.Body, c.handler.buffers != nil)
	defer src.close()
	if c.deferReply(flags|src.open(c.id, true), &m, src.stop) {
		defer s.expect("take a reply", s.sendProgress).stop()
		src.serve()
	}
}

// status returns the reply that stands for err, which may be nil.
func (c *serverCall) status(err error) message {
	if err == nil {
		return message{}
	}
	c.s.stats.errors.Inc()
	return statusMessage(err, c.s.peer.maxHeader)
}

// countedStatus is status for one that may have to wait for the client.
func (c *serverCall) countedStatus(err error, hold bool) message {
	m := c.status(err)
	if !c.countReply(0, m.headerSize(), hold) {
		return statusMessage(errNoRoomForReply, c.s.peer.maxHeader)
	}
	return m
}

// reply sends one that ends the call.
func (c *serverCall) reply(flags frameFlags, m *message, hold bool) {
	s := c.s
	if hold {
		// The read loop takes no further call meanwhile, so the slot can end after the client has its reply.
		c.send(flags, m, len(s.in.buffered()) > 0)
		s.mu.Lock()
		s.release(c)
		s.mu.Unlock()
		return
	}
	// The slot is kept meanwhile, so a client that does not read cannot add calls.
	s.awaitReplyTurn()
	defer s.replyTurn.Unlock()
	s.mu.Lock()
	s.release(c)
	s.mu.Unlock()
	c.send(flags, m, false)
}

func (c *serverCall) send(flags frameFlags, m *message, hold bool) {
	// After a failure, the caller could hear "canceled" just before the connection closes.
	if s := c.s; s.life.Err() == nil && s.sendMessage(kindReply, flags, c.id, m, c.response.Body, hold) != nil {
		s.sendStatus(kindReply, flagFault, c.id, c.status(errFault))
	}
}

// deferReply queues one that leaves the call open until the client's End, which calls onEnd. It
// reports false if the call has ended instead.
func (c *serverCall) deferReply(flags frameFlags, m *message, onEnd context.CancelFunc) bool {
	s := c.s
	s.awaitReplyTurn()
	defer s.replyTurn.Unlock()
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case c.ended:
		s.sendStatus(kindReply, 0, c.id, message{word: uint64(Canceled)})
	case s.sendMessage(kindReply, flags|flagDeferred, c.id, m, nil, c.stream == nil) != nil:
		s.sendStatus(kindReply, flagFault, c.id, c.status(errFault))
	default:
		c.onEnd = onEnd
		return true
	}
	s.release(c)
	return false
}

func (c *serverCall) endHolding() {
	c.mu.Lock()
	h := c.held
	c.mu.Unlock()
	if h != nil {
		h.end()
	}
}

// release lets go of the handler's response. A second call does nothing.
func (c *serverCall) release() {
	release := c.response.Release
	c.response, c.plain[0] = Response{}, nil
	if release == nil {
		return
	}
	defer func() {
		if v := recover(); v != nil {
			c.s.logPanic("the Release of "+strconv.Quote(c.handler.method), v)
		}
	}()
	release()
}
