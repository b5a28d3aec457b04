package shm

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/internal/fifo"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A qp does the work of a device inside Post and Poll.
type qp struct {
	out  producer
	in   consumer
	bell *doorbell
	// wanted is the size of the message that Holds last refused, or zero.
	wanted         int
	will, peerWill []byte

	caps      verbs.Caps
	cqDepth   int
	readDepth int
	failed    bool

	// The send queue. Work is numbered as it is posted, and holds its slot until
	// a completion with its number or a later one is polled.
	issued, retired uint32
	waiting         fifo.Queue[work] // could not start yet
	reads           fifo.Queue[work] // started, and wait for their data
	done            fifo.Queue[completion]
	unpolled        int // signalled work that has not been polled
	// sent counts messages, and peerPosted is the last count seen of the peer's receives.
	sent, peerPosted uint32

	recvs recvQueue
	// released is the last position written to the control block.
	released uint32

	// The peer's READs that have not been answered in full.
	serving fifo.Queue[readRequest]

	// windowsMu guards windows and their fields, because NewWindow and CloseWindow
	// overlap the other methods. It is held while a window's memory is copied.
	windowsMu sync.Mutex
	windows   map[uint32]*window
}

type work struct {
	verbs.SendWR
	number uint32
	// abandoned says that a READ must leave Buf alone.
	abandoned bool
}

type completion struct {
	id     uint64
	number uint32
	status verbs.Status
}

func (q *qp) Post(recvs []verbs.RecvWR, sends []verbs.SendWR) error {
	if len(recvs) > 0 {
		if err := q.postRecvs(recvs); err != nil {
			return err
		}
	}
	head := q.out.head
	for i := range sends {
		if err := q.postSend(&sends[i]); err != nil {
			return err
		}
	}
	if len(recvs) > 0 {
		q.release() // after the sends, which a spinning peer waits for
	}
	if q.out.head != head {
		q.wakePeer()
	}
	// A device overruns only if all of this completes before a poll.
	if q.recvs.waiting()+q.unpolled > q.cqDepth {
		return errors.New("the completion queue can overrun")
	}
	return nil
}

var errFailedQP = fmt.Errorf("posting to a failed queue pair: %w", syscall.EINVAL)

func (q *qp) postRecvs(recvs []verbs.RecvWR) error {
	if q.failed {
		return errFailedQP
	}
	if q.recvs.waiting()+len(recvs) > q.caps.RecvDepth {
		return fmt.Errorf("the receive queue is full: %w", syscall.ENOMEM)
	}
	for i := range recvs {
		q.recvs.post(&recvs[i])
		if recvs[i].Buf != nil {
			q.recvs.buffers.Push(recvs[i])
		}
	}
	q.in.ctl.posted.store(q.recvs.posted)
	return nil
}

// release gives the peer the part of its ring that is neither unread nor lent.
func (q *qp) release() {
	to := q.in.next
	if r := &q.recvs; r.lent != r.filled {
		to = r.at(r.lent).start
	}
	if to == q.released {
		return
	}
	q.released = to
	q.in.ctl.released.store(to)
	if q.in.ctl.starved.take() {
		q.wakePeer()
	}
}

func (q *qp) wakePeer() {
	if q.out.ctl.armed.take() {
		q.bell.ring()
	}
}

func (q *qp) postSend(wr *verbs.SendWR) error {
	size := len(wr.Buf) + len(wr.Tail)
	switch {
	case q.failed:
		return errFailedQP
	case int(q.issued-q.retired) == q.caps.SendDepth:
		return fmt.Errorf("the send queue is full: %w", syscall.ENOMEM)
	case size == 0 && wr.Op != verbs.OpInvalidate, wr.Op == verbs.OpSendInline && size > q.caps.InlineSize,
		wr.Op == verbs.OpSend && size > maxMessageSize, wr.Op == verbs.OpRead && q.readDepth == 0:
		return fmt.Errorf("posting work of %d bytes: %w", size, syscall.EINVAL)
	}
	q.issued++
	if wr.Signal {
		q.unpolled++
	}
	// An invalidation must not wait for room in the ring, which only the peer's process makes.
	behind := q.waiting.Len() > 0 && wr.Op != verbs.OpInvalidate
	if behind || !q.start(wr, q.issued, false) {
		w := work{SendWR: *wr, number: q.issued}
		if w.Op == verbs.OpSendInline {
			w.Buf, w.Tail = append(append(make([]byte, 0, size), w.Buf...), w.Tail...), nil
		}
		q.waiting.Push(w)
	}
	return nil
}

// start executes one work request, unless it has to wait.
func (q *qp) start(wr *verbs.SendWR, number uint32, abandoned bool) bool {
	status := verbs.Success
	switch {
	case q.failed:
		status = verbs.Flushed
	case wr.Op == verbs.OpBind:
		status = q.bind(wr)
	case wr.Op == verbs.OpInvalidate:
		status = q.invalidate(wr.Window.Key)
	case wr.Op == verbs.OpSend && !permits(wr.Region, wr.Buf, 0),
		wr.Op == verbs.OpRead && !abandoned && !permits(wr.Region, wr.Buf, verbs.LocalWrite):
		status = verbs.LocalProtection
	case wr.Op == verbs.OpRead:
		return q.startRead(work{*wr, number, abandoned})
	case !q.peerReady():
		status = verbs.RNRRetryExceeded
	case !q.put(recordSend, wr.Buf, wr.Tail):
		return false
	default:
		q.sent++
	}
	q.complete(wr, number, status)
	return true
}

func (q *qp) peerReady() bool {
	if int32(q.peerPosted-q.sent) <= 0 {
		q.peerPosted = q.out.ctl.posted.load()
	}
	return int32(q.peerPosted-q.sent) > 0
}

// put adds a record, if there is room.
func (q *qp) put(kind recordKind, a, b []byte) bool {
	return q.out.put(kind, a, b) || q.askForRoom(len(a)+len(b)) && q.out.put(kind, a, b)
}

// askForRoom has the peer say when it frees some of the ring, and looks once more.
func (q *qp) askForRoom(size int) bool {
	if q.out.ctl.starved.load() == 0 {
		q.out.ctl.starved.store(1)
	}
	return q.out.holds(size)
}

func (q *qp) Holds(size int) bool {
	q.wanted = 0
	if q.waiting.Len() > 0 || !q.out.holds(size) && !q.askForRoom(size) {
		q.wanted = size
	}
	return q.wanted == 0
}

func (q *qp) Wills() (own, peer []byte) { return q.will, q.peerWill }

func (q *qp) complete(wr *verbs.SendWR, number uint32, status verbs.Status) {
	if status != verbs.Success {
		q.failed = true
	} else if !wr.Signal {
		return
	}
	q.done.Push(completion{wr.ID, number, status})
}

// idle is a spinner's whole poll, and so adds to every message's latency.
func (q *qp) idle() bool {
	return !q.failed && q.wanted+q.waiting.Len()+q.serving.Len()+q.done.Len()+q.reads.Len() == 0 && q.in.empty()
}

func (q *qp) Poll(out []verbs.Completion) (n int, busy bool, err error) {
	if q.idle() {
		return 0, false, nil
	}
	if !q.failed {
		next := q.in.next
		n, err = q.receive(out)
		busy = q.in.next != next
	}
	if q.waiting.Len()+q.serving.Len() > 0 && err == nil {
		head := q.out.head
		q.startWaiting()
		err = q.serve()
		if q.out.head != head {
			busy = true
			q.wakePeer()
		}
	}
	if q.wanted > 0 && q.Holds(q.wanted) {
		busy = true
	}
	if err != nil {
		q.failed = true
	}
	if q.failed {
		n += q.flush(out[n:])
	}
	for ; n < len(out) && q.done.Len() > 0; n++ {
		c := q.done.Pop()
		out[n] = verbs.Completion{ID: c.id, Status: c.status}
		q.unpolled--
		if int32(c.number-q.retired) > 0 {
			q.retired = c.number
		}
	}
	return n, busy || n > 0, err
}

func (q *qp) startWaiting() {
	for q.waiting.Len() > 0 {
		w := q.waiting.At(0)
		if !q.start(&w.SendWR, w.number, w.abandoned) {
			return
		}
		q.waiting.Pop()
	}
}

// receive takes at most len(out) records, so that a peer cannot keep it busy.
func (q *qp) receive(out []verbs.Completion) (n int, err error) {
	for range out {
		kind, body, start, err := q.in.get()
		switch kind {
		case recordNone:
			if q.reads.Len() > 0 && err == nil {
				q.checkRefused()
			}
			return n, err
		case recordSend:
			if q.recvs.waiting() == 0 {
				return n, errors.New("the peer sent a message with no receive posted")
			}
			q.recvs.fill(&out[n], body, start)
			q.failed = out[n].Status != verbs.Success
			n++
		case recordRead:
			err = q.takeRequest(body)
			q.release()
		default:
			err = q.takeData(body)
			q.release()
		}
		if err != nil || q.failed || q.reads.Len() == 0 && q.in.empty() {
			return n, err
		}
	}
	return n, nil
}

// flush completes what a failed QP still holds. Receives come only after the
// send that failed, whose status is the one that says why.
func (q *qp) flush(out []verbs.Completion) (n int) {
	for _, queue := range [...]*fifo.Queue[work]{&q.reads, &q.waiting} {
		for queue.Len() > 0 {
			w := queue.Pop()
			q.complete(&w.SendWR, w.number, verbs.Flushed)
		}
	}
	for ; q.done.Len() == 0 && n < len(out) && q.recvs.waiting() > 0; n++ {
		q.recvs.flush(&out[n], q.in.next)
	}
	return n
}

func (q *qp) Arm() error {
	q.bell.expect()
	q.in.ctl.armed.store(1)
	return nil
}

func (q *qp) Channel() verbs.Channel { return q.bell }

// rung reports whether the peer has answered the last Arm. It may be called at any time.
func (q *qp) rung() bool { return q.in.ctl.armed.load() == 0 }

func (q *qp) Heartbeat() uint32 {
	q.out.ctl.beats.store(q.out.ctl.beats.load() + 1)
	return q.in.ctl.beats.load()
}

func (q *qp) NeedsTrim() bool { return q.out.needsTrim() }

func (q *qp) Trim(busy bool) {
	if busy {
		q.out.tighten()
		return
	}
	q.out.trim(restingExtent)
	if willSize%os.Getpagesize() == 0 && wordAt(q.will, 0).load() == 0 {
		_ = unix.Madvise(q.will, unix.MADV_REMOVE)
	}
}
