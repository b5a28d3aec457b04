package engine

import (
	"context"

	"github.com/sluice-rdma/sluice/internal/poller"
)

// A waiter is one goroutine's wait. The zero value is ready for use.
type waiter struct {
	woken, parked bool
	signal        chan struct{}

	// ctx, if not nil, is that of the call under way. Its end wakes the waiter.
	ctx context.Context
	// done is the last context's channel, and repeated says that the call before had it
	// too. Only then does the hook on it, which unhook removes, outlast the call.
	done     <-chan struct{}
	repeated bool
	unhook   func() bool
}

// setContext is called at the start of a call, and clearContext at its end.
func (w *waiter) setContext(ctx context.Context) {
	done := ctx.Done()
	w.repeated = done == w.done
	if !w.repeated {
		w.removeHook()
	}
	w.done = done
	if done != nil {
		w.ctx = ctx
	}
}

func (w *waiter) clearContext() {
	w.ctx = nil
	if !w.repeated {
		w.removeHook()
	}
}

func (w *waiter) removeHook() {
	if w.unhook != nil {
		w.unhook()
		w.unhook = nil
	}
}

func (w *waiter) cancelled() error {
	if w.ctx == nil {
		return nil
	}
	return w.ctx.Err()
}

// wake ends w's wait, if there is one.
func (c *Conn) wake(w *waiter) {
	w.woken = true
	if !w.parked {
		return
	}
	w.parked = false
	c.watch.parked--
	c.watch.waking++
	if c.watch.direct == w {
		c.link.QP().Channel().Interrupt()
	} else {
		w.signal <- struct{}{}
	}
}

// wait makes progress until w is woken, and drops the lock meanwhile. It may also
// return for no reason, so the caller checks what it waits for in a loop.
func (c *Conn) wait(w *waiter) {
	if !c.spin(w, false) {
		c.park(w)
	}
}

// spin is the part of wait that does not park. It reports whether w was woken. With
// brief, it ends by itself whatever the Poll setting is.
func (c *Conn) spin(w *waiter, brief bool) bool {
	w.woken = false
	c.progress()
	if w.woken || c.failed() {
		return true
	}
	if c.watch.poller != nobody || c.link.Stopped() {
		return false
	}
	load := c.watch.load
	if brief && load.Mode == poller.Always {
		load.Mode = poller.Auto
	}
	load.Bulk, load.Reads = c.link.Bulk(), len(c.transfers)+len(c.path.exposures) > 0
	s := c.cfg.Poller.Plan(&c.watch.history, load)
	if s.Way != poller.Spin {
		return false
	}

	c.watch.poller = spinner
	for !w.woken {
		step := s.Next()
		if step == poller.Stop {
			break
		}
		if step == poller.Yield {
			c.counters.Yields++
			c.scheduleTick(false) // this spin may never end, and must not hold the receives
			c.mu.Unlock()
			s.Yield()
			c.mu.Lock()
		} else {
			c.mu.yield()
		}
		busy := c.progress()
		if busy {
			s.Progressed()
			c.unblock(c.watch.parked > 0)
		}
		if (busy || step == poller.Yield) && w.cancelled() != nil {
			w.woken = true
		}
	}
	c.watch.poller = nobody
	s.End(w.woken)
	if w.woken {
		c.counters.Spins++
	}
	return w.woken
}

// park sleeps until w is woken. The first waiter of a connection that nobody polls
// sleeps on the CQ's own channel. Any other is woken by whoever makes progress.
func (c *Conn) park(w *waiter) {
	c.counters.Parks++
	if w.ctx != nil && w.unhook == nil {
		w.unhook = context.AfterFunc(w.ctx, func() {
			c.mu.Lock()
			defer c.mu.Unlock()
			c.wake(w)
		})
	}
	for !w.woken && c.claimChannel() {
		if c.parkOnChannel(w) && c.servesReads() {
			return // to spin for the peer's next READ
		}
	}
	c.unblock(true)
	if w.woken {
		return
	}
	if w.signal == nil {
		w.signal = make(chan struct{}, 1)
	}
	w.parked = true
	c.watch.parked++
	c.ensureWatched()
	c.mu.Unlock()
	<-w.signal
	c.mu.Lock()
	c.watch.waking--
}

// claimChannel reports whether the caller may sleep on the channel.
func (c *Conn) claimChannel() bool {
	watch := &c.watch
	if watch.poller != nobody || watch.direct != nil || watch.history.Pace == poller.Polling || c.link.Stopped() {
		return false
	}
	if !watch.claimed {
		watch.claimed = c.link.QP().Channel().Claim() == nil // or else the event goroutine serves
	}
	return watch.claimed
}

// parkOnChannel arms, polls once more and sleeps for one event. It reports whether it found work.
func (c *Conn) parkOnChannel(w *waiter) (busy bool) {
	watch := &c.watch
	c.arm()
	busy = c.progress()
	c.unblock(true)
	if w.woken || c.link.NeedsPoll() {
		c.mu.yield()
		return busy
	}

	c.scheduleTrim()
	c.scheduleTick(false)
	watch.direct, w.parked = w, true
	watch.parked++
	channel := c.link.QP().Channel()
	c.mu.Unlock()
	fired := channel.Wait()
	c.mu.Lock()
	watch.direct = nil
	if w.parked {
		w.parked = false
		watch.parked--
	} else {
		watch.waking--
	}
	if fired {
		watch.armed = false
		c.counters.DirectWakes++
		c.cfg.Poller.NoteEvent(c.id, &watch.history)
	}
	return c.progress()
}

// Polling reports whether the last wait needed no event.
func (c *Conn) Polling() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.watch.history.Pace == poller.Polling && !c.link.Stopped()
}
