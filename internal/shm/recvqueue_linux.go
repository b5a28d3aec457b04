package shm

import (
	"math/bits"

	"github.com/sluice-rdma/sluice/internal/fifo"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A recvQueue holds the receives, in a ring by their number. Those from lent on have a message
// that is still lent as a view, and those from filled on wait for one.
type recvQueue struct {
	ring                 []receive
	lent, filled, posted uint32
	// buffers holds the waiting receives that came with a buffer. A link's have none.
	buffers fifo.Queue[verbs.RecvWR]
}

type receive struct {
	id uint64
	// start is the position of its message.
	start     uint32
	hasBuffer bool
}

func newRecvQueue(depth int) recvQueue {
	return recvQueue{ring: make([]receive, 1<<bits.Len(uint(max(1, depth)-1)))}
}

func (r *recvQueue) at(number uint32) *receive { return &r.ring[int(number)&(len(r.ring)-1)] }

func (r *recvQueue) waiting() int { return int(r.posted - r.filled) }

// post adds a receive, and ends the oldest view.
func (r *recvQueue) post(wr *verbs.RecvWR) {
	if r.lent != r.filled {
		r.lent++
	}
	slot := r.at(r.posted)
	slot.id, slot.hasBuffer = wr.ID, wr.Buf != nil
	r.posted++
}

// fill completes the oldest waiting receive with the message at a position.
func (r *recvQueue) fill(c *verbs.Completion, message []byte, start uint32) {
	slot := r.at(r.filled)
	slot.start = start
	r.filled++
	c.ID, c.Status, c.Vendor, c.Size, c.View = slot.id, verbs.Success, 0, len(message), message
	if slot.hasBuffer {
		r.checkBuffer(c)
	}
}

// checkBuffer fails c as a device would, although the message stays in the ring.
func (r *recvQueue) checkBuffer(c *verbs.Completion) {
	switch wr := r.buffers.Pop(); {
	case !permits(wr.Region, wr.Buf, verbs.LocalWrite):
		*c = verbs.Completion{ID: c.ID, Status: verbs.LocalProtection}
	case c.Size > len(wr.Buf):
		*c = verbs.Completion{ID: c.ID, Status: verbs.LocalLengthError}
	}
}

// flush completes the oldest waiting receive of a failed QP.
func (r *recvQueue) flush(c *verbs.Completion, position uint32) {
	r.fill(c, nil, position)
	*c = verbs.Completion{ID: c.ID, Status: verbs.Flushed}
}
