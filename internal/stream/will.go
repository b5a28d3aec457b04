package stream

import (
	"encoding/binary"

	"github.com/sluice-rdma/sluice/internal/link"
)

// A Will is what an end has accepted and not sent. It leaves that where the peer finds it
// when the link ends, so that it need not wait for a peer that is frozen.
type Will struct {
	// Offset is the place of Bytes in the stream, and Flags are the signals that follow them.
	Offset uint64
	Bytes  []byte
	Flags  link.Flags
}

// In shared memory a will is a word with its size and flags, an offset, and the bytes.
// The word is written last and in one store, so a will is whole wherever its process dies.
const willHeaderSize = 16

// Will returns the stream's.
func (s *Stream) Will() Will {
	return Will{s.SentOffset(), s.out.buffered, (s.due | s.end.due) & closeFlags}
}

// BufferIn makes the stream keep its buffered bytes in area, as a will. None may be buffered yet.
func (s *Stream) BufferIn(area []byte) { s.out.area = area }

// SealWill adds the signals that are due to the will in shared memory. It reports false if
// there is no such will, or if the buffered bytes have outgrown it.
func (s *Stream) SealWill() bool {
	out := &s.out
	if out.area == nil || out.outgrown {
		return false
	}
	if out.buffered == nil {
		out.startBuffer()
	}
	out.publish(s.Will().Flags)
	return true
}

func (out *outbound) publish(flags link.Flags) {
	binary.LittleEndian.PutUint32(out.area, uint32(out.inArea)|uint32(flags)<<16)
}

// ParseWill reads the will that a peer has left in area. A size that does not fit is cut.
func ParseWill(area []byte) Will {
	word, bytes := binary.LittleEndian.Uint32(area), area[willHeaderSize:]
	return Will{binary.LittleEndian.Uint64(area[8:]), bytes[:min(int(uint16(word)), len(bytes))], link.Flags(word >> 16)}
}
