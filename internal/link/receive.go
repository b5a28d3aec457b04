package link

import (
	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/race"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// receiveID marks every receive. They complete in order, so none needs a number.
const receiveID = 1 << 32

// The receiver's slots form a ring. The frames from head on have arrived and are
// held until they are consumed; the other slots are posted, or are about to be.
// Slots are posted again strictly in order.
type receiver struct {
	slots      []recvSlot
	head, held int
	// recycled counts the slots that were ever consumed.
	recycled uint64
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
	small []byte
	large pool.Buffer // posted in place of small, if it is held
	// unread is the rest of the payload. It may be a provider's view.
	unread []byte
}

func (l *Link) initReceiver(mem []byte) {
	rx := &l.rx
	rx.slots = make([]recvSlot, len(mem)/SmallSize)
	rx.reposts = make([]verbs.RecvWR, 0, len(rx.slots))
	for i := range rx.slots {
		rx.slots[i].small = mem[i*SmallSize:][:SmallSize]
		l.repost(&rx.slots[i], uint16(i))
	}
}

// repost queues slot as the receive with the given number.
func (l *Link) repost(slot *recvSlot, number uint16) {
	rx, bit := &l.rx, uint64(1)<<(number%64)
	rx.reposts = append(rx.reposts, verbs.RecvWR{ID: receiveID})
	wr := &rx.reposts[len(rx.reposts)-1]
	switch {
	case l.shared != nil: // messages stay in the ring, so a large receive costs nothing
		rx.largeMap |= bit
	case l.resize(slot):
		wr.Buf, wr.Region = slot.large.Bytes(), slot.large.Region()
		rx.largeMap |= bit
	default:
		wr.Buf, wr.Region = slot.small, l.reserved.Region()
		rx.largeMap &^= bit
	}
}

// newest returns the slot of the frame that Next is handing out.
func (rx *receiver) newest() *recvSlot {
	at := rx.head + rx.held
	if at >= len(rx.slots) {
		at -= len(rx.slots)
	}
	return &rx.slots[at]
}

func (l *Link) received(c *verbs.Completion, f *Frame) error {
	message := c.View
	if message == nil {
		slot := l.rx.newest()
		message = slot.small
		if slot.large != (pool.Buffer{}) {
			message = slot.large.Bytes()
		}
		message = message[:min(c.Size, len(message))]
	}
	race.Received()
	h, payload, err := parseFrame(message)
	if err != nil {
		return err
	}
	if err := l.credits.arrived(h.credits); err != nil {
		return err
	}
	l.Counters.FramesReceived++
	l.tx.received(h, &l.credits)
	if l.kept.frames != nil {
		l.releaseCredited()
	}
	if h.flags&FlagMore != 0 || len(message) > SmallSize {
		l.receivedBulk()
	}
	f.Flags, f.Window, f.Payload = h.flags, h.window, payload
	return nil
}

// Hold keeps the payload of the last frame for Peek, in its turn.
func (l *Link) Hold(payload []byte) {
	l.rx.newest().unread = payload
	l.rx.held++
	if len(payload) == 0 {
		l.recycle()
	}
}

// Held returns how many frames are held, and how many have been consumed before them.
func (l *Link) Held() (held int, consumed uint64) { return l.rx.held, l.rx.recycled }

// Peek returns the oldest payload that has not been consumed, or nothing. It is
// valid until the next call of Consume or Stop.
func (l *Link) Peek() []byte {
	if l.rx.held == 0 {
		return nil
	}
	return l.rx.slots[l.rx.head].unread
}

// Consume drops the first n bytes of what Peek returned. A frame may be owed afterwards.
func (l *Link) Consume(n int) {
	slot := &l.rx.slots[l.rx.head]
	slot.unread = slot.unread[n:]
	if len(slot.unread) == 0 {
		l.recycle()
	}
}

// Detachable reports whether what Peek returned lies in a borrowed buffer, which
// the link can do without.
func (l *Link) Detachable() bool {
	slot := &l.rx.slots[l.rx.head]
	return slot.large != (pool.Buffer{}) && slot.large.Region().Contains(slot.unread)
}

// Detach is like Consume for all of a Detachable payload, but hands over its buffer.
func (l *Link) Detach() pool.Buffer {
	slot := &l.rx.slots[l.rx.head]
	buf := slot.large
	slot.large, slot.unread = pool.Buffer{}, nil
	l.Counters.Detached++
	l.disown(&l.rx.large)
	l.recycle()
	return buf
}

// recycle queues the consumed slots at the head to be posted again.
func (l *Link) recycle() {
	rx := &l.rx
	for rx.held > 0 && len(rx.slots[rx.head].unread) == 0 {
		l.repost(&rx.slots[rx.head], l.credits.posted)
		l.credits.reposted()
		rx.recycled++
		rx.held--
		rx.head++
		if rx.head == len(rx.slots) {
			rx.head = 0
		}
	}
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
