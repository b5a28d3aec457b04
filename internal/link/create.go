package link

import (
	"cmp"
	"errors"
	"fmt"
	"syscall"

	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

const (
	// SmallSize is the size of the receives that a connection always has. It holds 4 KiB, and the
	// headers of a frame and a call.
	SmallSize = 4<<10 + 128
	// LargeSize is that of the borrowed ones. It holds 64 KiB and a header.
	LargeSize = 68 << 10

	// DefaultDepth is the depth of both queues, unless it is configured. A budget below ampleBudget
	// halves it, so that the usual 8 MiB of locked memory hold 100 connections.
	DefaultDepth = 16
	ampleBudget  = 32 << 20
	// windowSlots are for binds and invalidations, which should not wait for READs.
	windowSlots = 4
)

// readDepth returns how many READs and WRITEs may be in flight.
func readDepth(limits verbs.Limits) int { return min(16, limits.MaxReadDepth) }

// transferBytes returns their size. A card gets 4 MiB, which covers a round trip of 84 µs at
// 400 Gb/s. Where a CPU moves the bytes, more only delays the frames.
func transferBytes(limits verbs.Limits) int {
	if limits.Card() {
		return 4 << 20
	}
	return 1 << 20
}

// Config is what to ask of the device, which may grant less. A depth of zero is the default.
type Config struct {
	RecvDepth, SendDepth int
	Pool                 *pool.Pool
}

// depths are the slots of a QP. Each has its own entry in the CQ. READs and
// windows have their own part of the send queue, so frames never wait for a slot
// that they hold.
type depths struct{ recv, send, read int }

func (d depths) total() int { return d.recv + d.send + d.read }

func defaultDepth(budget int64) int {
	if budget < ampleBudget {
		return DefaultDepth / 2
	}
	return DefaultDepth
}

// reserve returns the size of a link's own memory: its receives, a few buffers for sending, and
// the source of its inline sends.
func (d depths) reserve() int {
	size := (d.recv+min(max(d.send/4, 1), 4))*SmallSize + d.staging()
	return (size + pool.Alignment - 1) / pool.Alignment * pool.Alignment
}

func (d depths) staging() int { return beaconSize + d.send*placeSize + 2*HeaderSize }

// Bytes returns how much of a budget a link with the default depths takes.
func Bytes(limits verbs.Limits, budget int64) int64 {
	return int64(depths{recv: defaultDepth(budget), send: defaultDepth(budget)}.reserve() + limits.QueueBytes)
}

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

// New creates the queues of ep, whose events go to h, and posts the receives. It can
// block in the driver. The link owns ep, unless New fails; the caller may then still
// reject, and must destroy ep.
func New(ep verbs.Endpoint, h verbs.Handler, cfg Config) (*Link, error) {
	l := &Link{ep: ep, dev: ep.Device(), limits: ep.Device().Limits(), pool: cfg.Pool}
	depth := defaultDepth(l.pool.Limit(l.dev))
	d := depths{cmp.Or(cfg.RecvDepth, depth), cmp.Or(cfg.SendDepth, depth), readDepth(l.limits)}
	if l.limits.Invalidates && d.read > 0 {
		d.read += windowSlots
	}
	stagingSize := d.staging()
	reserved, err := l.pool.Reserve(l.dev, d.reserve())
	if err != nil {
		return nil, err
	}
	if err := l.pool.ChargeQueues(l.dev); err != nil {
		reserved.Release()
		return nil, err
	}
	inline, err := l.createQueues(&d, h)
	if err != nil {
		reserved.Release()
		l.pool.RefundQueues(l.dev)
		return nil, fmt.Errorf("device %s: %w", l.dev.Name(), err)
	}
	l.reserved, l.region, l.transfers.free = reserved, reserved.Region(), d.read
	mem := reserved.Bytes()
	l.initReceiver(mem[:d.recv*SmallSize])
	l.initSender(d, inline, mem[d.recv*SmallSize:len(mem)-stagingSize], mem[len(mem)-stagingSize+beaconSize:])
	l.initBeacon(mem[len(mem)-stagingSize:][:beaconSize])
	// A failure here shows in Err, because only a teardown can get the buffers back.
	l.post(nil)
	return l, nil
}

func tooSmall(recvQueue, sendQueue, cq int) error {
	return fmt.Errorf("%w: it grants %d receives, %d sends and %d completions, and a connection needs %d, %d and %d",
		syscall.ENOBUFS, recvQueue, sendQueue, cq, MinRecvDepth, MinSendDepth, MinRecvDepth+MinSendDepth)
}

// createQueues steps down until the device agrees, because it gives the same
// EINVAL for every capacity that it dislikes and reports no inline limit.
func (l *Link) createQueues(d *depths, h verbs.Handler) (inline int, err error) {
	queue, cq := l.limits.MaxQueueDepth, l.limits.MaxCQDepth
	if !d.fit(queue, queue, cq) {
		return 0, tooSmall(queue, queue, cq)
	}
	for {
		cq, err = l.ep.CreateCQ(d.total())
		if err == nil {
			break
		}
		if !d.halve() {
			return 0, l.explainCreation("completion queue", err)
		}
	}
	if !d.fit(queue, queue, cq) {
		return 0, tooSmall(queue, queue, cq)
	}
	for {
		for _, inline := range [...]int{l.limits.InlineSize, 128, 96, 80, 48, 0} {
			if inline > l.limits.InlineSize {
				continue
			}
			var got verbs.Caps
			l.qp, got, err = l.ep.CreateQP(verbs.Caps{SendDepth: d.send + d.read, RecvDepth: d.recv, InlineSize: inline}, h)
			if err != nil {
				continue
			}
			if !d.fit(got.RecvDepth, got.SendDepth, cq) {
				return 0, tooSmall(got.RecvDepth, got.SendDepth, cq)
			}
			return min(inline, got.InlineSize, placeSize), nil
		}
		if !d.halve() {
			return 0, l.explainCreation("queue pair", err)
		}
	}
}

func (l *Link) explainCreation(what string, err error) error {
	hint := ""
	if limit, limited := pool.LockLimit(); limited && l.limits.Pins && errors.Is(err, syscall.ENOMEM) {
		hint = fmt.Sprintf("; queues count against RLIMIT_MEMLOCK, which is %d KiB, so raise it with ulimit -l", limit>>10)
	} else if errors.Is(err, syscall.EINVAL) {
		hint = "; the kernel log may say what the driver dislikes"
	}
	return fmt.Errorf("cannot create even the smallest %s: %w%s", what, err, hint)
}
