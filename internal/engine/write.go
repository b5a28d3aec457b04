package engine

import (
	"os"

	"github.com/sluice-rdma/sluice/internal/link"
	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/stream"
)

// pollAfter is as much as a burst of small writes buffers before it polls for credits.
const pollAfter = 16 << 10

type writer struct {
	side
	pending pending
	// needsRoom, if not zero, is how much window the waiting write could go on with.
	needsRoom int
	// tookFrame says that the link has taken pending.frame.
	tookFrame bool
	// overdue says that coalesced bytes have waited long enough.
	overdue bool
	// reserves says that no more may be buffered than the credits in hand can carry.
	reserves bool
}

// pending is the rest of the write that is under way, in the caller's memory. While the
// writer waits, whoever makes progress sends from it.
type pending struct {
	// prefix goes whole, in the first frame.
	prefix, body []byte
	// frame, if set, is the registered memory that body fills.
	frame Frame
}

func (p *pending) size() int { return len(p.prefix) + len(p.body) }

// Write implements io.Writer. The bytes that it counts will reach the peer unless the
// connection is lost.
func (c *Conn) Write(p []byte) (int, error) {
	c.enter(&c.out.side)
	defer c.leave(&c.out.side)
	if c.writeError() != nil {
		return c.refuse(len(p))
	}
	return c.write(nil, p)
}

// write returns once prefix and body have been sent or buffered. It counts both.
func (c *Conn) write(prefix, body []byte) (n int, err error) {
	if c.joinBuffered(prefix, body) {
		return len(prefix) + len(body), nil
	}
	out, start := &c.out, c.stream.Accepted()
	c.offer(prefix, body)
	stalled := false
	for out.pending.size() > 0 {
		err = c.writeError()
		if err != nil {
			c.stream.Interrupted()
			break
		}
		if c.bufferPending() {
			break
		}
		err = out.waiter.cancelled()
		if err != nil && c.stream.Accepted() > start { // a message that has begun must go whole
			c.commitPending()
			err = nil
		}
		if err != nil || out.pending.size() == 0 {
			break
		}
		if c.stream.Room() == 0 && !stalled {
			stalled = true
			c.counters.WindowStalls++
		}
		if size := out.pending.size(); size <= stream.MaxBufferedWrite && size > c.stream.Room() {
			out.needsRoom = size
		}
		c.wait(&out.waiter)
		out.needsRoom = 0
	}
	out.pending = pending{}
	return int(c.stream.Accepted() - start), err
}

// buffer accepts a small write for a later frame, if Close could still hand it over.
func (c *Conn) buffer(prefix, body []byte) bool {
	if c.out.reserves && len(c.stream.Buffered())+len(prefix)+len(body) > c.link.Capacity() {
		return false
	}
	return c.stream.Buffer(prefix, body)
}

// joinBuffered adds a small write to those that are waiting already, if there are any.
func (c *Conn) joinBuffered(prefix, body []byte) bool {
	if len(c.stream.Buffered()) == 0 || !c.buffer(prefix, body) {
		return false
	}
	// The CQ is watched while bytes are buffered, so a poll would only end the batch early.
	if len(c.stream.Buffered()) >= pollAfter {
		c.progress()
	}
	return true
}

// offer sends what can go at once, and leaves the rest pending.
func (c *Conn) offer(prefix, body []byte) {
	if c.goesFirst(len(prefix) + len(body)) {
		n, ok := c.sendFrame(0, prefix, body)
		if ok {
			c.stream.Sent(len(prefix) + n)
			c.link.Flush()
			prefix, body = nil, body[n:]
		}
		if ok && len(body) == 0 && !c.link.OwesFrame() && c.link.Err() == nil {
			return
		}
	}
	c.out.pending.prefix, c.out.pending.body = prefix, body
	c.transmit()
	if c.out.pending.size() > 0 {
		c.progress()
	}
}

// goesFirst reports whether transmit would start with a write of this size, and send it in
// an ordinary frame. That is so for most writes, which then skip the rest of its work.
func (c *Conn) goesFirst(size int) bool {
	return size > 0 && size <= c.stream.Room() && !c.backlog() && !c.link.Stopped() && !c.coalescing(size) && c.out.pending.frame == Frame{}
}

// bufferPending ends a small write that cannot go yet, by copying it.
func (c *Conn) bufferPending() bool {
	p := &c.out.pending
	if !c.stream.Writable() || !c.buffer(p.prefix, p.body) {
		return false
	}
	*p = pending{}
	c.transmit()
	return true
}

// commitPending copies the rest of a message, for which the window has room.
func (c *Conn) commitPending() {
	c.stream.BufferAll(c.out.pending.prefix, c.out.pending.body)
	c.out.pending = pending{}
}

// flushBuffered polls if bytes are left, since credits or send slots may be back by now.
func (c *Conn) flushBuffered() {
	c.transmit()
	if len(c.stream.Buffered()) > 0 {
		c.progress()
	}
}

func (c *Conn) writeError() error {
	switch {
	case c.out.deadline.expired:
		return os.ErrDeadlineExceeded
	case c.stream.Writable():
		return nil
	}
	return c.stream.OutputEnd()
}

// refuse answers a write of n bytes that has a writeError from the start.
func (c *Conn) refuse(n int) (int, error) {
	if c.out.deadline.expired {
		return 0, os.ErrDeadlineExceeded
	}
	return c.stream.Refuse(n)
}

// TryWrite writes as much of p as it can without waiting. It leaves errors to Write.
func (c *Conn) TryWrite(p []byte) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.out.turn.taken || c.writeError() != nil {
		return 0
	}
	start := c.stream.Accepted()
	if !c.joinBuffered(nil, p) {
		c.offer(nil, p)
	}
	if c.out.pending.size() > 0 {
		c.bufferPending()
	}
	c.out.pending = pending{}
	c.ensureWatched()
	return int(c.stream.Accepted() - start)
}

// WriteBuffers writes the slices as one Write, and joins the small ones.
func (c *Conn) WriteBuffers(bufs [][]byte) (total int64, err error) {
	c.enter(&c.out.side)
	defer c.leave(&c.out.side)
	if c.writeError() != nil {
		for _, p := range bufs {
			total += int64(len(p))
		}
		n, err := c.refuse(int(min(total, FrameSize+1)))
		return int64(n), err
	}
	for i, p := range bufs {
		n, err := c.writePart(nil, p, i == len(bufs)-1)
		total += int64(n)
		if err != nil {
			return total, err
		}
	}
	c.flushBuffered()
	return total, nil
}

// writePart is write for one of several parts, of which small ones are joined. The
// caller ends with flushBuffered.
func (c *Conn) writePart(prefix, body []byte, last bool) (int, error) {
	if err := c.writeError(); err != nil {
		c.stream.Interrupted()
		return 0, err
	}
	alone := last && len(c.stream.Buffered()) == 0
	if !alone && c.buffer(prefix, body) {
		return len(prefix) + len(body), nil
	}
	return c.write(prefix, body)
}

// A Frame is registered memory that the caller fills, and that is then sent without
// a copy if it can go whole.
type Frame struct {
	buf pool.Buffer
	// link is the one whose device has registered it.
	link *link.Link
}

// NewFrame reports false if the pool has no room, or if a Frame would save nothing.
func (c *Conn) NewFrame() (Frame, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	buf, ok := c.link.Lend()
	c.scheduleTrim()
	if !ok {
		return Frame{}, false
	}
	return Frame{buf, c.link}, true
}

// payload is all the room after the header, which is a little more than FrameSize.
func (f Frame) payload() []byte { return f.buf.Bytes()[link.HeaderSize:] }

// Bytes returns the FrameSize bytes to fill.
func (f Frame) Bytes() []byte { return f.payload()[:FrameSize:FrameSize] }

// Holds reports whether b lies in the frame's memory, or near it.
func (f Frame) Holds(b []byte) bool { return f.buf.Region().Contains(b) }

// Release gives back a frame that will not be written.
func (f Frame) Release() { f.buf.Release() }

// WriteFrame is like Write for the first n bytes of f. It takes f, unless it fails.
func (c *Conn) WriteFrame(f Frame, n int) (int, error) {
	c.enter(&c.out.side)
	defer c.leave(&c.out.side)
	if c.writeError() == nil {
		return c.writeFrame(f, n)
	}
	n, err := c.refuse(n)
	if err == nil {
		f.Release()
	}
	return n, err
}

func (c *Conn) writeFrame(f Frame, n int) (int, error) {
	c.out.pending.frame, c.out.tookFrame = f, false
	n, err := c.write(nil, f.payload()[:n])
	c.out.pending.frame = Frame{}
	if err == nil && !c.out.tookFrame {
		f.Release()
	}
	return n, err
}
