package netpollconn

import (
	"sync"

	"go.uber.org/atomic"
)

const (
	// maxReadLoans bounds the receive buffers that one connection's readers hold,
	// so that a program that is slow to release does not starve other connections.
	maxReadLoans = 16
	// maxLeaked is the number of leaked buffers at which the process stops lending.
	// They pin about 2 MiB, which leaves most of the usual RLIMIT_MEMLOCK of 8 MiB.
	maxLeaked = 32
)

// leaked counts the buffers of the process that are on loan from connections that
// have ended.
var leaked atomic.Int32

// A direction says whether a buffer is lent to a reader or to the writer.
type direction int

const (
	toReader direction = iota
	toWriter
)

// loans counts the registered buffers that one connection has lent to the program.
//
// Only the program ends a loan, with Release or Flush. Close cannot, because
// another goroutine may still use a slice. Nor can the garbage collector: the
// memory is mapped outside the Go heap, so a slice of it keeps no object alive.
// A buffer that is never given back therefore stays mapped and out of the pool.
// To bound that loss, loans that outlast their connection count as leaked, and
// from maxLeaked on every connection copies instead of lending.
type loans struct {
	// ended says that the loans are counted in leaked. It is set under mu.
	ended atomic.Bool

	// mu guards held, and keeps leaked in step with it.
	mu   sync.Mutex
	held [2]int32 // by direction
}

// mayLend reports whether the connection may lend one more buffer.
func (l *loans) mayLend(to direction) bool {
	if l.ended.Load() || leaked.Load() >= maxLeaked {
		return false
	}
	if to == toWriter {
		return true
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.held[toReader] < maxReadLoans
}

// add records that n loans began, or ended if n is negative.
func (l *loans) add(to direction, n int32) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.held[to] += n
	if l.ended.Load() {
		leaked.Add(n)
	}
}

// connectionEnded stops lending, and counts the open loans as leaked until they
// end. It may be called more than once.
func (l *loans) connectionEnded() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.ended.Load() {
		l.ended.Store(true)
		leaked.Add(l.held[toReader] + l.held[toWriter])
	}
}
