package rcqp

import (
	"runtime"
	"runtime/metrics"
	"sync"
	"sync/atomic"
	"time"
)

// yield offers the processor to other goroutines and threads. Gosched with no
// goroutine waiting would only wake another thread, which may displace the peer.
func yield() {
	if othersRunnable() {
		runtime.Gosched()
	}
	yieldThread()
}

// A thread that never blocks keeps a processor that it is offered for milliseconds,
// while a sleeping waiter would get it back at once. So after two yields that took
// costlyYield, within costlyAgain, spinners make none for yieldPause.
const (
	costlyYield = 1400 * time.Microsecond
	costlyAgain = 8 * time.Millisecond
	yieldPause  = 200 * time.Millisecond
)

var lastCostlyYield, yieldAgainAt atomic.Int64

// yieldUnlessCostly is yield for a single waiter. t is the time now.
func yieldUnlessCostly(t time.Duration) {
	if othersRunnable() {
		runtime.Gosched()
		t = now()
	}
	if int64(t) < yieldAgainAt.Load() {
		return
	}
	yieldThread()
	if end := now(); end-t > costlyYield && t-time.Duration(lastCostlyYield.Swap(int64(end))) < costlyAgain {
		yieldAgainAt.Store(int64(end + yieldPause))
	}
}

var runQueue = struct {
	waiting atomic.Bool
	// mu guards the fields below.
	mu     sync.Mutex
	sample [1]metrics.Sample
	read   time.Duration
}{sample: [1]metrics.Sample{{Name: "/sched/goroutines/runnable:goroutines"}}}

// runQueueAge is how long an answer is reused. Asking takes the scheduler's lock,
// and visits every processor.
var runQueueAge = time.Duration(runtime.NumCPU()) * 250 * time.Nanosecond

func othersRunnable() bool {
	r := &runQueue
	if r.mu.TryLock() {
		if now()-r.read > runQueueAge {
			metrics.Read(r.sample[:])
			count := r.sample[0].Value
			r.waiting.Store(count.Kind() != metrics.KindUint64 || count.Uint64() > 0)
			r.read = now()
		}
		r.mu.Unlock()
	}
	return r.waiting.Load()
}
