package rcqp

import (
	"errors"
	"fmt"

	"github.com/sluice-rdma/sluice/internal/fifo"
	"github.com/sluice-rdma/sluice/internal/race"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// readPieceSize and the READ depth cap the bytes in flight, which delay every
// frame behind them.
const readPieceSize = 256 << 10

// reader runs READs and binds, in the send slots that are set aside for them.
type reader struct {
	depth, free int
	queue       fifo.Queue[*transfer] // have pieces that are not posted yet
	active      map[*transfer]struct{}
	exposures   map[*Exposure]struct{}
	// unsafe says that the QP could not be destroyed.
	unsafe bool
}

// underWay reports whether a READ may be in flight in either direction.
func (r *reader) underWay() bool { return len(r.active)+len(r.exposures) > 0 }

type transfer struct {
	wr       verbs.SendWR // what is left to post
	inFlight int
	failed   bool
	waiter   Waiter
}

// ErrStillInUse goes with the error of a call whose memory the device may yet
// touch. That memory must never be used again.
var ErrStillInUse = errors.New("the device did not let go of the memory")

// CanRead reports whether the QP has room for READs and binds.
func (q *QP) CanRead() bool { return q.reads.depth > 0 }

// Read fills dst, which lies in region, from the peer's memory. It waits until
// the device is done with dst, even if it fails.
func (q *QP) Read(dst []byte, region *verbs.Region, addr uint64, key uint32) error {
	err := q.run(verbs.SendWR{Op: verbs.OpRead, Buf: dst, Region: region, RemoteAddr: addr, RemoteKey: key})
	if err == nil {
		race.Received()
		q.counters.BytesPulled += uint64(len(dst))
	}
	return err
}

func (q *QP) run(wr verbs.SendWR) error {
	r := &q.reads
	switch {
	case q.err != nil:
		return q.err
	case r.depth == 0:
		return fmt.Errorf("%w: the device's queues leave no room for READ", errors.ErrUnsupported)
	case len(wr.Buf) == 0:
		return nil
	}
	t := &transfer{wr: wr}
	if r.active == nil {
		r.active = map[*transfer]struct{}{}
	}
	r.active[t] = struct{}{}
	defer delete(r.active, t)
	r.queue.Push(t)
	q.Pump()
	for q.err == nil && (len(t.wr.Buf) > 0 || t.inFlight > 0 || t.failed) {
		q.Wait(&t.waiter)
	}
	if len(t.wr.Buf) == 0 && t.inFlight == 0 && !t.failed {
		return nil
	}
	return q.awaitTeardown()
}

func (q *QP) awaitTeardown() error {
	q.Unlock()
	<-q.destroyed
	q.Lock()
	if q.reads.unsafe {
		return fmt.Errorf("%w (%w)", q.err, ErrStillInUse)
	}
	return q.err
}

// startTransfers takes the transfers in turn, one piece each.
func (q *QP) startTransfers() {
	r := &q.reads
	for r.free > 0 && r.queue.Len() > 0 && !q.tx.muted && q.lost == nil {
		t := r.queue.Pop()
		wr := t.wr
		if wr.Op == verbs.OpRead {
			wr.Buf = wr.Buf[:min(len(wr.Buf), readPieceSize)]
		}
		t.wr.Buf = t.wr.Buf[len(wr.Buf):]
		t.wr.RemoteAddr += uint64(len(wr.Buf))
		if len(t.wr.Buf) > 0 {
			r.queue.Push(t)
		}
		t.inFlight++
		r.free--
		q.signal(&wr, op{transfer: t})
		q.tx.batch = append(q.tx.batch, wr)
	}
}

func (q *QP) transferred(t *transfer, c *verbs.Completion) {
	q.reads.free++
	t.inFlight--
	switch {
	case c.Status == verbs.Success:
		if t.inFlight == 0 && len(t.wr.Buf) == 0 {
			q.Wake(&t.waiter)
		}
	case t.wr.Op == verbs.OpRead:
		t.failed = true
		q.failedCompletion(c, "a READ", verbs.OpRead)
	default:
		t.failed = true
		q.failedCompletion(c, "binding a memory window", verbs.OpBind)
	}
}

func (q *QP) failTransfers() {
	for t := range q.reads.active {
		q.Wake(&t.waiter)
	}
}

// An Exposure lets the peer read one range through a memory window.
type Exposure struct{ window *verbs.Window }

// Key returns what the peer must present.
func (e *Exposure) Key() uint32 { return e.window.Key }

// Expose binds a window to mem, which lies in region.
func (q *QP) Expose(mem []byte, region *verbs.Region) (*Exposure, error) {
	if q.err != nil {
		return nil, q.err
	}
	window, err := q.qp.NewWindow()
	if err != nil {
		return nil, err
	}
	e := &Exposure{window}
	if q.reads.exposures == nil {
		q.reads.exposures = map[*Exposure]struct{}{}
	}
	q.reads.exposures[e] = struct{}{}
	if err := q.run(verbs.SendWR{Op: verbs.OpBind, Buf: mem, Region: region, Window: window}); err != nil {
		return nil, errors.Join(err, q.Revoke(e))
	}
	q.usedLarge(&q.tx.large) // a provider may need memory to serve it
	return e, nil
}

// Unshare frees the memory of an exposure without ending it, on a device with ReadCopies.
func (q *QP) Unshare(e *Exposure) {
	if _, open := q.reads.exposures[e]; open && q.err == nil {
		q.qp.CopyWindow(e.window)
	}
}

// Revoke ends the peer's access. A READ that is in flight then ends the
// connection. It fails only with ErrStillInUse.
func (q *QP) Revoke(e *Exposure) error {
	if q.err == nil {
		err := q.qp.CloseWindow(e.window)
		if err == nil {
			delete(q.reads.exposures, e)
			return nil
		}
		q.Fail(Reset(err))
	}
	if err := q.awaitTeardown(); errors.Is(err, ErrStillInUse) {
		return err
	}
	return nil
}

// closeWindows is part of the teardown. A window that stays can no longer be
// used once its QP is gone.
func (q *QP) closeWindows() {
	for e := range q.reads.exposures {
		_ = q.qp.CloseWindow(e.window)
	}
}
