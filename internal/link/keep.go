package link

import (
	"github.com/sluice-rdma/sluice/internal/pool"
)

// A frame is confirmed once the peer's device has it, and credited once the peer's library has
// consumed it. A device that fails can lose what it has confirmed. So the link keeps each payload
// until it is credited. An inline one stays in the staging ring, and a small one is copied. A large
// one stays in its send buffer, and is copied only if a later frame needs that buffer first.
//
// Only frames that cost a credit have numbers here.
type keeper struct {
	// frames is a ring by frame number, with a place for each credit. Its length is a power of two.
	frames []keptFrame
	// These are the numbers of the first frame that is not credited, not confirmed, not passed
	// to another path, and not sent.
	credited, confirmed, passedOn, sent uint64
	// asked is the number after the last frame whose confirmation is on its way.
	asked uint64
	// bytes counts those of all frames, and confirmedBytes those before confirmed.
	bytes, confirmedBytes int
	// bulk is the number after the last frame that was sent from a large buffer.
	bulk uint64
	// buffers counts the frames that own one.
	buffers int
}

type keptFrame struct {
	// payload lies in spare, or in a large buffer. That belongs to the frame's op until the
	// send has completed, and is then held in large.
	payload, spare []byte
	large          pool.Buffer
	// end is the keeper's bytes, with this frame's.
	end int
}

func (k *keeper) at(number uint64) *keptFrame { return &k.frames[number&uint64(len(k.frames)-1)] }

// keep notes the frame that is being sealed. Its payload must stay as it is.
func (k *keeper) keep(payload []byte) {
	f := k.at(k.sent)
	k.bytes += len(payload)
	f.payload, f.end = payload, k.bytes
	k.sent++
}

func (k *keeper) keepCopy(payload []byte) {
	f := k.at(k.sent)
	f.spare = append(f.spare[:0], payload...)
	k.keep(f.spare)
}

// takeOver reports whether a kept frame still needs the buffer of its completed send.
func (k *keeper) takeOver(o *op) bool {
	if o.frames <= k.credited {
		return false
	}
	k.at(o.frames - 1).large = o.large
	k.buffers++
	return true
}

func (k *keeper) confirm(frames uint64) {
	if frames > k.confirmed {
		k.confirmed, k.confirmedBytes = frames, k.at(frames-1).end
	}
}

// releaseBulk forgets the frames from that number on whose credits have come back.
func (l *Link) releaseBulk(number uint64) {
	for k := &l.kept; number < k.credited; number++ {
		f := k.at(number)
		if f.large != (pool.Buffer{}) {
			l.reuseLarge(f.large)
			k.buffers--
		}
		f.payload, f.large = nil, pool.Buffer{}
	}
}

// evict frees the buffer of the oldest kept frame that owns one. Credits may be a long time
// coming, since the peer returns them only in bunches.
func (l *Link) evict() (b pool.Buffer) {
	k := &l.kept
	for number := k.credited; k.buffers > 0; number++ {
		if f := k.at(number); f.large != (pool.Buffer{}) {
			f.spare = append(f.spare[:0], f.payload...)
			b, f.large, f.payload = f.large, pool.Buffer{}, f.spare
			k.buffers--
			break
		}
	}
	return b
}

// trim lets go of the room that evict has made for copies.
func (k *keeper) trim() {
	for i := range k.frames {
		if f := &k.frames[i]; cap(f.spare) > 2*SmallSize {
			f.spare = nil
		}
	}
}

// Unconfirmed returns how many frames the peer's device may lack, and their bytes.
func (l *Link) Unconfirmed() (frames, bytes int) {
	return int(l.kept.sent - l.kept.confirmed), l.kept.bytes - l.kept.confirmedBytes
}

// Confirm sees to it that the frames so far will be confirmed, after a Flush. Most sends ask
// for no completion, and on iWARP one proves nothing. So this takes an empty READ.
func (l *Link) Confirm() {
	if k := &l.kept; max(k.asked, k.confirmed) < k.sent {
		l.Check()
	}
}

// Checking reports whether the empty READ of Check or Confirm is still out.
func (l *Link) Checking() bool { return l.transfers.confirming }

// Check is like Confirm, even if there is nothing to confirm. So it finds a peer that has gone unheard.
func (l *Link) Check() {
	if k := &l.kept; k.sent > 0 && !l.transfers.confirming && l.state == working && l.CanTransfer() {
		k.asked, l.transfers.confirming = k.sent, true
		ts := &l.transfers
		ts.emptyRead[0] = l.EmptyRead()
		ts.confirmation = Transfer{Work: ts.emptyRead[:], confirms: k.sent}
		ts.data.PushFront(&ts.confirmation)
	}
}

// PassOn appends to b the payloads that the peer may not get from this link, for another path to
// carry. Each is passed on once.
func (l *Link) PassOn(b []byte) []byte {
	k := &l.kept
	first := k.confirmed
	if l.state != working {
		first = k.credited
	}
	for number := max(first, k.passedOn); number < k.sent; number++ {
		b = append(b, k.at(number).payload...)
	}
	k.passedOn = k.sent
	return b
}
