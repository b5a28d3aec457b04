package main

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"time"
)

// A program is a contender written in Go. Its client runs in this process, and
// its server in a child.
type program struct {
	// serve starts serving in the background. Closing the listener stops it.
	serve   func(w *workload, host string) (listener, error)
	connect func(ctx context.Context, w *workload, addr string) (client, error)
}

// A listener is what a net.Listener and a cm.Listener have in common.
type listener interface {
	Addr() net.Addr
	io.Closer
}

// A client performs a workload's operations. Close interrupts it, and may be
// called more than once.
type client interface {
	// verify performs a few operations and checks every byte.
	verify() error
	// run performs n operations, and returns when the server has seen them all.
	// If times is not nil, it has n elements and gets each operation's duration.
	run(n int, times []time.Duration) error
	io.Closer
}

// A selfTimed client spends most of an operation on setting it up, so only the times that it
// gives count. It gets no warm-up.
type selfTimed interface {
	client
	operationsIn(time.Duration) int
}

const verifiedOperations = 20

// maxTimed bounds the memory and the sorting that percentiles take.
const maxTimed = 1 << 20

func (p *program) measure(ctx context.Context, t trial) (_ sample, err error) {
	ctx, cancel := context.WithTimeoutCause(ctx, time.Minute+20*t.duration, errors.New("the trial timed out"))
	defer cancel()
	defer func() {
		if err != nil {
			err = errors.Join(err, context.Cause(ctx))
		}
	}()
	server, err := startServer(ctx, t)
	if err != nil {
		return sample{}, err
	}
	defer func() { err = errors.Join(err, server.stop()) }()
	defer t.workload.setting.start()()
	c, err := p.connect(ctx, t.workload, server.addr)
	if err != nil {
		return sample{}, err
	}
	defer func() { err = errors.Join(err, c.Close()) }()
	// This stands in for deadlines, which would add their cost to the figures.
	defer context.AfterFunc(ctx, func() { c.Close() })()

	if err := c.verify(); err != nil {
		return sample{}, err
	}
	if c, ok := c.(selfTimed); ok {
		return selfTimedPass(c, t.duration)
	}
	n, err := calibrate(c, t.workload, t.duration)
	if err != nil {
		return sample{}, err
	}
	n = max(n*max(1, t.workload.stretch), t.workload.minOperations)
	s, err := untimedPass(c, n, server, t)
	if err != nil {
		return sample{}, err
	}
	times := make([]time.Duration, min(n, maxTimed))
	clear(times) // fault the pages in before the clock runs
	if err := c.run(len(times), times); err != nil {
		return sample{}, err
	}
	slices.Sort(times)
	s.p50, s.p99 = percentile(times, 50).Seconds(), percentile(times, 99).Seconds()
	return s, nil
}

func selfTimedPass(c selfTimed, d time.Duration) (sample, error) {
	times := make([]time.Duration, c.operationsIn(d))
	if err := c.run(len(times), times); err != nil {
		return sample{}, err
	}
	var sum time.Duration
	for _, took := range times {
		sum += took
	}
	slices.Sort(times)
	s := meanOnly(sum.Seconds() / float64(len(times)))
	s.p50, s.p99 = percentile(times, 50).Seconds(), percentile(times, 99).Seconds()
	return s, nil
}

// calibrate warms both processes up, and returns how many operations fill d.
func calibrate(c client, w *workload, d time.Duration) (int, error) {
	began, most := time.Now(), cmp.Or(w.maxOperations, w.setting.mostOperations())
	for n := min(16, max(1, 4<<20/w.size)); ; n *= 2 {
		start := time.Now()
		if err := c.run(n, nil); err != nil {
			return 0, err
		}
		// One pause in a short batch must not end the warm-up, so the last batch
		// has to be long both in time and in operations, unless time is up.
		elapsed := time.Since(start)
		if n >= most || elapsed >= d/8 && (n >= 1024 || time.Since(began) >= d/2) {
			return min(most, operationsIn(d, elapsed.Seconds()/float64(n))), nil
		}
	}
}

// untimedPass reads the clock only at its two ends.
func untimedPass(c client, n int, server *serverProcess, t trial) (_ sample, err error) {
	stopProfile, err := startProfile(t.profilePath(t.clientProfiles, "client"))
	if err != nil {
		return sample{}, err
	}
	defer func() { err = errors.Join(err, stopProfile()) }()

	throttledBefore, err := t.groups.throttled()
	if err != nil {
		return sample{}, err
	}
	before, err := server.usageOfBoth(requestBegin)
	if err != nil {
		return sample{}, err
	}
	start := time.Now()
	if err := c.run(n, nil); err != nil {
		return sample{}, err
	}
	elapsed := time.Since(start)
	after, err := server.usageOfBoth(requestEnd)
	if err != nil {
		return sample{}, err
	}
	throttledAfter, err := t.groups.throttled()
	if err != nil {
		return sample{}, err
	}
	return sample{
		mean:      elapsed.Seconds() / float64(n),
		cpu:       (after.CPU - before.CPU).Seconds() / float64(n),
		allocs:    float64(after.Allocs-before.Allocs) / float64(n),
		throttled: (throttledAfter - throttledBefore) / float64(n),
	}, nil
}

// percentile uses the nearest rank.
func percentile(sorted []time.Duration, percent int) time.Duration {
	return sorted[(len(sorted)*percent+99)/100-1]
}

// A stopwatch times consecutive operations with one clock read each. With no
// slice to fill it costs one branch.
type stopwatch struct {
	times []time.Duration
	start time.Time
	last  time.Duration
}

func startStopwatch(times []time.Duration) stopwatch {
	return stopwatch{times: times, start: time.Now()}
}

// lap marks the end of operation i.
func (s *stopwatch) lap(i int) {
	if s.times != nil {
		s.record(i)
	}
}

func (s *stopwatch) record(i int) {
	now := time.Since(s.start)
	s.times[i], s.last = now-s.last, now
}
