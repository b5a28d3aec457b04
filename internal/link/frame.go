package link

import "encoding/binary"

// HeaderSize is the size of the header that starts every frame. The payload is
// the rest of the message. docs/protocol.md has the layout.
const HeaderSize = 16

// Flags are the signals that a frame carries. Unknown ones are ignored.
type Flags uint16

const (
	// FlagMore says that larger receives would have let the frame carry more.
	FlagMore Flags = 1 << iota
	// flagShrink asks the peer to use up its credits for large receives.
	flagShrink

	// FirstUserFlag and those above it belong to the layers above.
	FirstUserFlag

	// FlagSetup marks a frame of package setup. It is no part of the stream, and grants no window.
	FlagSetup Flags = 1 << 15
)

// Signals are what the layers above put in a frame's header.
type Signals struct {
	Flags Flags
	// IfWhole are set only if the frame takes all of the body that it is offered.
	IfWhole Flags
	Window  uint32
}

// A Frame is one that has arrived.
type Frame struct {
	Flags  Flags
	Window uint32
	// Payload lies in a receive, or in memory that the peer can still write to.
	Payload []byte
}

type header struct {
	flags Flags
	// credits counts the receives that the sender has posted.
	credits uint16
	window  uint32
	// large has bit n%64 set if the sender's receive number n is large.
	large uint64
}

func (h header) put(b []byte) {
	_ = b[HeaderSize-1]
	binary.LittleEndian.PutUint16(b[0:], uint16(h.flags))
	binary.LittleEndian.PutUint16(b[2:], h.credits)
	binary.LittleEndian.PutUint32(b[4:], h.window)
	binary.LittleEndian.PutUint64(b[8:], h.large)
}

func parseFrame(b []byte) (h header, payload []byte, err error) {
	if len(b) < HeaderSize {
		return h, nil, Violation("it sent a frame shorter than a header")
	}
	if len(b) > LargeSize {
		return h, nil, Violation("it sent a frame larger than any receive")
	}
	return header{
		flags:   Flags(binary.LittleEndian.Uint16(b[0:])),
		credits: binary.LittleEndian.Uint16(b[2:]),
		window:  binary.LittleEndian.Uint32(b[4:]),
		large:   binary.LittleEndian.Uint64(b[8:]),
	}, b[HeaderSize:], nil
}
