//go:build linux && cgo

package ibv

/*
#include <stdlib.h>
#include "shim.h"
*/
import "C"

import (
	"net/netip"
	"sync"
	"time"
	"unsafe"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/fdwatch"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// rnrRetryCount is zero because credits make receiver-not-ready impossible,
// and a retry would only turn a bug into a stall of 655 ms.
const rnrRetryCount = 0

type endpoint struct {
	cmID
	dev           *device
	local, remote netip.AddrPort
	ackTimeout    time.Duration
	resolved      chan error // the outcome of each step of Resolve

	compChannel *C.struct_sl_ibv_comp_channel
	compFile    *fdwatch.File // owns the descriptor of compChannel
	cq          *C.struct_sl_ibv_cq
	qp          *qp

	// handlerMu guards handler and deaf. The goroutine that connections share takes
	// it, so it is never held across a call that waits.
	handlerMu sync.Mutex
	handler   verbs.Handler
	// deaf says that completion events are no longer read.
	deaf bool

	// accepting is set from Accept until the first sign that the peer is connected.
	accepting   atomic.Bool
	established atomic.Bool
	peerLeft    atomic.Bool
	// postponed says that the peer is to be told later; see linkdown.go.
	postponed bool
}

// locate notes the device and the addresses, once the id has them, and sets what
// depends on the device.
func (e *endpoint) locate(p provider) error {
	e.local, e.remote = fromSockaddr(&e.id.src), fromSockaddr(&e.id.dst)
	dev, err := p.deviceOf(e.id, e.local.Addr())
	if err != nil {
		return err
	}
	if err := dev.enter(); err != nil {
		return err
	}
	e.dev, e.ackTimeout = dev, p.options.AckTimeout
	e.setAckTimeout() // before the route is resolved, so that the request carries it
	return nil
}

// release frees the id, and lets go of the device.
func (e *endpoint) release() {
	hadID := e.id != nil
	e.close()
	if hadID && e.dev != nil {
		e.dev.leave()
	}
}

func (e *endpoint) Device() verbs.Device       { return e.dev }
func (e *endpoint) LocalAddr() netip.AddrPort  { return e.local }
func (e *endpoint) RemoteAddr() netip.AddrPort { return e.remote }

func (e *endpoint) Port() (verbs.PortInfo, error) {
	port, err := queryPort(e.dev.ctx, int(e.id.port_num))
	if err == nil && e.softRoCE() && carrierLost(port.Device) {
		port.State = verbs.PortDown
	}
	return port, err
}

func (e *endpoint) cmEvent(ev cmEvent) {
	switch ev.kind {
	case C.SL_RDMA_CM_EVENT_ADDR_RESOLVED, C.SL_RDMA_CM_EVENT_ROUTE_RESOLVED:
		e.stepDone(nil)
	case C.SL_RDMA_CM_EVENT_ADDR_ERROR, C.SL_RDMA_CM_EVENT_ROUTE_ERROR:
		e.stepDone(ev.cause())
	case C.SL_RDMA_CM_EVENT_ESTABLISHED:
		e.accepting.Store(false)
		e.established.Store(true)
		e.deliver(verbs.Event{Kind: verbs.Established, Private: ev.params.Private})
	case C.SL_RDMA_CM_EVENT_REJECTED:
		e.peerLeft.Store(true)
		e.deliver(verbs.Event{Kind: verbs.Rejected, Private: ev.params.Private, Err: ev.cause()})
	case C.SL_RDMA_CM_EVENT_UNREACHABLE, C.SL_RDMA_CM_EVENT_CONNECT_ERROR:
		// Later on it means only that the neighbour table has changed, as it does when
		// one ARP request goes unanswered. A path that is dead fails by itself.
		if !e.established.Load() {
			e.deliver(verbs.Event{Kind: verbs.Unreachable, Err: ev.cause()})
		}
	case C.SL_RDMA_CM_EVENT_DISCONNECTED:
		e.peerLeft.Store(true)
		e.deliver(verbs.Event{Kind: verbs.Disconnected, Err: verbs.ErrDisconnected})
	case C.SL_RDMA_CM_EVENT_DEVICE_REMOVAL, channelBroken:
		e.stepDone(ev.cause())
		e.deliver(verbs.Event{Kind: verbs.Fatal, Err: ev.cause()})
	}
}

func (e *endpoint) stepDone(err error) {
	select {
	case e.resolved <- err:
	default:
	}
}

func (e *endpoint) currentHandler() verbs.Handler {
	e.handlerMu.Lock()
	defer e.handlerMu.Unlock()
	return e.handler
}

func (e *endpoint) deliver(ev verbs.Event) {
	if h := e.currentHandler(); h != nil {
		h.Event(ev)
	}
}

// dataArrived makes up for a lost last message of the handshake, which the kernel
// would ask for again only after four seconds.
func (e *endpoint) dataArrived() {
	if !e.accepting.Swap(false) {
		return
	}
	go func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		if !e.closed {
			C.sl_rdma_notify(e.id, C.SL_IBV_EVENT_COMM_EST)
		}
	}()
}

func (e *endpoint) CreateCQ(depth int) (int, error) {
	if e.compFile == nil {
		if err := e.openCompChannel(); err != nil {
			return 0, err
		}
	}
	cq, err := C.sl_ibv_create_cq(e.dev.ctx, C.int(depth), nil, e.compChannel, e.dev.nextVector())
	if cq == nil { // a driver may find no interrupt for a vector that it offers
		cq, err = C.sl_ibv_create_cq(e.dev.ctx, C.int(depth), nil, e.compChannel, 0)
	}
	if cq == nil {
		return 0, callError("ibv_create_cq", err)
	}
	if err := e.dev.adopt(unsafe.Pointer(cq), e); err != nil {
		C.sl_ibv_destroy_cq(cq)
		return 0, err
	}
	e.cq = cq
	return int(cq.cqe), nil
}

func (e *endpoint) openCompChannel() error {
	channel, err := C.sl_ibv_create_comp_channel(e.dev.ctx)
	if channel == nil {
		return callError("ibv_create_comp_channel", err)
	}
	e.compChannel = channel
	e.compFile, err = fdwatch.Open(int(channel.fd), e.cqEvent, e.takeCQEvent)
	if err != nil {
		C.sl_ibv_destroy_comp_channel(channel)
		e.compChannel = nil
	}
	return err
}

// takeCQEvent reads one event, if there is one. Each raises its own edge.
func (e *endpoint) takeCQEvent() bool {
	e.handlerMu.Lock()
	defer e.handlerMu.Unlock()
	if e.deaf || C.sl_take_cq_event(e.compChannel) != 0 {
		return false
	}
	e.dataArrived()
	return true
}

// stopEvents ends the reading of both kinds of event.
func (e *endpoint) stopEvents() {
	e.handlerMu.Lock()
	e.deaf = true
	e.handlerMu.Unlock()
	e.silence()
}

func (e *endpoint) cqEvent(bool) {
	if !e.takeCQEvent() {
		return
	}
	if h := e.currentHandler(); h != nil {
		h.Completions()
	}
}

func (e *endpoint) CreateQP(want verbs.Caps, h verbs.Handler) (verbs.QP, verbs.Caps, error) {
	attr := C.struct_sl_ibv_qp_init_attr{
		send_cq: e.cq, recv_cq: e.cq, qp_type: C.SL_IBV_QPT_RC,
		max_send_wr: C.uint32_t(want.SendDepth), max_recv_wr: C.uint32_t(want.RecvDepth),
		max_send_sge: 1, max_recv_sge: 1, max_inline_data: C.uint32_t(want.InlineSize),
	}
	if rc, err := C.sl_rdma_create_qp(e.id, e.dev.pd, &attr); rc != 0 {
		return nil, verbs.Caps{}, callError("rdma_create_qp", err)
	}
	e.qp = newQP(e.id.qp, e.cq, e.dev.pd, e.compFile)
	e.qp.iwarp = e.dev.limits.IWARP
	e.handlerMu.Lock()
	e.handler = h
	e.handlerMu.Unlock()
	_ = e.dev.adopt(unsafe.Pointer(e.id.qp), e) // only a device's first object can fail, and the CQ came before
	return e.qp, verbs.Caps{
		SendDepth:  int(attr.max_send_wr),
		RecvDepth:  int(attr.max_recv_wr),
		InlineSize: min(int(attr.max_inline_data), maxInlineSize),
	}, nil
}

// connParam converts p. The caller frees private_data.
func (e *endpoint) connParam(p verbs.ConnParams) *C.struct_sl_rdma_conn_param {
	return &C.struct_sl_rdma_conn_param{
		private_data: C.CBytes(p.Private), private_data_len: C.uint8_t(len(p.Private)),
		responder_resources: C.uint8_t(p.ReadDepth), initiator_depth: C.uint8_t(p.ReadDepth),
		retry_count: retryCount(e.dev.limits), rnr_retry_count: rnrRetryCount,
	}
}

func (e *endpoint) Connect(p verbs.ConnParams) error {
	param := e.connParam(p)
	defer C.free(param.private_data)
	if rc, err := C.sl_connect(e.id, param); rc != 0 {
		return callError("rdma_connect", err)
	}
	return nil
}

func (e *endpoint) Accept(p verbs.ConnParams) error {
	// Devices report early data only in a state that rdma_accept has already left, so
	// the first completion has to tell. If arming fails, the kernel's retry remains.
	if !e.dev.limits.IWARP && e.cq != nil {
		e.accepting.Store(true)
		C.sl_arm(e.cq)
	}
	param := e.connParam(p)
	defer C.free(param.private_data)
	if rc, err := C.sl_rdma_accept(e.id, param); rc != 0 {
		return callError("rdma_accept", err)
	}
	return nil
}

func (e *endpoint) Reject(private []byte) error {
	if rc, err := C.sl_rdma_reject(e.id, unsafe.Pointer(unsafe.SliceData(private)), C.uint8_t(len(private))); rc != 0 {
		return callError("rdma_reject", err)
	}
	return nil
}

// Disconnect ignores failures, which mean that there was nothing left to end.
func (e *endpoint) Disconnect() {
	e.stopEvents()
	if e.qp == nil {
		return
	}
	e.postponed = e.postponed || e.linkInDoubt()
	if !e.postponed {
		// A success has failed the QP, except on iWARP, where that left it working.
		if rc := C.sl_rdma_disconnect(e.id); rc == 0 && !e.dev.limits.IWARP {
			return
		}
	}
	attr := C.struct_sl_ibv_qp_attr{qp_state: C.SL_IBV_QPS_ERR}
	C.sl_ibv_modify_qp(e.id.qp, &attr, C.SL_IBV_QP_STATE)
}

func (e *endpoint) Destroy() (err error) {
	e.stopEvents()
	if e.qp != nil {
		// rdma_destroy_qp would hide a failure.
		e.dev.disown(unsafe.Pointer(e.id.qp))
		err = destroyError("ibv_destroy_qp", C.sl_ibv_destroy_qp(e.id.qp))
		e.id.qp = nil
		e.qp.free()
		e.qp = nil
	}
	if e.cq != nil {
		e.dev.disown(unsafe.Pointer(e.cq))
		C.sl_ibv_destroy_cq(e.cq)
		e.cq = nil
	}
	if e.compChannel != nil {
		e.compFile.Close()
		e.compChannel.fd = -1 // or the library would close it a second time
		C.sl_ibv_destroy_comp_channel(e.compChannel)
		e.compChannel = nil
	}
	if e.postponed {
		e.closeWhenLinkIsUp()
	} else {
		e.release()
	}
	return err
}
