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
		giveUp, busy := t-lastBusy > spinTime, false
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
	case giveUp || t-w.quietSince > sweepQuiet:
		w.spin.wasted()
		w.brisk = false
	default:
		return false, true
	}
	w.swept = false
	return found, false
}
