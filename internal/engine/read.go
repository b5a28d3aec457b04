package engine

import (
	"net"
	"os"

	"github.com/sluice-rdma/sluice/internal/pool"
)

// Unread bytes stay in the link's receives for a reader that keeps up, which then needs
// one copy. Otherwise they are copied out to the heap, so that credits never wait for
// the application.
type reader struct {
	side
	// slow says that the application left bytes unread for a whole tick, and has not
	// read since. Bytes are then copied out as they come.
	slow  bool
	onEnd func()
}

// Read implements io.Reader.
func (c *Conn) Read(p []byte) (int, error) { return c.read(p, true) }

// ReadPolling is like Read, but returns nothing rather than park.
func (c *Conn) ReadPolling(p []byte) (int, error) { return c.read(p, false) }

func (c *Conn) read(p []byte, mayPark bool) (n int, err error) {
	c.enter(&c.in.side)
	defer c.leave(&c.in.side)
	if len(p) == 0 && !c.stream.Closed() {
		return 0, nil
	}
	if err := c.awaitInput(mayPark); err != nil {
		return 0, err
	}
	for n < len(p) && c.stream.Unread() > 0 {
		copied := copy(p[n:], c.peek())
		c.consume(copied)
		n += copied
	}
	c.transmit()
	return n, nil
}

// awaitInput returns nil once there is something to read, or if it would have to park
// and may not.
func (c *Conn) awaitInput(mayPark bool) error {
	c.in.slow = false
	for {
		if c.in.deadline.expired {
			return os.ErrDeadlineExceeded
		}
		if ready, err := c.inputReady(); ready {
			return err
		}
		if mayPark {
			c.wait(&c.in.waiter)
		} else if !c.spin(&c.in.waiter, true) {
			return nil
		}
	}
}

// inputReady reports whether there are bytes to read, or else an error.
func (c *Conn) inputReady() (bool, error) {
	switch {
	case c.stream.Unread() > 0:
		return true, nil
	case c.stream.Closed():
		return true, net.ErrClosed
	}
	err := c.stream.InputEnd()
	return err != nil, err
}

// peek returns the oldest unread bytes, until the next consume.
func (c *Conn) peek() []byte {
	if b := c.stream.Peek(); len(b) > 0 {
		return b
	}
	return c.link.Peek()
}

// consume drops the first n of them. Credits or a grant may be due afterwards, so transmit.
func (c *Conn) consume(n int) {
	if !c.stream.Consume(n) {
		c.link.Consume(n)
	}
}

// copyOut frees the receives.
func (c *Conn) copyOut() {
	for b := c.link.Peek(); len(b) > 0; b = c.link.Peek() {
		if !c.stream.Discarding() {
			c.stream.CopyOut(b)
		}
		c.link.Consume(len(b))
	}
}

// unblock frees the receives now if they could hold up a waiter, or if the reader is
// known to be slow. It leaves them to a read that is under way.
func (c *Conn) unblock(waiting bool) {
	if (waiting || c.in.slow) && !c.in.turn.taken && len(c.link.Peek()) > 0 {
		c.copyOut()
		c.transmit()
	}
}

func (c *Conn) discardInput() {
	c.stream.Discard()
	c.copyOut()
	c.wake(&c.in.waiter)
}

// CloseRead makes Read return io.EOF, and drops what arrives from now on.
func (c *Conn) CloseRead() error { return c.update(c.discardInput) }

// SetWindow changes how many unread bytes the peer may send.
func (c *Conn) SetWindow(size int) error { return c.update(func() { c.stream.SetWindow(size) }) }

// Unread returns how many bytes have arrived and not been read.
func (c *Conn) Unread() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.stream.Unread()
}

// A Sink takes input in place of a Read. It is called with the lock held, and must not block.
type Sink interface {
	// Copy takes bytes that it may not keep.
	Copy(b []byte)
	// MayKeep reports whether it wants another buffer.
	MayKeep() bool
	// Keep takes bytes with the registered buffer that holds them, which it must release.
	Keep(b []byte, buf pool.Buffer)
}

// Drain waits for input, and passes whole payloads to the sink until it has had want
// bytes or none is left. Input that has arrived beats the read deadline.
func (c *Conn) Drain(to Sink, want int) error {
	c.enter(&c.in.side)
	defer c.leave(&c.in.side)
	if err := c.awaitArrival(true); err != nil {
		return err
	}
	for want > 0 && c.stream.Unread() > 0 {
		b := c.peek()
		if len(b) > SmallFrame && len(c.stream.Peek()) == 0 && c.link.Detachable() && to.MayKeep() {
			to.Keep(b, c.link.Detach())
			c.stream.Consume(len(b))
		} else {
			to.Copy(b)
			c.consume(len(b))
		}
		want -= len(b)
	}
	c.transmit()
	return nil
}

// AwaitArrival waits until Drain would not, whatever the read deadline is.
func (c *Conn) AwaitArrival() error {
	c.enter(&c.in.side)
	defer c.leave(&c.in.side)
	return c.awaitArrival(false)
}

// awaitArrival is awaitInput for callers to whom input matters more than their deadline
// or context.
func (c *Conn) awaitArrival(timed bool) error {
	c.in.slow = false
	for {
		late := c.in.waiter.cancelled()
		if timed && c.in.deadline.expired {
			late = os.ErrDeadlineExceeded
		}
		if late != nil && c.stream.Unread() == 0 {
			c.progress()
		}
		if ready, err := c.inputReady(); ready {
			return err
		}
		if late != nil {
			return late
		}
		c.wait(&c.in.waiter)
	}
}

// OnInputEnd has f called once, on a goroutine of its own, when no more input can arrive.
func (c *Conn) OnInputEnd(f func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.in.onEnd = f
	if c.stream.InputEnd() != nil {
		c.inputEnded()
	}
}

func (c *Conn) inputEnded() {
	if f := c.in.onEnd; f != nil {
		c.in.onEnd = nil
		go f()
	}
}
