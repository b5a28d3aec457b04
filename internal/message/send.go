package message

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/sluice-rdma/sluice/internal/fault"
	"github.com/sluice-rdma/sluice/internal/rc"
	"github.com/sluice-rdma/sluice/internal/vector"
)

// output belongs to the holder of the writing turn.
type output struct {
	hook hook
	head [PrefixSize + tagSize]byte
	// bufs is what is being written. It starts with controls, which were waiting for the turn.
	bufs     [][]byte
	controls []byte
	// ifWhole counts the last bytes of bufs, which must not go if those before them have faulted.
	ifWhole int
}

// packSize is how much of a batch is packed at a time, so that the peer can start on it.
const packSize = 16 << 10

var packs = sync.Pool{New: func() any { return new([packSize]byte) }}

// quickAfter is how many small messages in a row make Put worth a try.
const quickAfter = 4

// Put sends a small message if nothing is in its way, and otherwise reports false. On shared memory,
// taking the two turns would cost more than the rest of a Send.
func (c *Conn) Put(m []byte) (sent bool) {
	if len(m) > min(maxSmall, c.maxSize) || !c.quick.Load() || !c.stream.TryHold() {
		return false
	}
	frame := c.packed[:PrefixSize+len(m)]
	if c.quick.Load() && c.sending.free() && c.writing.free() && !c.unusual.Load() && c.sent+uint64(len(frame)) <= c.granted.Load() {
		le.PutUint32(frame, prefix(kindMessage, len(m)))
		sent = fault.Try(frame[PrefixSize:], m) && c.stream.Put(frame)
		if sent {
			c.sent += uint64(len(frame))
		}
	}
	c.stream.Unhold()
	return sent
}

// Send sends messages that are within MaxMessageSize, each whole or not at all, and
// returns how many.
func (c *Conn) Send(ctx context.Context, messages [][]byte) (sent int, err error) {
	if err := c.beginSending(ctx); err != nil {
		return 0, err
	}
	defer c.sending.give()
	for sent < len(messages) && err == nil {
		n := 1
		if m := messages[sent]; sent == len(messages)-1 || len(m) > maxSmall {
			err = c.sendOne(ctx, m)
		} else {
			n, err = c.sendSmall(ctx, messages[sent:])
		}
		if err == nil {
			sent += n
		}
	}
	c.small++
	if len(messages) != 1 || len(messages[0]) > maxSmall {
		c.small = 0
	} else if c.small >= quickAfter {
		c.quick.Store(true)
	}
	return sent, err
}

func (c *Conn) beginSending(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if err := c.sending.take(ctx); err != nil || !c.quick.Load() {
		return err
	}
	// A Put may still be under way. With the writing turn, nothing else holds the stream for long.
	if err := c.writing.take(ctx); err != nil {
		c.sending.give()
		return err
	}
	c.stream.Hold()
	c.quick.Store(false)
	c.stream.Unhold()
	c.writing.give()
	c.small = 0
	return nil
}

func (c *Conn) sendOne(ctx context.Context, m []byte) error {
	if err := fault.Check(m); err != nil { // once a message has begun, it cannot fail by itself
		return err
	}
	if err := c.reserve(ctx, PrefixSize+len(m)); err != nil {
		return err
	}
	le.PutUint32(c.out.head[:], prefix(kindMessage, len(m)))
	c.out.bufs = append(c.out.bufs, c.out.head[:PrefixSize], m)
	return c.sendFrames(ctx, PrefixSize+len(m))
}

// sendSmall sends the first messages in one write, while they are small and the peer has room.
func (c *Conn) sendSmall(ctx context.Context, messages [][]byte) (count int, err error) {
	if err := c.reserve(ctx, PrefixSize+len(messages[0])); err != nil {
		return 0, err
	}
	buf := packs.Get().(*[packSize]byte)
	defer packs.Put(buf)
	packed, count, err := pack(buf[:min(c.granted.Load()-c.sent, packSize)], messages)
	if err != nil {
		c.dropFrame()
		return 0, err
	}
	c.out.bufs = append(c.out.bufs, packed)
	return count, c.sendFrames(ctx, len(packed))
}

func pack(b []byte, messages [][]byte) (packed []byte, count int, err error) {
	defer fault.Catch(&err, fault.Arm())
	end := 0
	for _, m := range messages {
		if len(m) > maxSmall || PrefixSize+len(m) > len(b)-end {
			break
		}
		le.PutUint32(b[end:], prefix(kindMessage, len(m)))
		end += PrefixSize + copy(b[end+PrefixSize:], m)
		count++
	}
	return b[:end], count, nil
}

func (c *Conn) sendFrames(ctx context.Context, size int) error {
	c.out.hook.set(ctx)
	_, err := c.write(ctx, true)
	if err == nil {
		c.sent += uint64(size)
	}
	return err
}

// SendFrame is like Send for the message of n bytes in f, after room for its prefix. It takes f,
// unless it fails.
func (c *Conn) SendFrame(ctx context.Context, f rc.Frame, n int) error {
	if err := c.beginSending(ctx); err != nil {
		return err
	}
	defer c.sending.give()
	size := PrefixSize + n
	if err := c.reserve(ctx, size); err != nil {
		return err
	}
	le.PutUint32(f.Bytes(), prefix(kindMessage, n))
	c.out.hook.set(ctx)
	if len(c.out.bufs) == 0 && c.stream.TryWriteFrame(f, size) {
		c.sent += uint64(size)
		c.writing.give()
		return nil
	}
	c.out.bufs = append(c.out.bufs, f.Bytes()[:size])
	err := c.sendFrames(ctx, size)
	if err == nil {
		f.Release()
	}
	return err
}

// reserve waits until the peer has room for size bytes of messages, and then takes the writing turn.
//
// The peer grants room only when it is asked, by a sender that waits. A grant that it sent by itself
// could meet a socket that has closed, and cost the messages that are still in that.
func (c *Conn) reserve(ctx context.Context, size int) error {
	if end := c.sent + uint64(size); end > c.granted.Load() {
		c.mu.Lock()
		err := c.outputError()
		for granted := c.granted.Load(); err == nil && end > granted; granted = c.granted.Load() {
			if c.askedAt != granted {
				c.askedAt = granted
				c.post(c.control(ctlNeed))
			}
			err = c.await(ctx, func() bool { return c.granted.Load() != granted })
			if err == io.EOF {
				err = errPeerClosed
			}
		}
		c.mu.Unlock()
		if err != nil {
			return err
		}
	}
	return c.beginFrame(ctx)
}

// beginFrame takes the writing turn, which write gives back. No frame overtakes a control frame.
func (c *Conn) beginFrame(ctx context.Context) error {
	if err := c.writing.take(ctx); err != nil {
		return err
	}
	if err := ctx.Err(); err != nil { // the last holder may have cleared the interruption for that
		c.writing.give()
		return err
	}
	if !c.unusual.Load() {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.outputError(); err != nil {
		c.writing.give()
		return err
	}
	c.unusual.Store(false)
	c.out.controls, c.controls = c.controls, nil
	c.out.bufs = append(c.out.bufs, c.out.controls)
	return nil
}

// dropFrame is endFrame for one of which nothing has gone.
func (c *Conn) dropFrame() {
	if len(c.out.controls) > 0 {
		c.mu.Lock()
		c.controls = append(c.out.controls, c.controls...)
		c.startFlushing(nil)
		c.mu.Unlock()
	}
	c.endFrame()
}

// write sends out.bufs, which are whole frames, all or not at all. It gives up when ctx ends or the
// connection is closed. Frames that have begun by then are finished from a copy, and count as sent.
// The caller sees to it that the end of ctx interrupts the stream.
func (c *Conn) write(ctx context.Context, messages bool) (gone bool, err error) {
	var stopped error
	left, begun, err := vector.Write(c.stream, c.out.bufs, func() error {
		stopped = c.whyStop(ctx)
		return stopped
	})
	switch {
	case err == nil:
		c.endFrame()
	case stopped == nil && !errors.Is(err, syscall.EFAULT):
		c.endFrame()
		return false, c.whyBroken(err)
	case begun:
		return true, c.finishLater(left, messages, err)
	default:
		c.dropFrame()
	}
	return err == nil, err
}

// whyBroken prefers what the reader has found, which may be why the stream was closed.
func (c *Conn) whyBroken(err error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return cmp.Or(c.outputError(), err)
}

func (c *Conn) endFrame() {
	clear(c.out.bufs)
	c.out.bufs, c.out.controls, c.out.ifWhole = c.out.bufs[:0], nil, 0
	c.writing.give()
}

func (c *Conn) whyStop(ctx context.Context) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return net.ErrClosed
	}
	return ctx.Err()
}

// finishLater passes the turn to a goroutine with a copy of the rest. It fails if the memory does:
// a transfer's frame is then filled up with zeros, and a message's costs the connection.
func (c *Conn) finishLater(bufs [][]byte, messages bool, cause error) error {
	rest, err := vector.Rest(bufs)
	if errors.Is(cause, syscall.EFAULT) {
		err = cause
	}
	if err != nil && messages {
		c.stream.Abort()
	} else if err != nil {
		rest = rest[:len(rest)-c.out.ifWhole]
	}
	go c.finish(rest, messages)
	return err
}

// finish has the writing turn. Close stops it, unless the bytes have been promised to the peer.
func (c *Conn) finish(rest []byte, promised bool) {
	defer c.endFrame()
	for len(rest) > 0 && (promised || c.whyStop(context.Background()) == nil) {
		n, err := c.stream.Write(rest)
		rest = rest[n:]
		if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			return
		} else if err != nil {
			_ = c.stream.SetWriteDeadline(time.Time{}) // the next write finds the stream closed
		}
	}
}

// post sends a control frame, and never waits. It needs mu.
func (c *Conn) post(frame []byte) {
	le.PutUint32(frame, prefix(kindControl, len(frame)-PrefixSize))
	switch {
	case c.closed:
	case c.flushing || !c.writing.try():
		c.controls = append(c.controls, frame...)
		c.startFlushing(nil)
	default:
		frame = frame[c.stream.TryWrite(frame):]
		if len(frame) == 0 {
			c.writing.give()
		} else {
			c.startFlushing(slices.Clone(frame))
		}
	}
}

func (c *Conn) startFlushing(begun []byte) {
	c.unusual.Store(true)
	if !c.flushing {
		c.flushing = true
		go c.flushControls(begun)
	}
}

// flushControls has the writing turn if begun is not nil.
func (c *Conn) flushControls(begun []byte) {
	if begun != nil {
		c.finish(begun, false)
	}
	for {
		_ = c.writing.take(context.Background()) // which cannot fail
		c.mu.Lock()
		frames := c.controls
		c.controls, c.flushing = nil, len(frames) > 0
		c.mu.Unlock()
		c.finish(frames, false)
		if len(frames) == 0 {
			return
		}
	}
}
