package link

import (
	"errors"
	"math/bits"

	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/race"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// unsignalledID marks the sends that complete only if they fail. Signalled work
// has its index in sender.ops for an id.
const unsignalledID = 2 << 32

// MaxPrefix is the most bytes that Send can put before a body.
const MaxPrefix = 16

type sender struct {
	slots  sendSlots
	inline int
	// batch is the work for the next post.
	batch []verbs.SendWR
	// An inline frame is laid out whole in staging, a registered ring with a place for each
	// slot, because a card may ignore the inline flag. Without one, it has its header and
	// prefix in heads, at its index in batch.
	staging []byte
	staged  int // the offset of the next place
	heads   [][HeaderSize + MaxPrefix]byte
	ops     []op
	freeOps []int

	small [][]byte      // free small buffers
	spare []pool.Buffer // free large buffers
	large borrowing

	peerSmall, peerLarge int
	peerLargeMap         uint64
	// padding counts the credits that the peer has asked to see spent.
	padding int
	opening opening
	// stalled says that the wait for a credit has been counted.
	stalled bool
	// finishing says that the stream's last bytes have been accepted.
	finishing bool
}

// An op is signalled work in flight, with what its completion gives back.
type op struct {
	busy     bool
	covers   int
	small    []byte
	large    pool.Buffer
	transfer *Transfer
	// frame is the number of the frame in large, on a link that keeps them.
	frame uint64
}

func (l *Link) initSender(d depths, inline int, mem, staging []byte) {
	tx := &l.tx
	tx.slots, tx.inline = newSendSlots(d.send), inline
	if len(staging) > 0 {
		tx.staging = staging[:d.send*inline]
	} else {
		tx.heads = make([][HeaderSize + MaxPrefix]byte, d.send+d.read)
	}
	for ; len(mem) >= SmallSize; mem = mem[SmallSize:] {
		tx.small = append(tx.small, mem[:SmallSize:SmallSize])
	}
}

// received takes in what a frame from the peer means for sending.
func (tx *sender) received(h header, c *credits) {
	tx.opening.received()
	tx.peerLargeMap = h.large
	if h.flags&flagShrink != 0 {
		ahead := bits.RotateLeft64(h.large, -int(c.spent%64))
		tx.padding = bits.Len64(ahead & (1<<c.available() - 1))
	}
}

func (l *Link) nextIsLarge() bool { return l.tx.peerLargeMap>>(l.credits.spent%64)&1 != 0 }

// room returns the size of the peer's next receive, or zero if no frame may go.
func (l *Link) room() int {
	tx := &l.tx
	switch {
	case !l.credits.canSend():
		if !tx.stalled {
			tx.stalled = true
			l.Counters.CreditStalls++
		}
		return 0
	case tx.slots.free == 0 || !tx.opening.maySend() || l.state != working:
		return 0
	case l.nextIsLarge():
		return tx.peerLarge
	}
	return tx.peerSmall
}

// CanSend reports whether a frame could go now.
func (l *Link) CanSend() bool {
	return l.credits.canSend() && l.tx.slots.free > 0 && l.tx.opening.maySend()
}

// PeerBehind reports whether the peer has half of its receives filled. It is then
// bound to send a frame, to return their credits.
func (l *Link) PeerBehind() bool { return l.credits.returnExpected() }

// OwesFrame reports whether the link itself needs a frame sent, if only an empty one.
func (l *Link) OwesFrame() bool {
	return l.credits.mustReturn() || l.tx.opening.owesFrame() || l.tx.padding > 0 || l.rx.shrink
}

// Send adds a frame whose payload is prefix and as much of body as fits. It returns
// how much of body that is, and whether a frame could go at all. It copies prefix,
// but body must stay as it is until Flush.
func (l *Link) Send(s Signals, prefix, body []byte) (n int, ok bool) {
	tx := &l.tx
	room := l.room()
	if room == 0 {
		return 0, false
	}
	start := HeaderSize + len(prefix)
	size := start + len(body)
	if size > room {
		size, s.Flags = room, s.Flags|FlagMore
	}
	if l.shared != nil && !l.ringHolds(size) {
		return 0, false
	}
	if size > SmallSize {
		l.SentBulk()
	}
	if size <= tx.inline {
		l.addInline(prefix, body[:size-start])
		l.seal(s, size-start == len(body), &op{})
		return size - start, true
	}

	buf, region, o := l.sendBuffer(size)
	if buf == nil {
		return 0, false
	}
	copy(buf[HeaderSize:], prefix)
	n = copy(buf[start:], body)
	tx.batch = append(tx.batch, verbs.SendWR{Op: verbs.OpSend, Buf: buf, Region: region})
	l.seal(s, n == len(body), &o)
	if n > SmallSize {
		l.post() // so that the device works during the next copy
	}
	return n, true
}

// ringHolds reports whether a frame would be in shared memory once it is posted. One that
// had to wait for room would be lost with this process.
func (l *Link) ringHolds(size int) bool {
	if len(l.tx.batch) > 0 {
		l.post()
	}
	return l.shared.Holds(size)
}

// addInline fills the work request in its place: a copy of fresh stores would stall the CPU.
func (l *Link) addInline(prefix, body []byte) {
	tx := &l.tx
	index := len(tx.batch)
	tx.batch = append(tx.batch, verbs.SendWR{})
	wr := &tx.batch[index]
	wr.Op = verbs.OpSendInline
	if tx.staging == nil {
		wr.Buf, wr.Tail = tx.heads[index][:HeaderSize], body
		if len(prefix) > 0 {
			wr.Buf = append(wr.Buf, prefix...)
		}
		return
	}
	wr.Buf, wr.Region = append(append(tx.staging[tx.staged:][:HeaderSize], prefix...), body...), l.reserved.Region()
	tx.staged += tx.inline
	if tx.staged == len(tx.staging) {
		tx.staged = 0
	}
}

// sendBuffer returns registered memory of at most size bytes, and the op that owns
// it. It returns none if the frame should wait for a completion.
func (l *Link) sendBuffer(size int) ([]byte, *verbs.Region, op) {
	tx := &l.tx
	if size > SmallSize {
		if b := l.largeSendBuffer(); b != (pool.Buffer{}) {
			return b.Bytes()[:size], b.Region(), op{large: b}
		}
	}
	last := len(tx.small) - 1
	if last < 0 || size > SmallSize && tx.large.count > 0 {
		return nil, nil, op{}
	}
	b := tx.small[last]
	tx.small = tx.small[:last]
	return b[:min(size, SmallSize)], l.reserved.Region(), op{small: b}
}

func (l *Link) largeSendBuffer() pool.Buffer {
	tx := &l.tx
	last := len(tx.spare) - 1
	if last < 0 {
		if b := l.borrow(&tx.large); b != (pool.Buffer{}) {
			return b
		}
		return l.evict()
	}
	b := tx.spare[last]
	tx.spare = tx.spare[:last]
	return b
}

// Lend returns a registered buffer for the caller to fill from HeaderSize on, and then
// pass to SendInPlace or release. It has none if the pool has none, or if the provider
// copies large frames anyway.
func (l *Link) Lend() (pool.Buffer, bool) {
	if l.state != working || l.tx.inline >= LargeSize {
		return pool.Buffer{}, false
	}
	l.trimDue = true // which ends a refusal
	b := l.largeSendBuffer()
	if b == (pool.Buffer{}) {
		return b, false
	}
	l.disown(&l.tx.large) // frames must not wait for it
	return b, true
}

// FitsInPlace reports whether the peer's next receive can be expected to hold n bytes.
func (l *Link) FitsInPlace(n int) bool {
	largeComing := l.tx.peerLargeMap != 0 && (l.credits.available() == 0 || l.nextIsLarge())
	return HeaderSize+n <= l.tx.peerSmall || largeComing && HeaderSize+n <= l.tx.peerLarge
}

// SendInPlace is like Send for the first n bytes of a lent buffer, without a copy.
// If they can go now, in one frame, it takes the buffer.
func (l *Link) SendInPlace(s Signals, b pool.Buffer, n int) bool {
	if HeaderSize+n > l.room() {
		return false
	}
	l.Counters.SentInPlace++
	l.setBorrowed(&l.tx.large, l.tx.large.count+1)
	l.SentBulk()
	l.tx.batch = append(l.tx.batch, verbs.SendWR{Op: verbs.OpSend, Buf: b.Bytes()[:HeaderSize+n], Region: b.Region()})
	l.seal(s, true, &op{large: b})
	return true
}

// seal spends a credit and a slot on the last frame of the batch, and writes its header.
func (l *Link) seal(s Signals, whole bool, o *op) {
	tx, flags := &l.tx, s.Flags
	wr := &tx.batch[len(tx.batch)-1]
	if whole {
		flags |= s.IfWhole
	}
	if l.rx.shrink {
		flags, l.rx.shrink = flags|flagShrink, false
	}
	header{flags, l.credits.spend(), s.Window, l.rx.largeMap}.put(wr.Buf)
	tx.padding, tx.stalled = max(0, tx.padding-1), false
	tx.opening.sent()
	wr.ID = unsignalledID
	if l.kept.frames != nil {
		l.keep(wr, o)
	}
	// Soft-iWARP may still read a buffer after a later send has completed. Delivered needs
	// the completion of any frame that may be the last.
	mayBeLast := l.shared == nil && (tx.finishing || l.credits.available() <= l.credits.floor)
	o.covers = tx.slots.take(wr.Op != verbs.OpSendInline || mayBeLast)
	if o.covers > 0 {
		l.signal(wr, *o)
	}
	l.Counters.FramesSent++
	race.Sending()
}

// signal asks for wr's completion, and files o under its id.
func (l *Link) signal(wr *verbs.SendWR, o op) {
	tx := &l.tx
	index := len(tx.ops)
	if last := len(tx.freeOps) - 1; last >= 0 {
		index, tx.freeOps = tx.freeOps[last], tx.freeOps[:last]
	} else {
		tx.ops = append(tx.ops, op{})
	}
	o.busy = true
	tx.ops[index] = o
	wr.ID, wr.Signal = uint64(index), true
	l.needsPoll = true
}

// sent handles a completion of the send queue.
func (l *Link) sent(c *verbs.Completion) {
	tx := &l.tx
	if c.ID >= uint64(len(tx.ops)) || !tx.ops[c.ID].busy {
		if c.Status == verbs.Success {
			l.Lose(errors.New("the device completed work that was not posted"))
		} else {
			l.failed(c, "a SEND", verbs.OpSend)
		}
		return
	}
	o := tx.ops[c.ID]
	tx.ops[c.ID] = op{}
	tx.freeOps = append(tx.freeOps, int(c.ID))
	if o.transfer != nil {
		l.transferred(o.transfer, c)
		return
	}
	if c.Status != verbs.Success {
		l.failed(c, "a SEND", verbs.OpSend)
	}
	tx.slots.completed(o.covers)
	switch {
	case o.small != nil:
		tx.small = append(tx.small, o.small)
	case o.large != pool.Buffer{} && !l.kept.takeOver(&o):
		l.reuseLarge(o.large)
	}
}

func (l *Link) reuseLarge(b pool.Buffer) {
	tx := &l.tx
	if tx.large.count > tx.large.share && l.state == working { // else it waits for the QP's end
		l.giveBack(&tx.large, b)
	} else {
		tx.spare = append(tx.spare, b)
	}
}
