package message

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/sluice-rdma/sluice/internal/coarse"
	"github.com/sluice-rdma/sluice/internal/fault"
	"github.com/sluice-rdma/sluice/internal/race"
	"github.com/sluice-rdma/sluice/internal/vector"
	"github.com/sluice-rdma/sluice/internal/wire"
)

// No goroutine reads by itself as a rule. Whoever waits for something from the peer takes the
// reader's role if that is free, and handles all frames until it has what it waits for.

// input can be interrupted at any byte, and go on under another goroutine.
type input struct {
	hook hook
	// buf has the bytes from start to end that have been read and not handled.
	buf        [4 << 10]byte
	start, end int

	// The frame in hand has left bytes to come. They go into dst, and are dropped if that is empty.
	inFrame bool
	kind    kind
	left    int
	dst     [][]byte
	// body is dst for a message or a control frame, and target for any other.
	body   Buffer
	one    [1][]byte
	target *target
	// parts keeps its array from read to read.
	parts [][]byte
}

// A target is the program's memory, for the bytes of one transfer. The Conn's mu guards it.
type target struct {
	// bufs is what is still to be filled, which is left bytes.
	bufs [][]byte
	left int64
	// err is why the rest is dropped, if it is.
	err error
	// filling says that the reader is writing to bufs, without the lock.
	filling bool
	// request is set if the transfer is the peer's.
	request *served
}

// drop has the rest of t dropped, and returns once nothing writes to its memory. It needs mu.
func (c *Conn) drop(t *target, why error) {
	if t.err == nil {
		t.err = why
	}
	for t.filling {
		c.in.hook.interrupt()
		c.sleep(context.Background())
	}
	t.bufs = nil
}

// await handles frames until done, which needs mu as await does.
func (c *Conn) await(ctx context.Context, done func() bool) error {
	stepped := false
	defer func() {
		if stepped { // the role is free
			c.wake()
		}
	}()
	for {
		switch {
		case c.closed:
			return net.ErrClosed
		case done():
			return nil
		case c.err != nil:
			return c.err
		case ctx.Err() != nil:
			return ctx.Err()
		case c.reading:
			c.lookout.queued++
			c.sleep(ctx)
		default:
			stepped = true
			c.step(ctx)
		}
	}
}

// A lookout reads for a program that does not. Otherwise the peer could wait in vain: with a
// message that the window has room for and the socket has not, or for the answer to a Revoke.
type lookout struct {
	timer coarse.Timer
	// on says that the timer or lookIn runs, and stepped that somebody has read since it last looked.
	on, stepped bool
	// queued counts the waits for the reader's role.
	queued uint32
}

var lookoutClock = coarse.New(50 * time.Millisecond)

func (c *Conn) startLookout() {
	if l := &c.lookout; !l.on && !c.closed && c.err == nil {
		l.on = true
		l.timer.Start(lookoutClock)
	}
}

// standIn takes the reader's role if that is free, until another wants it. It needs mu.
func (c *Conn) standIn() {
	if queued := c.lookout.queued; !c.reading {
		_ = c.await(context.Background(), func() bool { return c.lookout.queued != queued }) // the program's next call fails too
	}
}

// lookIn stands in if nobody has read for a while.
func (c *Conn) lookIn() {
	c.mu.Lock()
	defer c.mu.Unlock()
	l := &c.lookout
	if !l.stepped {
		c.standIn()
	}
	l.on, l.stepped = false, false
	if !c.reading {
		c.startLookout()
	}
}

// step reads once, without the lock, and handles what that completes.
func (c *Conn) step(ctx context.Context) {
	in := &c.in
	var direct [][]byte
	if in.inFrame && in.left >= len(in.buf)/2 && !in.exposed() {
		direct = c.beginFill()
	}
	c.reading = true
	c.mu.Unlock()
	in.hook.set(ctx)
	var n int
	var err error
	if direct != nil {
		n, err = c.stream.ReadBuffers(direct)
		clear(direct)
	} else {
		in.start, in.end = 0, copy(in.buf[:], in.buf[in.start:in.end])
		n, err = c.stream.Read(in.buf[in.end:])
		in.end += n
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		err = c.stream.SetReadDeadline(time.Time{})
	}

	c.mu.Lock()
	c.reading, c.lookout.stepped = false, true
	c.startLookout()
	news := direct == nil || n == in.left
	if t := in.target; direct != nil && t != nil {
		t.filling = false
		if errors.Is(err, syscall.EFAULT) {
			t.err, err = cmp.Or(t.err, err), nil
		}
		news = news || t.err != nil
	}
	if direct != nil {
		c.filled(n)
	}
	if err == nil {
		err = c.handleBuffered()
	}
	if err == io.EOF && in.inMessage() {
		err = wire.Reset(errors.New("the peer's stream ended in the middle of a message; its process may have exited"))
	}
	if err != nil {
		c.fail(err)
	}
	if news {
		c.wake()
	}
}

// inMessage reports whether a message may have begun and not ended.
func (in *input) inMessage() bool {
	if in.inFrame {
		return in.kind == kindMessage
	}
	return in.end > in.start && in.end < in.start+PrefixSize
}

// fail ends the input. It needs mu.
func (c *Conn) fail(err error) {
	if c.err != nil {
		return
	}
	c.err = err
	c.unusual.Store(true)
	if err != io.EOF && !c.closed {
		go c.stream.Abort()
	}
}

// destination returns where the frame's next bytes go, or nothing if they are dropped.
func (in *input) destination() [][]byte {
	switch t := in.target; {
	case t == nil:
		return in.dst
	case t.err != nil:
		return nil
	default:
		return t.bufs
	}
}

// beginFill returns the memory for the rest of the frame, or nil.
func (c *Conn) beginFill() [][]byte {
	in := &c.in
	in.parts = vector.Take(in.parts[:0], in.destination(), in.left)
	if len(in.parts) == 0 {
		return nil
	}
	if in.target != nil {
		in.target.filling = true
	}
	return in.parts
}

// filled notes n more bytes of the frame.
func (c *Conn) filled(n int) {
	in := &c.in
	in.left -= n
	if in.target == nil {
		in.dst = vector.Skip(in.dst, n)
		return
	}
	in.target.left -= int64(n)
	if in.target.err == nil {
		in.target.bufs = vector.Skip(in.target.bufs, n)
	}
}

func (c *Conn) handleBuffered() error {
	in := &c.in
	for {
		if !in.inFrame {
			c.takeSmall()
			if begun, err := c.beginInput(); !begun {
				return err
			}
		}
		b := in.buf[in.start:in.end]
		b = b[:min(len(b), in.left)]
		if err := scatter(in.destination(), b, in.exposed()); err != nil {
			in.target.err = err
		}
		in.start += len(b)
		c.filled(len(b))
		if in.left > 0 {
			return nil
		}
		if err := c.endInput(); err != nil {
			return err
		}
	}
}

// exposed reports whether the frame's memory is a window, which its owner may be using. The race
// detector must not see the library do what a device would.
func (in *input) exposed() bool { return race.Enabled && in.target != nil && in.target.request != nil }

func scatter(bufs [][]byte, b []byte, exposed bool) (err error) {
	defer fault.Catch(&err, fault.Arm())
	for i := 0; i < len(bufs) && len(b) > 0; i++ {
		if exposed {
			b = b[race.Place(bufs[i], b):]
		} else {
			b = b[copy(bufs[i], b):]
		}
	}
	return nil
}

// takeSmall is a faster way for small messages that lie whole in the buffer. Several share their memory.
func (c *Conn) takeSmall() {
	in := &c.in
	for {
		b := in.buf[in.start:min(in.end, in.start+maxSharedBlock)]
		var ends [maxLoans]uint32
		n, count := 0, 0
		for count < maxLoans && len(b)-n >= PrefixSize {
			size := le.Uint32(b[n:])
			if size > uint32(min(maxSmall, c.maxSize, len(b)-n-PrefixSize)) {
				break
			}
			n += PrefixSize + int(size)
			ends[count] = uint32(n)
			count++
		}
		if count == 0 || c.received+uint64(n) > c.promised {
			return
		}
		shared, generation := lend(n, count)
		copy(shared.bytes, b[:n])
		start := uint32(0)
		for i, end := range ends[:count] {
			c.inbox.Push(Buffer{shared, generation | 1<<i, start + PrefixSize, end})
			start = end
		}
		in.start, c.received = in.start+n, c.received+uint64(n)
	}
}

// beginInput takes the head of the next frame, if that is all there.
func (c *Conn) beginInput() (begun bool, err error) {
	in := &c.in
	b := in.buf[in.start:in.end]
	if len(b) < PrefixSize {
		return false, nil
	}
	word, head := le.Uint32(b), PrefixSize
	k, size := kind(word>>kindShift), int(word&(1<<kindShift-1))
	switch k {
	case kindMessage:
		c.received += uint64(PrefixSize + size)
		if size > c.maxSize || c.received > c.promised {
			return false, wire.Violation(fmt.Sprintf("it sent a message of %d bytes, beyond the limit of %d or the room that it had", size, c.maxSize))
		}
	case kindControl:
		if size == 0 || size > maxControl {
			return false, wire.Violation(fmt.Sprintf("it sent a control frame of %d bytes", size))
		}
	case kindReadData, kindWriteData:
		head += tagSize
		if len(b) < head {
			return false, nil
		}
		in.target = c.targetOf(k, le.Uint32(b[PrefixSize:]))
		if in.target == nil || size == 0 || int64(size) > in.target.left {
			in.target = nil
			return false, wire.Violation("it sent bytes that belong to no transfer")
		}
	default:
		return false, wire.Violation(fmt.Sprintf("it sent a frame of the unknown kind %d", k))
	}
	if in.target == nil {
		in.body = NewBuffer(size)
		in.one[0] = in.body.Bytes()
		in.dst = in.one[:]
	}
	in.inFrame, in.kind, in.left, in.start = true, k, size, in.start+head
	return true, nil
}

func (c *Conn) endInput() error {
	in := &c.in
	body, t := in.body, in.target
	in.inFrame, in.body, in.target, in.dst, in.one[0] = false, Buffer{}, nil, nil, nil
	switch {
	case in.kind == kindMessage:
		c.inbox.Push(body)
	case in.kind == kindControl:
		defer body.Release()
		return c.controlArrived(body.Bytes())
	case t.request != nil && t.left == 0:
		c.endWrite(t.request)
	}
	return nil
}

// Receive waits for a message, and then calls deliver for each that has arrived whole, up
// to limit. deliver runs under the lock.
func (c *Conn) Receive(ctx context.Context, limit int, deliver func(i int, m Buffer)) (n int, err error) {
	if err := ctx.Err(); err != nil {
		return 0, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.inbox.Len() == 0 {
		if err := c.await(ctx, func() bool { return c.inbox.Len() > 0 }); err != nil {
			return 0, err
		}
	}
	var size uint64
	for ; n < limit && c.inbox.Len() > 0; n++ {
		m := c.inbox.Pop()
		size = uint64(PrefixSize + m.end - m.start)
		c.consumed += size
		deliver(n, m)
	}
	if c.needed {
		c.grant()
	} else if c.promised-c.consumed < size { // the peer is about to ask, and the program may not call again soon
		go func() {
			c.mu.Lock()
			defer c.mu.Unlock()
			c.standIn()
		}()
	}
	return n, nil
}

// grant answers a sender that waits, once there is any more room.
func (c *Conn) grant() {
	if window := uint64(c.Own.Window); c.consumed+window > c.promised {
		c.promised, c.needed = c.consumed+window, false
		c.post(le.AppendUint64(c.control(ctlGrant), c.promised))
	}
}
