package poller

import (
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
)

// A flag is a Condition that a test sets.
type flag struct {
	set         atomic.Bool
	polls, arms atomic.Int64
	// readyAt, if not zero, is the poll from which it holds by itself.
	readyAt int64
	onArm   func()
}

func (f *flag) Ready() bool {
	n := f.polls.Add(1)
	return f.set.Load() || f.readyAt > 0 && n >= f.readyAt
}

func (f *flag) Arm() {
	if f.arms.Add(1); f.onArm != nil {
		f.onArm()
	}
}

// A channel holds one event, and one interrupt.
type channel struct{ event, interrupt chan struct{} }

func newChannel() channel { return channel{make(chan struct{}, 1), make(chan struct{}, 1)} }

func (c channel) Wait() bool {
	select {
	case <-c.event:
		return true
	case <-c.interrupt:
		return false
	}
}

func (c channel) Interrupt() { raise(c.interrupt) }

func raise(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// A sleeper waits for its flag as a stream does, without polling.
type sleeper struct {
	flag
	done atomic.Bool
}

func (s *sleeper) start(p *Poller, bell *Bell) {
	go func() {
		for w := p.NewWaiter(); !s.set.Load(); {
			w.Wait(&s.flag, Load{Mode: Never}, bell)
		}
		s.done.Store(true)
	}()
	synctest.Wait()
}

func TestBellWakesEachSleeperInAnyOrder(t *testing.T) {
	for name, wake := range map[string]func(*Bell, channel){
		"an event":          func(_ *Bell, c channel) { raise(c.event) },
		"Ring":              func(b *Bell, _ channel) { b.Ring() },
		"the channel's end": func(b *Bell, _ channel) { b.Attach(nil) },
	} {
		for _, order := range [][]int{{0, 1, 2}, {0, 2, 1}, {1, 0, 2}, {1, 2, 0}, {2, 0, 1}, {2, 1, 0}} {
			synctest.Test(t, func(t *testing.T) {
				p, c, bell := busyPoller(), newChannel(), new(Bell)
				bell.Attach(c)
				var sleepers [3]sleeper
				for i := range sleepers {
					sleepers[i].start(p, bell)
				}
				for _, i := range order {
					sleepers[i].set.Store(true)
					wake(bell, c)
					if synctest.Wait(); !sleepers[i].done.Load() {
						t.Fatalf("%s did not wake sleeper %d of %v", name, i, order)
					}
				}
			})
		}
	}
}

func TestChangeJustBeforeArmingIsNotMissed(t *testing.T) {
	for _, ring := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			p, bell := busyPoller(), new(Bell)
			bell.Attach(newChannel())
			var first sleeper
			// The second round has another goroutine on the channel.
			for round := range 2 {
				w, f := p.NewWaiter(), new(flag)
				f.onArm = func() {
					if f.set.Store(true); ring {
						bell.Ring()
					}
				}
				if w.Wait(f, Load{Mode: Never}, bell); len(w.signal) > 0 {
					t.Error("a signal is left, which the shared poller's next answer would be taken for")
				}
				if round == 0 {
					first.start(p, bell)
				}
			}
			first.set.Store(true)
			bell.Ring()
		})
	}
}

func TestWaitThatMayNotSpinLooksOnce(t *testing.T) {
	for name, c := range map[string]struct {
		host Host
		mode Mode
	}{"never": {eight, Never}, "one processor": {Host{CPUs: 8, Procs: 1}, Auto}, "half a CPU": {quota(0.5), Auto}} {
		ch, bell, f := newChannel(), new(Bell), new(flag)
		bell.Attach(ch)
		raise(ch.event)
		w := New(func() Host { return c.host }).NewWaiter()
		if w.Wait(f, Load{Mode: c.mode}, bell); f.polls.Load() != 1 || f.arms.Load() != 1 || w.Polling() {
			t.Errorf("%s: %d polls and %d arms", name, f.polls.Load(), f.arms.Load())
		}
	}
}

func TestSpinnerAndSharedPollerNeedNoEvent(t *testing.T) {
	p := New(func() Host { return Host{CPUs: 2, Procs: 2} })
	var wg sync.WaitGroup
	for range 4 {
		wg.Go(func() {
			w, f := p.NewWaiter(), &flag{readyAt: 200}
			if w.Wait(f, Load{Mode: Always}, new(Bell)); f.arms.Load() != 0 || f.polls.Load() != f.readyAt || !w.Polling() {
				t.Errorf("%d polls and %d arms", f.polls.Load(), f.arms.Load())
			}
		})
	}
	wg.Wait()
}

func TestPollingThatFindsNothingEndsInAPark(t *testing.T) {
	p := busyPoller()
	for _, way := range []Way{Spin, Share} {
		w, f := p.NewWaiter(), new(flag)
		f.onArm = func() { f.set.Store(true) }
		if way == Spin {
			w.Wait(f, Load{}, new(Bell))
		} else {
			w.Sleep(Share, f, Load{}, new(Bell))
		}
		if f.polls.Load() < 2 || f.arms.Load() != 1 || w.Polling() {
			t.Errorf("way %d: %d polls and %d arms", way, f.polls.Load(), f.arms.Load())
		}
	}
}
