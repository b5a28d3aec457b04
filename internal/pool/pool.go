// Package pool hands out registered memory within a budget. Package mempool is
// its public face.
//
// Memory comes in slabs, each holding buffers of one size for one device. A
// slab is mapped and registered when a buffer is needed, and given back after
// it has been empty for a while.
package pool

import (
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

// Alignment divides the address and the capacity of every buffer.
const Alignment = 4096

const (
	// hugePageSize is also the largest slab of small buffers. A card translates addresses
	// for one such page in place of 512.
	hugePageSize = 2 << 20
	// A card's buffers of hugeFrom bytes or more fill whole huge pages from the first one on,
	// if the budget has room for hugeBudget.
	hugeFrom, hugeBudget = 64 << 10, 256 << 20

	// An empty slab is given back once it has been so for a whole idlePeriod. One that is
	// pinned stays for warmPeriods, because it would take a slow verb to get it back.
	idlePeriod  = time.Second
	warmPeriods = 30
)

// ErrExhausted says that the budget has no room for a buffer.
var ErrExhausted = errors.New("the memory budget is used up")

// A Pool is safe for concurrent use.
type Pool struct {
	// mu guards the fields below, and those of every class and slab.
	mu sync.Mutex
	// pinned is the memory that counts against RLIMIT_MEMLOCK, once for each
	// registration. unpinned is the memory of slabs that no device pins as a rule.
	pinned, unpinned ledger
	classes          map[classKey]*class
	buffers          int
	refusals         uint64
	reaping          bool
	// waiters are the calls of Await that found no room, oldest first.
	waiters []waiter
	// dropping counts the calls that are giving slabs back with mu released, and
	// dropped is signalled as each ends. drops counts those that have ended.
	dropping int
	drops    uint64
	dropped  sync.Cond
}

// Default is the pool of the process.
var Default = sync.OnceValue(func() *Pool { return New(0) })

// New returns a pool with the given budget, or the default one for zero.
func New(limit int64) *Pool {
	p := &Pool{classes: map[classKey]*class{}}
	p.dropped.L = &p.mu
	p.SetLimit(limit)
	return p
}

type classKey struct {
	dev  verbs.Device // nil for memory that is registered only when it is used
	size int
	// lent marks the buffers that the program holds.
	lent bool
}

type class struct {
	classKey
	ledger *ledger
	inUse  int
	// growing says that growAhead is running.
	growing bool
	// open holds the slabs that have a free buffer. The last is used first.
	open []*slab
}

// Reserve returns a buffer that dev can use. It may take the last of the budget,
// so it is for what a connection cannot do without. size is a multiple of
// Alignment. With a nil dev, the buffer is registered when a device first needs it.
func (p *Pool) Reserve(dev verbs.Device, size int) (Buffer, error) {
	b, err := p.get(classKey{dev: dev, size: size}, true)
	if errors.Is(err, ErrExhausted) && p.ledgerOf(dev) == &p.pinned && p.evict(size, true) {
		return p.get(classKey{dev: dev, size: size}, true)
	}
	return b, err
}

// Borrow is like Reserve, for a buffer that only adds speed. It leaves part of
// the budget for new connections.
func (p *Pool) Borrow(dev verbs.Device, size int) (Buffer, bool) {
	b, err := p.get(classKey{dev: dev, size: size}, false)
	return b, err == nil
}

// BorrowReady is like Borrow, but never waits for a driver. If it returns no
// buffer, more says that some are being registered, and that asking again may help.
func (p *Pool) BorrowReady(dev verbs.Device, size int) (b Buffer, more bool) {
	if !dev.Limits().Pins {
		return p.Borrow(dev, size)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	c := p.classOf(classKey{dev: dev, size: size})
	if len(c.open) > 0 {
		return p.take(c), true
	}
	more = c.ledger.admits(size, false)
	if !more {
		p.refusals++
	}
	if !c.growing {
		c.growing = true
		go p.growAhead(c)
	}
	return Buffer{}, more
}

// growAhead adds a few buffers, since a queue that asks for one soon asks again.
func (p *Pool) growAhead(c *class) {
	const ahead = 8
	p.mu.Lock()
	defer p.mu.Unlock()
	for range ahead {
		// Without room, the next round would only displace this one's slab.
		if p.grow(c, false) != nil || c.slabSize() >= ahead*c.size || !c.ledger.admits(c.size, false) {
			break
		}
	}
	c.growing = false
	p.scheduleReap()
}

func (p *Pool) get(key classKey, essential bool) (Buffer, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	c := p.classOf(key)
	if len(c.open) == 0 {
		if err := p.grow(c, essential); err != nil {
			p.refusals++
			if essential {
				err = c.ledger.explain(key.size, err)
			}
			return Buffer{}, err
		}
	}
	return p.take(c), nil
}

func (p *Pool) classOf(key classKey) *class {
	c := p.classes[key]
	if c == nil {
		c = &class{classKey: key, ledger: p.ledgerOf(key.dev)}
		p.classes[key] = c
	}
	return c
}

func (p *Pool) take(c *class) Buffer {
	s := c.open[len(c.open)-1]
	index := s.free[len(s.free)-1]
	s.free = s.free[:len(s.free)-1]
	if len(s.free) == 0 {
		c.open = c.open[:len(c.open)-1]
	}
	s.idle = 0
	c.inUse++
	p.buffers++
	return Buffer{s, index, s.generations[index].Load()}
}

// grow adds a slab. It drops the lock while the kernel works.
func (p *Pool) grow(c *class, essential bool) error {
	size := c.slabSize()
	if !c.ledger.admits(size, essential) {
		size = c.size
	}
	err := p.addSlab(c, size, essential)
	if err != nil && essential && !errors.Is(err, ErrExhausted) {
		// The kernel has less room than the budget, so ask it for the least.
		p.dropEmpty(true)
		err = p.addSlab(c, c.size, essential)
	}
	return err
}

// slabSize follows the demand, so that at most an eighth of a class is slack.
func (c *class) slabSize() int {
	if c.dev != nil && c.dev.Limits().Card() && c.size >= hugeFrom && c.ledger.limit >= hugeBudget {
		return max(c.size, hugePageSize)
	}
	return c.size * max(1, min(c.inUse/8, hugePageSize/c.size))
}

func (p *Pool) addSlab(c *class, size int, essential bool) error {
	charged := p.charge(c.ledger, size, essential)
	if !charged && essential && !c.lent {
		charged = c.ledger.overdraw(size)
	}
	if !charged {
		return ErrExhausted
	}
	if c.lent {
		c.ledger.lent += int64(size)
	}
	p.mu.Unlock()
	s, err := newSlab(p, c, size)
	p.mu.Lock()
	p.wakeFirst(c.ledger)
	if err != nil {
		c.refund(size)
		c.ledger.refused()
		return err
	}
	c.open = append(c.open, s)
	return nil
}

// refund undoes the charge for a slab of n bytes.
func (c *class) refund(n int) {
	c.ledger.used -= int64(n)
	if c.lent {
		c.ledger.lent -= int64(n)
	}
}

// charge takes n bytes from l, giving back empty slabs first if that helps. It
// may drop the lock.
func (p *Pool) charge(l *ledger, n int, essential bool) bool {
	for !l.admits(n, essential) {
		drops := p.drops
		// Any slab may hold pinned memory, but a pinned one holds nothing else.
		p.dropIf(func(s *slab) bool { return l.pinned || s.class.ledger == l })
		// Memory that is on its way back is no reason to refuse a connection.
		if essential && p.drops == drops && p.dropping > 0 {
			p.dropped.Wait()
		}
		if p.drops == drops {
			return false
		}
	}
	l.used += int64(n)
	return true
}

func (p *Pool) put(s *slab, index int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	s.free = append(s.free, index)
	if len(s.free) == 1 {
		s.class.open = append(s.class.open, s)
	}
	s.class.inUse--
	p.buffers--
	p.wakeFirst(s.class.ledger)
	if s.empty() {
		p.scheduleReap()
	}
}

func (p *Pool) scheduleReap() {
	if !p.reaping {
		p.reaping = true
		time.AfterFunc(idlePeriod, p.reap)
	}
}

func (p *Pool) reap() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.reaping = false
	if p.dropEmpty(false) {
		p.scheduleReap()
	}
}

// Trim gives back every empty slab at once.
func (p *Pool) Trim() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.dropEmpty(true)
}

// dropEmpty gives back the empty slabs: all of them, or those that have been empty for
// enough calls. It reports whether it left any, and may drop the lock.
func (p *Pool) dropEmpty(all bool) (left bool) {
	p.dropIf(func(s *slab) bool {
		if all || s.idle >= s.idlePeriods() {
			return true
		}
		s.idle++
		left = true
		return false
	})
	return left
}

// dropIf gives back the empty slabs that due picks. It may drop the lock.
func (p *Pool) dropIf(due func(*slab) bool) {
	var dropped []*slab
	for _, c := range p.classes {
		c.open = slices.DeleteFunc(c.open, func(s *slab) bool {
			if !s.empty() || !due(s) {
				return false
			}
			dropped = append(dropped, s)
			return true
		})
	}
	if len(dropped) > 0 {
		p.dropping++
		p.mu.Unlock()
		for _, s := range dropped {
			s.destroy()
		}
		p.mu.Lock()
		p.dropping--
		p.drops++
		p.dropped.Broadcast()
	}
}

// Pin registers memory that is not the pool's own, within the budget.
func (p *Pool) Pin(dev verbs.Device, mem []byte, access verbs.Access) (*verbs.Region, error) {
	cost := pinCost(dev, mem)
	p.mu.Lock()
	ok := cost == 0 || p.charge(&p.pinned, cost, false)
	if !ok && int64(cost) <= p.pinned.borrowable() {
		p.mu.Unlock()
		p.evict(cost, false)
		p.mu.Lock()
		ok = p.charge(&p.pinned, cost, false)
	}
	if !ok {
		p.refusals++
	}
	p.mu.Unlock()
	if !ok {
		return nil, ErrExhausted
	}
	r, err := register(dev, mem, access)
	if err != nil {
		p.refund(&p.pinned, cost)
	}
	return r, err
}

func (p *Pool) hasRoomToPin(n int, essential bool) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.pinned.admits(n, essential)
}

// Unpin undoes Pin. If it fails, the memory still counts against the budget.
func (p *Pool) Unpin(dev verbs.Device, r *verbs.Region) error {
	err := dev.Deregister(r)
	if err == nil {
		p.refund(&p.pinned, pinCost(dev, r.Mem))
	}
	return err
}

func (p *Pool) refund(l *ledger, n int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	l.used -= int64(n)
}

// Stats describes a pool at one moment.
type Stats struct {
	PinnedBytes, PinnedLimit     int64
	UnpinnedBytes, UnpinnedLimit int64
	Buffers                      int
	Refusals                     uint64
}

// Stats returns the pool's counters.
func (p *Pool) Stats() Stats {
	p.mu.Lock()
	defer p.mu.Unlock()
	return Stats{p.pinned.used, p.pinned.limit, p.unpinned.used, p.unpinned.limit, p.buffers, p.refusals}
}
