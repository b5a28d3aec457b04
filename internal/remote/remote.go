// Package remote holds the rules for memory that takes part in a READ or a WRITE: whether a device
// can confine a key, how the source and the target are registered, and the quarantine
// of memory that a device will not let go of. Its calls can block in the driver.
package remote

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// Confines reports whether a device can open a range to the READs of one connection
// alone. That takes memory windows. On iWARP it is never so, because the peer learns
// the key of a READ's target, and can write with it.
func Confines(l verbs.Limits) bool { return l.Windows != verbs.NoWindows && !l.IWARP }

// ErrStillInUse goes with the error of a call whose memory the device may yet touch.
// That memory must never be used again.
var ErrStillInUse = errors.New("the device did not let go of the memory")

// ErrExhausted says that the pool's budget has no room.
var ErrExhausted = pool.ErrExhausted

// Memory registers memory with one device, within a pool's budget.
type Memory struct {
	Device verbs.Device
	Pool   *pool.Pool
}

// Check says why READ may not be used, or returns nil.
func (m Memory) Check(trustPeers bool) error {
	if trustPeers || Confines(m.Device.Limits()) {
		return nil
	}
	return fmt.Errorf("device %s cannot confine a key to one connection; set TrustPeers on both ends if every peer is trusted", m.Device.Name())
}

// A Registration keeps Bytes usable by the device until Release.
type Registration struct {
	Bytes  []byte
	Region *verbs.Region
	Device verbs.Device

	// Region was made for this Registration if pool is set, and for all of the same bytes if shared
	// is. Otherwise it is that of lasting, a slab or the program's region, or else of standIn.
	shared  *sharedRegion
	pool    *pool.Pool
	lasting *pool.Memory
	// standIn, if set, holds Bytes in place of the caller's memory.
	standIn pool.Buffer
}

// NeedsWindow reports whether a source is for binding a window to. Otherwise the peer is
// given the key of its Region.
func (r *Registration) NeedsWindow() bool { return r.Region.Access&verbs.RemoteRead == 0 }

// Source registers b for the peer to read in place, or also to write. A window takes memory that
// the kernel will pin for writing, so any other needs trustPeers.
func (m Memory) Source(b []byte, writable, trustPeers bool) (Registration, error) {
	if r, ok := m.RegisteredSource(b); ok {
		return r, nil
	}
	r, err := m.ownSource(b, writable)
	switch {
	case !errors.Is(err, syscall.EFAULT) || m.Device.Limits().Windows == verbs.NoWindows:
		return r, err
	case trustPeers && !writable:
		return m.register(b, verbs.RemoteRead)
	}
	return r, fmt.Errorf("%w; a key can be confined only to writable memory that is not a file on disk, so copy it, or set TrustPeers", err)
}

// RegisteredSource is Source for memory whose registration lasts, and reports false for any other.
func (m Memory) RegisteredSource(b []byte) (Registration, bool) {
	// Loose windows are confined only by the registration under them.
	if m.Device.Limits().Windows != verbs.ExactWindows {
		return Registration{}, false
	}
	return m.reuse(b)
}

// ownSource gives b a registration of exactly its range, even if it lies in a larger one.
func (m Memory) ownSource(b []byte, writable bool) (Registration, error) {
	switch {
	case m.Device.Limits().Windows != verbs.NoWindows:
		return m.share(b)
	case writable: // only deregistering revokes the key, so it cannot be shared
		return m.register(b, verbs.RemoteRead|verbs.LocalWrite|verbs.RemoteWrite)
	}
	return m.register(b, verbs.RemoteRead)
}

// StandInSource returns a source of size bytes from the pool, for the caller to fill.
func (m Memory) StandInSource(size int) (Registration, error) {
	if m.Device.Limits().Windows == verbs.ExactWindows {
		return m.standIn(size)
	}
	return m.exactStandIn(size, func(b []byte) (Registration, error) { return m.ownSource(b, false) })
}

// PrefersStandIn reports whether copying a source costs less than registering it.
func (m Memory) PrefersStandIn() bool {
	limits := m.Device.Limits()
	return limits.Card() && limits.Windows == verbs.ExactWindows
}

// Lasting returns the registration of the memory around b, if that has one which op can use.
func (m Memory) Lasting(b []byte, op verbs.Op) (Registration, bool) {
	if m.opensTarget(op) {
		return Registration{}, false
	}
	return m.reuse(b)
}

// opensTarget reports whether the peer learns the key of op's local memory, and can write with it.
// That key must then end with the READ, and cover no more.
func (m Memory) opensTarget(op verbs.Op) bool { return op == verbs.OpRead && m.Device.Limits().IWARP }

// MaxStandIn is the size of the largest StandIn.
const MaxStandIn = 1 << 20

// StandIn returns registered memory for op, in place of some that is not. A copy costs less than
// a registration.
func (m Memory) StandIn(size int, op verbs.Op) (Registration, error) {
	if !m.opensTarget(op) {
		return m.standIn(size)
	}
	return m.exactStandIn(size, func(b []byte) (Registration, error) { return m.register(b, verbs.LocalWrite|verbs.RemoteWrite) })
}

// exactStandIn is standIn with a registration of just that many bytes.
func (m Memory) exactStandIn(size int, register func([]byte) (Registration, error)) (Registration, error) {
	buf, ok := m.Pool.Borrow(nil, pool.PowerOfTwo(size))
	if !ok {
		return Registration{}, ErrExhausted
	}
	r, err := register(buf.Bytes()[:size])
	if err != nil {
		buf.Release()
		return Registration{}, err
	}
	r.standIn = buf
	return r, nil
}

func (m Memory) standIn(size int) (Registration, error) {
	buf, ok := m.Pool.Borrow(m.Device, pool.PowerOfTwo(size))
	if !ok {
		return Registration{}, ErrExhausted
	}
	return Registration{Bytes: buf.Bytes()[:size], Region: buf.Region(), Device: m.Device, standIn: buf}, nil
}

func (m Memory) reuse(b []byte) (Registration, bool) {
	lasting := pool.Use(b)
	if lasting == nil {
		return Registration{}, false
	}
	region, err := lasting.RegionOn(m.Device)
	if err != nil {
		lasting.Done()
		return Registration{}, false
	}
	return Registration{Bytes: b, Region: region, Device: m.Device, lasting: lasting}, true
}

func (m Memory) register(b []byte, access verbs.Access) (Registration, error) {
	region, err := m.Pool.Pin(m.Device, b, access)
	return Registration{Bytes: b, Region: region, Device: m.Device, pool: m.Pool}, err
}

// Quarantine keeps the memory from ever being given to anybody else. Release still follows.
func (r *Registration) Quarantine() {
	pool.Quarantine(r.Bytes)
	r.standIn = pool.Buffer{}
}

// Release ends the registration. A second call does nothing.
func (r *Registration) Release() {
	var err error
	if r.lasting != nil {
		r.lasting.Done()
	} else if r.shared != nil {
		err = r.shared.release()
	} else if r.pool != nil && r.Region != nil {
		err = r.pool.Unpin(r.Device, r.Region) // if it fails, the pool goes on counting it
	}
	if err == nil && r.standIn != (pool.Buffer{}) {
		r.standIn.Release()
	}
	*r = Registration{}
}
