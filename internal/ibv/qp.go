//go:build linux && cgo

package ibv

/*
#cgo nocallback sl_post
#cgo nocallback sl_poll
#cgo nocallback sl_arm
#include <stdlib.h>
#include "shim.h"
*/
import "C"

import (
	"errors"
	"fmt"
	"syscall"
	"unsafe"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

const (
	// maxInlineSize is modest, because inline room enlarges every send slot.
	maxInlineSize = 256
	batchSize     = 16
)

// A batch is where work requests are laid out. It is C memory, so that it can
// hold pointers into itself.
type batch struct {
	recvs    [batchSize]C.struct_sl_ibv_recv_wr
	recvSGEs [batchSize]C.struct_sl_ibv_sge
	sends    [batchSize]C.struct_sl_ibv_send_wr
	sendSGEs [batchSize]C.struct_sl_ibv_sge
	wcs      [batchSize]C.struct_sl_ibv_wc
}

type qp struct {
	qp      *C.struct_sl_ibv_qp
	cq      *C.struct_sl_ibv_cq
	pd      *C.struct_sl_ibv_pd
	b       *batch
	channel verbs.Channel
	iwarp   bool
	// firstFailure is the status of the first completion that failed.
	firstFailure verbs.Status
}

func newQP(raw *C.struct_sl_ibv_qp, cq *C.struct_sl_ibv_cq, pd *C.struct_sl_ibv_pd, channel verbs.Channel) *qp {
	b := (*batch)(C.malloc(C.size_t(unsafe.Sizeof(batch{})))) // cgo's malloc never returns nil
	// Clear it as bytes, or the garbage collector would look at stale pointers.
	clear(unsafe.Slice((*byte)(unsafe.Pointer(b)), unsafe.Sizeof(batch{})))
	return &qp{qp: raw, cq: cq, pd: pd, b: b, channel: channel}
}

func (q *qp) free() {
	C.free(unsafe.Pointer(q.b))
	q.b = nil
}

func (q *qp) Post(recvs []verbs.RecvWR, sends []verbs.SendWR) error {
	for len(recvs)+len(sends) > 0 {
		nr, ns := min(len(recvs), batchSize), min(len(sends), batchSize)
		if nr < len(recvs) {
			ns = 0 // all receives come first
		}
		sendList, err := q.b.layOutSends(sends[:ns], q.iwarp)
		if err != nil {
			return err
		}
		if code := C.sl_post(address(q.qp), address(q.b.layOutRecvs(recvs[:nr])), address(sendList)); code != 0 {
			return codeError("posting to the queue pair", code)
		}
		recvs, sends = recvs[nr:], sends[ns:]
	}
	return nil
}

// address is for C memory only, which never moves.
func address[T any](p *T) C.uintptr_t { return C.uintptr_t(uintptr(unsafe.Pointer(p))) }

func sgeOf(b []byte, lkey uint32) C.struct_sl_ibv_sge {
	return C.struct_sl_ibv_sge{addr: C.uint64_t(verbs.Address(b)), length: C.uint32_t(len(b)), lkey: C.uint32_t(lkey)}
}

func (b *batch) layOutRecvs(recvs []verbs.RecvWR) (list *C.struct_sl_ibv_recv_wr) {
	for i := len(recvs) - 1; i >= 0; i-- {
		r := &recvs[i]
		b.recvSGEs[i] = sgeOf(r.Buf, r.Region.LKey)
		b.recvs[i] = C.struct_sl_ibv_recv_wr{wr_id: C.uint64_t(r.ID), next: list, sg_list: &b.recvSGEs[i], num_sge: 1}
		list = &b.recvs[i]
	}
	return list
}

func (b *batch) layOutSends(sends []verbs.SendWR, iwarp bool) (list *C.struct_sl_ibv_send_wr, err error) {
	for i := len(sends) - 1; i >= 0; i-- {
		s, wr := &sends[i], &b.sends[i]
		*wr = C.struct_sl_ibv_send_wr{wr_id: C.uint64_t(s.ID), next: list, sg_list: &b.sendSGEs[i], num_sge: 1, opcode: C.SL_IBV_WR_SEND}
		list = wr
		if s.Signal {
			wr.send_flags = C.SL_IBV_SEND_SIGNALED
		}
		switch s.Op {
		case verbs.OpSend:
			b.sendSGEs[i] = sgeOf(s.Buf, s.Region.LKey)
		case verbs.OpSendInline:
			if len(s.Buf) > maxInlineSize {
				return nil, fmt.Errorf("posting an inline send: %w", syscall.EMSGSIZE)
			}
			b.sendSGEs[i] = sgeOf(s.Buf, s.Region.LKey)
			wr.send_flags |= C.SL_IBV_SEND_INLINE
		case verbs.OpRead:
			b.sendSGEs[i] = sgeOf(s.Buf, s.Region.LKey)
			wr.opcode, wr.remote_addr, wr.rkey = C.SL_IBV_WR_RDMA_READ, C.uint64_t(s.RemoteAddr), C.uint32_t(s.RemoteKey)
			if len(s.Buf) == 0 && !iwarp { // iWARP names the target on the wire, and others take a length of 0 for 2 GiB
				wr.num_sge = 0
			}
		case verbs.OpWrite:
			b.sendSGEs[i] = sgeOf(s.Buf, s.Region.LKey)
			wr.opcode, wr.remote_addr, wr.rkey = C.SL_IBV_WR_RDMA_WRITE, C.uint64_t(s.RemoteAddr), C.uint32_t(s.RemoteKey)
		case verbs.OpBind:
			wr.opcode, wr.sg_list, wr.num_sge = C.SL_IBV_WR_BIND_MW, nil, 0
			wr.mw, wr.mw_rkey = s.Window.Handle.(*C.struct_sl_ibv_mw), C.uint32_t(s.Window.Key)
			wr.mw_mr, wr.mw_access = s.Region.Handle.(*C.struct_sl_ibv_mr), C.SL_IBV_ACCESS_REMOTE_READ
			if s.Writable {
				wr.mw_access |= C.SL_IBV_ACCESS_REMOTE_WRITE
			}
			wr.mw_addr, wr.mw_length = C.uint64_t(verbs.Address(s.Buf)), C.uint64_t(len(s.Buf))
		case verbs.OpInvalidate:
			wr.opcode, wr.sg_list, wr.num_sge = C.SL_IBV_WR_LOCAL_INV, nil, 0
			wr.invalidate_rkey = C.uint32_t(s.Window.Key)
			// Providers name the window of the next bind by this field, and never update it.
			s.Window.Handle.(*C.struct_sl_ibv_mw).rkey = wr.invalidate_rkey
		}
	}
	return list, nil
}

func (q *qp) Poll(out []verbs.Completion) (int, bool, error) {
	n := int(C.sl_poll(address(q.cq), C.int(min(len(out), batchSize)), address(&q.b.wcs)))
	if n < 0 {
		return 0, false, errors.New("ibv_poll_cq failed; see the kernel log")
	}
	for i := range n {
		wc := &q.b.wcs[i]
		out[i] = verbs.Completion{ID: uint64(wc.wr_id), Status: verbs.Status(wc.status), Vendor: uint32(wc.vendor_err), Size: int(wc.byte_len)}
		if q.firstFailure == verbs.Success {
			q.firstFailure = out[i].Status
		}
	}
	return n, n > 0, nil
}

func (q *qp) Arm() error { return codeError("ibv_req_notify_cq", C.sl_arm(q.cq)) }

func (q *qp) Channel() verbs.Channel { return q.channel }

func (q *qp) NewWindow() (*verbs.Window, error) {
	mw, err := C.sl_alloc_mw(q.pd)
	if mw == nil {
		return nil, callError("ibv_alloc_mw", err)
	}
	w := &verbs.Window{Key: uint32(mw.rkey), Handle: mw}
	w.NextKey()
	return w, nil
}

func (q *qp) CloseWindow(w *verbs.Window) error {
	return destroyError("ibv_dealloc_mw", C.sl_dealloc_mw(w.Handle.(*C.struct_sl_ibv_mw)))
}
