// Package tie holds the rules of a connection that has a TCP connection beside its fast
// path: the frames on that connection, the switch from one path to the other, and the
// secret that proves both to have the same peer.
//
// It is passive. It has no lock or timer and does no I/O.
package tie

import (
	"encoding/binary"
	"fmt"

	"github.com/sluice-rdma/sluice/internal/link"
)

const (
	// HeaderSize is the size of the header that starts every frame on TCP.
	// docs/protocol.md has the layout.
	HeaderSize = 24
	// MaxPayload is the most that follows it.
	MaxPayload = 32<<10 - HeaderSize
)

// A Kind says what a frame is for. Unknown ones are ignored.
type Kind uint8

const (
	// Data carries stream bytes and signals. The receiver drops the bytes that it has.
	Data Kind = iota + 1
	// Will is like Data, for the receiver to use only once the fast path has ended.
	Will
	// Left says that the sender has given up the fast path of Epoch, and goes on with Data.
	Left
	// Moved says that the sender goes on on the fast path of Epoch, and sends no more Data.
	Moved
	// Addresses lists where the listener takes a new fast path.
	Addresses
	// Ping asks for a Pong, on TCP.
	Ping
	Pong
)

// A Frame is one frame on TCP.
type Frame struct {
	Kind Kind
	// Flags and Window are as on the fast path.
	Flags  link.Flags
	Window uint32
	Epoch  uint32
	// Offset is the place in the stream of Payload's first byte.
	Offset  uint64
	Payload []byte
}

// Append adds the frame to b.
func (f *Frame) Append(b []byte) []byte {
	b = append(b, byte(f.Kind), 0)
	b = binary.LittleEndian.AppendUint16(b, uint16(f.Flags))
	b = binary.LittleEndian.AppendUint32(b, uint32(len(f.Payload)))
	b = binary.LittleEndian.AppendUint64(b, f.Offset)
	b = binary.LittleEndian.AppendUint32(b, f.Window)
	b = binary.LittleEndian.AppendUint32(b, f.Epoch)
	return append(b, f.Payload...)
}

// Parse returns the frame at the start of b, and its size, which is zero if b holds only
// part of it. The payload lies in b.
func Parse(b []byte) (f Frame, size int, err error) {
	if len(b) < HeaderSize {
		return f, 0, nil
	}
	le := binary.LittleEndian
	payload := le.Uint32(b[4:])
	if payload > MaxPayload {
		return f, 0, link.Violation(fmt.Sprintf("it sent a frame of %d bytes on TCP", payload))
	}
	size = HeaderSize + int(payload)
	if size > len(b) {
		return f, 0, nil
	}
	return Frame{Kind(b[0]), link.Flags(le.Uint16(b[2:])), le.Uint32(b[16:]), le.Uint32(b[20:]), le.Uint64(b[8:]), b[HeaderSize:size]}, size, nil
}

// News returns the part of a payload that starts at offset which a receiver lacks that
// has had the stream up to arrived. It reports false if bytes are missing in between.
func News(offset uint64, payload []byte, arrived uint64) ([]byte, bool) {
	if offset > arrived {
		return nil, false
	}
	return payload[min(arrived-offset, uint64(len(payload))):], true
}
