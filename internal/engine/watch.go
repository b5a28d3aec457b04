package engine

import (
	"time"

	"github.com/sluice-rdma/sluice/internal/poller"
)

// Somebody must always answer for a working connection's completions, or credits would
// stop. Whenever the lock is free, it is the first of these that applies:
//
//	a spinner, or the shared poller   polls, and calls ensureWatched when it stops
//	a waking waiter                   calls ensureWatched when it has run
//	the direct waiter                 sleeps on the channel; the CQ was empty after arming
//	the event goroutine               the same, with the channel not claimed
//	the next tick                     nobody waits, and another call is likely to come first
//
// The last keeps system calls out of a ping-pong: between two calls, the CQ is neither
// polled nor armed.
type watch struct {
	poller cqPoller
	// direct is the waiter that sleeps on the channel, if any.
	direct *waiter
	// parked counts the waiters that sleep, and waking those woken that have not run yet.
	parked, waking int
	// armed says that the CQ will raise an event, and claimed that it goes to the direct waiter.
	armed, claimed bool

	load    poller.Load
	history poller.History
	// lastBusy is when the shared poller last found work.
	lastBusy time.Duration
	// onEvent is eventFired in the background. It never changes.
	onEvent func()
}

type cqPoller uint8

const (
	nobody cqPoller = iota
	spinner
	sharedPoller
)

// ensureWatched keeps the rule above. Every goroutine that has polled or sent calls
// it before it unlocks.
func (c *Conn) ensureWatched() {
	c.scheduleTrim()
	w := &c.watch
	if w.poller != nobody || w.waking > 0 || c.link.Stopped() {
		return
	}
	switch {
	case w.direct != nil:
		if !c.armAndDrain() && w.direct.parked {
			c.link.QP().Channel().Interrupt() // it has more time for this
		}
	case w.parked > 0 && w.history.Pace == poller.Polling:
		c.share()
	case w.parked > 0 || w.history.Pace == poller.Idle || w.armed && !w.claimed || c.backlog():
		if w.claimed {
			c.releaseChannel()
		}
		if (!w.armed || c.link.NeedsPoll()) && !c.armAndDrain() {
			c.share() // where it takes turns with others
		}
	}
	if !c.timers.ticking {
		c.scheduleTick(w.poller == nobody && w.direct == nil && (!w.armed || w.claimed))
	}
}

// backlog reports whether something waits to be sent that no call is waiting for.
func (c *Conn) backlog() bool {
	return c.stream.Backlog() || c.messages != nil && c.messages.windows.Due() != nil
}

func (c *Conn) arm() {
	if !c.watch.armed && !c.link.Stopped() {
		c.link.Arm()
		c.watch.armed = true
	}
}

// armAndDrain reports false if the CQ was still busy after a few polls.
func (c *Conn) armAndDrain() bool {
	const polls = 8
	c.arm()
	for i := 0; c.link.NeedsPoll() && !c.link.Stopped(); i++ {
		if i == polls {
			return false
		}
		c.serve()
	}
	return true
}

func (c *Conn) releaseChannel() {
	c.watch.claimed, c.watch.armed = false, false
	if err := c.link.QP().Channel().Release(); err != nil {
		c.link.Lose(err)
	}
}

// serve makes progress on behalf of the application.
func (c *Conn) serve() bool {
	busy := c.progress()
	if busy {
		c.scheduleTrim()
	}
	c.unblock(c.watch.parked > 0)
	return busy
}

func (c *Conn) share() {
	c.watch.poller, c.watch.lastBusy = sharedPoller, 0
	c.cfg.Poller.Share((*source)(c))
}

// inBackground returns a function for the goroutines that connections share. It runs f under
// the lock: at once if it can, and else on a new goroutine. A call of it allocates nothing.
func (c *Conn) inBackground(f func(*Conn)) func() {
	later := func() {
		c.mu.Lock()
		c.runAndUnlock(f)
	}
	return func() {
		if c.mu.lockSoon() {
			c.runAndUnlock(f)
		} else {
			go later()
		}
	}
}

func (c *Conn) runAndUnlock(f func(*Conn)) {
	defer c.mu.Unlock()
	if !c.failed() {
		f(c)
		c.ensureWatched()
	}
}

func (c *Conn) eventFired() {
	c.watch.armed = false
	if c.watch.parked > 0 {
		c.cfg.Poller.NoteEvent(c.id, &c.watch.history)
	}
	if c.watch.poller == nobody {
		c.serve()
	}
}

// A source is the Conn as the shared poller sees it. It never makes that wait for the lock.
type source Conn

// PollShared implements poller.Source.
func (s *source) PollShared(round poller.Round) (busy, stay bool) {
	c := (*Conn)(s)
	if !c.mu.TryLock() {
		return false, true
	}
	defer c.mu.Unlock()
	w := &c.watch
	busy = c.serve()
	if busy || w.lastBusy == 0 {
		w.lastBusy = round.Now
	}
	switch {
	case c.link.Stopped():
	case w.parked == 0 && w.waking > 0:
		c.counters.SharedWakes++
		w.history.Paid()
	case busy:
		return true, true
	case w.parked == 0 || w.history.Pace != poller.Polling:
	case w.lastBusy <= round.Stale && w.load.Mode != poller.Always:
		w.history.Wasted()
	default:
		return false, true
	}
	w.poller = nobody
	c.ensureWatched()
	return busy, false
}
