package stream

import (
	"errors"
	"net"
	"os"
	"time"

	"github.com/sluice-rdma/sluice/internal/socket"
)

// SetReadDeadline is as in net.Conn.
func (c *Conn) SetReadDeadline(t time.Time) error { return c.setDeadline(&c.in.side, t) }

// SetWriteDeadline is as in net.Conn.
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.setDeadline(&c.out.side, t) }

func (c *Conn) setDeadline(s *side, t time.Time) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return net.ErrClosed
	}
	s.deadline = t
	if c.managed {
		c.timeDeadline(s)
	}
	if s.kicked {
		return nil
	}
	return c.setSocketDeadline(s, t)
}

func (c *Conn) setSocketDeadline(s *side, t time.Time) error {
	if s == &c.in.side {
		return socket.Cause(c.sock.TCP.SetReadDeadline(t))
	}
	return socket.Cause(c.sock.TCP.SetWriteDeadline(t))
}

// timeDeadline turns the deadline into news, so that no call on a fast path reads the clock.
// The caller holds mu.
func (c *Conn) timeDeadline(s *side) {
	var left time.Duration
	if !s.deadline.IsZero() && !c.closed {
		left = max(time.Until(s.deadline), -1) | 1
	}
	if left < 0 {
		c.tell(s, newsExpired)
	} else if s.news.Load()&newsExpired != 0 {
		s.news.And(^uint32(newsExpired))
	}
	switch {
	case left > 0 && s.timer == nil:
		s.timer = time.AfterFunc(left, func() {
			c.mu.Lock()
			defer c.mu.Unlock()
			c.timeDeadline(s) // which may have moved while this call waited for the lock
		})
	case left > 0:
		s.timer.Reset(left)
	case s.timer != nil:
		s.timer.Stop()
	}
}

// kick is tell for news that must also end a wait on TCP. The caller holds mu.
func (c *Conn) kick(s *side, news uint32) {
	c.tell(s, news)
	s.kicked = true
	_ = c.setSocketDeadline(s, socket.LongAgo) // which fails only once nobody can wait
}

// errAgain says that a step has done something, though not what its caller wanted.
var errAgain = errors.New("try again")

// interrupted turns the timeout that a kick has caused into errAgain.
func (c *Conn) interrupted(s *side, err error) error {
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if !s.kicked {
		return err
	}
	s.kicked = false
	_ = c.setSocketDeadline(s, s.deadline) // the next call finds the socket closed
	return errAgain
}

// refusal returns the error that news call for, if any.
func refusal(news uint32, shut error) error {
	switch {
	case news&newsClosed != 0:
		return net.ErrClosed
	case news&newsExpired != 0:
		return os.ErrDeadlineExceeded
	case news&newsShut != 0:
		return shut
	}
	return nil
}
