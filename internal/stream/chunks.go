package stream

import (
	"sync"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/fifo"
)

const chunkSize = 16 << 10

type chunk [chunkSize]byte

var chunkPool = sync.Pool{New: func() any { return new(chunk) }}

// A Budget counts the heap memory that holds unread bytes. It is safe for concurrent use.
type Budget struct {
	// holders counts the streams that have a chunk.
	chunks, holders atomic.Int32
	limit           int32
}

// NewBudget returns a budget past which a stream's window shrinks to its equal share.
func NewBudget(bytes int) *Budget { return &Budget{limit: int32(bytes / chunkSize)} }

func (b *Budget) exceeded() bool { return b.chunks.Load() > b.limit }

// share leaves a stream that holds little its room, however much the others were granted.
func (b *Budget) share() uint64 { return uint64(b.limit/max(1, b.holders.Load())) * chunkSize }

// chunks is a queue of bytes on the heap that takes memory only for what it holds.
type chunks struct {
	budget *Budget
	queue  fifo.Queue[*chunk]
	// The bytes start at this offset of the first chunk.
	start, size int
}

func (c *chunks) write(p []byte) {
	for len(p) > 0 {
		end := c.start + c.size
		if end == c.queue.Len()*chunkSize {
			if end == 0 {
				c.budget.holders.Inc()
			}
			c.queue.Push(chunkPool.Get().(*chunk))
			c.budget.chunks.Inc()
		}
		n := copy((*c.queue.At(end / chunkSize))[end%chunkSize:], p)
		c.size += n
		p = p[n:]
	}
}

// peek returns the first bytes, if there are any.
func (c *chunks) peek() []byte {
	if c.size == 0 {
		return nil
	}
	return (*c.queue.At(0))[c.start:min(chunkSize, c.start+c.size)]
}

// skip drops the first n bytes of what peek returned.
func (c *chunks) skip(n int) {
	c.start, c.size = c.start+n, c.size-n
	if c.start == chunkSize || c.size == 0 {
		chunkPool.Put(c.queue.Pop())
		c.budget.chunks.Dec()
		c.start = 0
		if c.size == 0 {
			c.budget.holders.Dec()
		}
	}
}

func (c *chunks) reset() {
	for c.size > 0 {
		c.skip(len(c.peek()))
	}
}
