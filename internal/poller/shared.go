package poller

import (
	"runtime"
	"sync"
	"time"
)

// A Source is a connection that the shared poller polls in turn with others, which
// spares each of its messages an event.
type Source interface {
	// PollShared polls once, and must not block. It reports whether it found work, and
	// whether it wants another turn.
	PollShared(Round) (busy, stay bool)
}

// A Round is one turn for every source.
type Round struct {
	Now time.Duration
	// A source that has found no work since Stale should go back to events.
	Stale time.Duration
}

const (
	// maxQuiet is how long a source may be quiet while others keep the poller busy.
	maxQuiet = 10 * time.Millisecond
	// eventCost is about what one wake-up by an event costs both ends. The more sources
	// there are, the longer it pays to wait before arming them all.
	eventCost = 5 * time.Microsecond
)

// newRound plans a round of n sources, of which none has found work since lastBusy.
func newRound(host *Host, now, lastBusy time.Duration, n int) Round {
	cost := time.Duration(n) * eventCost
	if now-lastBusy > patience+cost || host.Spinners(now) == 0 {
		return Round{now, now}
	}
	return Round{now, now - maxQuiet - 4*cost}
}

// shared is the state of the shared poller, a goroutine that runs while it has sources.
type shared struct {
	// sources belongs to that goroutine, and keeps its capacity between runs.
	sources []Source
	// run is pollShared, bound once: a go statement with a receiver would allocate at each start.
	run func()

	// mu guards the fields below.
	mu      sync.Mutex
	running bool
	joining []Source
}

// Share hands s to the shared poller, until s leaves.
func (p *Poller) Share(s Source) {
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

// admit takes in the new sources, and reports false if there are none at all.
func (sh *shared) admit() bool {
	sh.mu.Lock()
	defer sh.mu.Unlock()
	sh.sources = append(sh.sources, sh.joining...)
	clear(sh.joining)
	sh.joining = sh.joining[:0]
	sh.running = len(sh.sources) > 0
	return sh.running
}

func (p *Poller) pollShared() {
	defer p.spinners.Dec()
	sh, lastBusy := &p.shared, Now()
	for sh.admit() {
		round := newRound(p.Host(), Now(), lastBusy, len(sh.sources))
		kept, anyBusy := sh.sources[:0], false
		for _, s := range sh.sources {
			busy, stay := s.PollShared(round)
			anyBusy = anyBusy || busy
			if stay {
				kept = append(kept, s)
			}
		}
		clear(sh.sources[len(kept):])
		sh.sources = kept
		if anyBusy {
			runtime.Gosched() // to the waiters that it has woken
			lastBusy = Now()
		} else if len(kept) > 0 {
			if p.yielder.runnable(round.Now) {
				runtime.Gosched()
			}
			yieldThread()
		}
	}
}
