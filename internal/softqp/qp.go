package softqp

import (
	"errors"
	"fmt"
	"sync"
	"syscall"

	"github.com/sluice-rdma/sluice/internal/fifo"
	"github.com/sluice-rdma/sluice/internal/race"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

var (
	errOverrun = errors.New("the completion queue overran")
	errAccess  = errors.New("the peer tried to reach memory that was not exposed to it")
)

type qp struct {
	endpoint *endpoint
	mu       *sync.Mutex // the provider's
	caps     verbs.Caps

	// recvs are the posted receives, whose buffers the QP owns until they complete.
	recvs fifo.Queue[verbs.RecvWR]
	// lost holds the IDs of sends that went into a cut path, and wait for a flush.
	lost fifo.Queue[uint64]
	cq   fifo.Queue[entry]

	// recvSlots and sendSlots count the work that polling has not freed.
	recvSlots, sendSlots int
	// unsignalled counts the finished sends whose slots the next send to complete will free.
	unsignalled int

	windows         int // how many are open
	failed, overran bool
	armed           bool
	channel         channel
}

// An entry is a completion, with the slots that polling it frees.
type entry struct {
	verbs.Completion
	recvSlots, sendSlots int
}

func (q *qp) Post(recvs []verbs.RecvWR, sends []verbs.SendWR) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if err := q.admit(recvs, sends); err != nil {
		return err
	}
	q.recvSlots += len(recvs)
	q.sendSlots += len(sends)
	for _, wr := range recvs {
		if q.failed {
			q.endRecv(wr.ID, verbs.Flushed, 0)
		} else {
			q.recvs.Push(wr)
		}
	}
	for i := range sends {
		q.start(&sends[i])
	}
	return nil
}

func (q *qp) Poll(out []verbs.Completion) (n int, busy bool, err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case q.endpoint.destroyed:
		return 0, false, errDestroyed
	case q.overran:
		return 0, false, errOverrun
	}
	for ; n < len(out) && q.cq.Len() > 0; n++ {
		e := q.cq.Pop()
		out[n] = e.Completion
		q.recvSlots -= e.recvSlots
		q.sendSlots -= e.sendSlots
	}
	return n, n > 0, nil
}

func (q *qp) Arm() error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.endpoint.destroyed {
		return errDestroyed
	}
	q.armed = true
	return nil
}

func (q *qp) Channel() verbs.Channel { return &q.channel }

// The caller of each method below holds the provider's lock.

// admit makes the checks of a driver. Those of the card end in a completion instead.
func (q *qp) admit(recvs []verbs.RecvWR, sends []verbs.SendWR) error {
	switch nr, ns := q.recvSlots+len(recvs), q.sendSlots+len(sends); {
	case q.endpoint.destroyed:
		return errDestroyed
	case nr > q.caps.RecvDepth:
		return fmt.Errorf("%d receives in a queue of %d: %w", nr, q.caps.RecvDepth, syscall.ENOMEM)
	case ns > q.caps.SendDepth:
		return fmt.Errorf("%d sends in a queue of %d: %w", ns, q.caps.SendDepth, syscall.ENOMEM)
	case len(sends) > 0 && !q.endpoint.ready && !q.failed:
		return fmt.Errorf("a send before the handshake: %w", syscall.EINVAL)
	}
	for i := range sends {
		if wr := &sends[i]; wr.Op == verbs.OpSendInline && len(wr.Buf) > q.caps.InlineSize {
			return fmt.Errorf("%d bytes inline, where %d were granted: %w", len(wr.Buf), q.caps.InlineSize, syscall.EINVAL)
		}
	}
	return nil
}

// start takes wr as far as it will go. It keeps none of wr's memory but a window's.
func (q *qp) start(wr *verbs.SendWR) {
	if q.failed {
		q.endSend(wr.ID, verbs.Flushed)
		return
	}
	if q.endpoint.cut {
		q.lost.Push(wr.ID)
		return
	}
	switch status := q.execute(wr); {
	case status != verbs.Success:
		q.endSend(wr.ID, status)
		q.fail()
	case wr.Signal:
		q.endSend(wr.ID, status)
	default:
		q.unsignalled++
	}
}

func (q *qp) execute(wr *verbs.SendWR) verbs.Status {
	p, peer := q.endpoint.provider, q.endpoint.peer.qp
	switch wr.Op {
	case verbs.OpSend:
		if !p.permits(wr.Region, wr.Buf, 0) {
			return verbs.LocalProtection
		}
		return peer.receive(wr.Buf)
	case verbs.OpSendInline:
		return peer.receive(wr.Buf)
	case verbs.OpRead:
		if !p.permits(wr.Region, wr.Buf, verbs.LocalWrite) {
			return verbs.LocalProtection
		}
		if q.endpoint.readDepth == 0 {
			return verbs.LocalQPError
		}
		return peer.serve(wr, verbs.RemoteRead)
	case verbs.OpWrite:
		if !p.permits(wr.Region, wr.Buf, 0) {
			return verbs.LocalProtection
		}
		return peer.serve(wr, verbs.RemoteWrite)
	case verbs.OpBind:
		return q.bind(wr)
	case verbs.OpInvalidate:
		return q.invalidate(wr)
	}
	return verbs.LocalQPError
}

// receive takes the peer's SEND, and returns the status that the peer gets.
func (q *qp) receive(msg []byte) verbs.Status {
	switch {
	case q.failed:
		return verbs.RetryExceeded
	case q.recvs.Len() == 0:
		return verbs.RNRRetryExceeded
	}
	switch wr := q.recvs.Pop(); {
	case len(msg) > len(wr.Buf):
		q.endRecv(wr.ID, verbs.LocalLengthError, 0)
		q.fail()
		return verbs.RemoteInvalid
	case !q.endpoint.provider.permits(wr.Region, wr.Buf, verbs.LocalWrite):
		q.endRecv(wr.ID, verbs.LocalProtection, 0)
		q.fail()
		return verbs.RemoteOpError
	default:
		q.endRecv(wr.ID, verbs.Success, copy(wr.Buf, msg))
		return verbs.Success
	}
}

// serve answers the peer's READ, and returns the status that the peer gets.
func (q *qp) serve(wr *verbs.SendWR, access verbs.Access) verbs.Status {
	switch mem, allowed := q.reachable(wr.RemoteKey, wr.RemoteAddr, len(wr.Buf), access); {
	case q.failed:
		return verbs.RetryExceeded
	case q.endpoint.readDepth == 0:
		q.fail()
		return verbs.RemoteInvalid
	case !allowed:
		q.endpoint.raise(verbs.Event{Kind: verbs.Fatal, Err: errAccess})
		q.fail()
		return verbs.RemoteAccessError
	case access == verbs.RemoteWrite:
		race.Place(mem, wr.Buf)
		return verbs.Success
	default:
		copy(wr.Buf, race.Snapshot(mem)) // the owner may write to what it has exposed
		return verbs.Success
	}
}

// fail moves the QP to the error state, which gives back every buffer.
func (q *qp) fail() {
	q.failed = true
	for q.lost.Len() > 0 {
		q.endSend(q.lost.Pop(), verbs.Flushed)
	}
	for q.recvs.Len() > 0 {
		q.endRecv(q.recvs.Pop().ID, verbs.Flushed, 0)
	}
}

func (q *qp) endRecv(id uint64, status verbs.Status, size int) {
	q.complete(entry{Completion: verbs.Completion{ID: id, Status: status, Size: size}, recvSlots: 1})
}

func (q *qp) endSend(id uint64, status verbs.Status) {
	slots := q.unsignalled + 1
	q.unsignalled = 0
	q.complete(entry{Completion: verbs.Completion{ID: id, Status: status}, sendSlots: slots})
}

func (q *qp) complete(c entry) {
	e := q.endpoint
	switch {
	case q.overran:
	case q.cq.Len() == e.cqDepth:
		q.overran = true
		e.raise(verbs.Event{Kind: verbs.Fatal, Err: errOverrun})
		q.fail()
	default:
		q.cq.Push(c)
		if q.armed && e.handler != nil && !q.channel.fire() {
			e.provider.notify(notice{endpoint: e})
		}
		q.armed = false
	}
}
