package rcqp

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"sync"

	"github.com/sluice-rdma/sluice/internal/engine"
	"github.com/sluice-rdma/sluice/internal/message"
)

// ErrWindowClosed is matched by the error of a Read whose window its owner has closed,
// by itself or with the QP.
var ErrWindowClosed = message.ErrWindowClosed

// A Window is memory that the peer can read. It is safe for concurrent use.
type Window struct {
	remote Remote
	close  func() error
}

// Expose lets the peer of q, and nobody else, read b until the window or q is closed. It
// cannot write to b. The program may go on writing, and a Read then sees any mix of old and
// new bytes. b stays pinned, within the pool's budget.
//
// If the device cannot confine a key to one connection, Expose fails with
// [errors.ErrUnsupported], unless cm.Config.TrustPeers is set. No RDMA device can confine
// one to read-only memory, so that takes TrustPeers too.
func (q *QP) Expose(ctx context.Context, b []byte) (*Window, error) {
	c := engine.Of(q)
	if len(b) == 0 {
		return nil, errors.New("rcqp: the memory to expose is empty")
	}
	if err := c.CheckWindows(ctx); err != nil {
		return nil, q.wrap("expose", err)
	}
	e, err := c.ExposeWindow(ctx, b)
	if err != nil {
		return nil, q.wrap("expose", err)
	}
	own, _ := c.Handshakes()
	return &Window{
		remote: Remote{own.Token, e.Range, uint64(len(b))},
		close:  sync.OnceValue(func() error { return q.wrap("close window", e.Close()) }),
	}, nil
}

// Remote returns what the peer needs to read the window. Send it in a message.
func (w *Window) Remote() Remote { return w.remote }

// Close ends the peer's access. Its Reads of the window fail with [ErrWindowClosed], and
// the connection goes on. Close waits for the peer's library to stop reading. After the
// CloseTimeout it waits no longer, and a READ that still comes then ends the connection.
//
// Once Close has succeeded, nothing reads the memory. It fails only if the device will not
// let go, and the memory must then never be reused. A second call gives the same result.
func (w *Window) Close() error { return w.close() }

// A Remote names a [Window] to the peer of the QP that exposed it.
type Remote struct {
	token uint32
	at    engine.Range
	size  uint64
}

// Size returns the length of the window.
func (r Remote) Size() int64 { return int64(r.size) }

const remoteVersion, remoteSize = 1, 37

// MarshalBinary returns 37 bytes, and never fails.
func (r Remote) MarshalBinary() ([]byte, error) {
	b := append(make([]byte, 0, remoteSize), remoteVersion)
	b = binary.LittleEndian.AppendUint32(b, r.token)
	b = binary.LittleEndian.AppendUint64(b, r.at.Window)
	b = binary.LittleEndian.AppendUint64(b, r.at.Addr)
	b = binary.LittleEndian.AppendUint32(b, r.at.Key)
	b = binary.LittleEndian.AppendUint64(b, r.size)
	return binary.LittleEndian.AppendUint32(b, crc32.ChecksumIEEE(b)), nil
}

// UnmarshalBinary takes what MarshalBinary returned. It detects damage, because a READ
// with a wrong key would end the connection.
func (r *Remote) UnmarshalBinary(b []byte) error {
	le := binary.LittleEndian
	if len(b) != remoteSize || b[0] != remoteVersion || le.Uint32(b[33:]) != crc32.ChecksumIEEE(b[:33]) || int64(le.Uint64(b[25:])) < 0 {
		return fmt.Errorf("rcqp: these %d bytes are not a Remote; pass the %d that MarshalBinary returned, unchanged", len(b), remoteSize)
	}
	*r = Remote{le.Uint32(b[1:]), engine.Range{Window: le.Uint64(b[5:]), Addr: le.Uint64(b[13:]), Key: le.Uint32(b[21:])}, le.Uint64(b[25:])}
	return nil
}

// Read fills dst from the peer's window, starting at offset, with no call by the peer's
// program. Any number may run at once. If the range is not within the window, the window
// is closed or ctx ends, Read fails and q still works. dst may then be partly filled.
//
// Nothing touches dst after Read returns, so when ctx ends it waits for the pieces that
// the device has begun. Memory from package mempool is filled with no copy.
func (q *QP) Read(ctx context.Context, dst []byte, from Remote, offset int64) error {
	c := engine.Of(q)
	_, peer := c.Handshakes()
	switch {
	case from.at.Window == 0 || from.token != peer.Token:
		return errors.New("rcqp: the Remote is not a window of this QP's peer; a window works only on the connection that exposed it")
	case offset < 0 || offset > from.Size() || int64(len(dst)) > from.Size()-offset:
		return fmt.Errorf("rcqp: %d bytes at offset %d are not within the window of %d", len(dst), offset, from.size)
	}
	err := c.CheckWindows(ctx)
	at := from.at
	at.Addr += uint64(offset)
	for len(dst) > 0 && err == nil {
		var n int
		n, err = readPiece(ctx, c, dst, at)
		dst, at.Addr = dst[n:], at.Addr+uint64(n)
	}
	return q.wrap("read", err)
}

func readPiece(ctx context.Context, c *engine.Conn, dst []byte, from engine.Range) (int, error) {
	target, err := c.Memory().Target(dst)
	if err != nil {
		return 0, err
	}
	defer target.Release()
	n := len(target.Bytes)
	return n, c.Fetch(ctx, dst[:n], &target, from)
}
