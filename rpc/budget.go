package rpc

import (
	"slices"
	"sync"
)

// A budget admits calls in order, up to a number of calls and of bytes. A call
// larger than all the bytes is admitted when it would be alone.
type budget struct {
	maxCalls int
	maxBytes int64

	// mu guards the fields below.
	mu      sync.Mutex
	calls   int
	bytes   int64
	waiting []*claim
}

type claim struct {
	bytes   int64
	granted chan struct{}
}

func (b *budget) fits(bytes int64) bool {
	return b.calls < b.maxCalls && (b.bytes == 0 || bytes <= b.maxBytes-b.bytes)
}

// tryTake admits a call if it need not wait.
func (b *budget) tryTake(bytes int64) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	ok := len(b.waiting) == 0 && b.fits(bytes)
	if ok {
		b.calls, b.bytes = b.calls+1, b.bytes+bytes
	}
	return ok
}

// take waits for room, and reports false if a channel is closed first.
func (b *budget) take(bytes int64, cancel, failed <-chan struct{}) bool {
	c := &claim{bytes, make(chan struct{})}
	b.mu.Lock()
	b.waiting = append(b.waiting, c)
	b.admit()
	b.mu.Unlock()
	select {
	case <-c.granted:
		return true
	case <-cancel:
	case <-failed:
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if i := slices.Index(b.waiting, c); i >= 0 {
		b.waiting = slices.Delete(b.waiting, i, i+1)
	} else {
		b.calls, b.bytes = b.calls-1, b.bytes-bytes
	}
	b.admit()
	return false
}

// crowded reports whether force has taken the budget past its bytes. One call
// alone does not count, so that a large one never holds up the small ones.
func (b *budget) crowded() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.calls > 1 && b.bytes > b.maxBytes
}

// awaitRoom waits until the budget is within its bytes, unless cancel is closed first.
func (b *budget) awaitRoom(cancel <-chan struct{}) bool {
	ok := b.take(0, cancel, nil)
	if ok {
		b.give(0)
	}
	return ok
}

// force counts a call whether or not it fits.
func (b *budget) force(bytes int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.calls, b.bytes = b.calls+1, b.bytes+bytes
}

func (b *budget) give(bytes int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.calls, b.bytes = b.calls-1, b.bytes-bytes
	b.admit()
}

func (b *budget) admit() {
	for len(b.waiting) > 0 && b.fits(b.waiting[0].bytes) {
		c := b.waiting[0]
		b.calls, b.bytes, b.waiting = b.calls+1, b.bytes+c.bytes, b.waiting[1:]
		close(c.granted)
	}
}
