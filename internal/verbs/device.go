package verbs

import (
	"strconv"
	"unsafe"
)

// A Device registers memory. It is safe for concurrent use, and comparable: all
// endpoints of one device return the same value.
type Device interface {
	Name() string
	Limits() Limits
	Register(mem []byte, access Access) (*Region, error)
	// Deregister fails while a window is bound to the region.
	Deregister(*Region) error
}

// Limits is what a device can do.
type Limits struct {
	MaxQueueDepth int
	MaxCQDepth    int
	// MaxReadDepth is the lesser of the READs that a QP can issue and serve.
	MaxReadDepth int
	// InlineSize is the largest inline size worth asking for. No device says
	// what it will grant.
	InlineSize int
	Windows    WindowSupport
	// IWARP devices share TCP's ports, and need the target of a READ to be
	// remotely writable.
	IWARP bool
	// Pins says that registered memory counts against RLIMIT_MEMLOCK.
	Pins bool
	// KernelDriven says that the kernel moves the bytes on the host's own
	// processors, which a spinning waiter would take from it.
	KernelDriven bool
	// ReadCopies says that the owner's library serves a READ by copying, so that
	// QP.CopyWindow works.
	ReadCopies bool
	// QuietSends says that SendWR.Quiet has an effect.
	QuietSends bool
}

// WindowSupport says how far a device confines a key.
type WindowSupport uint8

const (
	// NoWindows means that a key works for every QP of the device.
	NoWindows WindowSupport = iota
	// LooseWindows tie a key to one QP, but check a READ only against the region
	// under the window.
	LooseWindows
	// ExactWindows tie a key to one QP and one range.
	ExactWindows
)

// Access is what a registration allows, besides local reads.
type Access uint8

// The kinds of Access.
const (
	LocalWrite Access = 1 << iota
	RemoteRead
	RemoteWrite
	WindowBind
)

// A Region is registered memory.
type Region struct {
	Mem        []byte
	Access     Access
	LKey, RKey uint32
	// Handle belongs to the provider.
	Handle any
}

// Contains reports whether b lies within the region.
func (r *Region) Contains(b []byte) bool {
	off := Address(b) - Address(r.Mem)
	return off <= uint64(len(r.Mem)) && uint64(len(b)) <= uint64(len(r.Mem))-off
}

// Address returns the number by which devices and peers know b's first byte.
func Address(b []byte) uint64 {
	return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b))))
}

// DeviceInfo describes a device.
type DeviceInfo struct {
	Firmware string
	Limits   Limits
	Ports    []PortInfo
}

// PortInfo describes one port of a device.
type PortInfo struct {
	Device string
	Number int
	State  PortState
	// MTU is in bytes. It is zero if the port reports an invalid one.
	MTU        int
	InfiniBand bool
	IWARP      bool
}

// PortState is a port's logical state, numbered as InfiniBand does.
type PortState uint8

// The states of a port.
const (
	PortDown PortState = iota + 1
	PortInit
	PortArmed
	PortActive
	PortActiveDefer
)

func (s PortState) String() string {
	if s < PortDown || s > PortActiveDefer {
		return "state " + strconv.Itoa(int(s))
	}
	return [...]string{"DOWN", "INIT", "ARMED", "ACTIVE", "ACTIVE_DEFER"}[s-PortDown]
}
