package pool

import (
	"cmp"
	"errors"
	"slices"
	"sync"
	"syscall"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

// Memory is a range that is registered with each device that comes to use it: a
// slab made for no device, or memory of the caller's. It is found by address, so
// that programs can pass any part of it as a plain slice.
type Memory struct {
	pool *Pool
	mem  []byte
	// users counts the calls of Use that have had no Done.
	users atomic.Int32
	// lost says that a device may touch it at any time.
	lost atomic.Bool
	// pinned says that a device that pins has it registered.
	pinned atomic.Bool

	// mu guards the fields below, and is held while a region is made or undone.
	mu      sync.Mutex
	regions map[verbs.Device]*verbs.Region
	// unwritable is how the kernel refused to pin it for writing. It is not asked again.
	unwritable error
}

var (
	// indexMu guards the variables below.
	indexMu sync.RWMutex
	// index is in order of address, and its ranges do not overlap.
	index []*Memory
	// quarantined keeps heap memory from being reused.
	quarantined [][]byte
)

// place returns where a range that starts at addr is, or would go.
func place(addr uint64) (int, bool) {
	return slices.BinarySearchFunc(index, addr, func(m *Memory, addr uint64) int {
		if start := verbs.Address(m.mem); addr < start || addr-start >= uint64(len(m.mem)) {
			return cmp.Compare(start, addr)
		}
		return 0
	})
}

// ErrOverlap says that part of a range is known to the pool already.
var ErrOverlap = errors.New("the memory overlaps a pool buffer or an earlier registration")

// Adopt makes memory that belongs to the caller known to Use, until it is closed.
func (p *Pool) Adopt(mem []byte) (*Memory, error) {
	m := &Memory{pool: p, mem: mem}
	indexMu.Lock()
	defer indexMu.Unlock()
	i, found := place(verbs.Address(mem))
	if found || i < len(index) && verbs.Address(index[i].mem)-verbs.Address(mem) < uint64(len(mem)) {
		return nil, ErrOverlap
	}
	index = slices.Insert(index, i, m)
	return m, nil
}

// Use returns the Memory that holds all of b, or nil. Its registrations last at
// least until Done.
func Use(b []byte) *Memory {
	indexMu.RLock()
	defer indexMu.RUnlock()
	i, found := place(verbs.Address(b))
	if !found || !(&verbs.Region{Mem: index[i].mem}).Contains(b) {
		return nil
	}
	index[i].users.Add(1)
	return index[i]
}

// Done ends a Use.
func (m *Memory) Done() { m.users.Add(-1) }

// RegionOn returns the registration with dev, and makes it if the budget allows.
// The caller is a user of m.
func (m *Memory) RegionOn(dev verbs.Device) (*verbs.Region, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if r := m.regions[dev]; r != nil {
		return r, nil
	}
	if m.unwritable != nil && dev.Limits().Pins {
		return nil, m.unwritable
	}
	r, err := m.pool.Pin(dev, m.mem, access(dev))
	if errors.Is(err, syscall.EFAULT) {
		m.unwritable = err
	}
	if err != nil {
		return nil, err
	}
	if dev.Limits().Pins {
		m.pinned.Store(true)
	}
	if m.regions == nil {
		m.regions = map[verbs.Device]*verbs.Region{}
	}
	m.regions[dev] = r
	return r, nil
}

// ErrInUse says that a transfer is using the memory.
var ErrInUse = errors.New("a call is using the memory")

// Close undoes Adopt and every RegionOn.
func (m *Memory) Close() error {
	indexMu.Lock()
	if m.users.Load() > 0 || m.lost.Load() {
		indexMu.Unlock()
		return ErrInUse
	}
	if i, found := place(verbs.Address(m.mem)); found && index[i] == m {
		index = slices.Delete(index, i, i+1)
	}
	indexMu.Unlock()
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.deregister()
}

func (m *Memory) deregister() error {
	for dev, r := range m.regions {
		if err := m.pool.Unpin(dev, r); err != nil {
			return err
		}
		delete(m.regions, dev)
	}
	m.pinned.Store(false)
	return nil
}

// evict undoes registrations that are only kept for next time, until n more
// bytes can be pinned. It reports whether it got that far.
func (p *Pool) evict(n int, essential bool) bool {
	indexMu.RLock()
	all := slices.Clone(index)
	indexMu.RUnlock()
	for _, m := range all {
		if m.pool != p || !m.mu.TryLock() {
			continue
		}
		evicted := len(m.regions) > 0 && m.users.Load() == 0 && m.deregister() == nil
		m.mu.Unlock()
		if evicted && p.hasRoomToPin(n, essential) {
			return true
		}
	}
	return false
}

// Quarantine keeps the memory around b from ever being given to anybody else,
// because a device may still touch it.
func Quarantine(b []byte) {
	if m := Use(b); m != nil {
		m.lost.Store(true)
		m.Done()
	}
	indexMu.Lock()
	defer indexMu.Unlock()
	quarantined = append(quarantined, b)
}
