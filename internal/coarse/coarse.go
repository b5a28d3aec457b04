// Package coarse runs the periodic work of many connections in one batch, so
// that thousands of idle ones share one timer and one wake-up.
package coarse

import (
	"sync"
	"time"
)

// A Ticker is called by a Clock. It must not block for long.
type Ticker interface{ Tick() }

// A Clock has one period. It runs only while a call is due.
type Clock struct {
	period time.Duration

	// mu guards the fields below.
	mu         sync.Mutex
	due, spare []Ticker
	timer      *time.Timer
}

var clocks sync.Map

// Every returns the clock with the given period.
func Every(period time.Duration) *Clock {
	c, ok := clocks.Load(period)
	if !ok {
		c, _ = clocks.LoadOrStore(period, &Clock{period: period})
	}
	return c.(*Clock)
}

// Next calls t once, within one period. If t asks again from Tick, the next call
// comes a whole period later.
func (c *Clock) Next(t Ticker) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.due = append(c.due, t); len(c.due) > 1 {
		return
	}
	if c.timer == nil {
		c.timer = time.AfterFunc(c.period, c.fire)
	} else {
		c.timer.Reset(c.period)
	}
}

func (c *Clock) fire() {
	c.mu.Lock()
	due := c.due
	c.due, c.spare = c.spare, nil
	c.mu.Unlock()
	for _, t := range due {
		t.Tick()
	}
	clear(due)
	c.mu.Lock()
	c.spare = due[:0]
	c.mu.Unlock()
}
