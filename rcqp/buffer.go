package rcqp

import (
	"context"
	"errors"
	"fmt"

	"github.com/sluice-rdma/sluice/internal/message"
	"github.com/sluice-rdma/sluice/internal/rc"
)

// minInPlace is the size up to which a device takes a message inline, which is faster
// than reading it from registered memory.
const minInPlace = 256

// A Buffer is memory for one message, which the program fills and then sends or releases.
// Copies of it stand for the same loan.
type Buffer struct {
	q *QP
	// loan holds the bytes, unless frame does. It also tells a stale Buffer.
	loan  message.Buffer
	frame rc.Frame
	size  int
}

// NewBuffer lends memory for a message of size bytes, which may hold what an earlier user
// left. It does not wait. On RDMA, a message of up to 64 KiB gets registered memory while
// the pool has room, and the device then sends it with no copy. Any other is copied, as by Send.
func (q *QP) NewBuffer(size int) (Buffer, error) {
	if size < 0 {
		return Buffer{}, fmt.Errorf("rcqp: no buffer has %d bytes; ask for 0 to MaxMessageSize", size)
	}
	if err := q.checkSize(size); err != nil {
		return Buffer{}, q.wrap("new buffer", err)
	}
	if size > minInPlace && size <= rc.FrameSize {
		if frame, ok := message.Of(q).Stream().NewFrame(); ok {
			return Buffer{q, message.NewBuffer(0), frame, size}, nil
		}
	}
	return Buffer{q: q, loan: message.NewBuffer(size)}, nil
}

func (b Buffer) registered() bool { return b.frame != rc.Frame{} }

// Bytes returns the memory to fill, or nil once it has been sent or released.
func (b Buffer) Bytes() []byte {
	bytes := b.loan.Bytes()
	if bytes != nil && b.registered() {
		return b.frame.Bytes()[message.PrefixSize:][:b.size:b.size]
	}
	return bytes
}

// Release gives back a buffer that will not be sent. The collector does not: one that is
// dropped keeps its registered memory. A second call returns [ErrReleased] and does no harm.
func (b Buffer) Release() error {
	if !b.loan.Release() {
		return ErrReleased
	}
	if b.registered() {
		b.frame.Release()
	}
	return nil
}

// SendBuffer is like Send for the first n bytes of b. It takes b, whose bytes must not be
// touched again. If it fails, b is still the caller's, to send again or release.
func (q *QP) SendBuffer(ctx context.Context, b Buffer, n int) (err error) {
	switch bytes := b.Bytes(); {
	case bytes == nil:
		return ErrReleased
	case b.q != q:
		return errors.New("rcqp: the buffer is another QP's; get one from this QP's NewBuffer")
	case n < 0 || n > len(bytes):
		return fmt.Errorf("rcqp: cannot send %d bytes of a buffer that has %d", n, len(bytes))
	case b.registered():
		err = q.wrap("send", message.Of(q).SendFrame(ctx, b.frame, n))
	default:
		err = q.Send(ctx, bytes[:n])
	}
	if err == nil {
		b.loan.Release()
	}
	return err
}
