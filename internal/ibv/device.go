//go:build linux && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"syscall"
	"unsafe"

	"github.com/sluice-rdma/sluice/internal/fdwatch"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A device is a context that librdmacm opened, with the one protection domain
// that all of Sluice's connections on it share. Both last as long as the process.
type device struct {
	ctx *C.struct_sl_ibv_context

	// opening guards name, limits and pd until pd is set.
	opening sync.Mutex
	name    string
	limits  verbs.Limits
	pd      *C.struct_sl_ibv_pd

	// mu guards the fields below.
	mu sync.Mutex
	// owners finds the endpoint that an asynchronous event is about, by the
	// address of its CQ or QP. The events are watched while it is not empty.
	owners map[uintptr]*endpoint
	watch  fdwatch.Watch
}

var devices sync.Map // *C.struct_sl_ibv_context to *device

// deviceOf returns the device that id is bound to.
func deviceOf(id *C.struct_sl_rdma_cm_id) (*device, error) {
	v, ok := devices.Load(id.verbs)
	if !ok {
		v, _ = devices.LoadOrStore(id.verbs, &device{ctx: id.verbs, owners: map[uintptr]*endpoint{}})
	}
	d := v.(*device)
	if err := d.open(); err != nil {
		return nil, fmt.Errorf("device %s: %w", deviceName(id.verbs.device), err)
	}
	return d, nil
}

func (d *device) open() error {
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
	if err := keepOpen(); err != nil {
		return err
	}
	pd, err := C.sl_ibv_alloc_pd(d.ctx)
	if pd == nil {
		return callError("ibv_alloc_pd", err)
	}
	d.name, d.limits, d.pd = deviceName(d.ctx.device), limitsOf(d.ctx, &attr), pd
	return nil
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
	mr, err := C.sl_ibv_reg_mr(d.pd, C.uintptr_t(verbs.Address(mem)), C.size_t(len(mem)), flags)
	if mr == nil {
		return nil, callError("ibv_reg_mr", err)
	}
	return &verbs.Region{Mem: mem, Access: access, LKey: uint32(mr.lkey), RKey: uint32(mr.rkey), Handle: mr}, nil
}

func (d *device) Deregister(r *verbs.Region) error {
	return destroyError("ibv_dereg_mr", C.sl_ibv_dereg_mr(r.Handle.(*C.struct_sl_ibv_mr)))
}

// adopt routes the asynchronous events of a CQ or QP to e.
func (d *device) adopt(object unsafe.Pointer, e *endpoint) (err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.owners) == 0 {
		if d.watch, err = fdwatch.Start(int(d.ctx.async_fd), d.readEvents); err != nil {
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
	var ev C.struct_sl_ibv_async_event
	for C.sl_ibv_get_async_event(d.ctx, &ev) == 0 {
		// The object cannot be destroyed, and its address reused, until the event
		// is acknowledged. It may belong to another user of librdmacm.
		var hit []*endpoint
		d.mu.Lock()
		if ev.event_type == C.SL_IBV_EVENT_DEVICE_FATAL {
			hit = slices.Collect(maps.Values(d.owners))
		} else if e := d.owners[uintptr(ev.element)]; e != nil {
			hit = append(hit, e)
		}
		d.mu.Unlock()
		C.sl_ibv_ack_async_event(&ev)

		for _, e := range hit {
			if ev.event_type == C.SL_IBV_EVENT_COMM_EST {
				e.dataBeforeEstablished()
			} else if err := fatalEvents[ev.event_type]; err != nil {
				e.deliver(verbs.Event{Kind: verbs.Fatal, Err: err})
			}
		}
	}
}

// keepOpen takes a reference to every context of librdmacm, and never gives it
// back. Without one, the library may close a context with its last id, while
// the pool still has regions there.
func keepOpen() error {
	if list, err := C.sl_rdma_get_devices(nil); list == nil {
		return callError("rdma_get_devices", err)
	}
	return nil
}
