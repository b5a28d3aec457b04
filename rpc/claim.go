package rpc

import (
	"container/list"
	"context"
	"time"
)

// A claim is one wait for room: for a place among a connection's calls, or for memory.
type claim struct {
	// loan is to become size, if the wait is for memory.
	loan *loan
	size int64
	// element is nil once the claim has left its queue. err is then set, and decided closed.
	element *list.Element
	err     *Error
	decided chan struct{}
}

func newClaim(queue *list.List) *claim {
	c := &claim{decided: make(chan struct{})}
	c.element = queue.PushBack(c)
	return c
}

func oldest(queue *list.List) *claim { return queue.Front().Value.(*claim) }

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
	defer watchStall(patience, activity, nil, func() {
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
