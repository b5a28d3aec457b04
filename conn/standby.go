package conn

import "slices"

// A listener that gives its socket away before any Accept may be a supervisor's, which only
// holds the port for its workers. So it stands by: it takes no connection, and leaves the
// fast transports to them, until its first Accept.
type listenerUse uint8

const (
	unused listenerUse = iota
	standingBy
	accepting
)

// standBy does nothing to a listener that has had an Accept.
func (l *listener) standBy() {
	l.rebinding.Lock()
	defer l.rebinding.Unlock()
	var begins bool
	l.backlog.update(func() {
		begins = l.use == unused
		if begins {
			l.use = standingBy
		}
	})
	if !begins || l.plain() {
		return
	}
	l.search() // which gets acceptSockets out of the kernel's queue

	// On "sluice" the fast transports have ports of their own, which no worker needs.
	if l.upgrades {
		return
	}
	for i, f := range l.fastTransports() {
		if f.keeper != nil {
			f.keeper.Close()
			f.released = true
			l.replaceFast(i, f)
		}
	}
}

// noteAccept ends a standby. Accept serves TCP meanwhile, since a bind may wait for a driver.
func (l *listener) noteAccept() {
	b := &l.backlog
	b.mu.Lock()
	defer b.mu.Unlock()
	if l.use == accepting {
		return
	}
	if l.use == standingBy {
		go l.rebind()
	}
	l.use = accepting
	b.changed.Broadcast()
}

func (l *listener) rebind() {
	l.rebinding.Lock()
	defer l.rebinding.Unlock()
	for i, f := range l.fastTransports() {
		if !f.released || l.open.Err() != nil {
			continue
		}
		keeper, err := l.startKeeper(l.open, f.transport, f.keeper.Addr())
		if keeper == nil { // the listener has closed
			return
		}
		l.replaceFast(i, fastTransport{transport: f.transport, keeper: keeper})
		go l.logChange(f.transport, keeper.Addr(), err) // Close must not wait for a log
	}
}

// fastTransports returns a slice that does not change.
func (l *listener) fastTransports() []fastTransport {
	l.backlog.mu.Lock()
	defer l.backlog.mu.Unlock()
	return l.fast
}

func (l *listener) replaceFast(i int, f fastTransport) {
	l.backlog.update(func() {
		l.fast = slices.Clone(l.fast)
		l.fast[i] = f
	})
}

func (l *listener) closeFast() {
	l.stopBinding()
	l.rebinding.Lock()
	defer l.rebinding.Unlock()
	for _, f := range l.fastTransports() {
		if f.keeper != nil {
			f.keeper.Close()
		}
	}
}
