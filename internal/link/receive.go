package link

import (
	"bytes"

	"github.com/sluice-rdma/sluice/internal/fifo"
	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/race"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// receiveID marks every receive. They complete in order, so none needs a number.
const receiveID = 1 << 32

// Each of the receiver's slots is either posted, or holds a frame until that is consumed.
type receiver struct {
	slots        []recvSlot
	posted, held fifo.Queue[*recvSlot]
	// filled is the number of the first posted receive.
	filled uint
	// reposts go out with the next frame, or when there is nothing else to do.
	reposts     []verbs.RecvWR
	outstanding int

	large    borrowing
	largeMap uint64 // the header's field
	// tooSmall counts the frames since the last Trim that called for a large receive.
	tooSmall  int
	wantLarge bool
	shrink    bool // flagShrink is due
}

type recvSlot struct {
	// Frame is what is left of the one that it holds.
	Frame
	small []byte
	large pool.Buffer // posted in place of small, if it is set
}

func (l *Link) initReceiver(mem []byte) {
	rx := &l.rx
	rx.slots = make([]recvSlot, len(mem)/SmallSize)
	rx.reposts = make([]verbs.RecvWR, 0, len(rx.slots))
	for i := range rx.slots {
		rx.slots[i].small = mem[i*SmallSize:][:SmallSize]
		l.repost(&rx.slots[i])
	}
}

// repost queues slot as the next receive.
func (l *Link) repost(slot *recvSlot) {
	rx := &l.rx
	if l.state != working {
		return
	}
	wr := verbs.RecvWR{ID: receiveID, Buf: slot.small, Region: l.reserved.Region()}
	if l.resize(slot) {
		wr.Buf, wr.Region = slot.large.Bytes(), slot.large.Region()
		rx.largeMap |= 1 << ((rx.filled + uint(rx.posted.Len())) % 64)
	}
	rx.reposts = append(rx.reposts, wr)
	rx.posted.Push(slot)
}

func (l *Link) received(c *verbs.Completion) error {
	rx := &l.rx
	slot := rx.posted.Pop()
	rx.largeMap &^= 1 << (rx.filled % 64)
	rx.filled++
	message := slot.small
	if slot.large != (pool.Buffer{}) {
		message = slot.large.Bytes()
	}
	message = message[:min(c.Size, len(message))]
	race.Received()
	h, payload, err := parseFrame(message)
	if err != nil {
		return err
	}
	if err := l.credits.arrived(h.credits, h.flags&flagCredit != 0); err != nil {
		return err
	}
	l.Counters.FramesReceived++
	l.tx.received(h)
	l.releaseCredited()
	if h.flags&flagMore != 0 || len(message) > SmallSize {
		l.receivedBulk()
	}
	switch {
	case h.flags&flagCredit != 0:
		l.repost(slot)
	case h.flags&FlagEnd == 0 && (h.flags&flagProbe != 0 || len(payload) == 0):
		l.recycle(slot)
	default:
		slot.Frame = Frame{h.flags, h.offset, payload}
		rx.held.Push(slot)
	}
	return nil
}

func (l *Link) recycle(slot *recvSlot) {
	l.repost(slot)
	l.credits.reposted()
}

// Peek returns the oldest frame that has not been dropped, or nil. The caller may shorten it
// from the front. It is valid until Drop or Stop.
func (l *Link) Peek() *Frame {
	if l.rx.held.Len() == 0 {
		return nil
	}
	return &(*l.rx.held.At(0)).Frame
}

// Unread returns the size of the payloads that are held.
func (l *Link) Unread() (n int) {
	for i := range l.rx.held.Len() {
		n += len((*l.rx.held.At(i)).Payload)
	}
	return n
}

// Drop frees the receive of that frame. Flush afterwards, since credits may be due.
func (l *Link) Drop() { l.recycle(l.rx.held.Pop()) }

// Detach is like Drop, but hands over the frame's buffer. It does nothing, and reports false,
// unless that is a borrowed one, which the link can do without.
func (l *Link) Detach() (pool.Buffer, bool) {
	slot := *l.rx.held.At(0)
	buf := slot.large
	if buf == (pool.Buffer{}) {
		return buf, false
	}
	slot.large = pool.Buffer{}
	l.disown(&l.rx.large)
	l.Drop()
	return buf, true
}

// copyOut moves the frames that are held to the heap, where they outlast the link's buffers.
func (rx *receiver) copyOut() (held fifo.Queue[*recvSlot]) {
	for rx.held.Len() > 0 {
		f := rx.held.Pop().Frame
		f.Payload = bytes.Clone(f.Payload)
		held.Push(&recvSlot{Frame: f})
	}
	return held
}

// resize gives slot the buffer that the traffic calls for, and reports whether
// that is a large one.
func (l *Link) resize(slot *recvSlot) bool {
	rx := &l.rx
	switch has := slot.large != (pool.Buffer{}); {
	case has && (!rx.wantLarge || rx.large.count > rx.large.share):
		l.giveBack(&rx.large, slot.large)
		slot.large = pool.Buffer{}
	case !has && rx.wantLarge:
		slot.large = l.borrow(&rx.large)
	}
	return slot.large != pool.Buffer{}
}
