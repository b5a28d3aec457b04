// Package coarse runs the periodic work of many connections in one batch, so
// that thousands of idle ones share one timer and one wake-up.
package coarse

import (
	"sync"
	"time"
)

// A Clock has one period. It stops when a period has ended with no Timer started. Stopping any
// sooner would cost each short connection a timer of Go's, and with that the wake-up of a thread.
type Clock struct {
	period time.Duration

	// mu guards the fields below, and the position of every Timer in due.
	mu         sync.Mutex
	due, spare []*Timer
	timer      *time.Timer
	running    bool
}

// New returns a clock that is not running.
func New(period time.Duration) *Clock { return &Clock{period: period} }

// A Timer is one user's place on a clock. The user serialises its methods.
type Timer struct {
	// Func runs on a goroutine that all of the clock's timers share, so it must not
	// block. A call may still begin just after Stop.
	Func func()

	clock *Clock
	// position is one more than the index in the clock's due, or zero.
	position int
}

// Start has Func called once, within one period of c. If Func starts the timer
// again, the next call comes a whole period later.
func (t *Timer) Start(c *Clock) {
	if t.clock != c {
		t.Stop()
		t.clock = c
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if t.position != 0 {
		return
	}
	c.due = append(c.due, t)
	t.position = len(c.due)
	switch {
	case c.running:
	case c.timer == nil:
		c.timer = time.AfterFunc(c.period, c.fire)
	default:
		c.timer.Reset(c.period)
	}
	c.running = true
}

// Stop cancels the call, so that the clock no longer keeps the timer's user in memory.
func (t *Timer) Stop() {
	c := t.clock
	if c == nil {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if t.position != 0 {
		last := len(c.due) - 1
		moved := c.due[last]
		c.due[t.position-1], moved.position = moved, t.position
		c.due[last], c.due, t.position = nil, c.due[:last], 0
	}
}

func (c *Clock) fire() {
	c.mu.Lock()
	due := c.due
	c.due, c.spare, c.running = c.spare, nil, false
	for _, t := range due {
		t.position = 0
	}
	c.mu.Unlock()

	for _, t := range due {
		t.Func()
	}
	clear(due)
	c.mu.Lock()
	c.spare = due[:0]
	c.mu.Unlock()
}
