package remote

import (
	"sync"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

// Windows on the same bytes share one registration, for as long as any is open. So a range that
// serves many peers is pinned and counted once. None outlasts its last window, since the same
// addresses may be other pages by then.
var shared = struct {
	mu      sync.Mutex // guards regions, and their users
	regions map[sharedKey]*sharedRegion
}{regions: map[sharedKey]*sharedRegion{}}

type sharedKey struct {
	memory Memory
	addr   uint64
	size   int
}

type sharedRegion struct {
	key   sharedKey
	users int
	// pin sets region and err.
	pin    sync.Once
	region *verbs.Region
	err    error
}

func (m Memory) share(b []byte) (Registration, error) {
	key := sharedKey{m, verbs.Address(b), len(b)}
	shared.mu.Lock()
	s := shared.regions[key]
	if s == nil {
		s = &sharedRegion{key: key}
		shared.regions[key] = s
	}
	s.users++
	shared.mu.Unlock()
	s.pin.Do(func() { s.region, s.err = m.Pool.Pin(m.Device, b, verbs.LocalWrite|verbs.WindowBind) })
	if s.err != nil {
		_ = s.release() // which has nothing to unpin
		return Registration{}, s.err
	}
	return Registration{Bytes: b, Region: s.region, Device: m.Device, shared: s}, nil
}

func (s *sharedRegion) release() error {
	shared.mu.Lock()
	s.users--
	last := s.users == 0
	if last {
		delete(shared.regions, s.key)
	}
	shared.mu.Unlock()
	if !last || s.err != nil {
		return nil
	}
	return s.key.memory.Pool.Unpin(s.key.memory.Device, s.region) // if it fails, the pool goes on counting it
}
