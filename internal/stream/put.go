package stream

// These let a caller use the writer's lock as its own, for a write that costs less than a second lock would.

// TryHold takes the writer's lock if that is free, until Unhold.
func (c *Conn) TryHold() bool { return c.out.mu.TryLock() }

// Hold waits for the lock, which a Write keeps while it waits.
func (c *Conn) Hold() { c.out.mu.Lock() }

// Unhold gives it back.
func (c *Conn) Unhold() { c.out.mu.Unlock() }

// Put is like Write for all of p, if the path has the shorter way, and otherwise does nothing. It needs the lock.
func (c *Conn) Put(p []byte) bool {
	w := &c.out
	if !w.mayPut(p) || !w.direct.Put(p, w.offset) {
		return false
	}
	w.put(len(p))
	return true
}
