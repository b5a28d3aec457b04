package rcqp

import (
	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/race"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// receiveID marks every receive. They complete in order, so none needs a number.
const receiveID = 1 << 32

// The receiver's slots form a ring. The frames from head on have arrived and are
// held until the user has consumed them; the other slots are posted, or are
// about to be. Slots are posted again strictly in order.
type receiver struct {
	slots      []recvSlot
	head, held int
	// recycled counts the slots that were ever posted again.
	recycled uint64
	// reposts go out with the next frame, or when there is nothing else to do.
	reposts     []verbs.RecvWR
	outstanding int

	large    borrowing
	largeMap uint64 // the header's field
	// cutShort counts the frames in a row that small receives have cut short.
	cutShort  int
	wantLarge bool
	shrink    bool // flagShrink is due
}

type recvSlot struct {
	small []byte
	large pool.Buffer // posted in place of small, if it is held
	// unread is the rest of the payload. It may be a provider's view.
	unread []byte
}

func (s *recvSlot) posted() []byte {
	if s.large != (pool.Buffer{}) {
		return s.large.Bytes()
	}
	return s.small
}

func (q *QP) initReceiver(mem []byte) {
	rx := &q.rx
	rx.slots = make([]recvSlot, len(mem)/SmallSize)
	rx.reposts = make([]verbs.RecvWR, 0, len(rx.slots))
	for i := range rx.slots {
		rx.slots[i].small = mem[i*SmallSize:][:SmallSize]
		rx.reposts = append(rx.reposts, verbs.RecvWR{ID: receiveID, Buf: rx.slots[i].small, Region: q.reserved.Region()})
	}
}

func (q *QP) received(c *verbs.Completion) {
	rx := &q.rx
	rx.outstanding--
	if c.Status != verbs.Success {
		q.failedCompletion(c, "a receive", verbs.OpSend)
		return
	}
	at := rx.head + rx.held
	if at >= len(rx.slots) {
		at -= len(rx.slots)
	}
	slot, message := &rx.slots[at], c.View
	if message == nil {
		message = slot.posted()
		message = message[:min(c.Size, len(message))]
	}
	race.Received()
	h, payload, err := parseFrame(message)
	if err == nil {
		err = q.credits.arrived(h.credits)
	}
	if err != nil {
		q.Fail(Reset(err))
		return
	}
	q.counters.FramesReceived++
	q.tx.heard(h, &q.credits)
	if q.tx.whispered && len(payload) > 0 {
		q.tx.greet = true
	}
	if h.flags&flagMore != 0 || len(message) > SmallSize {
		q.sawBulk()
	} else {
		rx.cutShort = 0
	}
	if err := q.user.Arrived(h.flags, h.window, len(payload)); err != nil {
		q.Fail(err)
		return
	}
	slot.unread = payload
	if rx.held++; len(payload) == 0 {
		q.recycle()
	}
}

// Peek returns the oldest payload that has not been consumed, or nothing. It is
// valid until the next call of Consume or until the lock is released.
func (q *QP) Peek() []byte {
	if q.rx.held == 0 {
		return nil
	}
	return q.rx.slots[q.rx.head].unread
}

// Consume drops the first n bytes of what Peek returned. Credits may be due
// afterwards, so call Pump.
func (q *QP) Consume(n int) {
	slot := &q.rx.slots[q.rx.head]
	if slot.unread = slot.unread[n:]; len(slot.unread) == 0 {
		q.recycle()
	}
}

// Detachable reports whether what Peek returned lies in a borrowed buffer, which
// the connection can do without.
func (q *QP) Detachable() bool {
	slot := &q.rx.slots[q.rx.head]
	return q.err == nil && slot.large != (pool.Buffer{}) && slot.large.Region().Contains(slot.unread)
}

// Detach is like Consume for all of a Detachable payload, but hands over its buffer.
func (q *QP) Detach() pool.Buffer {
	slot := &q.rx.slots[q.rx.head]
	buf := slot.large
	slot.large, slot.unread = pool.Buffer{}, nil
	q.counters.Detached++
	q.disown(&q.rx.large)
	q.recycle()
	return buf
}

// recycle queues the consumed slots at the head to be posted again.
func (q *QP) recycle() {
	rx := &q.rx
	for rx.held > 0 && len(rx.slots[rx.head].unread) == 0 {
		slot := &rx.slots[rx.head]
		wr := verbs.RecvWR{ID: receiveID, Buf: slot.small, Region: q.reserved.Region()}
		bit := uint64(1) << (q.credits.posted % 64)
		rx.largeMap &^= bit
		if (rx.wantLarge || rx.large.count > 0) && q.resize(slot) {
			wr.Buf, wr.Region = slot.large.Bytes(), slot.large.Region()
			rx.largeMap |= bit
		}
		rx.reposts = append(rx.reposts, wr)
		q.credits.reposted()
		rx.recycled++
		rx.held--
		if rx.head++; rx.head == len(rx.slots) {
			rx.head = 0
		}
	}
}

// resize gives slot the buffer that the traffic calls for, and reports whether
// that is a large one.
func (q *QP) resize(slot *recvSlot) bool {
	rx := &q.rx
	switch has := slot.large != (pool.Buffer{}); {
	case has && (!rx.wantLarge || rx.large.count > rx.large.share):
		q.giveBack(&rx.large, slot.large)
		slot.large = pool.Buffer{}
	case !has && rx.wantLarge:
		slot.large = q.borrow(&rx.large)
	}
	return slot.large != pool.Buffer{}
}
