package pool

import (
	"errors"
	"fmt"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

// access gives the pool's own keys no remote access.
func access(dev verbs.Device) verbs.Access {
	if dev.Limits().Windows == verbs.ExactWindows {
		return verbs.Lasting | verbs.LocalWrite | verbs.WindowBind
	}
	return verbs.Lasting | verbs.LocalWrite
}

func register(dev verbs.Device, mem []byte, access verbs.Access) (*verbs.Region, error) {
	r, err := dev.Register(mem, access)
	if err != nil {
		return nil, fmt.Errorf("registering %d bytes with %s: %w", len(mem), dev.Name(), err)
	}
	return r, nil
}

type slab struct {
	pool *Pool
	// mem is the aligned part of mapping.
	mem, mapping []byte
	class        *class
	// shared is set for a slab that was made for no device.
	shared *Memory
	// region is the registration with the class's device, if it has one.
	region *verbs.Region
	// generations counts each buffer's releases, which tells a stale handle.
	generations []atomic.Uint32

	// The pool's mu guards these.
	free []int
	// idle counts the periods in a row that have found it empty.
	idle int
}

func newSlab(p *Pool, c *class, size int) (*slab, error) {
	count := size / c.size
	mem, mapping, err := mapMemory(size)
	if err != nil {
		return nil, fmt.Errorf("mapping memory: %w", err)
	}
	s := &slab{pool: p, mem: mem, mapping: mapping, class: c, generations: make([]atomic.Uint32, count)}
	if c.dev == nil {
		s.shared, err = p.Adopt(mem)
	} else {
		s.region, err = register(c.dev, mem, access(c.dev))
	}
	if err != nil {
		unmapMemory(mapping)
		return nil, err
	}
	for i := range count {
		s.free = append(s.free, count-1-i)
	}
	return s, nil
}

func (s *slab) empty() bool { return len(s.free) == len(s.generations) }

func (s *slab) idlePeriods() int {
	if s.class.ledger.pinned || s.shared != nil && s.shared.pinned.Load() {
		return warmPeriods
	}
	return 1
}

// destroy leaves the slab mapped, and counted, if a device will not let go of it.
func (s *slab) destroy() {
	var err error
	if s.shared != nil {
		err = s.shared.Close()
	} else {
		err = s.class.dev.Deregister(s.region)
	}
	// The program has released a buffer that a transfer still uses. That use will end, unless
	// the memory is lost to a device.
	if errors.Is(err, ErrInUse) && !s.shared.lost.Load() {
		time.AfterFunc(idlePeriod, s.destroy)
	}
	if err != nil {
		return
	}
	unmapMemory(s.mapping)
	s.pool.mu.Lock()
	defer s.pool.mu.Unlock()
	s.class.refund(len(s.mem))
	s.pool.wakeFirst(s.class.ledger)
}

// A Buffer is a handle on one loan from a pool. Copies of it stand for the same
// loan, and the zero value for none.
type Buffer struct {
	slab       *slab
	index      int
	generation uint32
}

// Held reports whether the loan exists and has not ended.
func (b Buffer) Held() bool {
	return b.slab != nil && b.slab.generations[b.index].Load() == b.generation
}

// Bytes returns the buffer's memory. It must not be used after Release.
func (b Buffer) Bytes() []byte {
	size := b.slab.class.size
	return b.slab.mem[b.index*size:][:size:size]
}

// Region returns the registration with the device that the buffer was made for.
func (b Buffer) Region() *verbs.Region { return b.slab.region }

// TryRelease ends the loan, and reports false if it had ended already.
func (b Buffer) TryRelease() bool {
	if b.slab == nil || !b.slab.generations[b.index].CompareAndSwap(b.generation, b.generation+1) {
		return false
	}
	if b.slab.shared != nil && b.slab.shared.lost.Load() {
		return true
	}
	poison(b.Bytes())
	b.slab.pool.put(b.slab, b.index)
	return true
}

// Release ends a loan that Sluice itself took, where a second release could only
// be a bug that hands one buffer to two owners.
func (b Buffer) Release() {
	if !b.TryRelease() {
		panic("sluice: a pool buffer was released twice")
	}
}
