// Package rcqp exchanges reliable, ordered messages, and reads and writes the peer's memory with
// no call on its side. It is for programs with a protocol of their own. Package cm makes the
// connections. They use a reliable-connected queue pair where there is one, and work the same on
// shared memory and TCP.
//
// io.EOF and the error of a context are returned bare. A lost peer matches
// syscall.ECONNRESET, sending to one that has closed matches syscall.EPIPE, and using
// a QP after Close matches net.ErrClosed.
package rcqp

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"runtime"
	"slices"

	"github.com/sluice-rdma/sluice/internal/message"
)

var (
	// ErrTooLarge is matched by the error for a message over [QP.MaxMessageSize].
	ErrTooLarge = errors.New("the message is too large")
	// ErrReleased is the error of using a [Message] or a [Buffer] that is no longer held.
	ErrReleased = errors.New("rcqp: the memory was released or sent already")
)

type handle = message.Handle //nolint:unused // package message reaches it through an interface

// A QP is one end of a connection. It is safe for concurrent use.
type QP struct {
	handle //nolint:unused // package message reaches it through an interface
}

// wrap also keeps q from being collected, which would close it, during a call.
func (q *QP) wrap(op string, err error) error {
	runtime.KeepAlive(q)
	if err == nil || err == io.EOF || errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	return fmt.Errorf("rcqp: %s, peer %v: %w", op, q.RemoteAddr(), err)
}

// LocalAddr returns a [*net.TCPAddr].
func (q *QP) LocalAddr() net.Addr { return message.Of(q).Owner().LocalAddr() }

// RemoteAddr returns a [*net.TCPAddr].
func (q *QP) RemoteAddr() net.Addr { return message.Of(q).Owner().RemoteAddr() }

// PeerData returns the bytes that the peer's program put in the handshake.
func (q *QP) PeerData() []byte { return slices.Clone(message.Of(q).Peer.Data) }

// MaxMessageSize returns the size of the largest message, in either direction. It is
// the lesser of the two ends' settings.
func (q *QP) MaxMessageSize() int { return message.Of(q).MaxMessageSize() }

func (q *QP) checkSize(size int) error {
	if limit := q.MaxMessageSize(); size > limit {
		return fmt.Errorf("%w: it has %d bytes, and MaxMessageSize is %d; raise that on both ends, or expose the bytes", ErrTooLarge, size, limit)
	}
	return nil
}

// Send sends p, which may be empty, as one message, and does not use p after it returns.
// It waits while the peer has a window's worth of messages that it has not received. If
// it fails because ctx ends or p is too large, it has sent nothing, and q still works.
//
// A message that was sent reaches the peer unless the connection is lost.
func (q *QP) Send(ctx context.Context, p []byte) error {
	if ctx.Err() == nil && message.Of(q).Put(p) {
		runtime.KeepAlive(q)
		return nil
	}
	_, err := q.SendBatch(ctx, [][]byte{p})
	return err
}

// SendBatch is like a Send for each message, with no other sender's between them, and
// packs small ones into few frames. It returns how many it has sent. If any is too large,
// it sends none.
func (q *QP) SendBatch(ctx context.Context, messages [][]byte) (int, error) {
	largest := 0
	for _, m := range messages {
		largest = max(largest, len(m))
	}
	if err := q.checkSize(largest); err != nil {
		return 0, q.wrap("send", err)
	}
	n, err := message.Of(q).Send(ctx, messages)
	return n, q.wrap("send", err)
}

// A Message is one that has been received. Copies of it stand for the same message.
type Message struct{ buf message.Buffer }

// Bytes returns the message's bytes, which are valid until Release, and nil after it.
// Holding them holds up no other message, and they outlast the QP.
func (m Message) Bytes() []byte { return m.buf.Bytes() }

// Release lets later messages use the memory, so that receiving allocates nothing. A
// second call returns [ErrReleased] and does no harm.
func (m Message) Release() error {
	if !m.buf.Release() {
		return ErrReleased
	}
	return nil
}

// Recv returns the next message, or io.EOF after the peer's Close and its last message.
// If ctx ends first, no message is lost. Those that arrived before the peer was lost are
// still returned.
func (q *QP) Recv(ctx context.Context) (Message, error) {
	var one [1]Message
	_, err := q.RecvBatch(ctx, one[:])
	return one[0], err
}

// RecvBatch waits as Recv does for one message, and then fills the start of into with as
// many as have arrived. It returns their number, or an error, and never both. Small messages
// share up to 2 KiB of memory, which is used again only when all of them have been released.
func (q *QP) RecvBatch(ctx context.Context, into []Message) (int, error) {
	if len(into) == 0 {
		return 0, errors.New("rcqp: RecvBatch has no room for a message; give it a slice with a length")
	}
	n, err := message.Of(q).Receive(ctx, len(into), func(i int, buf message.Buffer) { into[i] = Message{buf} })
	return n, q.wrap("receive", err)
}

// Close ends the connection, its windows and every blocked call. The peer receives the messages
// that were sent, and then io.EOF. Close waits only for the rest of a message whose Send was cut
// short, and fails if that takes longer than the CloseTimeout.
func (q *QP) Close() error { return q.wrap("close", message.Of(q).Close()) }
