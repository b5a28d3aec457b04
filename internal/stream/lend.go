package stream

import (
	"net"
	"os"

	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/rcqp"
)

// A Sink takes input in place of a Read. It is called with the lock held, and
// must not block.
type Sink interface {
	// Copy takes bytes that it may not keep.
	Copy(b []byte)
	// MayKeep reports whether it wants another buffer.
	MayKeep() bool
	// Keep takes bytes with the registered buffer that holds them, which it must release.
	Keep(b []byte, buf pool.Buffer)
}

// Drain waits for input, and passes whole payloads to the sink until it has had
// want bytes or none is left. Input that has arrived beats the read deadline.
func (s *Stream) Drain(to Sink, want int) error {
	in := &s.in
	s.enter(&in.side)
	defer s.leave(&in.side)
	if err := s.awaitArrival(true); err != nil {
		return err
	}
	for start := in.consumed; in.consumed < in.arrived && in.consumed-start < uint64(want); {
		b := s.q.Peek()
		switch {
		case in.backlog.size > 0:
			b = in.backlog.peek()
			to.Copy(b)
			in.backlog.skip(len(b))
		case len(b) > rcqp.SmallSize && s.q.Detachable() && to.MayKeep():
			to.Keep(b, s.q.Detach())
		default:
			to.Copy(b)
			s.q.Consume(len(b))
		}
		in.consumed += uint64(len(b))
	}
	s.q.Pump()
	return nil
}

// AwaitArrival waits until Drain would not, whatever the read deadline is.
func (s *Stream) AwaitArrival() error {
	s.enter(&s.in.side)
	defer s.leave(&s.in.side)
	return s.awaitArrival(false)
}

func (s *Stream) awaitArrival(timed bool) error {
	in := &s.in
	for s.q.Reading(); ; s.q.Wait(&in.waiter) {
		switch {
		case s.end.closed:
			return net.ErrClosed
		case in.arrived > in.consumed:
			return nil
		case s.inputEnd() != nil:
			return s.inputEnd()
		case timed && in.deadline.expired:
			if s.q.Poll(); in.arrived > in.consumed {
				return nil
			}
			return os.ErrDeadlineExceeded
		}
	}
}

// Unread returns how many bytes have arrived and not been read.
func (s *Stream) Unread() int {
	s.q.Lock()
	defer s.q.Unlock()
	return int(s.in.arrived - s.in.consumed)
}

// OnInputEnd has f called once, on a goroutine of its own, when no more input can arrive.
func (s *Stream) OnInputEnd(f func()) {
	s.q.Lock()
	defer s.q.Unlock()
	if s.in.onEnd = f; s.inputEnd() != nil {
		s.inputEnded()
	}
}

func (s *Stream) inputEnded() {
	if f := s.in.onEnd; f != nil {
		s.in.onEnd = nil
		go f()
	}
}
