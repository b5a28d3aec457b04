package poller

import (
	"runtime"
	"runtime/metrics"
	"sync"
	"time"

	"go.uber.org/atomic"
)

// A thread that never blocks keeps a CPU that it is offered for milliseconds, while a
// parked waiter would get it back at once. So after two yields that took costlyYield,
// within costlyAgain, spinners make none for yieldPause.
const (
	costlyYield = 1400 * time.Microsecond
	costlyAgain = 8 * time.Millisecond
	yieldPause  = 200 * time.Millisecond
)

// runQueueAge is how long a look at Go's run queues is reused. Each takes the
// scheduler's lock, and visits every processor.
var runQueueAge = time.Duration(runtime.NumCPU()) * 250 * time.Nanosecond

// A yielder offers the processor to goroutines and threads that need it.
type yielder struct {
	// These are the last findings, for a spinner that finds mu taken.
	othersRunnable, paused atomic.Bool

	// mu guards the fields below.
	mu                             sync.Mutex
	sample                         [1]metrics.Sample
	sampled, lastCostly, pauseEnds time.Duration
}

// runnable reports whether a goroutine waits for a processor. Gosched with none
// waiting would only wake another thread, which may displace the peer.
func (y *yielder) runnable(now time.Duration) bool {
	if y.mu.TryLock() {
		if now-y.sampled > runQueueAge {
			y.sample[0].Name = "/sched/goroutines/runnable:goroutines"
			metrics.Read(y.sample[:])
			count := y.sample[0].Value
			y.othersRunnable.Store(count.Kind() != metrics.KindUint64 || count.Uint64() > 0)
			y.paused.Store(now < y.pauseEnds)
			y.sampled = Now()
		}
		y.mu.Unlock()
	}
	return y.othersRunnable.Load()
}

func (y *yielder) yield(now time.Duration) {
	if y.runnable(now) {
		runtime.Gosched()
		now = Now()
	}
	y.offerCPU(now)
}

// longTurn is how long goroutines must have run for GiveWay to offer the CPU too.
const longTurn = 100 * time.Microsecond

// GiveWay is for a poller that has made work for other goroutines, and lets them do it. While there is
// always more, its thread never blocks. A thread that it has displaced, with a goroutine half done,
// would then wait out a whole time slice.
func (p *Poller) GiveWay() {
	start := Now()
	runtime.Gosched()
	if now := Now(); now-start > longTurn {
		p.yielder.runnable(now) // which also ends a pause
		p.yielder.offerCPU(now)
	}
}

func (y *yielder) offerCPU(now time.Duration) {
	if y.paused.Load() {
		return
	}
	yieldThread()
	if end := Now(); end-now > costlyYield {
		y.mu.Lock()
		defer y.mu.Unlock()
		if now-y.lastCostly < costlyAgain {
			y.pauseEnds = end + yieldPause
		}
		y.lastCostly = end
	}
}
