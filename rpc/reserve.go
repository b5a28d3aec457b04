package rpc

import "context"

// Reserve waits until the server has room for n more bytes of the reply to the call that a
// handler's ctx belongs to, and holds that room until the client has taken the reply. A handler
// calls it before it makes a large reply, which otherwise counts only once it exists.
//
// It fails if ctx ends first, or with [ResourceExhausted] if no room comes free for StallTimeout.
func Reserve(ctx context.Context, n int64) error {
	c, ok := ctx.Value(incomingKey{}).(*callContext)
	if !ok || n < 0 || n > 1<<60 {
		return errorf(InvalidArgument, "Reserve needs a handler's context, and a size of 0 to 2^60 bytes (not %d)", n)
	}
	return c.reserve(ctx, n).public()
}

// A holding is what a call has of the server's memory. The session's mu guards replies.
type holding struct {
	// loan is for the request and the reply together, so that neither waits for the other.
	loan loan
	// replies lists what has been taken from the session's budget of that name.
	replies []int64
}

var errLateReserve = errorf(FailedPrecondition, "Reserve was called after its handler returned")

func (c *callContext) reserve(ctx context.Context, n int64) *Error {
	s := c.s
	s.mu.Lock()
	if c.replied {
		s.mu.Unlock()
		return errLateReserve
	}
	h := c.hold()
	again := len(h.replies) > 0
	s.mu.Unlock()

	// In these cases, those who hold the connection's room may be waiting for this call.
	if again || h.loan.isOutside() {
		s.replies.force(n)
	} else if err := s.replies.take(ctx, n); err != nil {
		return err
	}
	err := h.loan.grow(ctx, n)
	s.mu.Lock()
	defer s.mu.Unlock()
	if err == nil && c.replied {
		err = errLateReserve
	}
	if err != nil {
		s.replies.give(n)
		return err
	}
	h.replies = append(h.replies, n)
	return nil
}

// hold needs the session's mu.
func (c *callContext) hold() *holding {
	if c.held == nil {
		c.held = &holding{loan: loan{tenant: c.s.bodies}}
	}
	return c.held
}

// countReply counts the part of a reply that was not reserved. The caller holds the session's mu.
func (c *callContext) countReply(size int64) {
	h := c.hold()
	for _, n := range h.replies {
		size -= n
	}
	if size > 0 {
		h.replies = append(h.replies, size)
		c.s.replies.force(size)
		h.loan.force(size)
	}
}

// endHolding follows the reply. Nothing adds to the holding by then.
func (c *callContext) endHolding() {
	for _, n := range c.held.replies {
		c.s.replies.give(n)
	}
	c.held.loan.end()
}
