package netpollconn

import (
	"math/bits"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/sluice-rdma/sluice/internal/pool"
)

// A block is memory that spans refer to: on the heap, or lent by a connection.
type block struct {
	refs atomic.Int32
	// mem is heap memory, and its length is the part in use.
	mem []byte

	loan    loan
	cleanup runtime.Cleanup
}

// A loan is a registered buffer, and its connection's count of those.
type loan struct {
	buf   pool.Buffer
	count *atomic.Int32
}

func (l loan) end() {
	l.buf.Release()
	l.count.Add(-1)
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
	}
	if b == nil {
		b = &block{mem: make([]byte, 0, size)}
	}
	b.refs.Store(1)
	return b
}

// lentBlock ends the loan at the last release. Programs for netpoll may count on
// Close for that, which cannot know that no slice is in use, so the collector
// ends it once no reader is left either. No device touches the buffer by then.
func lentBlock(l loan) *block {
	l.count.Add(1)
	b := &block{loan: l}
	b.refs.Store(1)
	b.cleanup = runtime.AddCleanup(b, loan.end, l)
	return b
}

func (b *block) room() int { return cap(b.mem) - len(b.mem) }

// grow takes n more bytes into use.
func (b *block) grow(n int) []byte {
	b.mem = b.mem[:len(b.mem)+n]
	return b.mem[len(b.mem)-n:]
}

func (b *block) release() {
	switch {
	case b.refs.Add(-1) > 0:
	case b.mem == nil:
		b.cleanup.Stop()
		b.loan.end()
	case cap(b.mem) <= maxBlock:
		b.mem = b.mem[:0]
		blocks[classOf(cap(b.mem))].Put(b)
	}
}

// releaseAll returns the list emptied.
func releaseAll(list []*block) []*block {
	for _, b := range list {
		b.release()
	}
	clear(list)
	return list[:0]
}
