package link

import (
	"net"
	"sync"
	"time"

	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// reapTimeout bounds the wait for flushes, which some devices never deliver.
const reapTimeout = 20 * time.Millisecond

// Remains are the queues and buffers of a stopped link.
type Remains struct {
	ep      verbs.Endpoint
	pool    *pool.Pool
	beacon  *verbs.Region
	buffers []pool.Buffer // some are zero
}

// Stop tells the peer, fails the QP, and only then takes the frames that have arrived. In the
// other order the device could confirm a frame that nobody takes.
//
// It can block in the kernel, so it takes mu, the owner's lock, only for its steps that do not.
// The link must have been lost, and nobody else may Poll or Arm.
func (l *Link) Stop(mu sync.Locker) *Remains {
	l.ep.Disconnect()
	mu.Lock()
	defer mu.Unlock()
	l.Lose(net.ErrClosed)
	deadline := time.Now().Add(reapTimeout)
	for pause := 20 * time.Microsecond; ; {
		if l.Poll() {
			continue
		}
		if l.rx.outstanding+len(l.tx.ops)-len(l.tx.freeOps) <= 0 || time.Now().After(deadline) {
			break
		}
		mu.Unlock()
		time.Sleep(pause)
		pause *= 2
		mu.Lock()
	}

	r := &Remains{ep: l.ep, pool: l.pool, beacon: l.beacon.own, buffers: append(l.tx.spare, l.reserved)}
	// The link's own tables say what it holds, since completions may be lost.
	for _, slot := range l.rx.slots {
		r.buffers = append(r.buffers, slot.large)
	}
	for _, o := range l.tx.ops {
		r.buffers = append(r.buffers, o.large)
	}
	for _, f := range l.kept.frames {
		r.buffers = append(r.buffers, f.large)
	}
	l.setBorrowed(&l.rx.large, 0)
	l.setBorrowed(&l.tx.large, 0)
	l.state, l.rx = stopped, l.rx.copyOut()
	l.tx, l.transfers, l.kept, l.reserved = sender{}, transfers{}, keeper{}, pool.Buffer{}
	return r
}

// Stopped reports whether Stop has returned.
func (l *Link) Stopped() bool { return l.state == stopped }

// Destroy frees the queues and releases the buffers, once all windows are closed. It can block
// in the kernel. If it fails, the device may still write to any memory that was posted, so the
// buffers stay out of the pool.
func (r *Remains) Destroy() error {
	if err := r.ep.Destroy(); err != nil {
		return err
	}
	if r.beacon != nil {
		if err := r.pool.Unpin(r.ep.Device(), r.beacon); err != nil {
			return err
		}
	}
	r.pool.RefundQueues(r.ep.Device())
	for _, b := range r.buffers {
		if b != (pool.Buffer{}) {
			b.Release()
		}
	}
	return nil
}
