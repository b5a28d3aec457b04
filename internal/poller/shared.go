package poller

import (
	"runtime"
	"sync"
	"time"
)

// A Round is one turn for every waiter that the shared poller serves.
type Round struct {
	Now time.Duration
	// A waiter that has waited since Stale should go back to events.
	Stale time.Duration
}

const (
	// maxQuiet is how long a waiter may wait while others keep the poller busy.
	maxQuiet = 10 * time.Millisecond
	// eventCost is about what one wake-up by an event costs both ends. The more waiters
	// there are, the longer it pays to wait before arming them all.
	eventCost = 5 * time.Microsecond
)

// newRound plans a round of n waiters, of which none has found work since lastBusy.
func newRound(host *Host, now, lastBusy time.Duration, n int) Round {
	cost := time.Duration(n) * eventCost
	if now-lastBusy > patience+cost || host.Spinners(now) == 0 {
		return Round{now, now}
	}
	return Round{now, now - maxQuiet - 4*cost}
}

// shared is the state of the shared poller, a goroutine that runs while it has waiters.
// It polls for them in turn, which spares each of their messages an event.
type shared struct {
	// waiters belongs to that goroutine, and keeps its capacity between runs.
	waiters []*Waiter
	// run is pollShared, bound once: a go statement with a receiver would allocate at each start.
	run func()

	// mu guards the fields below.
	mu      sync.Mutex
	running bool
	joining []*Waiter
}

// share hands s to the shared poller, which alone ends its wait.
func (p *Poller) share(s *Waiter) {
	sh := &p.shared
	sh.mu.Lock()
	defer sh.mu.Unlock()
	sh.joining = append(sh.joining, s)
	if !sh.running {
		sh.running = true
		p.spinners.Inc()
		go sh.run()
	}
}

// admit takes in the new waiters, and reports false if there are none at all.
func (sh *shared) admit() bool {
	sh.mu.Lock()
	defer sh.mu.Unlock()
	sh.waiters = append(sh.waiters, sh.joining...)
	clear(sh.joining)
	sh.joining = sh.joining[:0]
	sh.running = len(sh.waiters) > 0
	return sh.running
}

func (p *Poller) pollShared() {
	defer p.spinners.Dec()
	sh, lastBusy := &p.shared, Now()
	for sh.admit() {
		round := newRound(p.Host(), Now(), lastBusy, len(sh.waiters))
		kept, anyBusy := sh.waiters[:0], false
		for _, s := range sh.waiters {
			if s.since == 0 {
				s.since = round.Now
			}
			switch {
			case s.cond.Ready():
				anyBusy = true
				s.signal <- true
			case s.since <= round.Stale && s.since != round.Now && !s.endless:
				s.signal <- false
			default:
				kept = append(kept, s)
			}
		}
		clear(sh.waiters[len(kept):])
		sh.waiters = kept
		if anyBusy {
			runtime.Gosched() // to the waiters that it has woken
			lastBusy = Now()
			p.noteActive(lastBusy)
		} else if len(kept) > 0 {
			if p.yielder.runnable(round.Now) {
				runtime.Gosched()
			}
			yieldThread()
		}
	}
}
