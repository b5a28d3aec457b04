package link

import (
	"iter"

	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A send completion proves nothing about the peer's library, and a returned credit does. So
// a link whose stream may go on elsewhere keeps each payload until its credit is back. A
// small one is copied. A large one stays in its send buffer, and is copied only if a later
// frame needs that buffer first.
type keeper struct {
	// frames is a ring by frame number, with a place for each credit. It is nil if nothing is kept.
	frames []keptFrame
	// released is the number of the oldest frame that is kept.
	released uint64
	// buffers counts the frames that own one.
	buffers int
}

type keptFrame struct {
	// payload lies in spare, or in a large buffer. That belongs to the frame's op until the
	// send has completed, and is then held in large.
	payload, spare []byte
	large          pool.Buffer
}

func (k *keeper) at(number uint64) *keptFrame { return &k.frames[number%uint64(len(k.frames))] }

// Keep has the link keep the payloads that it is given from now on, for Undelivered.
func (l *Link) Keep() {
	l.kept = keeper{frames: make([]keptFrame, l.credits.peerDepth), released: l.Counters.FramesSent}
}

// keep notes the frame that is being sealed.
func (l *Link) keep(wr *verbs.SendWR, o *op) {
	f := l.kept.at(l.Counters.FramesSent)
	if o.large != (pool.Buffer{}) {
		f.payload, o.frame = wr.Buf[HeaderSize:], l.Counters.FramesSent
		return
	}
	f.payload = append(append(f.spare[:0], wr.Buf[HeaderSize:]...), wr.Tail...)
	if cap(f.payload) <= 2*SmallSize {
		f.spare = f.payload
	}
}

// takeOver reports whether a kept frame still needs the buffer of its completed send.
func (k *keeper) takeOver(o *op) bool {
	if k.frames == nil || o.frame < k.released {
		return false
	}
	k.at(o.frame).large = o.large
	k.buffers++
	return true
}

// releaseCredited forgets the frames whose credits have come back.
func (l *Link) releaseCredited() {
	k := &l.kept
	credited := l.Counters.FramesSent - uint64(l.credits.peerDepth-l.credits.available())
	for k.released < credited {
		f := k.at(k.released)
		k.released++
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
	for number := k.released; k.buffers > 0; number++ {
		if f := k.at(number); f.large != (pool.Buffer{}) {
			b, f.large, f.payload = f.large, pool.Buffer{}, append([]byte(nil), f.payload...)
			k.buffers--
			l.Counters.Evictions++
			break
		}
	}
	return b
}

// KeepsBulk reports whether the link keeps a large payload. Any frame from the peer frees it.
func (l *Link) KeepsBulk() bool {
	for payload := range l.Undelivered() {
		if len(payload) > SmallSize {
			return true
		}
	}
	return false
}

// Undelivered yields the payloads that the peer's library may lack, the oldest first. They
// are valid until the next call of another method.
func (l *Link) Undelivered() iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		for number := l.kept.released; l.kept.frames != nil && number < l.Counters.FramesSent; number++ {
			if !yield(l.kept.at(number).payload) {
				return
			}
		}
	}
}
