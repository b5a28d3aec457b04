package rpc

import (
	"container/list"
	"context"
	"sync"
	"time"

	"go.uber.org/atomic"
)

// memory is the budget of a whole server, MaxMemory.
//
// A tenant may take more only while it would then hold no more than is left free. So one
// alone gets half at most, and n busy ones get an equal share each. Those that can wait leave
// an eighth to those that cannot.
//
// Bodies grow step by step, and could all be stuck half-way. So one loan at a time may grow
// outside the budget, until it ends. The tenants that wait take turns at that.
type memory struct {
	// turns counts the loans that have ended outside. It is first for alignment.
	turns    atomic.Uint64
	limit    int64
	patience time.Duration

	// mu guards the fields below, and those of every tenant and loan.
	mu sync.Mutex
	// used is within limit. extra is what loans hold besides, which counts only against
	// their own tenants, so that no connection can use up the room of the others.
	used, extra int64
	outside     *loan
	waiting     list.List // of *tenant
}

// A tenant is one kind of use by one connection.
type tenant struct {
	// progress counts its loans that have given something back. It is first for alignment.
	progress atomic.Uint64
	memory   *memory
	// transit changes while the tenant's bodies move. One that never waits has none.
	transit func() uint64
	held    int64
	claims  list.List // of *claim, granted in order
	// place is in the memory's waiting, while there are claims.
	place *list.Element
}

// A loan is what one call, or one message, holds. The zero value belongs to no server, and
// is given all that it asks for.
type loan struct {
	tenant      *tenant
	used, extra int64
	// ended refuses more.
	ended bool
}

func (m *memory) inUse() int64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.used + m.extra
}

func (t *tenant) fits(n, limit int64) bool { return t.held+n <= limit-t.memory.used-n }

func (t *tenant) activity() uint64 { return t.progress.Load() + t.memory.turns.Load() + t.transit() }

func (l *loan) add(used, extra int64) {
	m := l.tenant.memory
	l.used, l.extra = l.used+used, l.extra+extra
	m.used, m.extra = m.used+used, m.extra+extra
	l.tenant.held += used + extra
}

// tryGrow takes n bytes more if they fit now.
func (l *loan) tryGrow(n int64) bool {
	m := l.tenant.memory
	m.mu.Lock()
	defer m.mu.Unlock()
	ok := !l.ended && l.tenant.fits(n, m.limit)
	if ok {
		l.add(n, 0)
	}
	return ok
}

// grow waits for n bytes more.
func (l *loan) grow(ctx context.Context, n int64) *Error {
	t := l.tenant
	if t == nil {
		return nil
	}
	m := t.memory
	m.mu.Lock()
	granted := (t.place == nil || m.outside == l) && l.grant(n)
	if granted {
		m.mu.Unlock()
		return nil
	}
	c := newClaim(&t.claims, n)
	c.loan = l
	if t.place == nil {
		t.place = m.waiting.PushBack(t)
	}
	m.mu.Unlock()
	return c.await(ctx, "the server's MaxMemory", m.patience, t.activity, func(err *Error) {
		m.mu.Lock()
		defer m.mu.Unlock()
		c.decide(&t.claims, err)
		t.admit()
	})
}

func (l *loan) grant(n int64) bool {
	t, m := l.tenant, l.tenant.memory
	switch {
	case l.ended:
	case t.fits(n, m.limit-m.limit/8):
		l.add(n, 0)
	case m.outside == nil || m.outside == l:
		m.outside = l
		l.add(0, n)
	default:
		return false
	}
	return true
}

func (l *loan) isOutside() bool {
	m := l.tenant.memory
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.outside == l
}

// force counts n bytes that exist already.
func (l *loan) force(n int64) {
	m := l.tenant.memory
	m.mu.Lock()
	defer m.mu.Unlock()
	l.add(0, n)
}

// shrink gives back up to n bytes.
func (l *loan) shrink(n int64) {
	if l.tenant == nil {
		return
	}
	m := l.tenant.memory
	m.mu.Lock()
	defer m.mu.Unlock()
	l.giveBack(n)
}

func (l *loan) giveBack(n int64) {
	used := min(n, l.used)
	extra := min(n-used, l.extra)
	if used+extra > 0 { // so a loan that only waited ends at no cost to the others that wait
		l.add(-used, -extra)
		l.tenant.progress.Inc()
		l.tenant.memory.admit()
	}
}

// end gives back all.
func (l *loan) end() {
	if l.tenant == nil {
		return
	}
	m := l.tenant.memory
	m.mu.Lock()
	defer m.mu.Unlock()
	l.ended = true
	if m.outside != l {
		l.giveBack(l.used + l.extra)
		return
	}
	l.add(-l.used, -l.extra)
	m.outside = nil
	m.turns.Inc()
	if l.tenant.place != nil {
		m.waiting.MoveToBack(l.tenant.place)
	}
	m.admit()
}

func (m *memory) admit() {
	for e := m.waiting.Front(); e != nil; {
		t := e.Value.(*tenant)
		e = e.Next()
		t.admit()
	}
}

func (t *tenant) admit() {
	for t.claims.Len() > 0 {
		c := t.claims.Front().Value.(*claim)
		granted := c.loan.grant(c.bytes)
		if !granted {
			return
		}
		c.decide(&t.claims, nil)
	}
	if t.place != nil {
		t.memory.waiting.Remove(t.place)
		t.place = nil
	}
}

// Bytes that come unasked, with calls and in streams, cannot wait. A connection may hold
// freeArrivals of them outside the budget, and takes more from it in steps of arrivalStep.
const (
	freeArrivals = 256 << 10
	arrivalStep  = 64 << 10
)

// arrivals counts those bytes. The session's mu guards it.
type arrivals struct {
	loan          loan
	held, covered int64
}

var errNoMemory = errorf(ResourceExhausted, "this connection has used up its share of the server's MaxMemory; try again later, or raise that")

func (a *arrivals) take(n int64) bool {
	if lack := a.held + n - freeArrivals - a.covered; lack > 0 {
		lack = (lack + arrivalStep - 1) / arrivalStep * arrivalStep
		granted := a.loan.tryGrow(lack)
		if !granted {
			return false
		}
		a.covered += lack
	}
	a.held += n
	return true
}

func (a *arrivals) give(n int64) {
	a.held -= n
	// What is kept in hand keeps a steady load off the server's lock.
	if spare := a.covered - max(0, a.held+2*arrivalStep-freeArrivals); spare >= arrivalStep {
		spare -= spare % arrivalStep
		a.loan.shrink(spare)
		a.covered -= spare
	}
}
