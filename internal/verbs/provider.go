// Package verbs is the interface between Sluice and RDMA devices. Package ibv provides it, and
// for tests package softqp.
//
// It promises no more than the strictest real device does. Code above it reads
// a device's Limits and never asks which provider it has.
package verbs

import (
	"context"
	"errors"
	"net/netip"
)

// A Provider finds devices and makes endpoints. Any of its methods may hang on
// a sick device, so callers with a deadline run them on another goroutine.
type Provider interface {
	// Devices lists the devices by name, without those that the options exclude.
	Devices() ([]string, error)
	// Query opens the named device, describes it and closes it again.
	Query(name string) (DeviceInfo, error)
	// Resolve finds the device and route that lead to remote. An invalid local
	// address leaves the choice to the provider.
	Resolve(ctx context.Context, local, remote netip.AddrPort) (Endpoint, error)
	// Bind takes a local address. The unspecified IPv6 address stands for both
	// families unless v6only is set.
	Bind(addr netip.AddrPort, v6only bool) (Listener, error)
}

// A Listener is a bound address.
type Listener interface {
	Addr() netip.AddrPort
	// Port describes the port that the address belongs to. It reports false for
	// an address that is not tied to one.
	Port() (PortInfo, bool, error)
	// Listen starts passing connection requests to h.
	Listen(h ListenHandler) error
	// Close refuses the requests that h has not been given.
	Close() error
}

// A ListenHandler may be called on several goroutines at once, or on one that all
// connections share, so it must not block.
type ListenHandler interface {
	// Request hands over ep, which the handler must destroy in the end.
	Request(ep Endpoint, peer ConnParams)
	// Dropped reports a request that the provider refused by itself.
	Dropped(err error)
	// Failed reports that no more requests will come: the device is gone, or the
	// address has moved to another. Closing and binding again may succeed.
	Failed(err error)
}

// An Endpoint is one end of one connection, with its CQ and QP. Its methods and
// those of its QP must not overlap, except that the QP may be used while
// Connect or Accept runs.
type Endpoint interface {
	Device() Device
	Port() (PortInfo, error)
	LocalAddr() netip.AddrPort
	RemoteAddr() netip.AddrPort

	// CreateCQ creates the CQ and returns the depth that was granted.
	CreateCQ(depth int) (int, error)
	// CreateQP creates the QP and returns what was granted, which may be more or
	// less than want. It may be tried again after a failure.
	CreateQP(want Caps, h Handler) (QP, Caps, error)

	// Connect starts the handshake, whose outcome is an Event. It may block for
	// as long as a TCP connect does.
	Connect(ConnParams) error
	// Accept answers a request, and may arm the CQ. Its outcome is an Event.
	Accept(ConnParams) error
	Reject(private []byte) error

	// Disconnect tells the peer and moves the QP to the error state.
	Disconnect()
	// Destroy frees everything. If it fails, the device may still touch the
	// memory that was posted.
	Destroy() error
}

// A Handler may be called on several goroutines at once, or on one that all
// connections share, with no lock of the provider held. It must not block for long.
// Any event may come in any state, and a call that was under way may end after Destroy.
type Handler interface {
	// Completions says that an armed CQ has fired. It may be empty all the same.
	Completions()
	Event(Event)
}

// MaxPrivateSize is the most private data that every fabric carries.
const MaxPrivateSize = 56

// ConnParams is what one end says in the handshake.
type ConnParams struct {
	// Private may arrive padded with zeros.
	Private []byte
	// ReadDepth is the number of READs in flight, in each direction.
	ReadDepth int
}

// EventKind says what happened to a connection.
type EventKind uint8

// The kinds of Event.
const (
	Established EventKind = iota + 1
	Rejected
	Unreachable
	Disconnected
	// Fatal is the loss of the QP, its CQ or its device.
	Fatal
)

// An Event comes from the connection manager or the device. It is not ordered
// against completions.
type Event struct {
	Kind EventKind
	// Private is the peer's answer, with Established and Rejected.
	Private []byte
	// Err is the cause, for every kind but Established.
	Err error
}

// ErrExcluded says that an address belongs to a device that Options.Devices leaves out.
var ErrExcluded = errors.New("excluded by the choice of RDMA devices (Config.Devices or SLUICE_RDMA_DEVICES)")

// ErrStale is matched by the cause of a Rejected event when the peer still held an
// earlier connection with the same numbers. It drops that one, so a new try can succeed.
var ErrStale = errors.New("the peer still held a stale connection")

// ErrDisconnected is the cause that goes with Disconnected.
var ErrDisconnected = errors.New("the peer disconnected")
