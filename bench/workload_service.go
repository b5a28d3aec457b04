package main

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"go.uber.org/atomic"
)

// kindService is an echo call with the unevenness of a real service.
const kindService kind = "service"

func init() {
	add := func(name, title string, size int, f figure, calls callWorkload) {
		workloads = append(workloads, &workload{
			name: "service-" + name, title: title, optional: true, kind: kindService, size: size, figure: f, calls: calls,
		})
	}
	// The rare cases are one call in 200, so p99 shows whether they hold up the others.
	mix := []sizeShare{{64, 70}, {512, 50}, {4 << 10, 50}, {16 << 10, 20}, {64 << 10, 9}, {1 << 20, 1}}
	add("mixed", "Echo calls of 64 B to 1 MiB, 11 KiB on average, 16 callers", 11<<10, rate, callWorkload{callers: 16, mix: mix})
	add("work", "64 B calls to a handler that works for 20 µs, 16 callers", 64, rate, callWorkload{callers: 16, handle: work})
	add("sleep", "64 B calls to a handler that sleeps for 1 ms once in 200, 16 callers", 64, rate, callWorkload{callers: 16, handle: sleepOnceIn(200)})
	for _, thousands := range []int{5, 20} {
		add(fmt.Sprintf("open-%dk", thousands), fmt.Sprintf("64 B echo calls at random times, %d,000 a second, timed from when each was due", thousands),
			64, tail, callWorkload{callers: 256, perSecond: 1000 * thousands})
	}
}

func work() {
	start := time.Now()
	for time.Since(start) < 20*time.Microsecond {
	}
}

func sleepOnceIn(n int64) func() {
	var calls atomic.Int64
	return func() {
		count := calls.Inc()
		if count%n == 0 {
			time.Sleep(time.Millisecond)
		}
	}
}

// A sizeShare says how many calls of one cycle have a size.
type sizeShare struct{ size, calls int }

// mixedCaller goes round the mix in an order of its own. A checked call sends every size.
func mixedCaller(mix []sizeShare, call func(req []byte) ([]byte, error)) caller {
	var each, cycle []caller
	for _, share := range mix {
		c := echoCaller(share.size, call)
		each, cycle = append(each, c), append(cycle, slices.Repeat([]caller{c}, share.calls)...)
	}
	rand.Shuffle(len(cycle), func(i, j int) { cycle[i], cycle[j] = cycle[j], cycle[i] })
	next := 0
	return func(checked bool) (err error) {
		if !checked {
			next = (next + 1) % len(cycle)
			return cycle[next](false)
		}
		for _, c := range each {
			err = cmp.Or(err, c(true))
		}
		return err
	}
}
