package rpc

import (
	"container/list"
	"context"
	"sync"
	"time"

	"go.uber.org/atomic"
)

// A budget admits calls in order, up to a number of calls and of bytes. A call
// larger than all the bytes is admitted when it would be alone.
type budget struct {
	// progress counts what has been given back while claims waited. It is first for alignment.
	progress atomic.Uint64

	// setting names the limit, for errors.
	setting  string
	patience time.Duration
	// transit changes while the bodies of those who hold the room move.
	transit func() uint64
	// keepsDeadline lets a caller with a deadline wait that long, unless it is a handler,
	// which may be holding the room itself.
	keepsDeadline bool

	// mu guards the fields below.
	mu              sync.Mutex
	calls, maxCalls int
	bytes, maxBytes int64
	waiting         list.List // of *claim
	// closed, if set, ends every wait.
	closed *Error
}

// A claim is one wait for room.
type claim struct {
	bytes int64
	loan  *loan // only in a tenant's queue
	// element is nil once the claim has left its queue. err is then set, and decided closed.
	element *list.Element
	err     *Error
	decided chan struct{}
}

func newClaim(queue *list.List, bytes int64) *claim {
	c := &claim{bytes: bytes, decided: make(chan struct{})}
	c.element = queue.PushBack(c)
	return c
}

// decide needs the lock of the queue. The first decision stands.
func (c *claim) decide(queue *list.List, err *Error) {
	if c.element != nil {
		queue.Remove(c.element)
		c.element, c.err = nil, err
		close(c.decided)
	}
}

// await returns the decision. It has refuse make one if ctx ends, or if activity has not changed
// for the whole of patience. That ends the wait of calls for room that only they could free.
func (c *claim) await(ctx context.Context, setting string, patience time.Duration, activity func() uint64, refuse func(*Error)) *Error {
	defer watchStall(patience, activity, func() {
		refuse(errorf(ResourceExhausted, "no room has come free under %s for %v; the calls that hold it are slow, or wait for calls like this one, so raise that limit or StallTimeout", setting, patience))
	}).stop()
	select {
	case <-c.decided:
	case <-ctx.Done():
		err := interrupted(ctx)
		err.Message += " while it waited for room under " + setting
		refuse(err)
	}
	return c.err
}

func newBudget(setting string, calls int, bytes int64, patience time.Duration, transit func() uint64) *budget {
	return &budget{setting: setting, maxCalls: calls, maxBytes: bytes, patience: patience, transit: transit}
}

func (b *budget) activity() uint64 { return b.progress.Load() + b.transit() }

// set gives a budget the limits that the handshake has brought.
func (b *budget) set(calls int, bytes int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.maxCalls, b.maxBytes = calls, bytes
}

func (b *budget) fits(bytes int64) bool {
	return b.calls < b.maxCalls && (b.bytes == 0 || bytes <= b.maxBytes-b.bytes)
}

// take waits for room.
func (b *budget) take(ctx context.Context, bytes int64) *Error {
	b.mu.Lock()
	if b.closed != nil || b.waiting.Len() == 0 && b.fits(bytes) {
		err := b.closed
		if err == nil {
			b.calls, b.bytes = b.calls+1, b.bytes+bytes
		}
		b.mu.Unlock()
		return err
	}
	c := newClaim(&b.waiting, bytes)
	b.mu.Unlock()
	patience := b.patience
	if deadline, ok := ctx.Deadline(); ok && b.keepsDeadline && ctx.Value(incomingKey{}) == nil {
		patience = max(patience, time.Until(deadline.Add(patience)))
	}
	return c.await(ctx, b.setting, patience, b.activity, func(err *Error) {
		b.mu.Lock()
		defer b.mu.Unlock()
		c.decide(&b.waiting, err)
		b.admit()
	})
}

// close fails those who wait, and those who come later.
func (b *budget) close(err *Error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.closed = err
	for b.waiting.Len() > 0 {
		b.waiting.Front().Value.(*claim).decide(&b.waiting, err)
	}
}

// overdrawn reports whether force has taken the budget past maxBytes. One call
// alone does not count, so that a large one never holds up the small ones.
func (b *budget) overdrawn() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.calls > 1 && b.bytes > b.maxBytes
}

// awaitRoom waits until the budget is within its bytes.
func (b *budget) awaitRoom(ctx context.Context) *Error {
	err := b.take(ctx, 0)
	if err == nil {
		b.give(0)
	}
	return err
}

// force counts a call whether or not it fits.
func (b *budget) force(bytes int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.calls, b.bytes = b.calls+1, b.bytes+bytes
}

// give returns what take or force took.
func (b *budget) give(bytes int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.calls, b.bytes = b.calls-1, b.bytes-bytes
	if b.waiting.Len() > 0 {
		b.progress.Inc()
		b.admit()
	}
}

// widen raises maxBytes by more, up to most, and returns it.
func (b *budget) widen(more, most int64) int64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.maxBytes = min(b.maxBytes+more, most)
	b.admit()
	return b.maxBytes
}

// admit grants the waiting claims that now fit, in order. The caller holds mu.
func (b *budget) admit() {
	for b.waiting.Len() > 0 {
		c := b.waiting.Front().Value.(*claim)
		if !b.fits(c.bytes) {
			return
		}
		b.calls, b.bytes = b.calls+1, b.bytes+c.bytes
		c.decide(&b.waiting, nil)
	}
}
