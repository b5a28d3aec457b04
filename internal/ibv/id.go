//go:build linux && (cgo || (sluice_purego && (amd64 || arm64)))

package ibv

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"sync"
	"syscall"
	"unsafe"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/fdwatch"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A cmID is an rdma_cm id on an event channel of its own, so that nothing that
// blocks on one connection can hold up the events of another.
type cmID struct {
	id      *rdma_cm_id
	channel *rdma_event_channel
	watch   fdwatch.Watch
	// bursts counts the bursts of input that have not been read to their end. A
	// goroutine reads while it is above zero.
	bursts atomic.Int32

	// mu guards closed. It is held while an event is read, which touches the id
	// and its QP and so must not overlap their destruction. Reading may wait for the
	// driver, so the goroutine that connections share never takes mu.
	mu     sync.Mutex
	closed bool
	// handling counts the events that have been read and are being acted on.
	handling sync.WaitGroup
}

// A cmEvent is a copy of an event that has been acknowledged.
type cmEvent struct {
	kind, status int
	id           *rdma_cm_id
	params       verbs.ConnParams
}

func (c *cmID) openChannel() error {
	if err := checkIdentity(); err != nil {
		return err
	}
	channel, err := create[rdma_event_channel](lib("rdma_create_event_channel"))
	if channel == nil {
		return orShortage(fmt.Errorf("%w; check that the rdma_ucm module is loaded and that /dev/infiniband/rdma_cm is open to this user", err))
	}
	c.channel = channel
	if err := syscall.SetNonblock(int(channel.fd), true); err != nil {
		return callError("fcntl", err)
	}
	return nil
}

// create makes a new id. The caller closes c even if it fails.
func (c *cmID) create(portSpace int32) error {
	if err := c.openChannel(); err != nil {
		return err
	}
	var id *rdma_cm_id
	if err := lib("rdma_create_id").do(c.channel, &id, nil, portSpace); err != nil {
		return err
	}
	c.id = id
	return nil
}

// bind gives the id an address, and with it a device unless that is a wildcard.
func (c *cmID) bind(addr netip.AddrPort) error {
	sa, err := toSockaddr(addr)
	if err != nil {
		return err
	}
	err = lib("rdma_bind_addr").do(c.id, sa)
	if errors.Is(err, syscall.ENODEV) || errors.Is(err, syscall.EADDRNOTAVAIL) {
		return orShortage(fmt.Errorf("%w: no RDMA device has the address %s; \"rdma link\" lists the interfaces that have one",
			syscall.EADDRNOTAVAIL, addr.Addr()))
	}
	return err
}

// attach makes a new id on the device of addr. Its port is one for datagrams, so it
// is in no listener's way. The caller closes c even if it fails.
func (c *cmID) attach(addr netip.Addr) error {
	if err := c.create(_RDMA_PS_UDP); err != nil {
		return err
	}
	return c.bind(netip.AddrPortFrom(addr, 0))
}

// follow passes each event to f from now on, in order, on a goroutine of this id's own.
func (c *cmID) follow(f func(cmEvent)) (err error) {
	c.watch, err = fdwatch.Start(int(c.channel.fd), func(bool) {
		if c.bursts.Inc() == 1 {
			go c.drain(f)
		}
	})
	return err
}

func (c *cmID) drain(f func(cmEvent)) {
	for n := c.bursts.Load(); n > 0; n = c.bursts.Sub(n) {
		for ev, ok := c.next(); ok; ev, ok = c.next() {
			f(ev)
			c.handling.Done()
		}
	}
}

func (c *cmID) next() (cmEvent, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return cmEvent{}, false
	}
	var raw *rdma_cm_event
	if errno := lib("rdma_get_cm_event").try(c.channel, &raw); errno != 0 {
		if errno == syscall.EAGAIN {
			return cmEvent{}, false
		}
		// The channel is broken, so this is its last event.
		c.closed = true
		c.handling.Add(1)
		return cmEvent{kind: channelBroken, status: -int(errno)}, true
	}
	defer lib("rdma_ack_cm_event").call(raw)
	c.handling.Add(1)
	ev := cmEvent{kind: int(raw.event), status: int(raw.status), id: raw.id}
	ev.params.ReadDepth = int(min(raw.conn.responder_resources, raw.conn.initiator_depth))
	if raw.conn.private_data != nil {
		ev.params.Private = bytes.Clone(unsafe.Slice(raw.conn.private_data, raw.conn.private_data_len))
	}
	return ev, true
}

// channelBroken is the kind of event that stands for a failure to read one.
const channelBroken = -1

// silence ends the reading of events.
func (c *cmID) silence() {
	c.mu.Lock()
	c.closed = true
	c.mu.Unlock()
	c.watch.Stop()
	c.handling.Wait()
}

func (c *cmID) close() {
	c.silence()
	if c.id != nil {
		_ = lib("rdma_destroy_id").try(c.id)
		c.id = nil
	}
	if c.channel != nil {
		lib("rdma_destroy_event_channel").call(c.channel)
		c.channel = nil
	}
}

// cause explains a failure. A negative status is an errno, and a positive one
// is a reason that InfiniBand defines.
func (ev cmEvent) cause() error {
	const noListener, stale, byConsumer = 8, 10, 28
	switch {
	case ev.kind == _RDMA_CM_EVENT_DEVICE_REMOVAL:
		return errRemoved
	case ev.kind == _RDMA_CM_EVENT_ADDR_CHANGE:
		return fmt.Errorf("the address moved to another RDMA port, as at a bond's failover (%w)", syscall.EADDRNOTAVAIL)
	case ev.kind == channelBroken:
		return callError("rdma_get_cm_event", syscall.Errno(-ev.status))
	case ev.status < 0:
		return syscall.Errno(-ev.status)
	case ev.status == noListener:
		return errors.New("nothing listens on that RDMA port")
	case ev.status == stale:
		return verbs.ErrStale
	case ev.status == byConsumer:
		return errors.New("the peer rejected the request")
	}
	return fmt.Errorf("rdma_cm gave reason %d", ev.status)
}

func (s *sockaddr_storage) inet6() *syscall.RawSockaddrInet6 {
	return (*syscall.RawSockaddrInet6)(unsafe.Pointer(s))
}

func toSockaddr(ap netip.AddrPort) (*sockaddr_storage, error) {
	storage := new(sockaddr_storage)
	addr := ap.Addr().Unmap()
	if addr.Is4() {
		sa := (*syscall.RawSockaddrInet4)(unsafe.Pointer(storage))
		sa.Family, sa.Port, sa.Addr = syscall.AF_INET, swapPort(ap.Port()), addr.As4()
		return storage, nil
	}
	sa := storage.inet6()
	sa.Family, sa.Port, sa.Addr = syscall.AF_INET6, swapPort(ap.Port()), addr.As16()
	zone := addr.Zone()
	if zone == "" {
		if addr.IsLinkLocalUnicast() {
			return nil, fmt.Errorf("link-local address %[1]s needs a zone, as in %[1]s%%eth0", addr)
		}
		return storage, nil
	}
	index, err := strconv.Atoi(zone)
	if err != nil {
		ifi, err := net.InterfaceByName(zone)
		if err != nil {
			return nil, fmt.Errorf("zone %q: %w", zone, err)
		}
		index = ifi.Index
	}
	sa.Scope_id = uint32(index)
	return storage, nil
}

func fromSockaddr(storage *sockaddr_storage) netip.AddrPort {
	if storage.ss_family == syscall.AF_INET {
		sa := (*syscall.RawSockaddrInet4)(unsafe.Pointer(storage))
		return netip.AddrPortFrom(netip.AddrFrom4(sa.Addr), swapPort(sa.Port))
	}
	sa := storage.inet6()
	addr := netip.AddrFrom16(sa.Addr).Unmap()
	if sa.Scope_id != 0 && addr.IsLinkLocalUnicast() {
		if ifi, err := net.InterfaceByIndex(int(sa.Scope_id)); err == nil {
			addr = addr.WithZone(ifi.Name)
		}
	}
	return netip.AddrPortFrom(addr, swapPort(sa.Port))
}

// swapPort converts between host and network order, in either direction.
func swapPort(port uint16) uint16 {
	return binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, port))
}
