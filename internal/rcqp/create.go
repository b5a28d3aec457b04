package rcqp

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

const (
	// SmallSize is the size of the receives that a connection always has.
	SmallSize = 2 << 10
	// LargeSize is that of the borrowed ones. It holds 64 KiB and a header.
	LargeSize = 68 << 10

	// DefaultDepth is the depth of both queues, unless it is configured.
	DefaultDepth = 16
	// maxReadDepth is how many READs may be in flight on a device that allows it.
	maxReadDepth = 4
	smallSends   = 4
)

// Config is what to ask of the device, which may grant less.
type Config struct {
	RecvDepth, SendDepth int
	Pool                 *pool.Pool
}

// depths are the slots of a QP. Each has its own entry in the CQ. READs and
// binds have their own part of the send queue, so frames never wait for a slot
// that they hold.
type depths struct{ recv, send, read int }

func (d depths) total() int { return d.recv + d.send + d.read }

// fit shrinks d to the given queue and CQ sizes, and reports whether it still works.
func (d *depths) fit(recvQueue, sendQueue, cq int) bool {
	d.recv = min(d.recv, recvQueue)
	for d.send+d.read > sendQueue || d.total() > cq {
		switch sendFits := d.send+d.read <= sendQueue; {
		case sendFits && d.recv > max(MinRecvDepth, d.send):
			d.recv--
		case d.send > max(MinSendDepth, d.read):
			d.send--
		case d.read > 1:
			d.read--
		case sendFits && d.recv > MinRecvDepth:
			d.recv--
		case d.read > 0:
			d.read--
		default:
			return false
		}
	}
	return d.recv >= MinRecvDepth
}

// halve shrinks d, and reports false if it was as small as it can be.
func (d *depths) halve() bool {
	before := *d
	*d = depths{max(MinRecvDepth, d.recv/2), max(MinSendDepth, d.send/2), d.read / 2}
	return *d != before
}

// New creates the queues of ep and posts the receives. It owns ep from then on,
// unless it fails; the caller may then still reject, and must destroy ep.
func New(ep verbs.Endpoint, cfg Config) (*QP, error) {
	q := &QP{
		number: lastNumber.Add(1), ep: ep, dev: ep.Device(), limits: ep.Device().Limits(), pool: cfg.Pool,
		outcome: make(chan verbs.Event, 1), destroyed: make(chan struct{}),
	}
	d := depths{cfg.RecvDepth, cfg.SendDepth, min(maxReadDepth, q.limits.MaxReadDepth)}
	size := (d.recv + min(d.send, smallSends)) * SmallSize
	reserved, err := q.pool.Reserve(q.dev, (size+pool.Alignment-1)/pool.Alignment*pool.Alignment)
	if err != nil {
		return nil, err
	}
	inline, err := q.createQueues(&d)
	if err != nil {
		reserved.Release()
		return nil, fmt.Errorf("device %s: %w", q.dev.Name(), err)
	}

	q.Lock()
	defer q.Unlock()
	q.reserved = reserved
	q.initReceiver(reserved.Bytes()[:d.recv*SmallSize])
	q.initSender(d, inline, reserved.Bytes()[d.recv*SmallSize:])
	q.reads.depth = d.read
	// A failure here shows in Broken, because only a teardown can get the buffers back.
	q.post()
	return q, nil
}

// Broken says why a QP that has not been started is of no use. It takes the lock.
func (q *QP) Broken() error {
	q.Lock()
	defer q.Unlock()
	return q.lost
}

// RecvDepth returns the number of receives. It needs no lock.
func (q *QP) RecvDepth() int { return len(q.rx.slots) }

// ReadDepth is the READ depth to offer a peer. It is zero only for a device with
// no READ at all: a QP that was set up with zero stalls at the first one. It
// needs no lock.
func (q *QP) ReadDepth() int { return min(maxReadDepth, q.limits.MaxReadDepth) }

func tooSmall(recvQueue, sendQueue, cq int) error {
	return fmt.Errorf("%w: it grants %d receives, %d sends and %d completions, and a connection needs %d, %d and %d",
		syscall.ENOBUFS, recvQueue, sendQueue, cq, MinRecvDepth, MinSendDepth, MinRecvDepth+MinSendDepth)
}

// createQueues steps down until the device agrees, because it gives the same
// EINVAL for every capacity that it dislikes and reports no inline limit.
func (q *QP) createQueues(d *depths) (inline int, err error) {
	queue, cq := q.limits.MaxQueueDepth, q.limits.MaxCQDepth
	if !d.fit(queue, queue, cq) {
		return 0, tooSmall(queue, queue, cq)
	}
	for {
		if cq, err = q.ep.CreateCQ(d.total()); err == nil {
			break
		}
		if !d.halve() {
			return 0, explainCreation("completion queue", err)
		}
	}
	if !d.fit(queue, queue, cq) {
		return 0, tooSmall(queue, queue, cq)
	}
	for {
		for _, inline := range [...]int{q.limits.InlineSize, 128, 96, 80, 48, 0} {
			if inline > q.limits.InlineSize {
				continue
			}
			var got verbs.Caps
			q.qp, got, err = q.ep.CreateQP(verbs.Caps{SendDepth: d.send + d.read, RecvDepth: d.recv, InlineSize: inline}, q)
			if err != nil {
				continue
			}
			if !d.fit(got.RecvDepth, got.SendDepth, cq) {
				return 0, tooSmall(got.RecvDepth, got.SendDepth, cq)
			}
			return min(inline, got.InlineSize), nil
		}
		if !d.halve() {
			return 0, explainCreation("queue pair", err)
		}
	}
}

func explainCreation(what string, err error) error {
	hint := ""
	if limit, limited := pool.LockLimit(); limited && errors.Is(err, syscall.ENOMEM) {
		hint = fmt.Sprintf("; queues count against RLIMIT_MEMLOCK, which is %d KiB, so raise it with ulimit -l", limit>>10)
	} else if errors.Is(err, syscall.EINVAL) {
		hint = "; the kernel log may say what the driver dislikes"
	}
	return fmt.Errorf("cannot create even the smallest %s: %w%s", what, err, hint)
}
