package main

import (
	"cmp"
	"math/rand/v2"
	"time"
)

// runOpenLoop makes n calls on a schedule that no answer can slow down. Each is timed
// from when it was due, so a stall counts against every call that it delays. The times
// include waking the scheduling goroutine and a caller, for every contender alike.
func (c *callClient) runOpenLoop(n int, times []time.Duration) error {
	alarm, err := newAlarm()
	if err != nil {
		return err
	}
	defer alarm.Close()

	type arrival struct {
		index int
		due   time.Time
	}
	arrivals, results := make(chan arrival, n), make(chan error)
	for _, call := range c.callers {
		go func() {
			for a := range arrivals {
				if err := call(false); err != nil {
					results <- err
					return
				}
				if times != nil {
					times[a.index] = time.Since(a.due)
				}
			}
			results <- nil
		}()
	}
	// Poisson arrivals. The seed is fixed, so every contender meets the same bursts.
	gaps, due := rand.New(rand.NewPCG(1, 1)), time.Now()
	for i := 0; i < n && err == nil; i++ {
		due = due.Add(time.Duration(gaps.ExpFloat64() * float64(time.Second) / float64(c.perSecond)))
		err = alarm.sleepUntil(due)
		arrivals <- arrival{i, due}
	}
	close(arrivals)
	for range c.callers {
		err = cmp.Or(err, <-results)
	}
	return err
}
