package message

import (
	"context"
	"time"

	"go.uber.org/atomic"
)

// A turn is a lock whose wait ends with a context, and that one goroutine can pass on to another.
type turn struct {
	// state is 0 if it is free, 1 if it is taken, and 2 if others may wait for it too.
	state atomic.Int32
	freed chan struct{}
}

func (t *turn) init()     { t.freed = make(chan struct{}, 1) }
func (t *turn) try() bool { return t.state.CompareAndSwap(0, 1) }

func (t *turn) take(ctx context.Context) error {
	if t.try() {
		return nil
	}
	for t.state.Swap(2) != 0 {
		select {
		case <-t.freed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

func (t *turn) give() {
	if t.state.Swap(0) == 2 {
		select {
		case t.freed <- struct{}{}:
		default:
		}
	}
}

// longAgo is a deadline that ends a blocked call.
var longAgo = time.Unix(1, 0)

// A hook interrupts one direction of the stream when a context ends. It stays until the next
// context, since calls as a rule have the same one. So an interruption says only that something may
// have changed: whoever meets one clears the deadline, and then looks.
type hook struct {
	interrupt func()
	done      <-chan struct{}
	stop      func() bool
}

func (h *hook) set(ctx context.Context) {
	if done := ctx.Done(); done != h.done && done != nil {
		h.remove()
		h.done, h.stop = done, context.AfterFunc(ctx, h.interrupt)
	}
}

func (h *hook) remove() {
	if h.stop != nil {
		h.stop()
		h.done, h.stop = nil, nil
	}
}
