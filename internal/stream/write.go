package stream

import (
	"fmt"
	"net"
	"os"
	"sync"
	"syscall"

	"github.com/sluice-rdma/sluice/internal/cm"
	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/rcqp"
)

const (
	// FrameSize is the payload that is sure to fit one large frame.
	FrameSize = 64 << 10
	// A write of up to maxStagedWrite that cannot go at once is copied aside, to
	// join the next frame. For a larger one, waiting is cheaper than the copy.
	maxStagedWrite = 8 << 10
	// stagedBatch is as much as a burst of small writes gathers by choice.
	stagedBatch = 16 << 10
)

type frameBuffer [FrameSize]byte

var frameBuffers = sync.Pool{New: func() any { return new(frameBuffer) }}

type outbound struct {
	side
	// accepted counts the bytes that were sent or staged. It never passes limit.
	accepted, limit uint64
	// staged is accepted and not yet sent. It lies in stage.
	staged []byte
	stage  *frameBuffer
	// pending is the rest of the Write that is under way, and the caller's memory.
	// Whoever makes progress sends from it.
	pending []byte
	// registered, if held, is the buffer that pending fills, and can go as it is.
	registered pool.Buffer
	// taken says that the QP has taken registered.
	taken bool

	stagedBytes, stalls uint64
}

func (out *outbound) room() int { return int(out.limit - out.accepted) }

func (s *Stream) windowGranted(limit uint32) error {
	out := &s.out
	more := uint64(limit - uint32(out.limit))
	if more > cm.MaxWindow-uint64(out.room()) {
		return rcqp.Violation("it took back its window, or made it too large")
	}
	if out.limit += more; more > 0 && len(out.pending) > 0 && len(out.pending) <= maxStagedWrite {
		s.q.Wake(&out.waiter)
	}
	return nil
}

// Write implements io.Writer. The bytes that it counts will reach the peer
// unless the connection is lost.
func (s *Stream) Write(p []byte) (int, error) {
	s.enter(&s.out.side)
	defer s.leave(&s.out.side)
	return s.write(p)
}

// TryWrite writes as much of p as it can without waiting. It leaves errors to Write.
func (s *Stream) TryWrite(p []byte) int {
	s.q.Lock()
	defer s.q.Unlock()
	out := &s.out
	if out.busy || s.writeError() != nil {
		return 0
	}
	start := out.accepted
	s.offer(p)
	rest := out.pending
	if out.pending = nil; len(rest) > 0 && s.stage(rest) {
		s.q.Pump()
	}
	return int(out.accepted - start)
}

// offer sends what can go of p, and leaves the rest pending.
func (s *Stream) offer(p []byte) {
	if len(s.out.staged) > 0 && s.stage(p) {
		// The QP is watched while bytes are staged, so a poll would only end the
		// batch early.
		if len(s.out.staged) >= stagedBatch {
			s.q.Poll()
		}
		return
	}
	s.out.pending = p
	if s.q.Pump(); len(s.out.pending) > 0 {
		s.q.Poll()
	}
}

// WriteBuffers writes the slices as one Write, and joins the small ones.
func (s *Stream) WriteBuffers(bufs [][]byte) (total int64, err error) {
	s.enter(&s.out.side)
	defer s.leave(&s.out.side)
	if s.writeError() != nil {
		for _, p := range bufs {
			total += int64(len(p))
		}
		n, err := s.refuse(int(min(total, FrameSize+1)))
		return int64(n), err
	}
	for i, p := range bufs {
		if i == len(bufs)-1 && len(s.out.staged) == 0 || !s.stage(p) {
			n, err := s.write(p)
			if err != nil {
				return total + int64(n), err
			}
		}
		total += int64(len(p))
	}
	s.pumpStaged()
	return total, nil
}

// pumpStaged polls if bytes are left, since the send slots may be free by now.
func (s *Stream) pumpStaged() {
	if s.q.Pump(); len(s.out.staged) > 0 {
		s.q.Poll()
	}
}

func (s *Stream) write(p []byte) (int, error) {
	if s.writeError() != nil {
		return s.refuse(len(p))
	}
	out := &s.out
	start := out.accepted
	s.offer(p)
	var err error
	for stalled := false; len(out.pending) > 0; s.q.Wait(&out.waiter) {
		if err = s.writeError(); err != nil {
			break
		}
		if s.stage(out.pending) {
			out.pending = nil
			s.q.Pump()
			break
		}
		if out.room() == 0 && !stalled {
			stalled = true
			out.stalls++
		}
	}
	out.pending = nil
	if err != nil {
		s.end.answered = s.end.peerClosed
	}
	return int(out.accepted - start), err
}

var (
	errWriteClosed = fmt.Errorf("%w: CloseWrite was called", syscall.EPIPE)
	errPeerClosed  = fmt.Errorf("%w: the peer has closed the connection", syscall.EPIPE)
)

func (s *Stream) writeError() error {
	switch {
	case s.end.closed:
		return net.ErrClosed
	case s.out.deadline.expired:
		return os.ErrDeadlineExceeded
	case s.end.fin:
		return errWriteClosed
	case s.end.peerUnread:
		return errUnread
	case s.end.peerClosed:
		return errPeerClosed
	}
	return s.q.Err()
}

// refuse answers a write of n bytes that cannot be sent. On TCP, the first write
// after the peer's close succeeds, and TLS counts on that for its last alert.
func (s *Stream) refuse(n int) (int, error) {
	err := s.writeError()
	if err == errPeerClosed && !s.end.answered { //nolint:errorlint // this very value
		if s.end.answered = n > 0; n <= FrameSize {
			return n, nil
		}
	}
	return 0, err
}

// stage accepts all of p for a later frame, or nothing.
func (s *Stream) stage(p []byte) bool {
	out := &s.out
	if len(p) == 0 {
		return true
	}
	if len(p) > maxStagedWrite || len(p) > out.room() || s.writeError() != nil {
		return false
	}
	if out.stage == nil {
		out.stage = frameBuffers.Get().(*frameBuffer)
		out.staged = out.stage[:0]
	}
	if len(p) > cap(out.staged)-len(out.staged) {
		return false
	}
	out.staged = append(out.staged, p...)
	out.accepted += uint64(len(p))
	out.stagedBytes += uint64(len(p))
	return true
}

func (s *Stream) dropStaged() {
	if s.out.stage != nil {
		frameBuffers.Put(s.out.stage)
		s.out.stage, s.out.staged = nil, nil
	}
}

func (s *Stream) sendData() {
	out := &s.out
	if !s.end.fin && s.q.Gathering(len(out.staged)+len(out.pending)) {
		return
	}
	for len(out.staged) > 0 {
		n, ok := s.send(out.staged)
		if !ok {
			return
		}
		s.live.empty = 0
		if out.staged = out.staged[n:]; len(out.staged) == 0 {
			s.q.Flush()
			s.dropStaged()
			s.q.Wake(&out.waiter)
		}
	}
	for len(out.pending) > 0 && out.room() > 0 && !s.end.fin && !s.end.peerClosed {
		n, ok := s.sendPending()
		if !ok {
			return
		}
		s.live.empty = 0
		out.accepted += uint64(n)
		if out.pending = out.pending[n:]; len(out.pending) == 0 {
			s.q.Wake(&out.waiter)
		}
	}
}

func (s *Stream) sendPending() (int, bool) {
	out := &s.out
	if n := len(out.pending); out.registered != (pool.Buffer{}) && n <= out.room() && s.q.StagingFits(n) {
		out.taken = s.q.SendStaged(out.registered, n)
		return n, out.taken
	}
	out.registered = pool.Buffer{}
	return s.send(out.pending[:min(len(out.pending), out.room())])
}
