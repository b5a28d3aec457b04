package link

import (
	"errors"

	"github.com/sluice-rdma/sluice/internal/fault"
	"github.com/sluice-rdma/sluice/internal/path"
	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/race"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// unsignalledID, with the Op, marks the work that completes only if it fails. Signalled work
// has its index in sender.ops for an id.
const unsignalledID = 2 << 29

// placeSize is the most that goes inline.
const placeSize = 256

type sender struct {
	slots  sendSlots
	inline int
	// batch is the work for the next post.
	batch []verbs.SendWR
	// An inline frame is laid out in staging, a registered ring with a place for each slot,
	// because a card may ignore the inline flag.
	staging []*[placeSize]byte
	staged  int // the next place
	// lasting is inline again if the peer has so few receives that a frame is credited before its
	// place is used again, and otherwise zero.
	lasting int
	// Credit frames take turns in two places of their own, since no more are ever on their way.
	creditPlaces [2][]byte
	// quick is Put's batch.
	quick   [1]verbs.SendWR
	ops     []op
	freeOps []int

	small [][]byte      // free small buffers
	spare []pool.Buffer // free large buffers
	large borrowing
	// starved says that the last frame found no buffer, so the next must wait for a completion.
	starved bool

	peerSmall, peerLarge int
	peerLargeMap         uint64
	// padding bounds the frames that may still be sent only to fill the peer's large receives.
	padding int
	// cut counts the frames with flagMore since all were credited, and lastCut is the number of the last.
	cut, lastCut uint64
	// owesOpen says that the frame with flagOpen is due, and peerOpen that the peer's has come.
	owesOpen, peerOpen bool
}

// An op is signalled work in flight, with what its completion gives back.
type op struct {
	busy   bool
	covers int
	small  []byte
	large  pool.Buffer
	// transfer is set for a chain of transfers, whose kind and size follow.
	transfer *Transfer
	kind     verbs.Op
	bytes    int
	// frames counts those that had been sent, with this one.
	frames uint64
}

func (l *Link) initSender(d depths, inline int, mem, staging []byte) {
	tx := &l.tx
	tx.slots, tx.inline = newSendSlots(d.send), inline
	for i := range d.send {
		tx.staging = append(tx.staging, (*[placeSize]byte)(staging[i*placeSize:]))
	}
	places := staging[len(staging)-2*HeaderSize:]
	tx.creditPlaces = [2][]byte{places[:HeaderSize], places[HeaderSize:]}
	tx.quick[0] = verbs.SendWR{Op: verbs.OpSendInline, Region: l.region}
	for ; len(mem) >= SmallSize; mem = mem[SmallSize:] {
		tx.small = append(tx.small, mem[:SmallSize:SmallSize])
	}
}

// room returns the size of the peer's next receive.
func (l *Link) room() int {
	if l.tx.peerLargeMap>>(l.Counters.FramesSent%MaxDepth)&1 != 0 {
		return l.tx.peerLarge
	}
	return l.tx.peerSmall
}

func (l *Link) canPost() bool {
	return l.tx.slots.free > 0 && l.state == working
}

// CanSend reports whether Send would take a frame.
func (l *Link) CanSend() bool {
	tx := &l.tx
	return l.credits.available() > 0 && l.canPost() && !tx.starved
}

// CaughtUp reports whether the peer has consumed about all that it was sent.
func (l *Link) CaughtUp() bool { return l.credits.caughtUp() && l.kept.confirmed == l.kept.sent }

// Send adds a frame with as much of bufs as fits, for Flush. It returns how much that is, and
// whether a frame could go at all. If their memory cannot be read, the frame is empty and n is path.Faulted.
func (l *Link) Send(flags Flags, offset uint64, bufs [][]byte) (n int, ok bool) {
	if l.credits.available() == 0 || !l.canPost() {
		return 0, false
	}
	size, room := HeaderSize, l.room()
	for i := 0; i < len(bufs) && size <= room; i++ {
		size += len(bufs[i])
	}
	if size > room {
		size, flags = room, flags|flagMore
		l.tx.cut, l.tx.lastCut = l.tx.cut+1, l.kept.sent
	}
	var o op
	wr := l.add(size, flags, &o)
	if wr == nil {
		return 0, false
	}
	n = len(wr.Buf) - HeaderSize
	if fault.Gather(wr.Buf[HeaderSize:], bufs) != nil {
		wr.Buf, n = wr.Buf[:HeaderSize], path.Faulted
	}
	l.seal(wr, flags, offset, &o)
	return n, true
}

// Put is like Send and Flush for all of p, if that goes inline. No frame may be waiting for a Flush.
// The caller deals with a fault in p, which leaves the link as it was.
func (l *Link) Put(p []byte, offset uint64) bool {
	tx, size := &l.tx, HeaderSize+len(p)
	if size > tx.lasting || l.credits.available() == 0 || !l.canPost() {
		return false
	}
	wr, place := &tx.quick[0], tx.staging[tx.staged]
	copy(place[HeaderSize:], p)
	wr.Buf = place[:size]
	tx.nextPlace()
	l.kept.keep(place[HeaderSize:size])
	l.spend(wr, 0, offset, nil)
	l.post(tx.quick[:])
	return true
}

func (tx *sender) nextPlace() {
	tx.staged++
	if tx.staged == len(tx.staging) {
		tx.staged = 0
	}
}

var probePadding = make([]byte, SmallSize-HeaderSize-beaconNameSize)

// probe adds a frame as large as a small receive, which takes several packets where the MTU is small.
func (l *Link) probe(flags Flags) bool {
	_, ok := l.Send(flags|flagProbe, 0, [][]byte{l.beacon.name(), probePadding})
	return ok
}

// Probe sends a dialer's first frame, which on iWARP must come before any of the listener's.
// Soft-iWARP can miss one that comes during its accept until something follows, so call it again
// while there is no answer.
func (l *Link) Probe() {
	if !l.probe(0) {
		l.Confirm()
	}
	l.Flush()
}

// Open tells the peer, at the next Flush, that the stream has the link.
func (l *Link) Open() { l.tx.owesOpen = true }

// PeerOpen reports whether the peer has called Open.
func (l *Link) PeerOpen() bool { return l.tx.peerOpen }

// sendDue adds the frames that the link itself needs sent.
func (l *Link) sendDue() {
	tx := &l.tx
	if tx.owesOpen {
		tx.owesOpen = !l.probe(flagOpen)
	}
	for l.canPost() {
		if tx.peerLargeMap == 0 {
			tx.padding = 0
		}
		var flags Flags
		switch {
		case (tx.padding > 0 || l.rx.shrink) && l.credits.available() > 0:
		case l.credits.mustReturn():
			flags = flagCredit
		default:
			return
		}
		var o op
		wr := l.add(HeaderSize, flags, &o)
		if wr == nil {
			return
		}
		l.seal(wr, flags, 0, &o)
	}
}

// add starts a frame of at most size bytes, whose memory o then owns. It returns nil if the frame
// should wait for a completion.
func (l *Link) add(size int, flags Flags, o *op) *verbs.SendWR {
	tx := &l.tx
	wr := verbs.SendWR{Op: verbs.OpSend, Region: l.region}
	if size > SmallSize {
		l.sentBulk()
		o.large = l.largeSendBuffer()
	}
	switch last := len(tx.small) - 1; {
	case size <= tx.inline && flags&flagCredit != 0:
		wr.Op, wr.Buf = verbs.OpSendInline, tx.creditPlaces[0]
		tx.creditPlaces[0], tx.creditPlaces[1] = tx.creditPlaces[1], wr.Buf
	case size <= tx.inline:
		wr.Op, wr.Buf = verbs.OpSendInline, tx.staging[tx.staged][:size]
		tx.nextPlace()
	case o.large != pool.Buffer{}:
		wr.Buf, wr.Region = o.large.Bytes()[:size], o.large.Region()
	case last < 0 || size > SmallSize && tx.large.count > 0:
		tx.starved = true
		return nil
	default:
		o.small, tx.small = tx.small[last], tx.small[:last]
		wr.Buf = o.small[:min(size, SmallSize)]
	}
	tx.batch = append(tx.batch, wr)
	return &tx.batch[len(tx.batch)-1]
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
// pass to SendInPlace or release. It has none if the pool has none.
func (l *Link) Lend() (pool.Buffer, bool) {
	if l.state != working {
		return pool.Buffer{}, false
	}
	b := l.largeSendBuffer()
	if b == (pool.Buffer{}) {
		return b, false
	}
	l.disown(&l.tx.large) // frames must not wait for it
	return b, true
}

// SendInPlace is like Send for the first n bytes of a lent buffer, without a copy.
// If they can go now, in one frame, it takes the buffer.
func (l *Link) SendInPlace(offset uint64, b pool.Buffer, n int) bool {
	tx := &l.tx
	if l.credits.available() == 0 || !l.canPost() || HeaderSize+n > l.room() {
		return false
	}
	l.setBorrowed(&tx.large, tx.large.count+1)
	l.sentBulk()
	tx.batch = append(tx.batch, verbs.SendWR{Op: verbs.OpSend, Buf: b.Bytes()[:HeaderSize+n], Region: b.Region()})
	l.seal(&tx.batch[len(tx.batch)-1], 0, offset, &op{large: b})
	return true
}

// seal keeps a frame's payload, and makes the frame ready to post.
func (l *Link) seal(wr *verbs.SendWR, flags Flags, offset uint64, o *op) {
	if l.rx.shrink {
		flags, l.rx.shrink = flags|flagShrink, false
	}
	switch k, payload := &l.kept, wr.Buf[HeaderSize:]; {
	case flags&flagCredit != 0:
	case flags&flagProbe != 0:
		k.keep(nil)
	case o.large != pool.Buffer{}:
		k.keep(payload)
		k.bulk = k.sent
	case wr.Op == verbs.OpSendInline && l.tx.lasting > 0:
		k.keep(payload)
	default:
		k.keepCopy(payload)
	}
	// Soft-iWARP may still read a buffer after a later send has completed.
	if wr.Op == verbs.OpSendInline && flags&FlagEnd == 0 {
		o = nil
	}
	l.spend(wr, flags, offset, o)
}

// spend uses a slot for a frame, and as a rule a credit, and writes its header. A frame with an op
// is signalled.
func (l *Link) spend(wr *verbs.SendWR, flags Flags, offset uint64, o *op) {
	tx := &l.tx
	header{flags, l.credits.send(flags&flagCredit != 0), offset, l.rx.largeMap}.put((*[HeaderSize]byte)(wr.Buf))
	tx.peerLargeMap &^= 1 << (l.Counters.FramesSent % MaxDepth)
	if tx.padding > 0 {
		tx.padding--
	}
	l.Counters.FramesSent++
	race.Sending()
	// A link with no READ has only completions to confirm its frames by.
	wr.ID, wr.Signal = unsignalledID, false
	if covers := tx.slots.take(o != nil || !l.CanTransfer()); covers > 0 {
		l.signalFrame(wr, o, covers)
	}
}

func (l *Link) signalFrame(wr *verbs.SendWR, owner *op, covers int) {
	o := op{covers: covers, frames: l.kept.sent}
	if owner != nil {
		o.small, o.large = owner.small, owner.large
	}
	l.signal(wr, o)
	if l.completionsConfirm() {
		l.kept.asked = l.kept.sent
	}
}

func (l *Link) completionsConfirm() bool { return !l.limits.IWARP || !l.CanTransfer() }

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
}

// sent handles a completion of the send queue.
func (l *Link) sent(c *verbs.Completion) {
	tx := &l.tx
	if c.ID >= uint64(len(tx.ops)) || !tx.ops[c.ID].busy {
		if c.Status == verbs.Success {
			l.Lose(errors.New("the device completed work that was not posted"))
		} else {
			l.failedWork(c, verbs.Op(c.ID))
		}
		return
	}
	l.Counters.Completed++
	o := tx.ops[c.ID]
	tx.ops[c.ID] = op{}
	tx.freeOps = append(tx.freeOps, int(c.ID))
	if o.transfer != nil {
		l.transferred(&o, c)
		return
	}
	if c.Status != verbs.Success {
		l.failed(c, "a SEND", verbs.OpSend)
	} else if l.completionsConfirm() {
		l.kept.confirm(o.frames)
	}
	tx.slots.completed(o.covers)
	tx.starved = false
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
