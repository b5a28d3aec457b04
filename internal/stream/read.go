package stream

import (
	"io"
	"net"
	"os"

	"github.com/sluice-rdma/sluice/internal/cm"
	"github.com/sluice-rdma/sluice/internal/rcqp"
)

// tightWindow is what new grants shrink to while the process holds more than
// maxUnread bytes that nobody has read.
const (
	tightWindow = 64 << 10
	maxUnread   = 256 << 20
)

type inbound struct {
	side
	// Offsets in the stream: consumed <= arrived <= limit.
	consumed, arrived, limit uint64
	window                   uint64
	// backlog holds bytes that are older than those still in the receives.
	backlog            chunks
	spilled, discarded uint64
	// discard says that nobody will read any more.
	discard bool
	onEnd   func()
}

func (in *inbound) currentWindow() uint64 {
	if unread.Load() > maxUnread {
		return min(in.window, tightWindow)
	}
	return in.window
}

// FirstWindow is what a handshake grants of a window. The limit then runs twice
// as fast as the bytes arrive, so that idle connections cannot together be
// promised far more than maxUnread.
func FirstWindow(window int) int { return min(window, firstWindow) }

const firstWindow = 128 << 10

// wanted returns the limit that is due, and the span that it is measured against.
func (in *inbound) wanted() (limit, span uint64) {
	window, ahead := in.currentWindow(), in.arrived+firstWindow
	return min(in.consumed+window, in.arrived+ahead), min(window, ahead)
}

// grant returns the limit for a header. A limit is never taken back.
func (in *inbound) grant() uint32 {
	limit, _ := in.wanted()
	in.limit = max(in.limit, limit)
	return uint32(in.limit)
}

// grantDue reports whether the limit has moved far enough to be worth a frame.
func (in *inbound) grantDue() bool {
	limit, span := in.wanted()
	// The last step of the opening may be a small one.
	return limit >= in.limit+span/4 || limit > in.limit && in.arrived == in.limit && in.limit < in.window
}

func (s *Stream) dataArrived(size int) error {
	in := &s.in
	if in.arrived += uint64(size); in.arrived > in.limit {
		return rcqp.Violation("it sent more bytes than its window allows")
	}
	if s.end.peerFin {
		return rcqp.Violation("it sent bytes after the end of its stream")
	}
	s.live.empty = 0
	s.q.Wake(&in.waiter)
	return nil
}

// Read implements io.Reader.
func (s *Stream) Read(p []byte) (int, error) { return s.read(p, true) }

// ReadBriefly is like Read, but returns nothing rather than sleep.
func (s *Stream) ReadBriefly(p []byte) (int, error) { return s.read(p, false) }

// Brisk reports whether input has lately come within a spin.
func (s *Stream) Brisk() bool {
	s.q.Lock()
	defer s.q.Unlock()
	return s.q.Brisk()
}

func (s *Stream) read(p []byte, maySleep bool) (int, error) {
	s.enter(&s.in.side)
	defer s.leave(&s.in.side)
	if len(p) == 0 && !s.end.closed {
		return 0, nil
	}
	if err := s.awaitInput(maySleep); err != nil {
		return 0, err
	}
	n := s.in.backlog.read(p)
	for b := s.q.Peek(); len(b) > 0 && n < len(p); b = s.q.Peek() {
		copied := copy(p[n:], b)
		s.q.Consume(copied)
		n += copied
	}
	s.in.consumed += uint64(n)
	s.q.Pump()
	return n, nil
}

// awaitInput returns nil once there is something to read, or if it would have to
// sleep and may not.
func (s *Stream) awaitInput(maySleep bool) error {
	in := &s.in
	for s.q.Reading(); ; {
		switch {
		case s.end.closed:
			return net.ErrClosed
		case in.deadline.expired:
			return os.ErrDeadlineExceeded
		case in.discard:
			return io.EOF
		case in.backlog.size > 0 || len(s.q.Peek()) > 0:
			return nil
		case s.inputEnd() != nil:
			return s.inputEnd()
		case maySleep:
			s.q.Wait(&in.waiter)
		case !s.q.WaitBriefly(&in.waiter):
			return nil
		}
	}
}

// inputEnd returns what follows the last byte, or nil while more can arrive.
func (s *Stream) inputEnd() error {
	switch {
	case s.end.peerReset:
		return errUnread
	case s.end.peerFin, s.in.discard:
		return io.EOF
	}
	return s.q.Err()
}

func (s *Stream) spill() {
	if s.in.discard {
		s.discardInput()
	}
	for b := s.q.Peek(); len(b) > 0; b = s.q.Peek() {
		s.in.backlog.write(b)
		s.in.spilled += uint64(len(b))
		s.q.Consume(len(b))
	}
}

func (s *Stream) discardInput() {
	s.in.discard = true
	dropped := s.in.backlog.size
	s.in.backlog.reset()
	for b := s.q.Peek(); len(b) > 0; b = s.q.Peek() {
		dropped += len(b)
		s.q.Consume(len(b))
	}
	s.in.consumed += uint64(dropped)
	s.in.discarded += uint64(dropped)
}

// CloseRead makes Read return io.EOF, and drops what arrives from now on.
func (s *Stream) CloseRead() error {
	return s.locked(func() {
		s.discardInput()
		s.q.Wake(&s.in.waiter)
		s.q.Pump()
	})
}

// SetWindow changes how many unread bytes the peer may send.
func (s *Stream) SetWindow(size int) error {
	return s.locked(func() {
		s.in.window = uint64(min(max(size, cm.MinWindow), cm.MaxWindow))
		s.q.Pump()
	})
}
