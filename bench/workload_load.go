package main

import (
	"errors"
	"io"
	"math"
	"net"
	"runtime"
	"time"

	"go.uber.org/atomic"
)

// kindLoaded is a round trip in a setting that only programs in Go take part in.
const kindLoaded kind = "round trip under load"

// A setting is what both processes suffer besides their work.
type setting struct {
	oneCore bool
	// hogs is the number of goroutines that never block, in each process.
	hogs int
	// quota is the CPU quota of each process, in CPUs. Zero means none.
	quota float64
	// env is a NAME=VALUE for both processes.
	env string
}

func init() {
	add := func(name, title string, f figure, s setting, connect func(func() (net.Conn, error), int) (client, error)) {
		workloads = append(workloads, &workload{
			name: name, title: title, kind: kindLoaded, size: 64, figure: f, setting: s,
			overConn: &connWorkload{echo, connect},
		})
	}
	add("echo-64c", "64 B echoes on 64 connections", rate, setting{}, connectMany(64))
	add("echo-1000c", "64 B echoes on 1,000 connections", rate, setting{}, connectMany(1000))
	add("one-core", "64 B round trip, both processes on one core", latency, setting{oneCore: true}, connectPinger)
	add("one-hog", "64 B round trip, beside one CPU-bound goroutine in each process", latency, setting{hogs: 1}, connectPinger)
	add("all-hogs", "64 B round trip, beside a CPU-bound goroutine for each core in each process", latency, setting{hogs: runtime.NumCPU()}, connectPinger)
	workloads = append(workloads, &workload{
		name: "paced", title: "64 B round trips, 1,000 a second", kind: kindLoaded, size: 64, figure: cpuTime, unasked: true,
		overConn: &connWorkload{echo, connectPaced(time.Millisecond)},
	}, &workload{
		name: "quiet", title: "64 B round trips, 100 a second", kind: kindLoaded, size: 64, figure: cpuTime, unasked: true,
		overConn: &connWorkload{echo, connectPaced(10 * time.Millisecond)}, optional: true,
		stretch: 4, // or there would be few round trips, and timers of a second would go unseen
	})
}

func (s setting) start() (stop func()) {
	var stopped atomic.Bool
	for range s.hogs {
		go func() {
			for !stopped.Load() {
			}
		}()
	}
	return func() { stopped.Store(true) }
}

// mostOperations bounds a batch. With a hog on every core, a round trip takes microseconds for
// a spell and then 20 ms, so a batch that was sized in such a spell would take minutes.
func (s setting) mostOperations() int {
	if s.hogs >= runtime.NumCPU() {
		return 128
	}
	return math.MaxInt
}

type closers []io.Closer

func (list closers) Close() (err error) {
	for _, c := range list {
		err = errors.Join(err, c.Close())
	}
	return err
}

func connectMany(count int) func(func() (net.Conn, error), int) (client, error) {
	return func(dial func() (net.Conn, error), size int) (client, error) {
		var conns closers
		var callers []caller
		for range count {
			c, err := dial()
			if err != nil {
				return nil, errors.Join(err, conns.Close())
			}
			reply := make([]byte, size)
			conns, callers = append(conns, c), append(callers, echoCaller(size, func(req []byte) ([]byte, error) {
				if _, err := c.Write(req); err != nil {
					return nil, err
				}
				_, err := io.ReadFull(c, reply)
				return reply, err
			}))
		}
		return joinCallers(size, conns, callers), nil
	}
}

type paced struct {
	client
	interval time.Duration
}

func connectPaced(interval time.Duration) func(func() (net.Conn, error), int) (client, error) {
	return func(dial func() (net.Conn, error), size int) (client, error) {
		c, err := connectPinger(dial, size)
		return paced{c, interval}, err
	}
}

func (p paced) run(n int, times []time.Duration) error {
	start := time.Now()
	for i := range n {
		time.Sleep(time.Until(start.Add(time.Duration(i+1) * p.interval)))
		var one []time.Duration
		if times != nil {
			one = times[i : i+1]
		}
		if err := p.client.run(1, one); err != nil {
			return err
		}
	}
	return nil
}
