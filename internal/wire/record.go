// Package wire has the formats that Sluice puts on TCP, and the secret that ties a fast path
// to a TCP connection. It does no I/O. docs/protocol.md has the layouts.
package wire

import (
	"encoding/binary"
	"errors"
	"fmt"
	"syscall"
)

// Version is that of every format between two Sluice libraries. Unlike versions do not mix.
const Version = 2

// Reset returns the error for a connection that was lost. It matches ECONNRESET and nothing
// else: callers would take a timeout in the cause for one that they can recover from.
func Reset(cause error) error {
	return fmt.Errorf("%w: %s", syscall.ECONNRESET, cause.Error())
}

// Violation returns the error for a peer that broke the protocol.
func Violation(what string) error {
	return Reset(errors.New("the peer broke Sluice's protocol: " + what))
}

// A Kind is the first byte of a record.
type Kind uint8

const (
	// Data is followed by the stream's bytes from Offset on. It also says that later bytes come on TCP.
	Data Kind = iota + 1
	// Moved says that the bytes from Offset on come on the fast path.
	Moved
	// Beat says nothing. It shows a proxy that the connection is in use.
	Beat
	// Ask asks the listener for an Offer.
	Ask
	// Offered is followed by an Offer.
	Offered
	// Replay is Data for bytes that a Write has counted already. So the stream cannot end within it,
	// as it can within the Data of a Write that has timed out.
	Replay
)

const (
	// HeaderSize is the size of a Header on the wire.
	HeaderSize = 12
	// MaxData is the most bytes that follow one header.
	MaxData = 1<<24 - 1
)

// A Header starts each record, in a direction of TCP that is no longer raw.
type Header struct {
	Kind Kind
	// Size counts the bytes that follow.
	Size   int
	Offset uint64
}

// Append adds the header to b.
func (h Header) Append(b []byte) []byte {
	b = binary.LittleEndian.AppendUint32(b, uint32(h.Kind)|uint32(h.Size)<<8)
	return binary.LittleEndian.AppendUint64(b, h.Offset)
}

// ParseHeader reads the first HeaderSize bytes of b.
func ParseHeader(b []byte) (Header, error) {
	h := Header{Kind(b[0]), int(binary.LittleEndian.Uint32(b) >> 8), binary.LittleEndian.Uint64(b[4:])}
	limit := 0
	switch h.Kind {
	case Data, Replay:
		limit = MaxData
	case Offered:
		limit = MaxOfferSize
	case Moved, Beat, Ask:
	default:
		return h, Violation(fmt.Sprintf("it sent a record of the unknown kind %d", h.Kind))
	}
	if h.Size > limit || h.Offset > 1<<63 {
		return h, Violation(fmt.Sprintf("it sent a record of kind %d with %d bytes, at offset %d", h.Kind, h.Size, h.Offset))
	}
	return h, nil
}
