package pool

import (
	"fmt"
	"sync"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

// access gives the pool's own keys no remote access.
func access(dev verbs.Device) verbs.Access {
	if dev.Limits().Windows == verbs.ExactWindows {
		return verbs.LocalWrite | verbs.WindowBind
	}
	return verbs.LocalWrite
}

type slab struct {
	Memory
	class *class
	// region is the registration with the class's device, if it has one.
	region *verbs.Region
	// generations counts each buffer's releases, which tells a stale handle.
	generations []atomic.Uint32

	// The pool's mu guards these.
	free []int
	idle bool
}

func newSlab(p *Pool, c *class, count int) (*slab, error) {
	mem, err := mapMemory(count * c.size)
	if err != nil {
		return nil, fmt.Errorf("mapping memory: %w", err)
	}
	s := &slab{Memory: Memory{pool: p, mem: mem}, class: c, generations: make([]atomic.Uint32, count)}
	if c.dev != nil {
		if s.region, err = c.dev.Register(mem, access(c.dev)); err != nil {
			unmapMemory(mem)
			return nil, fmt.Errorf("registering memory with %s: %w", c.dev.Name(), err)
		}
	}
	for i := range count {
		s.free = append(s.free, count-1-i)
	}
	return s, nil
}

func (s *slab) empty() bool { return len(s.free) == len(s.generations) }

// destroy leaves the slab mapped, and counted, if a device will not let go of it.
func (s *slab) destroy() {
	if s.Deregister() != nil || s.region != nil && s.class.dev.Deregister(s.region) != nil {
		return
	}
	unmapMemory(s.mem)
	s.pool.refund(s.class.ledger, len(s.mem))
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

// Memory returns the slab, through which any device can be given the buffer.
func (b Buffer) Memory() *Memory { return &b.slab.Memory }

// TryRelease ends the loan, and reports false if it had ended already.
func (b Buffer) TryRelease() bool {
	if b.slab == nil || !b.slab.generations[b.index].CompareAndSwap(b.generation, b.generation+1) {
		return false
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

// Memory is a range that is registered with each device that comes to use it.
type Memory struct {
	pool *Pool
	mem  []byte

	// mu guards regions, and is held while one is made.
	mu      sync.Mutex
	regions map[verbs.Device]*verbs.Region
}

// Adopt wraps memory that belongs to the caller.
func (p *Pool) Adopt(mem []byte) *Memory { return &Memory{pool: p, mem: mem} }

// RegionOn returns the registration with dev, and makes it if the budget allows.
func (m *Memory) RegionOn(dev verbs.Device) (*verbs.Region, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if r := m.regions[dev]; r != nil {
		return r, nil
	}
	r, err := m.pool.Pin(dev, m.mem, access(dev))
	if err != nil {
		return nil, err
	}
	if m.regions == nil {
		m.regions = map[verbs.Device]*verbs.Region{}
	}
	m.regions[dev] = r
	return r, nil
}

// Deregister undoes every RegionOn.
func (m *Memory) Deregister() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	for dev, r := range m.regions {
		if err := m.pool.Unpin(dev, r); err != nil {
			return err
		}
		delete(m.regions, dev)
	}
	return nil
}
