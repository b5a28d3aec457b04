package shm

import (
	"fmt"
	"math/rand/v2"
	"sync"
	"syscall"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

const name = "shm"

var (
	limits = verbs.Limits{
		MaxQueueDepth: 1024,
		MaxCQDepth:    4096,
		MaxReadDepth:  16,
		InlineSize:    maxMessageSize,
		Windows:       verbs.ExactWindows,
		Invalidates:   true,
	}
	port = verbs.PortInfo{Device: name, Number: 1, State: verbs.PortActive, MTU: 4096}
)

type provider struct {
	// strangers admits other users, for connections that a tie will vouch for.
	strangers bool
}

// Open returns the provider.
func Open() (verbs.Provider, error) { return provider{}, nil }

// OpenForTies returns a provider that also joins processes of different users. Their
// endpoints say so, by Stranger.
func OpenForTies() (verbs.Provider, error) { return provider{strangers: true}, nil }

func (provider) Devices() ([]string, error) { return []string{name}, nil }

func (provider) Query(device string) (verbs.DeviceInfo, error) {
	if device != name {
		return verbs.DeviceInfo{}, syscall.ENODEV
	}
	return verbs.DeviceInfo{Limits: limits, Ports: []verbs.PortInfo{port}}, nil
}

type device struct{}

// A registration is the Handle of a Region.
type registration struct {
	windows atomic.Int32
	// serving is held to read the memory for a peer, and to deregister it.
	serving sync.RWMutex
	dead    atomic.Bool
}

// readable holds the regions that any peer may read, by key.
var readable sync.Map

// Keys of regions have the top bit set and those of windows do not, so the two never collide.
func regionKey() uint32 { return rand.Uint32() | 1<<31 }
func windowKey() uint32 { return rand.Uint32() >> 1 }

// windowIndex is the part of a window's key that stays from bind to bind.
func windowIndex(key uint32) uint32 { return key >> 8 }

func (device) Name() string         { return name }
func (device) Limits() verbs.Limits { return limits }

func (device) Register(mem []byte, access verbs.Access) (*verbs.Region, error) {
	if len(mem) == 0 || access&(verbs.RemoteWrite|verbs.LocalWrite) == verbs.RemoteWrite {
		return nil, fmt.Errorf("registering memory: %w", syscall.EINVAL)
	}
	r := &verbs.Region{Mem: mem, Access: access, Handle: new(registration)}
	for {
		r.RKey = regionKey()
		if access&verbs.RemoteRead == 0 {
			return r, nil
		}
		if _, taken := readable.LoadOrStore(r.RKey, r); !taken {
			return r, nil
		}
	}
}

func (device) Deregister(r *verbs.Region) error {
	reg := r.Handle.(*registration)
	if reg.windows.Load() > 0 {
		return fmt.Errorf("deregistering memory under a window: %w", syscall.EBUSY)
	}
	reg.serving.Lock()
	defer reg.serving.Unlock()
	if reg.dead.Swap(true) {
		return fmt.Errorf("deregistering memory twice: %w", syscall.EINVAL)
	}
	readable.CompareAndDelete(r.RKey, r)
	return nil
}

// permits reports whether r is a live region of this device that holds b and
// allows need.
func permits(r *verbs.Region, b []byte, need verbs.Access) bool {
	if r == nil {
		return false
	}
	reg, ok := r.Handle.(*registration)
	return ok && !reg.dead.Load() && r.Access&need == need && r.Contains(b)
}
