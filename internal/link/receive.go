package link

import (
	"bytes"

	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/race"
	"github.com/sluice-rdma/sluice/internal/verbs"
	"github.com/sluice-rdma/sluice/internal/wire"
)

// receiveID marks every receive. They complete in order, so none needs a number.
const receiveID = 1 << 29

// A queue holds the numbers of slots. first counts those that have left it.
type queue struct {
	first, next uint8
	slots       [MaxDepth]uint8
}

func (q *queue) Len() int       { return int(q.next - q.first) }
func (q *queue) at(i int) uint8 { return q.slots[(q.first+uint8(i))%MaxDepth] }

func (q *queue) push(slot uint8) {
	q.slots[q.next%MaxDepth] = slot
	q.next++
}

func (q *queue) pop() uint8 {
	q.first++
	return q.slots[(q.first-1)%MaxDepth]
}

// Each of the receiver's slots is either posted, or holds a frame until that is consumed.
type receiver struct {
	slots        []recvSlot
	posted, held queue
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
	large pool.Buffer
	// wr is for large if that is set, and otherwise for small.
	wr verbs.RecvWR
}

func (l *Link) initReceiver(mem []byte) {
	rx := &l.rx
	rx.slots = make([]recvSlot, len(mem)/SmallSize)
	rx.reposts = make([]verbs.RecvWR, 0, len(rx.slots))
	for i := range rx.slots {
		rx.slots[i].small = mem[i*SmallSize:][:SmallSize]
		l.setLarge(&rx.slots[i], pool.Buffer{})
		l.repost(uint8(i))
	}
}

// repost queues a slot as the next receive.
func (l *Link) repost(number uint8) {
	rx := &l.rx
	if l.state != working {
		return
	}
	slot := &rx.slots[number]
	if (rx.wantLarge || rx.large.count > 0) && l.resize(slot) {
		rx.largeMap |= 1 << (rx.posted.next % MaxDepth)
	}
	rx.posted.push(number)
	rx.reposts = rx.reposts[:len(rx.reposts)+1]
	rx.reposts[len(rx.reposts)-1] = slot.wr
}

func (l *Link) setLarge(slot *recvSlot, b pool.Buffer) {
	slot.large, slot.wr = b, verbs.RecvWR{ID: receiveID, Buf: slot.small, Region: l.region}
	if b != (pool.Buffer{}) {
		slot.wr.Buf, slot.wr.Region = b.Bytes(), b.Region()
	}
}

var errShortFrame = wire.Violation("it sent a frame shorter than a header")

func (l *Link) received(c *verbs.Completion) error {
	rx := &l.rx
	rx.largeMap &^= 1 << (rx.posted.first % MaxDepth)
	number := rx.posted.pop()
	slot := &rx.slots[number]
	message := slot.wr.Buf[:min(c.Size, len(slot.wr.Buf))]
	if len(message) < HeaderSize {
		return errShortFrame
	}
	race.Received()
	h := parseHeader((*[HeaderSize]byte)(message))
	if !l.credits.arrived(h.credits, h.flags&flagCredit != 0) {
		return l.credits.violation(h.credits, h.flags&flagCredit != 0)
	}
	l.Counters.FramesReceived++
	l.tx.peerLargeMap = h.large
	slot.Flags, slot.Offset, slot.Payload = h.flags, h.offset, message[HeaderSize:]
	if h.flags == 0 && len(message) > HeaderSize && len(message) <= SmallSize {
		rx.held.push(number)
	} else {
		l.receivedRare(number)
	}
	k := &l.kept
	before := k.credited
	k.credited = k.sent - uint64(l.credits.peerDepth-l.credits.available())
	k.confirm(k.credited)
	if before < k.bulk {
		l.releaseBulk(before)
	}
	return nil
}

// receivedRare is for a frame that has more to it than a few of the stream's bytes.
func (l *Link) receivedRare(number uint8) {
	f := &l.rx.slots[number].Frame
	l.tx.peerOpen = l.tx.peerOpen || f.Flags&flagOpen != 0
	if f.Flags&flagProbe != 0 {
		l.beacon.learn(f.Payload)
	}
	if f.Flags&flagShrink != 0 {
		l.tx.padding = MaxDepth
	}
	if f.Flags&flagMore != 0 || HeaderSize+len(f.Payload) > SmallSize {
		l.receivedBulk()
	}
	switch {
	case f.Flags&flagCredit != 0:
		l.repost(number)
	case f.Flags&FlagEnd == 0 && (f.Flags&flagProbe != 0 || len(f.Payload) == 0):
		l.credits.reposted()
		l.repost(number)
	default:
		l.rx.held.push(number)
	}
}

// Peek returns the oldest frame that has not been dropped, or nil. The caller may shorten it
// from the front. It is valid until Drop or Stop.
func (l *Link) Peek() *Frame {
	if l.rx.held.Len() == 0 {
		return nil
	}
	return &l.rx.slots[l.rx.held.at(0)].Frame
}

// Held returns how many frames Peek has to give.
func (l *Link) Held() int { return l.rx.held.Len() }

// Unread returns the size of the payloads that are held.
func (l *Link) Unread() (n int) {
	for i := range l.rx.held.Len() {
		n += len(l.rx.slots[l.rx.held.at(i)].Payload)
	}
	return n
}

// Drop frees the receive of that frame. Flush afterwards, since credits may be due.
func (l *Link) Drop() {
	l.credits.reposted()
	l.repost(l.rx.held.pop())
}

// Detach is like Drop, but hands over the frame's buffer. It does nothing, and reports false,
// unless that is a borrowed one, which the link can do without.
func (l *Link) Detach() (pool.Buffer, bool) {
	slot := &l.rx.slots[l.rx.held.at(0)]
	buf := slot.large
	if buf == (pool.Buffer{}) {
		return buf, false
	}
	l.setLarge(slot, pool.Buffer{})
	l.disown(&l.rx.large)
	l.Drop()
	return buf, true
}

// copyOut moves the frames that are held to the heap, where they outlast the link's buffers.
func (rx *receiver) copyOut() (rest receiver) {
	for rx.held.Len() > 0 {
		f := rx.slots[rx.held.pop()].Frame
		f.Payload = bytes.Clone(f.Payload)
		rest.held.push(uint8(len(rest.slots)))
		rest.slots = append(rest.slots, recvSlot{Frame: f})
	}
	return rest
}

// resize gives slot the buffer that the traffic calls for, and reports whether
// that is a large one.
func (l *Link) resize(slot *recvSlot) bool {
	rx := &l.rx
	switch has := slot.large != (pool.Buffer{}); {
	case has && (!rx.wantLarge || rx.large.count > rx.large.share):
		l.giveBack(&rx.large, slot.large)
		l.setLarge(slot, pool.Buffer{})
	case !has && rx.wantLarge:
		l.setLarge(slot, l.borrow(&rx.large))
	}
	return slot.large != pool.Buffer{}
}
