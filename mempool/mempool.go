// Package mempool lends buffers that RDMA devices can use in place, and sets the
// memory budget of the process.
//
// Buffers lie outside the Go heap, so each must be released. They share their
// budget with the buffers of Sluice's own connections. The pool grows on demand,
// and gives memory back to the system after it has been unused for a second or two.
//
// All functions are safe for concurrent use.
package mempool

import (
	"errors"
	"fmt"
	"math/bits"

	"github.com/sluice-rdma/sluice/internal/pool"
)

const maxSize = 1 << 30

var (
	// ErrExhausted is wrapped by the error of a Get that the budget has no room for.
	ErrExhausted = pool.ErrExhausted
	// ErrReleased is the error of releasing a Buffer that is not held.
	ErrReleased = errors.New("mempool: the buffer was released already")
)

// A Buffer is one loan from the pool. Copies of it stand for the same loan, and
// the zero value for none.
type Buffer pool.Buffer

// Get lends a buffer of at least size bytes, up to 1 GiB. Its length is a power
// of two and at least 4096, and its address is a multiple of 4096. It may hold
// what an earlier user left in it. Get does not wait for room in the budget.
func Get(size int) (Buffer, error) {
	if size < 0 || size > maxSize {
		return Buffer{}, fmt.Errorf("mempool: no buffer has %d bytes; ask for 0 to %d", size, maxSize)
	}
	class := 1 << bits.Len(uint(max(size, pool.Alignment)-1))
	b, err := pool.Default().Reserve(nil, class)
	if err != nil {
		return Buffer{}, fmt.Errorf("mempool: %w", err)
	}
	return Buffer(b), nil
}

// Bytes returns the whole buffer, or nil once it has been released. Using the
// slice after Release can corrupt another buffer or crash the program.
func (b Buffer) Bytes() []byte {
	if !pool.Buffer(b).Held() {
		return nil
	}
	return pool.Buffer(b).Bytes()
}

// Release ends the loan. A second call returns [ErrReleased] and does no harm,
// even if the memory has been lent again.
func (b Buffer) Release() error {
	if !pool.Buffer(b).TryRelease() {
		return ErrReleased
	}
	return nil
}

// SetLimit sets the budget, which applies to pinned and to unpinned memory
// separately. A limit below the present use takes nothing back, but stops growth.
//
// Zero restores the default: 4 GiB (512 MiB in a 32-bit program), and for pinned
// memory no more than seven eighths of RLIMIT_MEMLOCK.
func SetLimit(bytes int64) error {
	if bytes < 0 || bytes > 0 && bytes < pool.Alignment {
		return fmt.Errorf("mempool: a limit of %d bytes holds no buffer; give at least %d, or 0 for the default", bytes, pool.Alignment)
	}
	pool.Default().SetLimit(bytes)
	return nil
}

// Stats describes the pool at one moment.
type Stats struct {
	// PinnedBytes is the memory registered with RDMA devices, which counts against
	// RLIMIT_MEMLOCK once for each registration.
	PinnedBytes, PinnedLimit int64
	// UnpinnedBytes is the memory held for [Get] and for the shm transport.
	UnpinnedBytes, UnpinnedLimit int64
	// Buffers is the number of buffers on loan, including those of connections.
	Buffers int
	// Refusals counts the requests for memory that could not be met. A connection
	// that is refused a large buffer goes on with small ones.
	Refusals uint64
}

// ReadStats returns the pool's counters.
func ReadStats() Stats { return Stats(pool.Default().Stats()) }
