package link

import (
	"time"

	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// reapTimeout bounds the wait for flushes, which some devices never deliver.
const reapTimeout = 20 * time.Millisecond

// Remains are the queues and buffers of a stopped link. Freeing them can block in
// the kernel, so one goroutine does it with no lock held: Disconnect, close any
// windows, Destroy.
type Remains struct {
	ep      verbs.Endpoint
	qp      verbs.QP
	pool    *pool.Pool
	buffers []pool.Buffer // some are zero
	// outstanding counts the work that is still to complete.
	outstanding int
}

// Disconnect tells the peer, fails the QP and polls what that flushes.
func (r *Remains) Disconnect() {
	r.ep.Disconnect()
	var completions [16]verbs.Completion
	deadline, pause := time.Now().Add(reapTimeout), 20*time.Microsecond
	for r.outstanding > 0 && time.Now().Before(deadline) {
		n, _, err := r.qp.Poll(completions[:])
		if err != nil {
			return
		}
		for _, c := range completions[:n] {
			if c.ID != unsignalledID {
				r.outstanding--
			}
		}
		if n == 0 {
			time.Sleep(pause)
			pause *= 2
		}
	}
}

// Destroy frees the queues and releases the buffers. If it fails, the device may
// still write to any memory that was posted, so the buffers stay out of the pool.
func (r *Remains) Destroy() error {
	if err := r.ep.Destroy(); err != nil {
		return err
	}
	r.pool.RefundQueues(r.ep.Device())
	for _, b := range r.buffers {
		if b != (pool.Buffer{}) {
			b.Release()
		}
	}
	return nil
}
