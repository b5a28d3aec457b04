package rpc

import (
	"sync"

	"github.com/sluice-rdma/sluice/internal/fifo"
)

// An incoming is a message that waits for Recv.
type incoming struct {
	header, body []byte
	size         int64
	// source names a deferred body, and is zero for any other.
	source uint64
}

// An inbox is a queue that holds no memory while it is empty, so that an idle stream does not
// keep the room of its last burst.
type inbox struct{ queue *fifo.Queue[incoming] }

var inboxQueues = sync.Pool{New: func() any { return new(fifo.Queue[incoming]) }}

func (b *inbox) Len() int {
	if b.queue == nil {
		return 0
	}
	return b.queue.Len()
}

func (b *inbox) Push(in incoming) {
	if b.queue == nil {
		b.queue = inboxQueues.Get().(*fifo.Queue[incoming])
	}
	b.queue.Push(in)
}

func (b *inbox) Oldest() incoming { return *b.queue.At(0) }

func (b *inbox) Pop() incoming {
	in := b.queue.Pop()
	if b.queue.Len() == 0 {
		inboxQueues.Put(b.queue)
		b.queue = nil
	}
	return in
}
