package rpc

import (
	"context"
	"time"
)

// Reserve waits until the server has room for n more bytes for the call that a handler's ctx
// belongs to, and holds that room until the handler returns. The reply then takes its place.
//
// No bound depends on it, since a call starts with room for a reply like its method's recent ones. A
// handler whose replies vary widely calls it before it makes a large one, so that the call waits
// while memory is short, rather than fail afterwards. It also serves to count a buffer to pull into.
//
// It fails if ctx ends first, or with [ResourceExhausted] if no room comes free for StallTimeout.
func Reserve(ctx context.Context, n int64) error {
	c, ok := ctx.Value(incomingKey{}).(*callContext)
	if !ok || n < 0 || n > 1<<60 {
		return errorf(InvalidArgument, "Reserve needs a handler's context, and a size of 0 to 2^60 bytes (not %d)", n)
	}
	h := c.holding()
	c.mu.Lock()
	returned := c.returned
	h.reserved = min(h.reserved+n, 1<<60)
	total := h.reserved
	c.mu.Unlock()
	if returned {
		return errorf(FailedPrecondition, "Reserve was called after its handler returned")
	}
	err := h.await(ctx, total)
	if err != nil {
		c.mu.Lock()
		defer c.mu.Unlock()
		h.reserved -= n
	}
	return err.public()
}

// A holding is what a call has of the server's memory. It is one loan for the request and the
// reply, so that neither waits for the other.
type holding struct {
	loan
	// The callContext's mu guards reserved, which includes a large plain request.
	reserved int64
}

func (c *callContext) holding() *holding {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.held == nil {
		c.held = &holding{loan: loan{share: c.s.share}}
	}
	return c.held
}

// need is the room that a call starts with: for a plain request, or a reply like the recent ones.
func (c *serverCall) need() int64 { return max(c.plainSize(), c.handler.lastReply.Load()) }

func (c *serverCall) plainSize() int64 {
	if c.remote == nil || c.handler.plain == nil {
		return 0
	}
	return c.size
}

// tryAdmit reports whether the call has that room, or gets it with no wait.
func (c *serverCall) tryAdmit() bool {
	need := c.need()
	return need == 0 || c.holding().try(need)
}

// Until a method has answered once, the server runs only as many of its calls as it would have
// room for with replies of firstGuess, and at least leastUntried.
const (
	firstGuess   = 8 << 20
	leastUntried = 16
)

// awaitFirstReply gives up early, since the calls that run may be waiting for this one.
func (c *serverCall) awaitFirstReply(ctx context.Context) {
	patience := c.s.cfg.StallTimeout / 8
	if deadline, ok := ctx.Deadline(); ok {
		patience = min(patience, time.Until(deadline)/2)
	}
	c.remote.dropPush()
	select {
	case <-c.handler.shown:
	case <-c.Done():
	case <-time.After(patience):
		c.handler.show()
	}
}

func (c *serverCall) mostUntried() int64 { return max(leastUntried, c.s.share.memory.limit/firstGuess) }

// answeredFirst lets the waiting calls go. If the replies are large, that waits for the calls which
// run with no room, or else the others would take it from them.
func (c *serverCall) answeredFirst() {
	h := c.handler
	if h.lastReply.Load() == 0 || int64(h.answered.Inc()) >= min(int64(h.untried.Load()), c.mostUntried()) {
		h.show()
	}
}

func (h *handler) show() {
	if !h.known.Load() && !h.known.Swap(true) {
		close(h.shown)
	}
}

// admit waits for the room that the call needs.
func (c *serverCall) admit(ctx context.Context) (err *Error) {
	if h := c.handler; !h.known.Load() && int64(h.untried.Inc()) > c.mostUntried() {
		c.awaitFirstReply(ctx)
	}
	if !c.tryAdmit() {
		c.remote.dropPush()
		err = c.holding().await(ctx, c.need())
	}
	if size := c.plainSize(); size > 0 {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.held.reserved = size
	}
	return err
}

var errNoRoomForReply = errorf(ResourceExhausted, "the handler has run, but the server's MaxMemory has no room for its reply; try again later, raise that, or have the handler call Reserve")

// noteReply learns from a reply's body, and returns how much of it counts.
func (c *serverCall) noteReply(size int64) (counted int64) {
	h, counted := c.handler, size
	if h.plain == nil { // as a rule, such a large one is a mapped file
		counted = min(size, max(c.s.share.limit, chunkSize+1))
	}
	if last := h.lastReply.Load(); size > chunkSize {
		// It fades slowly among replies of about its size, and by half among much smaller ones.
		h.lastReply.Store(max(counted, last/2, min(last-last/16, 2*counted)))
	} else if last > 2*chunkSize {
		h.lastReply.Store(last / 2)
	} else if last > 0 {
		h.lastReply.Store(0)
	}
	return counted
}

// freeHeader is the size up to which a header, or an error's text, is part of what any call costs.
const freeHeader = 1 << 10

// countReply reports whether the server may keep a reply until the client has it. queued says that
// the reply is sure of room in the writer.
func (c *serverCall) countReply(body int64, header int, queued bool) bool {
	if header <= freeHeader {
		header = 0
	}
	size := body + int64(header)
	if queued || size == 0 || size <= freeHeader && c.s.out.hasRoom(callQueueLimit) {
		return true
	}
	if body <= chunkSize { // many may find the same room before one has taken it
		if ahead := c.s.promised.Add(size) - size; c.s.out.hasRoom(callQueueLimit - ahead) {
			c.promised += size
			return true
		}
		c.s.promised.Sub(size)
	}
	return c.holding().settle(size)
}
