package stream

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"syscall"
	"time"

	"github.com/sluice-rdma/sluice/internal/path"
	"github.com/sluice-rdma/sluice/internal/poller"
	"github.com/sluice-rdma/sluice/internal/socket"
	"github.com/sluice-rdma/sluice/internal/wire"
)

// The end of a stream is TCP's. All that is left to do here is to get the last bytes out of the
// process before it, and to keep a record from costing a reset that TCP would not have had.

const (
	// invitedWait is how long Close waits for a mark that it has invited.
	invitedWait = 100 * time.Millisecond
	// answerWait is how long a socket outlasts Close after an Ask, which the peer answers whenever it
	// reads that far. Linux keeps a closed socket about as long for a peer that does not read.
	answerWait = 5 * time.Minute
)

// SetLinger is as in net.TCPConn. A positive time also replaces the CloseTimeout.
func (c *Conn) SetLinger(sec int) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return net.ErrClosed
	}
	c.linger = time.Duration(sec) * time.Second
	if sec < 0 {
		c.linger = c.cfg.CloseTimeout
	}
	return socket.Cause(c.sock.TCP.SetLinger(sec))
}

// Forgive has Close drop unread bytes, rather than answer them with a reset. It comes before c is shared.
func (c *Conn) Forgive() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.forgives = true
	c.manage()
}

// Abort closes the connection with a reset.
func (c *Conn) Abort() {
	_ = c.SetLinger(0) // which fails only after Close
	_ = c.Close()
}

// shut ends a side's calls, and reports whether there is more to it than the socket.
func (c *Conn) shut(s *side) (managed bool, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return false, net.ErrClosed
	}
	if c.managed {
		c.kick(s, newsShut)
	}
	return c.managed, nil
}

// CloseRead makes Read return io.EOF.
func (c *Conn) CloseRead() error {
	if c.Pin() {
		return socket.Cause(c.sock.TCP.CloseRead())
	}
	_, err := c.shut(&c.in.side)
	return err
}

// CloseWrite ends the outgoing stream. A Write that is under way ends with what it has sent so far.
func (c *Conn) CloseWrite() error {
	w := &c.out
	managed, err := c.shut(&w.side)
	if err != nil {
		return err
	}
	if managed {
		w.mu.Lock()
		defer w.mu.Unlock()
		err = c.finish(c.cfg.CloseTimeout, true)
		c.takeLateRecords()
	}
	w.news.Or(newsShut)
	shutErr := socket.Cause(c.sock.TCP.CloseWrite())
	if managed && w.unasked && errors.Is(shutErr, syscall.ENOTCONN) {
		return err // a peer that had closed in order answers such a record with a reset
	}
	return cmp.Or(err, shutErr)
}

// finish gets all that was written out of the process. With end, the peer is to take TCP's end,
// which follows, for that of the stream.
func (c *Conn) finish(timeout time.Duration, end bool) error {
	w := &c.out
	if w.finished {
		return nil
	}
	c.tendOutput(false)
	// The peer may take the last Moved to mean either that path or the present one.
	if w.unsaid && (!w.instant || !w.traits.Instant) && !c.endOnPath(end) {
		if w.path != nil {
			c.leavePath()
		}
		if w.unsaid && end {
			w.queue(wire.Data, w.offset, 0)
			w.unasked = true
		}
	}
	w.moved, w.finished = false, true

	start := time.Now()
	for d := time.Duration(0); c.flush(false) == nil && len(w.pending) > 0; d = pause(d) {
		if d == 0 {
			c.sock.Widen(len(w.pending))
		} else if w.vital == 0 { // the peer takes an end within any other record for that of the stream
			w.pending = nil
		} else if time.Since(start) > timeout {
			w.pending = nil
			_ = c.sock.TCP.SetLinger(0) // the peer must not take what follows for the end
			go c.Abort()
			return fmt.Errorf("the kernel did not take the last bytes within %v, so they are lost; the peer may be frozen or cut off", timeout)
		}
	}
	return nil
}

// endOnPath reports whether the path has delivered all, and with end that too. That spares TCP a record.
func (c *Conn) endOnPath(end bool) bool {
	w := &c.out
	if !w.moved || end && !w.path.End(w.offset) {
		return false
	}
	return c.awaitPath(path.Delivered)
}

// Close returns once the process can exit and lose nothing. It ignores the write deadline.
func (c *Conn) Close() error {
	c.mu.Lock()
	if c.closed {
		c.mu.Unlock()
		return net.ErrClosed
	}
	c.closed = true
	managed, linger, invitedUntil, asked := c.managed, c.linger, c.chores.invitedUntil, c.chores.asked
	_ = c.setWatch(c.watched, false) // which can fail only to start a watch
	c.inputEnded()
	for _, s := range c.sides() {
		s.news.Or(newsClosed)
		if managed {
			c.timeDeadline(s)
			c.kick(s, 0)
		}
	}
	c.mu.Unlock()
	if !managed {
		return socket.Cause(c.sock.TCP.Close())
	}

	r, w := &c.in, &c.out
	w.mu.Lock()
	defer w.mu.Unlock()
	r.mu.Lock()
	defer r.mu.Unlock()
	defer c.dropPaths()
	for d := time.Duration(0); poller.Now() < invitedUntil && !c.hasUnread() && r.coding != framed; {
		d = pause(d)
	}
	// As on TCP, the peer learns by a reset that some of its bytes were never read.
	plain := c.anyInputResets()
	unread := len(r.ahead)+len(c.sock.Buffered()) > 0
	if !plain {
		unread = c.hasUnread()
	}
	var err error
	if linger != 0 {
		err = c.finish(linger, !unread)
	}
	switch {
	case unread:
		_ = c.sock.TCP.SetLinger(0)
	case !plain && linger != 0 && err == nil && r.end == nil:
		// The end goes first, or a record that arrives just now would put a reset in its place.
		drained := w.offset == 0 || c.sock.Drained()
		_ = c.sock.TCP.CloseWrite()
		if asked && !r.offered {
			linger = max(linger, answerWait)
		}
		if !drained {
			go c.outlast(linger)
			return nil
		}
	}
	if closeErr := c.sock.TCP.Close(); err == nil {
		err = socket.Cause(closeErr)
	}
	return err
}

// shortInput is too little to have filled the peer's socket, which may then take a header and no more.
const shortInput = 2 << 10

// anyInputResets reports whether any further input would have bytes of the peer's program, and so call
// for a reset. The kernel's close is then right as it is, which spares three system calls and a wake-up.
func (c *Conn) anyInputResets() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	r := &c.in
	plain, onlyOffered := r.coding == raw && !c.introduced, r.offered && !c.chores.asked && c.bell.Load() == nil
	return !c.forgives && (plain || onlyOffered && r.offset < shortInput)
}

// hasUnread also handles the records that have arrived, which the kernel would take for unread bytes.
func (c *Conn) hasUnread() bool {
	c.readAheadTo(1)
	for steps := 0; c.forgives && len(c.in.ahead) > 0 && steps < maxSteps; steps++ {
		c.in.ahead = c.in.ahead[:0]
		c.readAheadTo(1)
	}
	return len(c.in.ahead) > 0 && !c.forgives
}

func (c *Conn) dropPaths() {
	c.takeUp(&c.in.side)
	c.takeUp(&c.out.side)
	if c.out.path != nil {
		c.dropOutputPath()
	}
	if c.in.path != nil {
		c.dropInputPath()
	}
	c.in.ahead = nil
}

// outlast keeps a closed connection's socket until that has sent all, to take any record that
// the peer has still had cause to send.
func (c *Conn) outlast(timeout time.Duration) {
	// The lock is free between looks, so that a late Read fails at once.
	done := func() bool {
		c.in.mu.Lock()
		defer c.in.mu.Unlock()
		if c.in.end != nil || c.sock.Drained() {
			return true
		}
		unread := c.hasUnread()
		if unread {
			_ = c.sock.TCP.SetLinger(0)
		}
		return unread
	}
	for d, start := time.Duration(0), time.Now(); !done() && time.Since(start) < timeout; {
		d = pause(d)
	}
	_ = c.sock.TCP.Close()
}
