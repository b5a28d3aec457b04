package stream

import (
	"encoding/binary"
	"sync"

	"github.com/sluice-rdma/sluice/internal/link"
)

const (
	// FrameSize is the payload that is sure to fit one large frame.
	FrameSize = 64 << 10
	// A write of up to MaxBufferedWrite may be buffered, to join others in the next frame.
	// For a larger one, a frame of its own is cheaper than the copy.
	MaxBufferedWrite = 4 << 10
)

// A Scratch is heap memory for one frame's payload.
type Scratch [FrameSize]byte

var scratches = sync.Pool{New: func() any { return new(Scratch) }}

// NewScratch lends a Scratch, until its Release.
func NewScratch() *Scratch { return scratches.Get().(*Scratch) }

// Release ends the loan.
func (s *Scratch) Release() { scratches.Put(s) }

type outbound struct {
	// accepted counts the bytes that were sent or buffered. It never passes limit.
	accepted, limit uint64
	// buffered is accepted and not yet sent. It lies in area if there is one, and else in
	// scratch, unless it has outgrown them. It is nil while neither is in use.
	buffered     []byte
	scratch      *Scratch
	everBuffered uint64

	// area is shared memory for a Will, of which inArea bytes are filled.
	area     []byte
	inArea   int
	outgrown bool
}

func (out *outbound) granted(limit uint32) error {
	more := uint64(limit - uint32(out.limit))
	if more > MaxWindow-(out.limit-out.accepted) {
		return link.Violation("it took back its window, or made it too large")
	}
	out.limit += more
	return nil
}

// Room returns how many more bytes the peer's window covers.
func (s *Stream) Room() int { return int(s.out.limit - s.out.accepted) }

// Accepted returns how many bytes have been sent or buffered.
func (s *Stream) Accepted() uint64 { return s.out.accepted }

// SentOffset returns the place in the stream of the next byte that a frame carries.
func (s *Stream) SentOffset() uint64 { return s.out.accepted - uint64(len(s.out.buffered)) }

// Sent accepts n bytes that went straight into a frame.
func (s *Stream) Sent(n int) {
	s.out.accepted += uint64(n)
	s.Progressed()
}

// Buffer accepts a small write for a later frame: all of prefix and body, or nothing.
func (s *Stream) Buffer(prefix, body []byte) bool {
	out, size := &s.out, len(prefix)+len(body)
	if len(body) > MaxBufferedWrite || size > s.Room() || len(out.buffered) > 0 && size > cap(out.buffered)-len(out.buffered) {
		return false
	}
	s.BufferAll(prefix, body)
	return true
}

// BufferAll is like Buffer for bytes of any size that the window covers.
func (s *Stream) BufferAll(prefix, body []byte) {
	out, size := &s.out, uint64(len(prefix)+len(body))
	if size == 0 {
		return
	}
	if out.buffered == nil {
		out.startBuffer()
	}
	fits := int(size) <= cap(out.buffered)-len(out.buffered)
	if len(prefix) > 0 {
		out.buffered = append(out.buffered, prefix...)
	}
	out.buffered = append(out.buffered, body...)
	out.accepted += size
	out.everBuffered += size
	out.outgrown = out.outgrown || !fits
	if out.area != nil && !out.outgrown {
		out.inArea += int(size)
		out.publish(0)
	}
}

func (out *outbound) startBuffer() {
	if out.area == nil {
		out.scratch = NewScratch()
		out.buffered = out.scratch[:0]
		return
	}
	binary.LittleEndian.PutUint64(out.area[8:], out.accepted)
	out.buffered = out.area[willHeaderSize:willHeaderSize:len(out.area)]
}

// Buffered returns the bytes that must be sent before any others.
func (s *Stream) Buffered() []byte { return s.out.buffered }

// SentBuffered drops the first n of them. If that is all, their memory is reused,
// so the frames must have been flushed.
func (s *Stream) SentBuffered(n int) {
	s.out.buffered = s.out.buffered[n:]
	if len(s.out.buffered) == 0 {
		s.out.dropBuffered()
	}
	s.Progressed()
}

func (out *outbound) dropBuffered() {
	if out.scratch != nil {
		out.scratch.Release()
	}
	out.scratch, out.buffered, out.inArea, out.outgrown = nil, nil, 0, false
	if out.area != nil {
		out.publish(0)
	}
}
