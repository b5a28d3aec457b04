package rpc

import (
	"container/list"
	"context"
	"sync"
	"time"
)

// memory is the budget of a whole server, MaxMemory. A connection leaves as much of it free as it
// holds already, so one alone gets about half, and busy ones get equal parts.
type memory struct {
	limit    int64
	patience time.Duration

	// mu guards the fields below, and those of every share and loan.
	mu sync.Mutex
	// used includes copies, which is what the copies of streams' messages hold.
	used, copies int64
	waiting      list.List // of *share
	// turns counts the claims that have been granted, and refused is when a reply last found no room.
	turns   uint64
	refused time.Time
	// favoured, if not nil, is the one loan that has grown into the room which is kept for others.
	favoured *loan
}

// A share is the budget of one connection for its large bodies, MaxBytesInFlight.
type share struct {
	memory *memory
	limit  int64
	// transit changes while the connection's bodies move.
	transit func() uint64

	held int64
	// returns counts the times that held has fallen.
	returns uint64
	claims  list.List // of *claim, granted in order
	// place is in the memory's waiting, while there are claims.
	place *list.Element
}

// A loan is what one call, or one message, holds.
type loan struct {
	share *share
	size  int64
	// ended keeps it at nothing.
	ended bool
}

func (m *memory) inUse() int64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.used
}

// counted caps a body at over half of the budget. So one of any size can go, but only one.
func (m *memory) counted(size int64) int64 { return min(size, m.limit/8*5) }

// fits reports whether the server has room for the loan to be of that size. The last eighth is for
// connections that hold nothing else.
func (l *loan) fits(size int64) bool {
	m, spare := l.share.memory, l.share.held-l.size
	if spare > 0 {
		spare = max(spare, m.limit/8)
	}
	return size <= l.size || size-l.size <= m.limit-m.used-spare
}

// exists reports whether there is that much room at all, however unfair it would be to take it.
func (l *loan) exists(size int64) bool {
	m := l.share.memory
	return size-l.size <= m.limit-m.used
}

// obtain makes the loan at least size, if that fits with the connection's own limit too. That lets a larger
// body go alone, and does not stop a call that holds something, since the others may be waiting for its end.
// For that reason one such call at a time may also have any room that exists.
func (l *loan) obtain(size int64) bool {
	switch sh, m := l.share, l.share.memory; {
	case l.size == 0 && sh.held > 0 && size > sh.limit-sh.held:
		return false
	case l.fits(size):
	case l.size > 0 && (m.favoured == nil || m.favoured == l) && l.exists(size):
		m.favoured = l
	default:
		return false
	}
	l.set(max(size, l.size))
	return true
}

func (l *loan) set(size int64) {
	if l.ended {
		return
	}
	sh, more := l.share, size-l.size
	l.size, sh.held, sh.memory.used = size, sh.held+more, sh.memory.used+more
	if size == 0 && sh.memory.favoured == l {
		sh.memory.favoured = nil
	}
	if more < 0 {
		sh.returns++
		sh.memory.admit()
	}
}

// try makes the loan at least size, if that needs no wait.
func (l *loan) try(size int64) bool {
	m := l.share.memory
	m.mu.Lock()
	defer m.mu.Unlock()
	return l.grow(m.counted(size))
}

func (l *loan) grow(size int64) bool {
	return (l.size > 0 || l.share.place == nil) && l.obtain(size)
}

// await makes the loan at least size.
func (l *loan) await(ctx context.Context, size int64) *Error {
	sh, m := l.share, l.share.memory
	m.mu.Lock()
	size = m.counted(size)
	if l.grow(size) {
		m.mu.Unlock()
		return nil
	}
	c := newClaim(&sh.claims)
	c.loan, c.size = l, size
	if l.size > 0 {
		sh.claims.MoveToFront(c.element)
	}
	if sh.place == nil {
		sh.place = m.waiting.PushBack(sh)
	}
	m.mu.Unlock()
	return c.await(ctx, "the server's MaxBytesInFlight or MaxMemory", m.patience, sh.activity, func(err *Error) {
		m.mu.Lock()
		defer m.mu.Unlock()
		c.decide(&sh.claims, err)
		sh.admit()
	})
}

// settle makes the loan that of a reply which has been made, and so cannot wait. One that is near what
// its call had room for need not be fair, but leaves others a sixteenth.
func (l *loan) settle(size int64) bool {
	m := l.share.memory
	m.mu.Lock()
	defer m.mu.Unlock()
	size = m.counted(size)
	if !l.fits(size) && (size > 2*l.size || !l.exists(size+m.limit/16)) {
		m.refused, size = time.Now(), 0
	}
	l.set(size)
	return size > 0
}

func (l *loan) end() {
	m := l.share.memory
	m.mu.Lock()
	defer m.mu.Unlock()
	l.set(0)
	l.ended = true
}

// activity changes while the share's claims come nearer. Other connections count only if it holds
// nothing, for otherwise it may be waiting for itself.
func (sh *share) activity() uint64 {
	m := sh.memory
	m.mu.Lock()
	defer m.mu.Unlock()
	if sh.held == 0 {
		return m.turns
	}
	return sh.returns + sh.transit()
}

// isMissed reports whether the connection holds memory while the server is short of it.
func (sh *share) isMissed() bool {
	m := sh.memory
	m.mu.Lock()
	defer m.mu.Unlock()
	return sh.held > 0 && m.used > m.limit/2 && (m.waiting.Len() > 0 || time.Since(m.refused) < m.patience)
}

func (m *memory) admit() {
	e := m.waiting.Front()
	for range m.waiting.Len() {
		sh := e.Value.(*share)
		e = e.Next()
		sh.admit()
	}
}

// admit grants the claims that now fit. The connection then waits behind the others.
func (sh *share) admit() {
	m := sh.memory
	for sh.claims.Len() > 0 {
		c := oldest(&sh.claims)
		if !c.loan.obtain(c.size) {
			return
		}
		c.decide(&sh.claims, nil)
		m.turns++
		m.waiting.MoveToBack(sh.place)
	}
	if sh.place != nil {
		m.waiting.Remove(sh.place)
		sh.place = nil
	}
}

// take is for bytes that cannot wait, and that only the server's budget bounds. held counts a
// connection's bytes of that kind.
func (m *memory) take(held *int64, n int64) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.takeFrom(m.limit-m.used, held, n)
}

func (m *memory) takeFrom(free int64, held *int64, n int64) bool {
	ok := *held+n <= free-n
	if ok {
		*held, m.used = *held+n, m.used+n
	}
	return ok
}

func (m *memory) give(held *int64, n int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	*held, m.used = *held-n, m.used-n
	m.admit()
}

// takeCopy is take for the copy of a stream's message. That may lie unread for ever, and a Send can do
// without it, so all of them together get a quarter of the budget.
func (m *memory) takeCopy(held *int64, n int64) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	ok := m.takeFrom(min(m.limit-m.used, m.limit/4-m.copies), held, n)
	if ok {
		m.copies += n
	}
	return ok
}

func (m *memory) giveCopy(held *int64, n int64) {
	m.mu.Lock()
	m.copies -= n
	m.mu.Unlock()
	m.give(held, n)
}

// Small calls and messages come unasked. A connection may hold freeArrivals of them outside the
// budget, and takes more from it in steps, which keeps a steady load off the server's lock.
const (
	freeArrivals = 256 << 10
	arrivalStep  = 64 << 10
)

// arrivals counts those bytes. The session's mu guards it.
type arrivals struct {
	memory        *memory
	held, covered int64
}

var errNoMemory = errorf(ResourceExhausted, "this connection has used up its share of the server's MaxMemory; try again later, or raise that")

func (a *arrivals) take(n int64) bool {
	lack := a.held + n - freeArrivals - a.covered
	ok := lack <= 0 || a.memory.take(&a.covered, (lack+arrivalStep-1)/arrivalStep*arrivalStep)
	if ok {
		a.held += n
	}
	return ok
}

func (a *arrivals) give(n int64) {
	a.held -= n
	if spare := a.covered - max(0, a.held+2*arrivalStep-freeArrivals); spare >= arrivalStep {
		a.memory.give(&a.covered, spare-spare%arrivalStep)
	}
}
