package verbs

import (
	"strconv"
	"unsafe"

	"go.uber.org/atomic"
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

// Access is what a registration allows, besides local reads.
type Access uint8

// The kinds of Access.
const (
	LocalWrite Access = 1 << iota
	RemoteRead
	RemoteWrite
	WindowBind
	// Lasting allows nothing. It says that the region will be used many times, so that a
	// slower registration pays if it makes transfers faster.
	Lasting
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
	// Driver is the kernel's driver, or empty if that is not known.
	Driver   string
	VendorID uint32
	NodeGUID uint64
	// Unusable says why the device can carry no connection whatever the state of
	// its ports, and what to do about it. It does not name the device.
	Unusable error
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

// PortsActivated counts the times that a provider has seen a port become active. What had failed
// before then is worth another try.
var PortsActivated atomic.Uint32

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
