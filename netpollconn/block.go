package netpollconn

import (
	"math"
	"math/bits"
	"sync"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/pool"
)

// A block is reference-counted memory: on the heap, or a registered buffer that a
// connection has lent. The last release makes it available for reuse.
type block struct {
	refs atomic.Int32
	// mem is heap memory, and its length is the part in use. It is nil in a lent block.
	mem []byte

	// A lent block owns buf, and lender counts it. lender is nil in a heap block.
	buf    pool.Buffer
	lender *loans
}

// newLentBlock returns a block that owns buf, with one reference.
func newLentBlock(buf pool.Buffer, lender *loans) *block {
	b := &block{buf: buf, lender: lender}
	b.refs.Store(1)
	lender.add(toReader, 1)
	return b
}

// Heap blocks of 4 KiB to maxBlock are reused.
const (
	minBlockShift = 12
	maxBlockShift = 20
	maxBlock      = 1 << maxBlockShift
)

var blocks [maxBlockShift + 1]sync.Pool

func classOf(size int) int { return max(minBlockShift, bits.Len(uint(size-1))) }

// newBlock returns an empty block with room for size bytes, and one reference.
func newBlock(size int) *block {
	var b *block
	if size <= maxBlock {
		b, _ = blocks[classOf(size)].Get().(*block)
		size = 1 << classOf(size)
	} else {
		size += min(size/4, math.MaxInt-size) // so that growing it takes few steps
	}
	if b == nil {
		b = &block{mem: make([]byte, 0, size)}
	}
	b.refs.Store(1)
	return b
}

func (b *block) room() int { return cap(b.mem) - len(b.mem) }

// grow takes n more bytes into use.
func (b *block) grow(n int) []byte {
	b.mem = b.mem[:len(b.mem)+n]
	return b.mem[len(b.mem)-n:]
}

func (b *block) release() {
	refs := b.refs.Dec()
	switch {
	case refs > 0:
	case b.lender != nil:
		b.buf.Release()
		b.lender.add(toReader, -1)
	case cap(b.mem) <= maxBlock:
		b.mem = b.mem[:0]
		blocks[classOf(cap(b.mem))].Put(b)
	}
}

// releaseAll releases each block, and returns the empty list for reuse.
func releaseAll(list []*block) []*block {
	for _, b := range list {
		b.release()
	}
	clear(list)
	return list[:0]
}
