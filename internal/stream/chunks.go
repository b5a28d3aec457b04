package stream

import (
	"sync"
	"sync/atomic"

	"github.com/sluice-rdma/sluice/internal/fifo"
)

const chunkSize = 16 << 10

type chunk [chunkSize]byte

var (
	chunkPool = sync.Pool{New: func() any { return new(chunk) }}
	// unread is the memory in the chunks of all streams.
	unread atomic.Int64
)

// chunks is a queue of bytes on the heap that takes memory only for what it holds.
type chunks struct {
	queue fifo.Queue[*chunk]
	// The bytes start at this offset of the first chunk.
	start, size int
}

func (c *chunks) write(p []byte) {
	for len(p) > 0 {
		end := c.start + c.size
		if end == c.queue.Len()*chunkSize {
			c.queue.Push(chunkPool.Get().(*chunk))
			unread.Add(chunkSize)
		}
		n := copy((*c.queue.At(end / chunkSize))[end%chunkSize:], p)
		c.size += n
		p = p[n:]
	}
}

// peek returns the first bytes, of which there must be some.
func (c *chunks) peek() []byte {
	return (*c.queue.At(0))[c.start:min(chunkSize, c.start+c.size)]
}

// skip drops the first n bytes of what peek returned.
func (c *chunks) skip(n int) {
	c.start, c.size = c.start+n, c.size-n
	if c.start == chunkSize || c.size == 0 {
		chunkPool.Put(c.queue.Pop())
		unread.Add(-chunkSize)
		c.start = 0
	}
}

func (c *chunks) read(p []byte) (n int) {
	for c.size > 0 && n < len(p) {
		copied := copy(p[n:], c.peek())
		c.skip(copied)
		n += copied
	}
	return n
}

func (c *chunks) reset() {
	for c.size > 0 {
		c.skip(len(c.peek()))
	}
}
