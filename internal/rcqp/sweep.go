package rcqp

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

// The sweeper is one goroutine that polls many busy QPs in turn while their
// waiters are parked, which spares each message an event. It runs only while it
// has a QP.

// sweepQuiet is how long a QP may be quiet while others keep the sweeper busy.
const sweepQuiet = 10 * time.Millisecond

// eventCost is about what waking one QP by an event costs both ends. The more QPs
// the sweeper has, the longer it pays to wait before it arms them all.
const eventCost = 5 * time.Microsecond

// A process is crowded when crowdSize events in a row come within crowdGap of each
// other, for different QPs. Polling then pays, whatever each of them has learnt alone.
const (
	crowdSize = 8
	crowdGap  = 20 * time.Microsecond
)

var crowd struct {
	// mu guards the fields below. Only the event goroutine takes it, as a rule.
	mu     sync.Mutex
	last   time.Duration
	lastQP uint64
	size   int
}

// crowded notes an event for a parked waiter.
func (q *QP) crowded() bool {
	crowd.mu.Lock()
	defer crowd.mu.Unlock()
	t := now()
	if crowd.size++; t-crowd.last > crowdGap || crowd.lastQP == q.number {
		crowd.size = 0
	}
	crowd.last, crowd.lastQP = t, q.number
	return crowd.size >= crowdSize
}

var (
	sweeping atomic.Bool
	// sweepMu guards joining, and the writing of sweeping.
	sweepMu sync.Mutex
	joining []*QP
	// swept belongs to the sweeper, and keeps its room between runs.
	swept []*QP
)

func (q *QP) joinSweep() {
	if q.watch.swept {
		return
	}
	q.watch.swept, q.watch.quietSince = true, 0
	sweepMu.Lock()
	defer sweepMu.Unlock()
	joining = append(joining, q)
	if !sweeping.Swap(true) {
		go sweep()
	}
}

func admitToSweep() bool {
	sweepMu.Lock()
	defer sweepMu.Unlock()
	swept = append(swept, joining...)
	clear(joining)
	joining = joining[:0]
	if len(swept) == 0 {
		sweeping.Store(false)
		return false
	}
	return true
}

func sweep() {
	lastBusy := now()
	for admitToSweep() {
		t := now()
		giveUp, busy := t-lastBusy > spinTime+time.Duration(len(swept))*eventCost, false
		kept := swept[:0]
		for _, q := range swept {
			found, stays := q.sweepOnce(t, giveUp)
			if busy = busy || found; stays {
				kept = append(kept, q)
			}
		}
		clear(swept[len(kept):])
		swept = kept
		if busy {
			runtime.Gosched()
			lastBusy = now()
		} else if len(swept) > 0 {
			yield()
		}
	}
}

func (q *QP) sweepOnce(t time.Duration, giveUp bool) (found, stays bool) {
	if !q.mu.TryLock() {
		return false, true
	}
	defer q.Unlock()
	w := &q.watch
	if found = q.serve(); found || w.quietSince == 0 {
		w.quietSince = t
	}
	switch {
	case q.err != nil:
	case w.parked == 0 && w.waking > 0:
		w.spin.paid()
	case found:
		return true, true
	case w.parked == 0 || !w.brisk:
	case giveUp || t-w.quietSince > sweepQuiet+time.Duration(len(swept))*4*eventCost:
		w.spin.wasted()
		w.brisk = false
	default:
		return false, true
	}
	w.swept = false
	return found, false
}
