package stream

import "time"

// A deadline is a flag that a timer sets, so that no Read or Write reads the clock.
type deadline struct {
	when    time.Time
	expired bool
	timer   *time.Timer
}

// SetReadDeadline is as in net.Conn.
func (s *Stream) SetReadDeadline(t time.Time) error {
	return s.locked(func() { s.setDeadline(&s.in.side, t) })
}

// SetWriteDeadline is as in net.Conn.
func (s *Stream) SetWriteDeadline(t time.Time) error {
	return s.locked(func() { s.setDeadline(&s.out.side, t) })
}

// SetDeadline is as in net.Conn.
func (s *Stream) SetDeadline(t time.Time) error {
	return s.locked(func() {
		s.setDeadline(&s.in.side, t)
		s.setDeadline(&s.out.side, t)
	})
}

func (s *Stream) setDeadline(d *side, t time.Time) {
	dl := &d.deadline
	dl.when, dl.expired = t, false
	var left time.Duration
	if !t.IsZero() {
		if left = time.Until(t); left <= 0 {
			dl.expired = true
			s.q.Wake(&d.waiter)
		}
	}
	switch {
	case left > 0 && dl.timer == nil:
		dl.timer = time.AfterFunc(left, func() {
			// The deadline may have moved while this call waited for the lock.
			_ = s.locked(func() { s.setDeadline(d, dl.when) })
		})
	case left > 0:
		dl.timer.Reset(left)
	case dl.timer != nil:
		dl.timer.Stop()
	}
}
