// Package mempool lends buffers that RDMA devices can use in place, and sets the
// memory budget of the process.
//
// Buffers lie outside the Go heap, so each must be released. They share their
// budget with the buffers of Sluice's own connections. The pool grows on demand,
// and gives memory back to the system after it has been unused for a second or two,
// or for half a minute if an RDMA device has registered it.
//
// All functions are safe for concurrent use.
package mempool

import (
	"context"
	"errors"
	"fmt"

	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/ring"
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
// what an earlier user left in it. Get does not wait for room in the budget, and
// finds none while a [GetContext] waits. That also wastes less on other sizes.
func Get(size int) (Buffer, error) {
	if err := checkSize(size); err != nil {
		return Buffer{}, err
	}
	return loan(pool.Default().Lend(pool.PowerOfTwo(size)))
}

// GetContext is like [Get], but fits the buffer closely and waits for room.
//
// The length is a multiple of 4096, and exceeds size by at most a quarter or 4096:
// 10 MiB for 9. Only where the budget is short, and it saves registering memory
// with a device, may it be as long as Get's.
//
// Calls that wait are served in order. If ctx ends first, the error wraps ctx.Err()
// and [ErrExhausted]. A ctx that has ended already gets a buffer if that takes no
// wait. A buffer larger than the whole budget is refused at once, with ErrExhausted.
func GetContext(ctx context.Context, size int) (Buffer, error) {
	if ctx == nil {
		return Buffer{}, errors.New("mempool: the context is nil; pass context.Background()")
	}
	if err := checkSize(size); err != nil {
		return Buffer{}, err
	}
	return loan(pool.Default().Await(ctx, pool.CloseFit(size)))
}

func checkSize(size int) error {
	if size < 0 || size > maxSize {
		return fmt.Errorf("mempool: no buffer has %d bytes; ask for 0 to %d", size, maxSize)
	}
	return nil
}

func loan(b pool.Buffer, err error) (Buffer, error) {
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
// The program's buffers cannot shut out new connections. Their registrations leave
// those a quarter of the pinned budget. They may fill the unpinned budget, which new
// connections then exceed by up to a quarter.
//
// Zero restores the default: a quarter of the memory that the process may use, at
// most 4 GiB (512 MiB in a 32-bit program), and for pinned memory no more than
// seven eighths of RLIMIT_MEMLOCK.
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
	// RLIMIT_MEMLOCK once for each registration, and an estimate for cards' queues.
	PinnedBytes, PinnedLimit int64
	// UnpinnedBytes is the memory held for [Get].
	UnpinnedBytes, UnpinnedLimit int64
	// Buffers is the number of buffers on loan, including those of connections.
	Buffers int
	// Refusals counts the requests for memory that could not be met. A connection
	// that is refused a large buffer goes on with small ones.
	Refusals uint64
	// RingBytes is the resident memory of the shm rings that this process writes. Rings have
	// a budget of their own, past which they stop growing: a sixteenth of the memory that the
	// process may use, up to 256 MiB.
	RingBytes int64
}

// ReadStats returns the pool's counters.
func ReadStats() Stats {
	s := pool.Default().Stats()
	return Stats{
		PinnedBytes: s.PinnedBytes, PinnedLimit: s.PinnedLimit, UnpinnedBytes: s.UnpinnedBytes, UnpinnedLimit: s.UnpinnedLimit,
		Buffers: s.Buffers, Refusals: s.Refusals, RingBytes: ring.Bytes(),
	}
}
