//go:build linux && (cgo || (sluice_purego && (amd64 || arm64)))

package ibv

import (
	"errors"
	"maps"
	"slices"
	"syscall"
	"unsafe"

	"github.com/sluice-rdma/sluice/internal/fdwatch"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// adopt routes the asynchronous events of a CQ or QP to e.
func (d *device) adopt(object unsafe.Pointer, e *endpoint) (err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(d.owners) == 0 {
		for ok := true; ok; { // the loss of a port that is back by now must not reach e
			_, _, ok = d.nextEvent()
		}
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

var fatalEvents = map[int32]error{
	_IBV_EVENT_CQ_ERR:        errors.New("the completion queue failed or overran; see the kernel log"),
	_IBV_EVENT_QP_FATAL:      errors.New("the device failed the queue pair; see the kernel log"),
	_IBV_EVENT_QP_REQ_ERR:    errors.New("the peer sent an invalid request"),
	_IBV_EVENT_QP_ACCESS_ERR: errors.New("the peer tried to reach memory that was not exposed to it"),
	_IBV_EVENT_DEVICE_FATAL:  errors.New("the device had a fatal error; see the kernel log"),
	// A card's QP outlives its link, and would fail only after all its retries.
	_IBV_EVENT_PORT_ERR: errors.New("the RDMA port went down; check its link"),
}

func (d *device) readEvents(bool) {
	for {
		d.mu.Lock()
		kind, hit, ok := d.nextEvent()
		d.mu.Unlock()
		if !ok {
			return
		}
		for _, e := range hit {
			if kind == _IBV_EVENT_COMM_EST {
				e.dataArrived()
			} else if err := fatalEvents[kind]; err != nil {
				e.deliver(verbs.Event{Kind: verbs.Fatal, Err: err})
			}
		}
	}
}

// nextEvent needs mu.
func (d *device) nextEvent() (kind int32, hit []*endpoint, ok bool) {
	var ev ibv_async_event
	if d.closed {
		return 0, nil, false
	}
	errno := lib("ibv_get_async_event").try(d.ctx, &ev)
	if errno == syscall.EIO || errno == 0 && ev.event_type == _IBV_EVENT_DEVICE_FATAL {
		d.dead.Store(true)
	}
	if errno != 0 {
		return 0, nil, false
	}
	// The object cannot be destroyed, and its address reused, until the event
	// is acknowledged. It may belong to another user of librdmacm.
	defer lib("ibv_ack_async_event").call(&ev)
	switch ev.event_type {
	case _IBV_EVENT_DEVICE_FATAL:
		hit = slices.Collect(maps.Values(d.owners))
	case _IBV_EVENT_PORT_ERR:
		port := int(*(*int32)(unsafe.Pointer(&ev.element)))
		hit = slices.DeleteFunc(slices.Collect(maps.Values(d.owners)), func(e *endpoint) bool { return e.port != port })
	case _IBV_EVENT_PORT_ACTIVE:
		verbs.PortsActivated.Inc()
	default:
		if e := d.owners[ev.element]; e != nil {
			hit = append(hit, e)
		}
	}
	return ev.event_type, hit, true
}
