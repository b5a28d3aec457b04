//go:build linux && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"slices"
	"sync"
	"syscall"
	"unsafe"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/fdwatch"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A device is a context that librdmacm opened, with the one protection domain
// that all of Sluice's connections on it share. Both last from the first use until
// the kernel removes the device; see removal.go.
type device struct {
	ctx *C.struct_sl_ibv_context
	// turn picks the completion vector of the next CQ.
	turn atomic.Uint32

	// opening guards the fields up to pd, until pd is set.
	opening sync.Mutex
	name    string
	limits  verbs.Limits
	relaxed bool
	// anchor keeps librdmacm from freeing ctx, and so its address from being reused.
	anchor   cmID
	presence presence
	pd       *C.struct_sl_ibv_pd

	// registering is held for reading while a region is made or freed, and for
	// writing while the device is closed.
	registering sync.RWMutex

	// mu guards the fields below. It is never held across a call that waits.
	mu        sync.Mutex
	removed   bool
	endpoints int
	regions   map[*C.struct_sl_ibv_mr]struct{}
	// owners finds the endpoint that an asynchronous event is about, by the
	// address of its CQ or QP. The events are watched while it is not empty.
	owners map[uintptr]*endpoint
	watch  fdwatch.Watch
}

var devices sync.Map // *C.struct_sl_ibv_context to *device

var errRemoved = fmt.Errorf("the RDMA device was removed (%w)", syscall.ENODEV)

// check says why the device that id has been bound to, by addr, is not to be used.
func (p provider) check(id *C.struct_sl_rdma_cm_id, addr netip.Addr) error {
	if id.verbs == nil {
		return fmt.Errorf("the RDMA device of %s: %w", addr, errNoGUID)
	}
	return p.allow(deviceName(id.verbs.device))
}

// deviceOf returns the device that id has been bound to, by addr.
func (p provider) deviceOf(id *C.struct_sl_rdma_cm_id, addr netip.Addr) (*device, error) {
	if err := p.check(id, addr); err != nil {
		return nil, err
	}
	v, ok := devices.Load(id.verbs)
	if !ok {
		v, _ = devices.LoadOrStore(id.verbs, &device{ctx: id.verbs, regions: map[*C.struct_sl_ibv_mr]struct{}{}, owners: map[uintptr]*endpoint{}})
	}
	d := v.(*device)
	if err := d.open(addr); err != nil {
		return nil, fmt.Errorf("device %s: %w", deviceName(id.verbs.device), err)
	}
	return d, nil
}

// open leaves nothing behind if it fails, and may be called again.
func (d *device) open(addr netip.Addr) error {
	d.opening.Lock()
	defer d.opening.Unlock()
	if d.pd != nil {
		return nil
	}
	var attr C.struct_sl_ibv_device_attr
	if err := codeError("ibv_query_device", C.sl_ibv_query_device(d.ctx, &attr)); err != nil {
		return err
	}
	if err := syscall.SetNonblock(int(d.ctx.async_fd), true); err != nil {
		return callError("fcntl", err)
	}
	pd, err := C.sl_ibv_alloc_pd(d.ctx)
	if pd == nil {
		return callError("ibv_alloc_pd", err)
	}
	if err := d.hold(addr); err != nil {
		C.sl_ibv_dealloc_pd(pd)
		return err
	}
	d.relaxed, _ = relaxedOrdering() // Open has checked it
	// Processes start at different vectors, since many have only a few connections.
	d.turn.Store(uint32(os.Getpid()))
	d.name, d.limits, d.pd = deviceName(d.ctx.device), limitsOf(pd, &attr), pd
	d.watchForRemoval()
	return nil
}

// enter counts an endpoint in, so that the device is not closed under it.
func (d *device) enter() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.removed {
		return errRemoved
	}
	d.endpoints++
	return nil
}

func (d *device) leave() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.endpoints--
}

// nextVector spreads the interrupts of CQs over the processors.
func (d *device) nextVector() C.int {
	return C.int(d.turn.Inc() % uint32(max(1, d.ctx.num_comp_vectors)))
}

func (d *device) Name() string         { return d.name }
func (d *device) Limits() verbs.Limits { return d.limits }

// Register leaves it to Region.Mem to keep memory of the Go heap alive. Storing
// it there also keeps it off the stack, which could move.
func (d *device) Register(mem []byte, access verbs.Access) (*verbs.Region, error) {
	var flags C.int
	for bit, flag := range map[verbs.Access]C.int{
		verbs.LocalWrite:  C.SL_IBV_ACCESS_LOCAL_WRITE,
		verbs.RemoteRead:  C.SL_IBV_ACCESS_REMOTE_READ,
		verbs.RemoteWrite: C.SL_IBV_ACCESS_REMOTE_WRITE,
		verbs.WindowBind:  C.SL_IBV_ACCESS_MW_BIND,
	} {
		if access&bit != 0 {
			flags |= flag
		}
	}
	d.registering.RLock()
	defer d.registering.RUnlock()
	d.mu.Lock()
	removed := d.removed
	d.mu.Unlock()
	if removed {
		return nil, errRemoved
	}
	mr, err := d.register(C.uintptr_t(verbs.Address(mem)), C.size_t(len(mem)), flags)
	if mr == nil {
		return nil, callError("ibv_reg_mr", err)
	}
	d.mu.Lock()
	d.regions[mr] = struct{}{}
	d.mu.Unlock()
	return &verbs.Region{Mem: mem, Access: access, LKey: uint32(mr.lkey), RKey: uint32(mr.rkey), Handle: mr}, nil
}

func (d *device) register(address C.uintptr_t, size C.size_t, flags C.int) (mr *C.struct_sl_ibv_mr, errno error) {
	if d.relaxed {
		mr, errno = C.sl_reg_mr_relaxed(d.pd, address, size, flags)
	} else {
		mr, errno = C.sl_ibv_reg_mr(d.pd, address, size, flags)
	}
	return mr, errno
}

func (d *device) Deregister(r *verbs.Region) error {
	mr := r.Handle.(*C.struct_sl_ibv_mr)
	d.registering.RLock()
	defer d.registering.RUnlock()
	// The entry goes first, because the address may be reused as soon as it is free.
	d.mu.Lock()
	_, live := d.regions[mr]
	delete(d.regions, mr)
	d.mu.Unlock()
	if !live {
		return nil // it went with the device
	}
	err := destroyError("ibv_dereg_mr", C.sl_ibv_dereg_mr(mr))
	if err != nil {
		d.mu.Lock()
		d.regions[mr] = struct{}{}
		d.mu.Unlock()
	}
	return err
}

// adopt routes the asynchronous events of a CQ or QP to e.
func (d *device) adopt(object unsafe.Pointer, e *endpoint) (err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.owners) == 0 {
		d.watch, err = fdwatch.Start(int(d.ctx.async_fd), d.readEvents)
		if err != nil {
			return err
		}
	}
	d.owners[uintptr(object)] = e
	return nil
}

func (d *device) disown(object unsafe.Pointer) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.owners, uintptr(object))
	if len(d.owners) == 0 {
		d.watch.Stop()
	}
}

var fatalEvents = map[C.int]error{
	C.SL_IBV_EVENT_CQ_ERR:        errors.New("the completion queue failed or overran; see the kernel log"),
	C.SL_IBV_EVENT_QP_FATAL:      errors.New("the device failed the queue pair; see the kernel log"),
	C.SL_IBV_EVENT_QP_REQ_ERR:    errors.New("the peer sent an invalid request"),
	C.SL_IBV_EVENT_QP_ACCESS_ERR: errors.New("the peer tried to reach memory that was not exposed to it"),
	C.SL_IBV_EVENT_DEVICE_FATAL:  errors.New("the device had a fatal error; see the kernel log"),
}

func (d *device) readEvents(bool) {
	for kind, hit, ok := d.nextEvent(); ok; kind, hit, ok = d.nextEvent() {
		for _, e := range hit {
			if kind == C.SL_IBV_EVENT_COMM_EST {
				e.dataArrived()
			} else if err := fatalEvents[kind]; err != nil {
				e.deliver(verbs.Event{Kind: verbs.Fatal, Err: err})
			}
		}
	}
}

func (d *device) nextEvent() (kind C.int, hit []*endpoint, ok bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	var ev C.struct_sl_ibv_async_event
	// With no owner, the watch has been stopped and the context may be gone.
	if len(d.owners) == 0 || C.sl_ibv_get_async_event(d.ctx, &ev) != 0 {
		return 0, nil, false
	}
	// The object cannot be destroyed, and its address reused, until the event
	// is acknowledged. It may belong to another user of librdmacm.
	defer C.sl_ibv_ack_async_event(&ev)
	if ev.event_type == C.SL_IBV_EVENT_DEVICE_FATAL {
		hit = slices.Collect(maps.Values(d.owners))
	} else if e := d.owners[uintptr(ev.element)]; e != nil {
		hit = append(hit, e)
	}
	return ev.event_type, hit, true
}
