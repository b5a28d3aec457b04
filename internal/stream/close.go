package stream

import (
	"errors"
	"fmt"
	"io"
	"net"
	"syscall"

	"github.com/sluice-rdma/sluice/internal/link"
)

// An orderly close takes one round trip between the two libraries:
//
//	closer                                 peer
//	buffered bytes, then Fin and Close --> keeps the bytes for its reader
//	disconnects                        <-- CloseAck
//
// An end that has been sent Close has nothing more to deliver, so if both close
// at once, each simply disconnects.
type ending struct {
	local localState
	peer  peerState
	// err is why the connection ended, in whichever state.
	err error
	// due holds the signals that must wait for the buffered bytes.
	due link.Flags
	// said holds the signals of the end that have ever been due.
	said link.Flags
	// finSent says that a frame had carried the end of the stream before Close was called.
	finSent bool
	// wroteAfterClose says that a write has been made after the peer's close.
	wroteAfterClose bool
}

// A localState only moves forward: open, CloseWrite, Close.
type localState uint8

const (
	localOpen localState = iota
	localFinished
	localClosed
)

// A peerState follows the peer's signals:
//
//	peerOpen --Fin--> peerFinished --Close--> peerClosed
//	    |                  +--Close, Unread--> peerClosedUnread
//	    +--Close--> peerClosed
//	    +--Close, Unread--> peerReset
type peerState uint8

const (
	peerOpen peerState = iota
	peerFinished
	peerClosed
	peerClosedUnread
	peerReset
)

var (
	// ErrPeerClosed is the error of a write after the peer's orderly close.
	ErrPeerClosed  = fmt.Errorf("%w: the peer has closed the connection", syscall.EPIPE)
	errWriteClosed = fmt.Errorf("%w: CloseWrite was called", syscall.EPIPE)
	errUnread      = link.Reset(errors.New("the peer closed without reading all that was sent to it"))
)

func (s *Stream) endArrived(flags link.Flags) error {
	end := &s.end
	switch {
	case s.Closed() && flags&(flagClose|flagCloseAck) != 0:
		return net.ErrClosed
	case s.PeerClosed():
		return nil
	case flags&flagClose == 0:
		end.peer = peerFinished
		return nil
	case flags&flagUnread == 0:
		end.peer = peerClosed
	case end.peer == peerFinished:
		end.peer = peerClosedUnread
	default:
		end.peer = peerReset
	}
	end.due, end.said, s.due = 0, flagCloseAck, flagCloseAck
	s.out.dropBuffered()
	return nil
}

// CloseWrite ends the outgoing stream after the bytes that have been accepted.
func (s *Stream) CloseWrite() {
	if s.Writable() {
		s.end.due, s.end.said = flagFin, flagFin
	}
	s.end.local = localFinished
}

// Close ends both directions, and reports whether the peer has yet to hear of it.
// With reset, bytes that are still unread become the peer's error, as on TCP.
func (s *Stream) Close(reset bool) (tellPeer bool) {
	wasEnding := s.Ending()
	s.end.local, s.end.due = localClosed, flagFin|flagClose
	if reset && s.Unread() > 0 {
		s.end.due |= flagUnread
	}
	s.end.finSent = s.end.said != 0 && !wasEnding
	s.end.said = s.end.due
	return !s.PeerClosed() && s.end.err == nil
}

// Ending reports whether bytes, or the signal that they are the last, wait for a frame.
func (s *Stream) Ending() bool { return len(s.out.buffered) > 0 || (s.due|s.end.due)&closeFlags != 0 }

// FinSent reports whether Close has nothing to add to what the peer will read.
func (s *Stream) FinSent() bool { return s.end.finSent }

// Restate makes the signals of the end due again, for a new path.
func (s *Stream) Restate() { s.end.due, s.end.finSent = s.end.said, false }

// Fail notes the end of the connection. The unread bytes can still be read.
func (s *Stream) Fail(err error) {
	s.end.err, s.out.area = err, nil // the will stays as it is
	s.out.dropBuffered()
}

// Err returns what Fail was given, or nil.
func (s *Stream) Err() error { return s.end.err }

// Closed reports whether Close has been called.
func (s *Stream) Closed() bool { return s.end.local == localClosed }

// PeerClosed reports whether the peer's Close has arrived.
func (s *Stream) PeerClosed() bool { return s.end.peer >= peerClosed }

// Writable reports whether more bytes may be accepted.
func (s *Stream) Writable() bool {
	return s.end.local == localOpen && !s.PeerClosed() && s.end.err == nil
}

// InputEnd returns what follows the last byte, or nil while more can arrive.
func (s *Stream) InputEnd() error {
	switch {
	case s.in.discarding:
		return io.EOF
	case s.end.peer == peerReset:
		return errUnread
	case s.end.peer != peerOpen:
		return io.EOF
	}
	return s.end.err
}

// OutputEnd says why a stream is not Writable.
func (s *Stream) OutputEnd() error {
	switch {
	case s.Closed():
		return net.ErrClosed
	case s.end.local == localFinished:
		return errWriteClosed
	case s.end.peer > peerClosed:
		return errUnread
	case s.end.peer == peerClosed:
		return ErrPeerClosed
	}
	return s.end.err
}

// Refuse answers a write of n bytes to a stream that is not Writable. On TCP, the first
// write after the peer's close succeeds, and TLS counts on that for its last alert.
func (s *Stream) Refuse(n int) (int, error) {
	if s.end.local == localOpen && s.end.peer == peerClosed && !s.end.wroteAfterClose {
		s.end.wroteAfterClose = n > 0
		if n <= FrameSize {
			return n, nil
		}
	}
	return 0, s.OutputEnd()
}

// Interrupted notes a write that failed half-way. It counts as that first write.
func (s *Stream) Interrupted() { s.end.wroteAfterClose = s.PeerClosed() }
