package softqp

import "sync"

// A channel is a verbs.Channel.
type channel struct {
	// changed has the provider's lock, which guards the other fields.
	changed            sync.Cond
	claimed, closed    bool
	fired, interrupted bool
}

func (c *channel) Claim() error {
	c.changed.L.Lock()
	defer c.changed.L.Unlock()
	if c.closed {
		return errDestroyed
	}
	c.claimed = true
	return nil
}

// Wait reports an interrupt before an event, which it keeps for the next call.
func (c *channel) Wait() (fired bool) {
	c.changed.L.Lock()
	defer c.changed.L.Unlock()
	for !c.fired && !c.interrupted && !c.closed {
		c.changed.Wait()
	}
	if c.interrupted || c.closed {
		c.interrupted = false
		return false
	}
	c.fired = false
	return true
}

func (c *channel) Interrupt() {
	c.changed.L.Lock()
	defer c.changed.L.Unlock()
	c.interrupted = true
	c.changed.Signal()
}

// fire takes the CQ's event if the channel is claimed. The caller holds the lock.
func (c *channel) fire() (taken bool) {
	if c.claimed {
		c.fired = true
		c.changed.Signal()
	}
	return c.claimed
}

// close ends every Wait, now and from now on. The caller holds the lock.
func (c *channel) close() {
	c.closed = true
	c.changed.Signal()
}
