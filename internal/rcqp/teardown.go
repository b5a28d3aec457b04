package rcqp

import (
	"time"

	"github.com/sluice-rdma/sluice/internal/pool"
)

// A connection ends in one way only:
//
//	working --(event, failed completion)--> lost --(CQ polled dry)--+
//	   |                                                            v
//	   +--(Fail: close, protocol error, silence)----------------> failed
//	                                                                |
//	destroyed <--(disconnect, reap, destroy, reclaim buffers)-------+
//
// From "failed" on, only the teardown goroutine touches the provider.

// reapTimeout bounds the wait for flushes, which some devices never deliver.
const reapTimeout = 20 * time.Millisecond

// Fail ends the connection with err, unless it has ended already.
func (q *QP) Fail(err error) {
	if q.err != nil {
		return
	}
	q.err = err
	q.lose(err)
	if q.user != nil {
		q.user.Spill(true)
		q.user.Failed(err)
	}
	q.failTransfers()
	clear(q.tx.batch)
	q.tx.batch = nil
	// It may block in the kernel, and the caller may be the event goroutine.
	go q.teardown()
}

// Destroyed is closed once a failed QP has given everything back. It needs no lock.
func (q *QP) Destroyed() <-chan struct{} { return q.destroyed }

func (q *QP) teardown() {
	// The goroutine that failed the QP may still be in a loop over its state.
	q.Lock()
	pending := q.rx.outstanding + len(q.tx.ops) - len(q.tx.freeOps)
	q.Unlock()

	q.ep.Disconnect()
	q.reap(pending)
	q.closeWindows()
	err := q.ep.Destroy()

	q.Lock()
	defer q.Unlock()
	defer close(q.destroyed)
	q.reads.unsafe = err != nil
	for _, b := range [...]*borrowing{&q.rx.large, &q.tx.large} {
		for b.count > 0 {
			q.disown(b)
		}
	}
	if err != nil { // the device may still write to the buffers, so nobody else gets them
		return
	}
	// The QP's own tables say what it holds, since completions may have been lost.
	buffers := append([]pool.Buffer{q.reserved}, q.tx.spare...)
	for i := range q.rx.slots {
		buffers = append(buffers, q.rx.slots[i].large)
	}
	for _, o := range q.tx.ops {
		buffers = append(buffers, o.large)
	}
	for _, b := range buffers {
		if b != (pool.Buffer{}) {
			b.Release()
		}
	}
	q.tx.spare, q.tx.ops, q.qp = nil, nil, nil
}

func (q *QP) reap(pending int) {
	deadline := time.Now().Add(reapTimeout)
	for pause := 20 * time.Microsecond; pending > 0 && time.Now().Before(deadline); {
		n, _, err := q.qp.Poll(q.completions[:])
		if err != nil {
			return
		}
		for _, c := range q.completions[:n] {
			if c.ID != unsignalledID {
				pending--
			}
		}
		if n == 0 {
			time.Sleep(pause)
			pause *= 2
		}
	}
}
