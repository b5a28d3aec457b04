package message

import (
	"context"
	"runtime"

	"go.uber.org/atomic"
)

// A turn is a lock whose wait ends with a context, and that one goroutine can pass on to another.
// It goes to those who wait first, so that a message gets between the frames of a transfer.
type turn struct {
	// users counts the holder and those who wait.
	users  atomic.Int32
	passed chan struct{}
}

func (t *turn) init()     { t.passed = make(chan struct{}, 1) }
func (t *turn) try() bool { return t.users.CompareAndSwap(0, 1) }

func (t *turn) free() bool { return t.users.Load() == 0 }

func (t *turn) take(ctx context.Context) error {
	if t.users.Inc() == 1 {
		return nil
	}
	select {
	case <-t.passed:
		return nil
	case <-ctx.Done():
	}
	for {
		if n := t.users.Load(); n > 1 && t.users.CompareAndSwap(n, n-1) {
			return ctx.Err()
		}
		select { // the holder may have left, with nobody else to pass it to
		case <-t.passed:
			t.give()
			return ctx.Err()
		default:
			runtime.Gosched()
		}
	}
}

func (t *turn) give() {
	if t.users.Dec() > 0 {
		t.passed <- struct{}{}
	}
}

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
