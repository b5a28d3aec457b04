package stream

import (
	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/rcqp"
)

// A Frame is registered memory that the caller fills, and that is then sent
// without a copy if it can go whole.
type Frame struct{ buf pool.Buffer }

// NewFrame reports false if the pool has no room, or if a Frame would save nothing.
func (s *Stream) NewFrame() (Frame, bool) {
	s.q.Lock()
	defer s.q.Unlock()
	buf, ok := s.q.Staging()
	return Frame{buf}, ok
}

// Bytes returns the FrameSize bytes to fill.
func (f Frame) Bytes() []byte { return f.buf.Bytes()[rcqp.HeaderSize:][:FrameSize:FrameSize] }

// Holds reports whether b lies in the frame's memory, or near it.
func (f Frame) Holds(b []byte) bool { return f.buf.Region().Contains(b) }

// Release gives back a frame that will not be written.
func (f Frame) Release() { f.buf.Release() }

// WriteFrame is like Write for the first n bytes of f. It takes f, unless it fails.
func (s *Stream) WriteFrame(f Frame, n int) (int, error) {
	s.enter(&s.out.side)
	defer s.leave(&s.out.side)
	s.out.registered, s.out.taken = f.buf, false
	n, err := s.write(f.Bytes()[:n])
	if s.out.registered = (pool.Buffer{}); !s.out.taken && err == nil {
		f.Release()
	}
	return n, err
}
