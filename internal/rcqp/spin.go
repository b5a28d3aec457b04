package rcqp

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// spinTime must outlast the wake-up of a sleeping peer, or two ends that have
	// both parked would never find back to spinning.
	spinTime = 150 * time.Microsecond
	// bulkSpinTime is for a connection with large messages, which take as long to copy.
	bulkSpinTime = 4 * spinTime
	// After yieldAfter, a spinner lets other threads and goroutines run between
	// polls. The one that it waits for may be among them.
	yieldAfter    = 3 * time.Microsecond
	pollsPerCheck = 32
	maxSkips      = 256
	maxYields     = 2048
	// A software device needs every processor for as long as a READ lasts.
	maxYieldsInRead = 16
	// Go preempts a goroutine after 10 ms. One that is in C just then loses its
	// processor to another thread, and the runtime's monitor wakes some sixty times.
	// Entering the scheduler a little sooner is much cheaper.
	rescheduleAfter = 8 * time.Millisecond
)

var (
	epoch    = time.Now()
	spinners atomic.Int32
	// lockTries is about a microsecond's worth, where another processor exists.
	lockTries = 1000 * min(1, runtime.NumCPU()-1)
	// maxSpinners leaves half of the processors to real work and to Go's network
	// poller. Under a CPU quota, spinning would spend what the work needs.
	maxSpinners = sync.OnceValue(func() int32 {
		if hasCPUQuota() {
			return 0
		}
		return int32(min(runtime.GOMAXPROCS(0), runtime.NumCPU()) / 2)
	})
)

func now() time.Duration { return time.Since(epoch) }

// A spinPolicy tries spinning half as often after each time that it did not pay.
type spinPolicy struct{ skips, penalty int }

func (p *spinPolicy) worthTrying() bool {
	if p.skips > 0 {
		p.skips--
		return false
	}
	return true
}

func (p *spinPolicy) paid() { p.penalty /= 2 }

func (p *spinPolicy) wasted() {
	p.skips, p.penalty = p.penalty, min(2*p.penalty+1, maxSkips)
}

// spin polls until w is woken or it stops paying. It leaves brisk set if the
// wait should go on without an event: it did pay, or the sweeper is to take over.
func (q *QP) spin(w *Waiter) {
	watch := &q.watch
	if runtime.NumCPU() == 1 {
		watch.brisk = q.takeTurns(w)
		return
	}
	limit := maxSpinners()
	if watch.brisk = limit > 0 && watch.spin.worthTrying(); !watch.brisk {
		return
	}
	if sweeping.Load() {
		limit--
	}
	defer spinners.Add(-1)
	if spinners.Add(1) > limit {
		return
	}
	watch.spinning = true
	if q.limits.KernelDriven {
		q.spinYielding(w)
	} else {
		q.spinHard(w)
	}
	if watch.spinning = false; w.woken {
		watch.spin.paid()
	}
}

// spinYielding offers the processor to the kernel after every poll, since that
// is what moves the bytes. Its limit is a count, which scales with the machine.
func (q *QP) spinYielding(w *Waiter) {
	for idle := 1; !w.woken; idle++ {
		if idle > maxYields || idle > maxYieldsInRead && q.reads.underWay() {
			q.watch.spin.wasted()
			q.watch.brisk = false
			return
		}
		q.counters.Yields++
		if t := now(); t-q.watch.rescheduled > rescheduleAfter || idle%(maxYields/2) == 0 {
			q.watch.rescheduled = t
			q.mu.Unlock()
			runtime.Gosched()
		} else {
			q.mu.Unlock()
			yieldThread()
		}
		if q.Lock(); q.Poll() {
			idle = 0
			q.relieve()
		}
	}
}

func (q *QP) spinHard(w *Waiter) {
	watch, patience := &q.watch, spinTime
	if q.bulky() {
		patience = bulkSpinTime
	}
	var since time.Duration // of the last progress, or zero if the clock has not been read since
	for polls := 1; !w.woken; polls++ {
		if q.Poll() {
			since = 0
			q.relieve()
		}
		if w.woken {
			break
		}
		if q.knocks.Load() != 0 {
			q.standAside()
		}
		if polls%pollsPerCheck != 0 {
			continue
		}
		t := now()
		if since == 0 {
			since = t
		}
		if t-since > patience {
			watch.spin.wasted()
			watch.brisk = false
			break
		}
		if t-since > yieldAfter {
			q.counters.Yields++
			q.mu.Unlock()
			yieldUnlessCostly(t)
			q.Lock()
			if sweeping.Load() && spinners.Load() >= maxSpinners() {
				break
			}
		}
	}
}

// standAside lets those who knock have the lock first.
func (q *QP) standAside() {
	q.mu.Unlock()
	for i := 0; q.knocks.Load() != 0; i++ {
		if i > lockTries {
			runtime.Gosched()
		}
	}
	q.Lock()
}
