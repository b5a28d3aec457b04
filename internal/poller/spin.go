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

// A Spinner paces one spin. The caller polls, and asks Next what to do before it polls again.
type Spinner struct {
	Plan
	poller  *Poller
	history *History
	// since is the first time that was read.
	polls      int
	since, now time.Duration
	reschedule bool
}

// A Step is what a spinner does next.
type Step uint8

const (
	// Poll again at once.
	Poll Step = iota
	// Yield first.
	Yield
	// Stop spinning, and park.
	Stop
	// HandOver to the shared poller.
	HandOver
)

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
		alone := s.history.untimed <= 1
		s.history.untimed = 0
		if s.poller.noteActive(now) && alone && s.Patience > 0 {
			return Stop
		}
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
		return HandOver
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
