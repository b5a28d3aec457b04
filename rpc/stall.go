package rpc

import (
	"fmt"
	"sync"
	"time"
)

const (
	// A stall is counted in steps, so that a pause of this process is not held against a peer
	// that was paused with it. A step that comes pauseGap late starts the count over.
	stallSteps = 16
	pauseGap   = 200 * time.Millisecond
	// hurriedSteps are enough for a client that holds memory which others need.
	hurriedSteps = 2
)

// A stallWatch waits for a timeout in which a counter has not changed.
type stallWatch struct {
	step     time.Duration
	progress func() uint64
	// hurried may be nil.
	hurried func() bool
	stalled func()

	// mu guards the fields below. timer is nil once the watch has ended.
	mu    sync.Mutex
	timer *time.Timer
	due   time.Time
	seen  uint64
	quiet int
}

// noProgress is for a watch that nothing prolongs.
func noProgress() uint64 { return 0 }

// watchStall calls stalled once, on a goroutine of its own, unless the watch is stopped first.
func watchStall(timeout time.Duration, progress func() uint64, hurried func() bool, stalled func()) *stallWatch {
	w := &stallWatch{step: timeout / stallSteps, progress: progress, hurried: hurried, stalled: stalled}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.seen = progress()
	w.due, w.timer = time.Now().Add(w.step), time.AfterFunc(w.step, w.check)
	return w
}

func (w *stallWatch) check() {
	if w.expired(time.Now()) {
		w.stalled()
	}
}

func (w *stallWatch) expired(now time.Time) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.timer == nil {
		return false
	}
	w.quiet++
	seen := w.progress()
	if seen != w.seen || now.Sub(w.due) > pauseGap {
		w.seen, w.quiet = seen, 0
	}
	if w.quiet == stallSteps || w.quiet >= hurriedSteps && w.hurried != nil && w.hurried() {
		w.timer = nil
		return true
	}
	w.due = now.Add(w.step)
	w.timer.Reset(w.step)
	return false
}

func (w *stallWatch) stop() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.timer != nil {
		w.timer.Stop()
		w.timer = nil
	}
}

// expect drops the peer after a StallTimeout in which it has not done what, and progress
// has not changed.
func (s *session) expect(what string, progress func() uint64) *stallWatch {
	return watchStall(s.cfg.StallTimeout, progress, s.holdsUpOthers, func() {
		limit := "the"
		if s.holdsUpOthers() {
			limit = "the time that a server which is short of MaxMemory gives it, an eighth of the"
		}
		s.abort(fmt.Errorf("the peer did not %s within %s StallTimeout of %v", what, limit, s.cfg.StallTimeout))
		if s.stream != nil {
			go s.stream.Abort()
		}
	})
}

func (s *session) holdsUpOthers() bool { return s.share != nil && s.share.isMissed() }

// expectReading is expect for a peer whose part is to read what has been queued for it.
func (s *session) expectReading(what string) *stallWatch {
	return s.expect("read "+what, s.out.progress)
}
