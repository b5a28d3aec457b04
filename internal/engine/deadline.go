package engine

import (
	"net"
	"time"
)

// A deadline is a flag that a timer sets, so that no Read or Write reads the clock.
// Close clears it, so an expired one means that the connection is not closed.
type deadline struct {
	when    time.Time
	expired bool
	timer   *time.Timer
}

// SetReadDeadline is as in net.Conn.
func (c *Conn) SetReadDeadline(t time.Time) error { return c.setDeadlines(t, &c.in.side) }

// SetWriteDeadline is as in net.Conn.
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.setDeadlines(t, &c.out.side) }

// SetDeadline is as in net.Conn.
func (c *Conn) SetDeadline(t time.Time) error { return c.setDeadlines(t, &c.in.side, &c.out.side) }

func (c *Conn) setDeadlines(t time.Time, sides ...*side) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.stream.Closed() {
		return net.ErrClosed
	}
	for _, s := range sides {
		c.setDeadline(s, t)
	}
	return nil
}

func (c *Conn) setDeadline(s *side, t time.Time) {
	d := &s.deadline
	var left time.Duration
	if !t.IsZero() {
		left = time.Until(t)
	}
	d.when, d.expired = t, !t.IsZero() && left <= 0
	if d.expired {
		c.wake(&s.waiter)
	}
	switch {
	case left > 0 && d.timer == nil:
		d.timer = time.AfterFunc(left, func() {
			c.mu.Lock()
			defer c.mu.Unlock()
			c.setDeadline(s, d.when) // which may have moved while this call waited for the lock
		})
	case left > 0:
		d.timer.Reset(left)
	case d.timer != nil:
		d.timer.Stop()
	}
}
