package netpollconn

import (
	"math"
	"math/bits"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/sluice-rdma/sluice/internal/pool"
)

// A block is memory that spans refer to: on the heap, or lent by a connection.
type block struct {
	refs atomic.Int32
	// mem is heap memory, and its length is the part in use.
	mem []byte

	buf     pool.Buffer
	lender  *loans
	cleanup runtime.Cleanup
}

// loans holds a connection's lent blocks, and so keeps them from the collector.
type loans struct {
	// mu guards blocks.
	mu     sync.Mutex
	blocks []*block
}

// maxLoans keeps a program that does not release from slowing other connections.
const maxLoans = 16

func (l *loans) full() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.blocks) >= maxLoans
}

// lend returns a block whose last release ends the loan. Programs for netpoll may
// count on Close for that, which cannot know that no slice is in use. So the
// collector ends it once the connection and its readers are gone. No device
// touches the buffer by then.
func (l *loans) lend(buf pool.Buffer) *block {
	b := &block{buf: buf, lender: l}
	b.refs.Store(1)
	b.cleanup = runtime.AddCleanup(b, pool.Buffer.Release, buf)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.blocks = append(l.blocks, b)
	return b
}

func (l *loans) end(b *block) {
	b.cleanup.Stop()
	b.buf.Release()
	l.mu.Lock()
	defer l.mu.Unlock()
	l.blocks = slices.DeleteFunc(l.blocks, func(other *block) bool { return other == b })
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
	switch {
	case b.refs.Add(-1) > 0:
	case b.lender != nil:
		b.lender.end(b)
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
