// Package message holds the rules of a message connection: how messages lie in the
// byte stream, and how a window is closed without costing its reader the connection.
// It has no lock or timer and does no I/O. docs/protocol.md has the layouts.
package message

import (
	"encoding/binary"
	"fmt"

	"github.com/sluice-rdma/sluice/internal/link"
)

const (
	// PrefixSize is the size of the length that comes before each message.
	PrefixSize = 4
	// MaxSize is the largest limit on a message's size.
	MaxSize = 1 << maxShift

	// maxSmall is the size up to which copying a message costs less than handling it alone.
	maxSmall = 512
)

// PutPrefix writes the prefix of a message of size bytes at the start of b.
func PutPrefix(b []byte, size int) { binary.LittleEndian.PutUint32(b, uint32(size)) }

// Pack lays the first messages in b as they lie in the stream, while they are small and fit.
// It returns those bytes, and how many messages they hold.
func Pack(b []byte, messages [][]byte) (packed []byte, count int) {
	end := 0
	for _, m := range messages {
		if len(m) > maxSmall || PrefixSize+len(m) > len(b)-end {
			break
		}
		PutPrefix(b[end:], len(m))
		end += PrefixSize + copy(b[end+PrefixSize:], m)
		count++
	}
	return b[:end], count
}

// An Assembler cuts a stream into messages.
type Assembler struct {
	// MaxSize is the limit that the handshake agreed.
	MaxSize int

	prefix     [PrefixSize]byte
	havePrefix int
	// rest is the part of buf that is still to come.
	buf  Buffer
	rest []byte
}

// Feed takes bytes up to the end of one message, and returns how many. If that
// completes the message, it returns it too. An error comes again at every later call.
func (a *Assembler) Feed(b []byte) (n int, complete Buffer, err error) {
	if a.buf == (Buffer{}) {
		n = copy(a.prefix[a.havePrefix:], b)
		a.havePrefix += n
		if a.havePrefix < PrefixSize {
			return n, Buffer{}, nil
		}
		size := binary.LittleEndian.Uint32(a.prefix[:])
		if size > uint32(a.MaxSize) {
			a.havePrefix -= n
			return 0, Buffer{}, link.Violation(fmt.Sprintf("it sent a message of %d bytes, and the limit is %d", size, a.MaxSize))
		}
		a.buf = NewBuffer(int(size))
		a.rest = a.buf.block.bytes[:size]
	}
	copied := copy(a.rest, b[n:])
	a.rest = a.rest[copied:]
	if len(a.rest) == 0 {
		complete = a.buf
		a.buf, a.rest, a.havePrefix = Buffer{}, nil, 0
	}
	return n + copied, complete, nil
}

// FeedSmall is a faster Feed for small messages that lie whole at the start of b, up to limit
// of them. It passes each to deliver, and returns how many bytes it took. It takes none unless
// there are two, and leaves errors to Feed. The messages share their memory.
func (a *Assembler) FeedSmall(b []byte, limit int, deliver func(Buffer)) (n int) {
	if limit < 2 || a.Partial() {
		return 0
	}
	b = b[:min(len(b), maxSharedBlock)]
	// Each size is read once, because the peer may still be able to write to b.
	var ends [maxLoans]uint32
	count := 0
	for count < min(limit, maxLoans) && len(b)-n >= PrefixSize {
		size := binary.LittleEndian.Uint32(b[n:])
		if size > uint32(min(maxSmall, a.MaxSize, len(b)-n-PrefixSize)) {
			break
		}
		n += PrefixSize + int(size)
		ends[count] = uint32(n)
		count++
	}
	if count < 2 {
		return 0
	}
	shared, generation := lend(n, count)
	copy(shared.bytes, b[:n])
	start := uint32(0)
	for i, end := range ends[:count] {
		deliver(Buffer{shared, generation | 1<<i, start + PrefixSize, end})
		start = end
	}
	return n
}

// Partial reports whether a message has begun and not ended.
func (a *Assembler) Partial() bool { return a.havePrefix > 0 }
