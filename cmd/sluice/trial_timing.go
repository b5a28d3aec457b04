package main

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

const timingRounds = 16

// A timing is how long one slow verb took.
type timing struct {
	// End is "client" or "server" between two hosts.
	End     string `json:"end,omitempty"`
	Verb    string `json:"verb"`
	Samples int    `json:"samples"`
	P50     int64  `json:"p50_ns"`
	Max     int64  `json:"max_ns"`
}

func newTiming(verb string, samples []time.Duration) timing {
	slices.Sort(samples)
	return timing{Verb: verb, Samples: len(samples), P50: permille(samples, 500), Max: permille(samples, 1000)}
}

// timePair times a verb that makes something, and the one that frees it.
func timePair[T any](p *player, makes, frees string, create func() (T, error), free func(T) error) error {
	var made, freed []time.Duration
	for range timingRounds {
		start := time.Now()
		thing, err := create()
		if err != nil {
			return fmt.Errorf("%s: %w", makes, err)
		}
		middle := time.Now()
		if err := free(thing); err != nil {
			return fmt.Errorf("%s: %w", frees, err)
		}
		made, freed = append(made, middle.Sub(start)), append(freed, time.Since(middle))
	}
	p.Timings = append(p.Timings, newTiming(makes, made), newTiming(frees, freed))
	return nil
}

func timeVerbs(_ context.Context, p *player) error {
	c := p.conns[0]
	dev := c.ep.Device()
	for _, size := range [...]int{4 << 10, 1 << 20} {
		mem := pattern(0, size) // written, so that page faults are not counted
		register := func() (*verbs.Region, error) { return dev.Register(mem, verbs.LocalWrite) }
		if err := timePair(p, "register "+sizeName(size), "deregister "+sizeName(size), register, dev.Deregister); err != nil {
			return err
		}
	}
	p.say("each succeeded %d times; the times are in the table", timingRounds)
	if c.limits.Windows == verbs.NoWindows {
		return nil
	}
	return timePair(p, "allocate a window", "free a window", c.qp.NewWindow, c.qp.CloseWindow)
}

func sizeName(size int) string {
	if size%(1<<20) == 0 {
		return fmt.Sprintf("%d MiB", size>>20)
	}
	return fmt.Sprintf("%d KiB", size>>10)
}
