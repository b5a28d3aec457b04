package link

import "encoding/binary"

// HeaderSize is the size of the header that starts every frame. The payload is
// the rest of the message. docs/protocol.md has the layout.
const HeaderSize = 20

// Flags are the signals that a frame carries.
type Flags uint16

const (
	// flagMore says that larger receives would have let the frame carry more.
	flagMore Flags = 1 << iota
	// flagShrink asks the peer to use up its credits for large receives.
	flagShrink
	// flagCredit marks a credit frame.
	flagCredit
	// FlagEnd says that the stream ends at the frame's offset.
	FlagEnd
	// flagProbe marks a frame that only tries the path. Its payload is no part of the stream.
	flagProbe
	// flagOpen says that the sender's stream has the path.
	flagOpen
)

// A Frame is one that has arrived.
type Frame struct {
	Flags Flags
	// Offset is the place of Payload in the stream.
	Offset uint64
	// Payload lies in a receive.
	Payload []byte
}

type header struct {
	flags Flags
	// credits counts the receives that the sender has posted.
	credits uint16
	offset  uint64
	// large has bit n%64 set if the sender's receive number n is posted, and is large.
	large uint64
}

func (h header) put(b *[HeaderSize]byte) {
	binary.LittleEndian.PutUint16(b[0:], uint16(h.flags))
	binary.LittleEndian.PutUint16(b[2:], h.credits)
	binary.LittleEndian.PutUint64(b[4:], h.offset)
	binary.LittleEndian.PutUint64(b[12:], h.large)
}

func parseHeader(b *[HeaderSize]byte) header {
	le := binary.LittleEndian
	return header{Flags(le.Uint16(b[0:])), le.Uint16(b[2:]), le.Uint64(b[4:]), le.Uint64(b[12:])}
}
