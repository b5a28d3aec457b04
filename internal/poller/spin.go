package poller

import (
	"runtime"
	"time"
)

const (
	// A spinner reads the clock once in pollsPerCheck polls. After yieldAfter it lets
	// other threads and goroutines run, since the one that it waits for may be among them.
	pollsPerCheck = 32
	yieldAfter    = 3 * time.Microsecond
	// Go preempts a goroutine after 10 ms. One that is in C just then loses its processor
	// to another thread, and entering the scheduler a little sooner is much cheaper.
	rescheduleAfter = 8 * time.Millisecond
)

// A Spinner paces one spin. The caller polls, and asks Next what to do before it
// polls again. It holds the lock of the History for every method but Yield.
type Spinner struct {
	Plan
	poller  *Poller
	history *History
	// polls counts those since the last progress. since is the first time read after that.
	polls      int
	since, now time.Duration
	reschedule bool
}

// A Step is what a spinner does next.
type Step uint8

const (
	// Poll again at once.
	Poll Step = iota
	// Yield first, with no lock held.
	Yield
	// Stop spinning, and park.
	Stop
)

// Progressed notes a poll that found work.
func (s *Spinner) Progressed() { s.polls, s.since = 0, 0 }

// Next is called before each poll.
func (s *Spinner) Next() Step {
	s.polls++
	if s.Yields == 0 && s.polls%pollsPerCheck != 0 {
		return Poll
	}
	return s.at(Now())
}

func (s *Spinner) at(now time.Duration) Step {
	if s.since == 0 {
		s.since = now
	}
	host, idle := s.poller.Host(), now-s.since
	overdue := s.Patience > 0 && idle > s.Patience
	if overdue {
		s.history.savings = max(0, s.history.savings-(now-s.now))
	}
	s.now = now
	switch {
	case s.Yields > 0 && s.polls > s.Yields, overdue && s.history.savings == 0:
		s.history.Wasted()
		return Stop
	case s.Yields > 0:
		s.reschedule = host.CPUs > 1 && (now-s.history.rescheduled > rescheduleAfter || s.polls%(softwareYields/2) == 0)
		if s.reschedule {
			s.history.rescheduled = now
		}
		return Yield
	case idle <= yieldAfter:
		return Poll
	case s.Patience > 0 && int(s.poller.spinners.Load()) > host.Spinners(now):
		return Stop // the shared poller has started, and takes over
	}
	return Yield
}

// Yield offers the processor to others.
func (s *Spinner) Yield() {
	switch {
	case s.reschedule:
		runtime.Gosched()
	case s.Yields > 0 && s.poller.Host().CPUs > 1:
		yieldThread() // to the kernel's workers, however long they take
	default:
		s.poller.yielder.yield(s.now)
	}
}

// End gives back the spinner's place. woken says that the spin ended the wait.
func (s *Spinner) End(woken bool) {
	s.poller.spinners.Dec()
	if woken {
		s.history.Paid()
	}
}
