// Package stream holds the rules of a byte stream with TCP's behaviour: the byte
// window, the bytes that wait on the heap, the close states and liveness.
//
// A Stream is passive. It has no lock or timer and does no I/O. Its owner tells it of
// each frame that arrives or goes, and asks what the next header must say.
package stream

import "github.com/sluice-rdma/sluice/internal/link"

// The signals of a stream. docs/protocol.md says what each means.
const (
	flagPing = link.FirstUserFlag << iota
	flagPong
	flagFin
	flagClose
	flagUnread
	flagCloseAck

	// NextFlag is the first that a stream leaves free.
	NextFlag
	// EndFlags are those of a frame that can change the close state.
	EndFlags = flagFin | flagClose | flagCloseAck

	closeFlags = flagFin | flagClose | flagUnread
)

// MinWindow and MaxWindow bound a stream's byte window.
const (
	MinWindow = 1 << 10
	MaxWindow = 1 << 30
)

// Config holds a stream's settings, with the defaults filled in.
type Config struct {
	// Window is how many unread bytes the peer may send.
	Window int
	// Unit is a size that the peer must be able to send whole, or zero.
	Unit int
	// Budget counts the unread bytes of all the streams that share it.
	Budget *Budget
}

// A Stream is one end of a stream.
type Stream struct {
	in   inbound
	out  outbound
	end  ending
	live liveness
	// due holds the signals for the next frame.
	due link.Flags
}

// New returns a stream whose handshake granted cfg.FirstWindow and was granted peerWindow.
func New(cfg Config, peerWindow int) Stream {
	return Stream{in: newInbound(cfg), out: outbound{limit: uint64(peerWindow)}}
}

// Arrived takes in a frame with size bytes of the stream. An error ends the
// connection, and those bytes do not count.
func (s *Stream) Arrived(flags link.Flags, window uint32, size int) error {
	if err := s.out.granted(window); err != nil {
		return err
	}
	return s.ArrivedLate(flags, size)
}

// ArrivedLate is Arrived for a Will, which grants nothing.
func (s *Stream) ArrivedLate(flags link.Flags, size int) error {
	if flags&flagCloseAck != 0 && !s.Closed() {
		return link.Violation("it acknowledged a close that was not sent")
	}
	if size > 0 {
		if err := s.dataArrived(size); err != nil {
			return err
		}
	}
	if flags&flagPing != 0 {
		s.due |= flagPong
	}
	if flags&EndFlags != 0 {
		return s.endArrived(flags)
	}
	return nil
}

// A Header is what the stream has to say in a frame.
type Header struct {
	Flags link.Flags
	// Last holds the signals that go only with the last of the buffered bytes, or after them.
	Last   link.Flags
	Window uint32
}

// Header returns that of the next frame.
func (s *Stream) Header() Header {
	limit, _ := s.in.wanted()
	return Header{s.due, s.end.due, uint32(max(s.in.limit, limit))}
}

// HeaderSent notes that a frame has gone with h.
func (s *Stream) HeaderSent(h Header) {
	s.due, s.end.due = 0, s.end.due&^h.Last
	s.in.limit += uint64(h.Window - uint32(s.in.limit))
}

// OwesFrame reports whether a signal or a grant is worth a frame of its own.
func (s *Stream) OwesFrame() bool {
	return s.due != 0 || s.end.due != 0 && len(s.out.buffered) == 0 || s.in.grantDue()
}

// Backlog reports whether something waits to be sent that no further call of the
// application would send.
func (s *Stream) Backlog() bool { return len(s.out.buffered) > 0 || s.due|s.end.due != 0 }

// Counters count a stream's bytes.
type Counters struct {
	BytesRead, BytesWritten uint64
	// These bytes were copied once more: to wait for a slow reader, or for a frame.
	BytesCopiedOut, BytesBuffered uint64
}

// Counters returns the counts so far.
func (s *Stream) Counters() Counters {
	return Counters{s.in.consumed - s.in.discarded, s.out.accepted, s.in.copiedOut, s.out.everBuffered}
}
