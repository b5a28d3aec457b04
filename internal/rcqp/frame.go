package rcqp

import "encoding/binary"

// HeaderSize is the size of the header that starts every frame. The payload is
// the rest of the message. docs/protocol.md has the layout.
const HeaderSize = 16

// Flags are the signals that a frame carries. Unknown ones are ignored.
type Flags uint16

const (
	// flagMore says that the payload was cut short to fit a small receive.
	flagMore Flags = 1 << iota
	// flagShrink asks the peer to use up its credits for large receives.
	flagShrink

	// FirstUserFlag and those above it belong to the User.
	FirstUserFlag
)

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
		return h, nil, violation("it sent a frame shorter than a header")
	}
	return header{
		flags:   Flags(binary.LittleEndian.Uint16(b[0:])),
		credits: binary.LittleEndian.Uint16(b[2:]),
		window:  binary.LittleEndian.Uint32(b[4:]),
		large:   binary.LittleEndian.Uint64(b[8:]),
	}, b[HeaderSize:], nil
}
