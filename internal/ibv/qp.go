//go:build linux && (cgo || (sluice_purego && (amd64 || arm64)))

package ibv

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

const (
	// maxInlineSize is modest, because inline room enlarges every send slot.
	maxInlineSize = 256
	batchSize     = 16
)

// A qp lays its work requests and its calls out once, and then fills in only what changes. It is on
// the heap, where nothing moves, so it can hold its own addresses as numbers.
type qp struct {
	postRecv, postSend, poll, arm frame
	// Each request is chained to the next, so a list of n is the last n.
	recvs [batchSize]recvSlot
	sends [batchSize]sendSlot
	wcs   [batchSize]ibv_wc
	// refused is where a post that fails names the request.
	refused uintptr

	dev     *device
	channel verbs.Channel
	// firstFailure is the status of the first completion that failed.
	firstFailure verbs.Status
}

type recvSlot struct {
	ibv_recv_wr
	sge ibv_sge
}

type sendSlot struct {
	ibv_send_wr
	sge ibv_sge
}

func newQP(raw *ibv_qp, cq *ibv_cq, dev *device, channel verbs.Channel) *qp {
	q := onHeap(&qp{dev: dev, channel: channel})
	q.postRecv = frame{function: raw.context.post_recv, args: arguments{address(raw), 0, address(&q.refused)}}
	q.postSend = frame{function: raw.context.post_send, args: q.postRecv.args}
	q.poll = frame{function: cq.context.poll_cq, args: arguments{address(cq), 0, address(&q.wcs)}}
	q.arm = frame{function: cq.context.req_notify_cq, args: arguments{address(cq)}}
	for i := range batchSize {
		r, s := &q.recvs[i], &q.sends[i]
		r.sg_list, r.num_sge, s.sg_list = address(&r.sge), 1, address(&s.sge)
		if i > 0 {
			q.recvs[i-1].next, q.sends[i-1].next = address(r), address(s)
		}
	}
	return q
}

func (q *qp) Post(recvs []verbs.RecvWR, sends []verbs.SendWR) error {
	for len(recvs)+len(sends) > 0 {
		var first *frame
		if n := min(len(sends), batchSize); n > 0 && len(recvs) <= batchSize { // all receives come first
			slots := q.sends[batchSize-n:]
			for i := range slots {
				s, wr := &sends[i], &slots[i]
				wr.wr_id, wr.num_sge, wr.opcode, wr.send_flags = s.ID, 1, _IBV_WR_SEND, 0
				wr.invalidate_rkey, wr.remote_addr, wr.rkey = 0, 0, 0 // Soft-RoCE refuses a bind with a key left over
				if s.Signal {
					wr.send_flags = _IBV_SEND_SIGNALED
				}
				switch {
				case s.Op > verbs.OpSendInline:
					wr.oneSided(s, q.dev.limits.IWARP)
					continue
				case s.Op == verbs.OpSend:
				case len(s.Buf) > maxInlineSize:
					return fmt.Errorf("posting an inline send: %w", syscall.EMSGSIZE)
				default:
					wr.send_flags |= _IBV_SEND_INLINE
				}
				wr.sge = sgeOf(s.Buf, s.Region)
			}
			q.postSend.args[1] = address(&slots[0])
			first, sends = &q.postSend, sends[n:]
		}
		if n := min(len(recvs), batchSize); n > 0 {
			slots := q.recvs[batchSize-n:]
			for i := range slots {
				r, wr := &recvs[i], &slots[i]
				wr.wr_id, wr.sge = r.ID, sgeOf(r.Buf, r.Region)
			}
			q.postRecv.args[1], q.postRecv.next = address(&slots[0]), address(first)
			first, recvs = &q.postRecv, recvs[n:]
		}
		if errno := invoke(first); int32(first.result) != 0 {
			return callError("posting to the queue pair", failure(first.result, errno))
		}
	}
	return nil
}

func sgeOf(b []byte, r *verbs.Region) ibv_sge {
	return ibv_sge{addr: verbs.Address(b), length: uint32(len(b)), lkey: r.LKey}
}

// oneSided fills in the fields that a send does not have.
func (wr *sendSlot) oneSided(s *verbs.SendWR, iwarp bool) {
	switch s.Op {
	case verbs.OpRead:
		wr.opcode, wr.sge, wr.remote_addr, wr.rkey = _IBV_WR_RDMA_READ, sgeOf(s.Buf, s.Region), s.RemoteAddr, s.RemoteKey
		if len(s.Buf) == 0 && !iwarp { // iWARP names the target on the wire, and others take a length of 0 for 2 GiB
			wr.num_sge = 0
		}
	case verbs.OpWrite:
		wr.opcode, wr.sge, wr.remote_addr, wr.rkey = _IBV_WR_RDMA_WRITE, sgeOf(s.Buf, s.Region), s.RemoteAddr, s.RemoteKey
	case verbs.OpBind:
		wr.opcode, wr.num_sge = _IBV_WR_BIND_MW, 0
		wr.mw, wr.mw_rkey = address(s.Window.Handle.(*ibv_mw)), s.Window.Key
		wr.mw_mr, wr.mw_access = address(s.Region.Handle.(*ibv_mr)), _IBV_ACCESS_REMOTE_READ
		if s.Writable {
			wr.mw_access |= _IBV_ACCESS_REMOTE_WRITE
		}
		wr.mw_addr, wr.mw_length = verbs.Address(s.Buf), uint64(len(s.Buf))
	case verbs.OpInvalidate:
		wr.opcode, wr.num_sge, wr.invalidate_rkey = _IBV_WR_LOCAL_INV, 0, s.Window.Key
		// Providers name the window of the next bind by this field, and never update it.
		s.Window.Handle.(*ibv_mw).rkey = s.Window.Key
	}
}

func (q *qp) Poll(out []verbs.Completion) (int, bool, error) {
	q.poll.args[1] = uintptr(min(len(out), batchSize))
	invoke(&q.poll)
	n := int(int32(q.poll.result))
	if n < 0 {
		return 0, false, errors.New("ibv_poll_cq failed; see the kernel log")
	}
	for i := range n {
		wc := &q.wcs[i]
		out[i] = verbs.Completion{ID: wc.wr_id, Status: verbs.Status(wc.status), Vendor: wc.vendor_err, Size: int(wc.byte_len)}
		if q.firstFailure == verbs.Success {
			q.firstFailure = verbs.Status(wc.status)
		}
	}
	return n, n > 0, nil
}

func (q *qp) Arm() error {
	if errno := invoke(&q.arm); int32(q.arm.result) != 0 {
		return callError("ibv_req_notify_cq", failure(q.arm.result, errno))
	}
	return nil
}

// cqEvents gets and acknowledges the events of a channel that has one CQ. It is on the heap.
type cqEvents struct {
	get, ack    frame
	cq, context uintptr
}

func (c *cqEvents) layOut(channel *ibv_comp_channel, cq *ibv_cq) {
	c.ack = frame{function: lib("ibv_ack_cq_events").address, args: arguments{address(cq), 1}}
	c.get = frame{function: lib("ibv_get_cq_event").address, args: arguments{address(channel), address(&c.cq), address(&c.context)}, next: address(&c.ack)}
}

// take reports whether there was an event. It does not block, so no signal interrupts it.
func (c *cqEvents) take() bool {
	c.cq = 0
	if c.get.function != 0 {
		invoke(&c.get)
	}
	return c.cq != 0
}

func (q *qp) Channel() verbs.Channel { return q.channel }

func (q *qp) NewWindow() (*verbs.Window, error) {
	mw, err := allocWindow(q.dev.pd)
	if mw == nil {
		return nil, err
	}
	w := &verbs.Window{Key: mw.rkey, Handle: mw}
	w.NextKey()
	return w, nil
}

func (q *qp) CloseWindow(w *verbs.Window) error {
	mw := w.Handle.(*ibv_mw)
	return q.dev.destroy(deallocWindow(mw), mw)
}

func allocWindow(pd *ibv_pd) (*ibv_mw, error) {
	if pd.context.alloc_mw == 0 {
		return nil, callError("ibv_alloc_mw", syscall.EOPNOTSUPP)
	}
	return create[ibv_mw](function{"ibv_alloc_mw", pd.context.alloc_mw}, pd, _IBV_MW_TYPE_2)
}

func deallocWindow(mw *ibv_mw) function { return function{"ibv_dealloc_mw", mw.context.dealloc_mw} }
