package rcqp

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"sync"

	"github.com/sluice-rdma/sluice/internal/message"
)

// ErrWindowClosed is matched by the error of a transfer whose window its owner has closed,
// by itself or with the QP.
var ErrWindowClosed = message.ErrWindowClosed

// A Window is memory that the peer can reach. It is safe for concurrent use.
type Window struct {
	remote Remote
	close  func() error
}

// Expose lets the peer of q, and nobody else, read b until the window or q is closed. It
// cannot write to b. The program may go on writing, and a Read then sees any mix of old and
// new bytes. The window outlives a change of path.
//
// Where the device can confine a key to b and to this connection, it serves the peer by itself, and b
// stays pinned within the pool's budget. All windows on the same bytes share that. Everywhere else,
// and for memory that cannot be pinned, this end's library serves the peer.
func (q *QP) Expose(ctx context.Context, b []byte) (*Window, error) { return q.expose(ctx, b, false) }

// ExposeWritable is like Expose, and lets the peer write to b too.
func (q *QP) ExposeWritable(ctx context.Context, b []byte) (*Window, error) {
	return q.expose(ctx, b, true)
}

func (q *QP) expose(ctx context.Context, b []byte, writable bool) (*Window, error) {
	if len(b) == 0 {
		return nil, errors.New("rcqp: the memory to expose is empty")
	}
	c := message.Of(q)
	w, err := c.Expose(ctx, b, writable)
	if err != nil {
		return nil, q.wrap("expose", err)
	}
	return &Window{
		remote: Remote{c.Own.Token, writable, w.ID(), uint64(len(b))},
		close:  sync.OnceValue(func() error { return q.wrap("close window", w.Close()) }),
	}, nil
}

// Remote returns what the peer needs to reach the window. Send it in a message.
func (w *Window) Remote() Remote { return w.remote }

// Close ends the peer's access. Its transfers fail with [ErrWindowClosed], and the connection goes
// on. If the device serves the window, Close waits up to a second for the peer's library to stop
// using it, and otherwise ends the RDMA path.
//
// Once Close has succeeded, nothing touches the memory. It fails only if the device will not
// let go, and the memory must then never be reused. A second call gives the same result.
func (w *Window) Close() error { return w.close() }

// A Remote names a [Window] to the peer of the QP that exposed it.
type Remote struct {
	token    uint32
	writable bool
	id, size uint64
}

// Size returns the length of the window.
func (r Remote) Size() int64 { return int64(r.size) }

// A Remote keeps the size that programs may have built into their own messages.
const remoteVersion, remoteSize = 2, 37

// MarshalBinary returns 37 bytes, and never fails.
func (r Remote) MarshalBinary() ([]byte, error) {
	le, b := binary.LittleEndian, make([]byte, remoteSize)
	b[0] = remoteVersion
	if r.writable {
		b[21] = 1
	}
	le.PutUint32(b[1:], r.token)
	le.PutUint64(b[5:], r.id)
	le.PutUint64(b[13:], r.size)
	le.PutUint32(b[33:], crc32.ChecksumIEEE(b[:33]))
	return b, nil
}

// UnmarshalBinary takes what MarshalBinary returned, and detects damage.
func (r *Remote) UnmarshalBinary(b []byte) error {
	le := binary.LittleEndian
	if len(b) != remoteSize || b[0] != remoteVersion || le.Uint32(b[33:]) != crc32.ChecksumIEEE(b[:33]) || int64(le.Uint64(b[13:])) < 0 {
		return fmt.Errorf("rcqp: these %d bytes are not a Remote; pass the %d that MarshalBinary returned, unchanged", len(b), remoteSize)
	}
	*r = Remote{le.Uint32(b[1:]), b[21] != 0, le.Uint64(b[5:]), le.Uint64(b[13:])}
	return nil
}

// A Transfer is one range of a batch. Its length is len(Local).
type Transfer struct {
	Local  []byte
	Remote Remote
	Offset int64
}

// Read is ReadBatch for one range.
func (q *QP) Read(ctx context.Context, dst []byte, from Remote, offset int64) error {
	return q.ReadBatch(ctx, []Transfer{{dst, from, offset}})
}

// Write is WriteBatch for one range.
func (q *QP) Write(ctx context.Context, src []byte, to Remote, offset int64) error {
	return q.WriteBatch(ctx, []Transfer{{src, to, offset}})
}

// ReadBatch fills each Local from the peer's window, with no call by the peer's program. Any number
// may run at once. The batch is checked whole before any of it starts. If a range is not within its
// window, a window is closed or ctx ends, the call fails and q still works. After an error, any part
// may have been filled.
//
// Nothing touches a Local after the call returns. A device uses memory from package mempool with no copy.
func (q *QP) ReadBatch(ctx context.Context, batch []Transfer) error {
	return q.wrap("read", q.transfer(ctx, false, batch))
}

// WriteBatch is like ReadBatch, but stores each Local in a window from [QP.ExposeWritable]. When it
// returns nil, the bytes are in the owner's memory before any later message arrives. After an error any
// part may be, but none lands after a later message or transfer. Ranges that overlap leave any mix of their bytes.
func (q *QP) WriteBatch(ctx context.Context, batch []Transfer) error {
	return q.wrap("write", q.transfer(ctx, true, batch))
}

func (q *QP) transfer(ctx context.Context, writes bool, batch []Transfer) error {
	c := message.Of(q)
	for i := range batch {
		switch t := &batch[i]; {
		case t.Remote.id == 0 || t.Remote.token != c.Peer.Token:
			return errors.New("the Remote is not a window of this QP's peer; a window works only on the connection that exposed it")
		case t.Offset < 0 || t.Offset > t.Remote.Size() || int64(len(t.Local)) > t.Remote.Size()-t.Offset:
			return fmt.Errorf("%d bytes at offset %d are not within the window of %d", len(t.Local), t.Offset, t.Remote.size)
		case writes && !t.Remote.writable:
			return errors.New("the window is read-only; have its owner use ExposeWritable")
		}
	}
	b := message.NewBatch()
	for i := range batch {
		t := &batch[i]
		b.Add(message.Range{Local: t.Local, Window: t.Remote.id, Offset: uint64(t.Offset)})
	}
	return c.Transfer(ctx, writes, b)
}
