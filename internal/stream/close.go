package stream

import (
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/sluice-rdma/sluice/internal/rcqp"
)

// An orderly close takes one round trip between the two libraries:
//
//	closer                               peer
//	staged bytes, then Fin and Close --> keeps the bytes for its reader
//	disconnects                      <-- CloseAck
//	                                     disconnects, at the latest after ackGrace
//
// An end that has been sent Close has nothing more to deliver, so if both close
// at once, each simply disconnects.
type ending struct {
	closed bool
	fin    bool
	// due holds the signals that must wait for the staged bytes.
	due      rcqp.Flags
	linger   time.Duration
	waiter   rcqp.Waiter
	peerFin  bool
	peerGone *time.Timer

	peerClosed bool
	// peerUnread says that the peer closed with bytes unread, and peerReset that
	// it had not ended its own stream before.
	peerUnread, peerReset bool
	// answered says that a write has been made after the peer's close.
	answered bool
}

const (
	ackGrace = 2 * time.Second
	// teardownWait bounds how long Close waits for a device to free the QP.
	teardownWait = 5 * time.Second
)

var errUnread = rcqp.Reset(errors.New("the peer closed without reading all that was sent to it"))

func (s *Stream) endArrived(flags rcqp.Flags) error {
	end := &s.end
	if flags&flagCloseAck != 0 && !end.closed {
		return rcqp.Violation("it acknowledged a close that was not sent")
	}
	if end.closed && flags&(flagClose|flagCloseAck) != 0 {
		return net.ErrClosed
	}
	if flags&flagClose != 0 && !end.peerClosed {
		end.peerClosed, end.peerUnread = true, flags&flagUnread != 0
		end.peerReset = end.peerUnread && !end.peerFin
		end.due, s.due = 0, flagCloseAck
		s.dropStaged()
		end.peerGone = time.AfterFunc(ackGrace, func() { s.Abort(errPeerClosed) })
	}
	end.peerFin = true
	s.inputEnded()
	s.wakeAll()
	return nil
}

// Abort ends the connection at once. Calls then fail with err.
func (s *Stream) Abort(err error) {
	s.q.Lock()
	defer s.q.Unlock()
	s.q.Fail(err)
}

// CloseWrite ends the outgoing stream after the bytes that have been accepted.
func (s *Stream) CloseWrite() error {
	return s.locked(func() {
		if !s.end.fin && !s.end.peerClosed {
			s.end.due |= flagFin
		}
		s.stopWriting()
		s.pumpStaged()
	})
}

// stopWriting leaves a Write that is under way with what it has sent so far.
func (s *Stream) stopWriting() {
	s.end.fin = true
	s.q.Wake(&s.out.waiter)
}

// SetLinger sets how long Close waits for the peer. Zero makes it a reset, and a
// negative value restores the configured time.
func (s *Stream) SetLinger(d time.Duration) error {
	if d < 0 {
		d = s.cfg.CloseTimeout
	}
	return s.locked(func() { s.end.linger = d })
}

// Close returns once the peer's library has every accepted byte, or cannot get
// them any more. It ignores the write deadline.
func (s *Stream) Close() error {
	s.q.Lock()
	err := s.close()
	s.q.Unlock()
	timeout := time.NewTimer(teardownWait)
	defer timeout.Stop()
	if !errors.Is(err, net.ErrClosed) {
		select {
		case <-s.q.Destroyed():
		case <-timeout.C:
		}
	}
	return err
}

func (s *Stream) close() error {
	end := &s.end
	if end.closed {
		return net.ErrClosed
	}
	s.q.Poll()
	flags := flagFin | flagClose
	if s.in.arrived > s.in.consumed && !s.in.discard {
		flags |= flagUnread
	}
	end.closed = true
	s.stopWriting()
	s.discardInput()
	s.setDeadline(&s.in.side, time.Time{})
	s.setDeadline(&s.out.side, time.Time{})
	s.wakeAll()
	if end.peerGone != nil {
		end.peerGone.Stop()
	}
	if end.peerClosed || end.linger == 0 || s.q.Err() != nil {
		s.q.Fail(net.ErrClosed)
		return nil
	}

	end.due |= flags
	timeout := time.AfterFunc(end.linger, func() { s.Abort(errLinger) })
	defer timeout.Stop()
	for s.q.Pump(); s.q.Err() == nil; {
		s.q.Wait(&end.waiter)
	}
	if errors.Is(s.q.Err(), errLinger) {
		return fmt.Errorf("%w within %v, so the last bytes may be lost; it may be frozen or cut off", errLinger, end.linger)
	}
	return nil
}

var errLinger = errors.New("the peer did not acknowledge the close")
