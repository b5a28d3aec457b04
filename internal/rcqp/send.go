package rcqp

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

// gatherSize is the payload from which a frame is worth its cost by itself.
const gatherSize = SmallSize / 2

type sender struct {
	slots  sendSlots
	inline int
	// batch is the work for the next post, and headers holds that of inline frames.
	batch   []verbs.SendWR
	headers [][HeaderSize]byte
	ops     []op
	freeOps []int

	small [][]byte      // free small buffers
	spare []pool.Buffer // free large buffers
	large borrowing

	peerSmall, peerLarge int
	peerLargeMap         uint64
	// padding counts the credits that the peer has asked to see spent.
	padding int
	// The dialer must greet, and the other end is muted until then.
	greet, muted bool
	// unheard says that an iWARP dialer's greeting has had no answer.
	unheard bool
	stalled bool
	// These say that the next frame, and the last one, do not wake the peer.
	whispering, whispered bool
}

// An op is signalled work in flight, with what its completion gives back.
type op struct {
	busy     bool
	covers   int
	small    []byte
	large    pool.Buffer
	transfer *transfer
}

func (q *QP) initSender(d depths, inline int, mem []byte) {
	tx := &q.tx
	tx.slots, tx.inline = newSendSlots(d.send), inline
	tx.headers = make([][HeaderSize]byte, d.send+d.read)
	for ; len(mem) >= SmallSize; mem = mem[SmallSize:] {
		tx.small = append(tx.small, mem[:SmallSize:SmallSize])
	}
}

// heard takes in what a frame from the peer means for sending.
func (tx *sender) heard(h header, c *credits) {
	tx.muted, tx.unheard, tx.peerLargeMap = false, false, h.large
	if h.flags&flagShrink != 0 {
		ahead := bits.RotateLeft64(h.large, -int(c.spent%64))
		tx.padding = bits.Len64(ahead & (1<<c.available() - 1))
	}
}

// room returns the size of the peer's next receive, or zero if no frame may go.
func (q *QP) room() int {
	tx := &q.tx
	if !q.credits.canSend() {
		if !tx.stalled {
			tx.stalled = true
			q.counters.CreditStalls++
		}
		return 0
	}
	switch {
	case tx.slots.free == 0 || tx.muted || q.lost != nil:
		return 0
	case tx.peerLargeMap>>(q.credits.spent%64)&1 != 0:
		return tx.peerLarge
	}
	return tx.peerSmall
}

// Gathering reports whether a small payload should wait for more to join it. That
// is so when the peer is half its queue behind: the frame that it must then send
// brings a call of Pump within one round trip.
func (q *QP) Gathering(size int) bool {
	return size <= gatherSize && q.credits.returnExpected()
}

// Send adds a frame with as much of payload as fits, and reports whether it
// could. Only User.Pump calls it, and payload must stay as it is until Pump ends
// or calls Flush.
func (q *QP) Send(flags Flags, payload []byte) (n int, ok bool) {
	tx := &q.tx
	room := q.room()
	if room == 0 {
		return 0, false
	}
	size := HeaderSize + len(payload)
	if size > room {
		size, flags = room, flags|flagMore
	}
	if size > SmallSize {
		q.usedLarge(&tx.large)
	}
	if size <= tx.inline {
		wr := verbs.SendWR{Op: verbs.OpSendInline, Buf: tx.headers[len(tx.batch)][:], Tail: payload[:size-HeaderSize]}
		q.push(flags, &wr, op{})
		return size - HeaderSize, true
	}

	var o op
	if size > SmallSize {
		if o.large = q.largeSendBuffer(); o.large == (pool.Buffer{}) && tx.large.count > 0 {
			return 0, false // one will be back soon
		}
	}
	wr := verbs.SendWR{Op: verbs.OpSend}
	switch last := len(tx.small) - 1; {
	case o.large != pool.Buffer{}:
		wr.Buf, wr.Region = o.large.Bytes()[:size], o.large.Region()
	case last >= 0:
		o.small, tx.small = tx.small[last], tx.small[:last]
		wr.Buf, wr.Region = o.small[:min(size, SmallSize)], q.reserved.Region()
	default:
		return 0, false
	}
	n = copy(wr.Buf[HeaderSize:], payload)
	q.push(flags, &wr, o)
	if n > SmallSize {
		q.post() // so that the device works during the next copy
	}
	return n, true
}

func (q *QP) largeSendBuffer() pool.Buffer {
	tx := &q.tx
	if last := len(tx.spare) - 1; last >= 0 {
		b := tx.spare[last]
		tx.spare = tx.spare[:last]
		return b
	}
	return q.borrow(&tx.large)
}

// Staging returns a registered buffer for the caller to fill from HeaderSize on,
// if the pool has one. The caller passes it to SendStaged or releases it. It is
// of no use, and so refused, where the provider copies large frames anyway.
func (q *QP) Staging() (pool.Buffer, bool) {
	if q.err != nil || q.tx.inline >= LargeSize {
		return pool.Buffer{}, false
	}
	b := q.largeSendBuffer()
	if b == (pool.Buffer{}) {
		return b, false
	}
	q.disown(&q.tx.large) // frames must not wait for it
	return b, true
}

// SendStaged is like Send for the first n bytes of a staging buffer, without a
// copy. If they fit one frame that can go now, it takes the buffer.
func (q *QP) SendStaged(b pool.Buffer, n int) bool {
	if HeaderSize+n > q.room() {
		return false
	}
	q.counters.SentInPlace++
	q.own(&q.tx.large)
	q.usedLarge(&q.tx.large)
	q.push(0, &verbs.SendWR{Op: verbs.OpSend, Buf: b.Bytes()[:HeaderSize+n], Region: b.Region()}, op{large: b})
	return true
}

// StagingFits reports whether the peer's next receive could hold n bytes.
func (q *QP) StagingFits(n int) bool {
	return q.tx.peerLargeMap != 0 && HeaderSize+n <= q.tx.peerLarge &&
		(q.credits.available() == 0 || q.tx.peerLargeMap>>(q.credits.spent%64)&1 != 0)
}

// push spends the credit and the slot, and writes the header at the start of wr.Buf.
func (q *QP) push(flags Flags, wr *verbs.SendWR, o op) {
	tx := &q.tx
	if q.rx.shrink {
		flags, q.rx.shrink = flags|flagShrink, false
	}
	header{flags, q.credits.spend(), q.user.Window(tx.whispering), q.rx.largeMap}.put(wr.Buf)
	tx.padding, tx.greet, tx.stalled = max(0, tx.padding-1), false, false
	tx.muted, tx.whispered, wr.Quiet = tx.unheard, tx.whispering, tx.whispering
	wr.ID = unsignalledID
	// Soft-iWARP may still read a buffer after a later send has completed.
	if o.covers = tx.slots.take(wr.Op != verbs.OpSendInline); o.covers > 0 {
		q.signal(wr, o)
	}
	tx.batch = append(tx.batch, *wr)
	q.counters.FramesSent++
	race.Sending()
}

func (q *QP) signal(wr *verbs.SendWR, o op) {
	tx := &q.tx
	index := len(tx.ops)
	if last := len(tx.freeOps) - 1; last >= 0 {
		index, tx.freeOps = tx.freeOps[last], tx.freeOps[:last]
	} else {
		tx.ops = append(tx.ops, op{})
	}
	o.busy = true
	tx.ops[index] = o
	wr.ID, wr.Signal = uint64(index), true
	q.watch.unsettled = true
}

func (q *QP) owesFrame() bool {
	return q.tx.greet || q.tx.padding > 0 || q.rx.shrink || q.credits.mustReturn()
}

// sendOwn sends the empty frames that this layer needs.
func (q *QP) sendOwn() {
	for q.err == nil && q.owesFrame() {
		if _, ok := q.Send(0, nil); !ok {
			return
		}
	}
}

func (q *QP) sent(c *verbs.Completion) {
	tx := &q.tx
	if c.ID >= uint64(len(tx.ops)) || !tx.ops[c.ID].busy {
		if c.Status == verbs.Success {
			q.lose(errors.New("the device completed work that was not posted"))
		} else {
			q.failedCompletion(c, "a SEND", verbs.OpSend)
		}
		return
	}
	o := tx.ops[c.ID]
	tx.ops[c.ID] = op{}
	tx.freeOps = append(tx.freeOps, int(c.ID))
	if o.transfer != nil {
		q.transferred(o.transfer, c)
		return
	}
	if c.Status != verbs.Success {
		// The buffer stays out until the QP is destroyed.
		if o.large != (pool.Buffer{}) {
			tx.spare = append(tx.spare, o.large)
		}
		q.failedCompletion(c, "a SEND", verbs.OpSend)
		return
	}
	tx.slots.completed(o.covers)
	switch {
	case o.small != nil:
		tx.small = append(tx.small, o.small)
	case o.large == pool.Buffer{}:
	case tx.large.count > tx.large.share:
		q.giveBack(&tx.large, o.large)
	default:
		tx.spare = append(tx.spare, o.large)
	}
}
