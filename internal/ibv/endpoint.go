//go:build linux && cgo

package ibv

/*
#include <stdlib.h>
#include "shim.h"
*/
import "C"

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/sluice-rdma/sluice/internal/fdwatch"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

const (
	resolveTimeoutMillis = 4000
	// retryCount stays below 7, which Soft-RoCE takes to mean for ever.
	retryCount = 6
	// rnrRetryCount is zero because credits make receiver-not-ready impossible,
	// and a retry would only turn a bug into a stall of 655 ms.
	rnrRetryCount = 0
)

type endpoint struct {
	cmID
	dev           *device
	local, remote netip.AddrPort
	resolved      chan error // the outcome of each step of Resolve

	compChannel *C.struct_sl_ibv_comp_channel
	compWatch   fdwatch.Watch
	cq          *C.struct_sl_ibv_cq
	qp          *qp
	handler     verbs.Handler // guarded by mu

	peerLeft atomic.Bool
	// postponed says that the peer is to be told later; see linkdown.go.
	postponed bool
}

func (provider) Resolve(ctx context.Context, local, remote netip.AddrPort) (verbs.Endpoint, error) {
	e := &endpoint{resolved: make(chan error, 2)}
	if err := e.resolve(ctx, local, remote); err != nil {
		e.close()
		return nil, err
	}
	return e, nil
}

func (e *endpoint) resolve(ctx context.Context, local, remote netip.AddrPort) error {
	dst, err := toSockaddr(remote)
	if err != nil {
		return err
	}
	var src *C.struct_sockaddr_storage
	if local.IsValid() {
		if src, err = toSockaddr(local); err != nil {
			return err
		}
	}
	if err := e.create(); err != nil {
		return err
	}
	await := func(call string, rc C.int, err error) error {
		if rc == 0 {
			select {
			case err = <-e.resolved:
			case <-ctx.Done():
				return ctx.Err()
			}
			if err == nil {
				return nil
			}
		}
		if errors.Is(err, syscall.EADDRINUSE) {
			return callError(call, err)
		}
		return fmt.Errorf("%w: no RDMA path leads to %s (%w); check that the host is up, and that the route to it uses an interface that \"rdma link\" lists",
			syscall.EHOSTUNREACH, remote.Addr(), callError(call, err))
	}
	// Reading an event writes to the id, so it must not overlap these calls.
	rc, errno := C.sl_rdma_resolve_addr(e.id, src, dst, resolveTimeoutMillis)
	if err := e.follow(e.cmEvent); err != nil {
		return err
	}
	if err := await("rdma_resolve_addr", rc, errno); err != nil {
		return err
	}
	e.mu.Lock()
	rc, errno = C.sl_rdma_resolve_route(e.id, resolveTimeoutMillis)
	e.mu.Unlock()
	if err := await("rdma_resolve_route", rc, errno); err != nil {
		return err
	}
	return e.located()
}

// located notes the device and the addresses, once the id has them.
func (e *endpoint) located() (err error) {
	e.local, e.remote = fromSockaddr(&e.id.src), fromSockaddr(&e.id.dst)
	e.dev, err = deviceOf(e.id)
	return err
}

func (e *endpoint) Device() verbs.Device       { return e.dev }
func (e *endpoint) LocalAddr() netip.AddrPort  { return e.local }
func (e *endpoint) RemoteAddr() netip.AddrPort { return e.remote }

func (e *endpoint) Port() (verbs.PortInfo, error) {
	return queryPort(e.dev.ctx, int(e.id.port_num))
}

func (e *endpoint) cmEvent(ev cmEvent) {
	switch ev.kind {
	case C.SL_RDMA_CM_EVENT_ADDR_RESOLVED, C.SL_RDMA_CM_EVENT_ROUTE_RESOLVED:
		e.stepDone(nil)
	case C.SL_RDMA_CM_EVENT_ADDR_ERROR, C.SL_RDMA_CM_EVENT_ROUTE_ERROR:
		e.stepDone(ev.cause())
	case C.SL_RDMA_CM_EVENT_ESTABLISHED:
		e.deliver(verbs.Event{Kind: verbs.Established, Private: ev.params.Private})
	case C.SL_RDMA_CM_EVENT_REJECTED:
		e.peerLeft.Store(true)
		e.deliver(verbs.Event{Kind: verbs.Rejected, Private: ev.params.Private, Err: ev.cause()})
	case C.SL_RDMA_CM_EVENT_UNREACHABLE, C.SL_RDMA_CM_EVENT_CONNECT_ERROR:
		e.deliver(verbs.Event{Kind: verbs.Unreachable, Err: ev.cause()})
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

func (e *endpoint) deliver(ev verbs.Event) {
	e.mu.Lock()
	h := e.handler
	e.mu.Unlock()
	if h != nil {
		h.Event(ev)
	}
}

// dataBeforeEstablished makes up for a lost last message of the handshake.
func (e *endpoint) dataBeforeEstablished() {
	e.mu.Lock()
	defer e.mu.Unlock()
	if !e.closed {
		C.sl_rdma_notify(e.id, C.SL_IBV_EVENT_COMM_EST)
	}
}

func (e *endpoint) CreateCQ(depth int) (int, error) {
	if e.compChannel == nil {
		channel, err := C.sl_ibv_create_comp_channel(e.dev.ctx)
		if channel == nil {
			return 0, callError("ibv_create_comp_channel", err)
		}
		e.compChannel = channel
	}
	if err := syscall.SetNonblock(int(e.compChannel.fd), true); err != nil {
		return 0, callError("fcntl", err)
	}
	cq, err := C.sl_ibv_create_cq(e.dev.ctx, C.int(depth), nil, e.compChannel, 0)
	if cq == nil {
		return 0, callError("ibv_create_cq", err)
	}
	e.compWatch, err = fdwatch.Start(int(e.compChannel.fd), e.cqEvent)
	if err == nil {
		err = e.dev.adopt(unsafe.Pointer(cq), e)
	}
	if err != nil {
		e.compWatch.Stop()
		C.sl_ibv_destroy_cq(cq)
		return 0, err
	}
	e.cq = cq
	return int(cq.cqe), nil
}

// cqEvent reads one event, because a CQ is armed again only after its last one.
func (e *endpoint) cqEvent(bool) {
	e.mu.Lock()
	h := e.handler
	fired := !e.closed && C.sl_take_cq_event(e.compChannel) == 0
	e.mu.Unlock()
	if fired && h != nil {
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
	e.qp = newQP(e.id.qp, e.cq, e.dev.pd)
	e.mu.Lock()
	e.handler = h
	e.mu.Unlock()
	_ = e.dev.adopt(unsafe.Pointer(e.id.qp), e) // only a device's first object can fail, and the CQ came before
	return e.qp, verbs.Caps{
		SendDepth:  int(attr.max_send_wr),
		RecvDepth:  int(attr.max_recv_wr),
		InlineSize: min(int(attr.max_inline_data), maxInlineSize),
	}, nil
}

// connParam converts p. The caller frees private_data.
func connParam(p verbs.ConnParams) *C.struct_sl_rdma_conn_param {
	return &C.struct_sl_rdma_conn_param{
		private_data: C.CBytes(p.Private), private_data_len: C.uint8_t(len(p.Private)),
		responder_resources: C.uint8_t(p.ReadDepth), initiator_depth: C.uint8_t(p.ReadDepth),
		retry_count: retryCount, rnr_retry_count: rnrRetryCount,
	}
}

func (e *endpoint) Connect(p verbs.ConnParams) error {
	param := connParam(p)
	defer C.free(param.private_data)
	if rc, err := C.sl_rdma_connect(e.id, param); rc != 0 {
		return callError("rdma_connect", err)
	}
	return nil
}

func (e *endpoint) Accept(p verbs.ConnParams) error {
	param := connParam(p)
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
	e.silence()
	if e.qp == nil {
		return
	}
	if e.postponed = e.postponed || e.linkInDoubt(); !e.postponed {
		C.sl_rdma_disconnect(e.id)
	}
	// On iWARP, and before the handshake ends, that left the QP working.
	attr := C.struct_sl_ibv_qp_attr{qp_state: C.SL_IBV_QPS_ERR}
	C.sl_ibv_modify_qp(e.id.qp, &attr, C.SL_IBV_QP_STATE)
}

func (e *endpoint) Destroy() (err error) {
	e.silence()
	e.compWatch.Stop()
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
		C.sl_ibv_destroy_comp_channel(e.compChannel)
		e.compChannel = nil
	}
	if e.postponed {
		e.closeWhenLinkIsUp()
	} else {
		e.close()
	}
	return err
}
