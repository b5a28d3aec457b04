package faulty

import (
	"errors"
	"fmt"
	"slices"
	"syscall"

	"github.com/sluice-rdma/sluice/internal/fifo"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A qp keeps its own account of both queues. It numbers the work itself, because
// a failed completion does not say which queue it is from.
type qp struct {
	verbs.QP
	endpoint *Endpoint
	caps     verbs.Caps
	limits   verbs.Limits

	lastNumber uint64
	recvs      fifo.Queue[uint64] // the IDs of the posted receives
	sends      []slot
	// withheld holds the completions of sends that the wrapped QP never got.
	withheld fifo.Queue[verbs.Completion]
	failed   bool
	jitter   *jitter // nil without a JitterSeed
}

// recvNumber is the number of every receive, since they complete in order.
const recvNumber = 0

type slot struct {
	number, id uint64
	signal     bool
}

func (q *qp) Post(recvs []verbs.RecvWR, sends []verbs.SendWR) error {
	if err := q.admit(recvs, sends); err != nil {
		p := q.endpoint.provider
		return record(p, &p.violations, err)
	}
	if err := q.endpoint.provider.step("Post"); err != nil {
		return err
	}
	if observe := q.endpoint.provider.profile.OnPost; observe != nil {
		observe(sends)
	}
	if q.failed || q.endpoint.broken.Load() != 0 {
		switch q.endpoint.provider.profile.PostAfterError {
		case Fails:
			return fmt.Errorf("posting to a failed QP: %w", syscall.EINVAL)
		case Vanishes:
			return nil
		}
	}
	recvs = slices.Clone(recvs)
	for i := range recvs {
		q.recvs.Push(recvs[i].ID)
		recvs[i].ID = recvNumber
	}
	var passed []verbs.SendWR
	for _, wr := range sends {
		q.lastNumber++
		q.sends = append(q.sends, slot{q.lastNumber, wr.ID, wr.Signal})
		wr.ID = q.lastNumber
		if wr.Op == verbs.OpSendInline && q.endpoint.provider.profile.IgnoresInline {
			wr.Op = verbs.OpSend
		}
		switch {
		case q.failed || q.endpoint.silent.Load() || q.endpoint.broken.Load() != 0:
			q.withheld.Push(verbs.Completion{ID: wr.ID, Status: verbs.Flushed})
		case wr.Op == verbs.OpRead && (q.endpoint.readsFail.Load() || q.full(wr) && q.endpoint.fullReadsFail.Load()):
			q.failed = true
			q.withheld.Push(verbs.Completion{ID: wr.ID, Status: verbs.RetryExceeded})
		case wr.Op == verbs.OpRead && q.limits.IWARP && q.full(wr) && wr.Region.Access&verbs.RemoteWrite == 0:
			q.failed = true
			q.withheld.Push(verbs.Completion{ID: wr.ID, Status: verbs.LocalAccessError})
		case (wr.Op == verbs.OpRead || wr.Op == verbs.OpWrite) && q.jitter != nil:
			q.jitter.delay(wr, q.endpoint)
		default:
			passed = append(passed, wr)
		}
	}
	return q.QP.Post(recvs, passed)
}

// full reports whether a READ is for its bytes. On Soft-iWARP one of a single byte stands in for an empty one.
func (q *qp) full(wr verbs.SendWR) bool {
	return len(wr.Buf) > 1 || len(wr.Buf) == 1 && (!q.limits.IWARP || !q.limits.KernelDriven)
}

var errDestroyed = errors.New("a QP was used after it was destroyed")

// admit counts unsignalled sends against the CQ too, because a flush completes them.
func (q *qp) admit(recvs []verbs.RecvWR, sends []verbs.SendWR) error {
	nr, ns := q.recvs.Len()+len(recvs), len(q.sends)+len(sends)
	switch {
	case q.endpoint.destroyed.Load():
		return errDestroyed
	case nr > q.caps.RecvDepth:
		return fmt.Errorf("%d receives in a queue of %d: %w", nr, q.caps.RecvDepth, syscall.ENOMEM)
	case ns > q.caps.SendDepth:
		return fmt.Errorf("%d sends in a queue of %d: %w", ns, q.caps.SendDepth, syscall.ENOMEM)
	case nr+ns > q.endpoint.cqDepth:
		return fmt.Errorf("%d receives and %d sends can overrun a CQ of %d: %w", nr, ns, q.endpoint.cqDepth, syscall.EOVERFLOW)
	}
	for _, wr := range sends {
		if size := len(wr.Buf); wr.Op == verbs.OpSendInline && size > q.caps.InlineSize {
			return fmt.Errorf("%d bytes inline, where %d were granted: %w", size, q.caps.InlineSize, syscall.EINVAL)
		} else if size == 0 && wr.Op != verbs.OpInvalidate && wr.Op != verbs.OpRead {
			return fmt.Errorf("an empty message, which some devices drop: %w", syscall.EINVAL)
		}
	}
	return nil
}

func (q *qp) Poll(out []verbs.Completion) (n int, busy bool, err error) {
	e := q.endpoint
	switch status := verbs.Status(e.broken.Load()); {
	case e.destroyed.Load():
		return 0, false, record(e.provider, &e.provider.violations, errDestroyed)
	case e.disconnected.Load():
	case e.silent.Load():
		return 0, false, nil
	case status != verbs.Success:
		return q.pollBroken(out, status)
	}
	if q.jitter != nil {
		n, busy, err = q.jitter.poll(q.QP, out)
	} else {
		n, busy, err = q.QP.Poll(out)
	}
	for ; n < len(out) && q.withheld.Len() > 0; n++ {
		out[n] = q.withheld.Pop()
	}
	kept := out[:0]
	for _, c := range out[:n] {
		c = q.spoil(c)
		if c.Status == verbs.Flushed && e.provider.profile.NoFlush {
			continue
		}
		if c.ID == recvNumber {
			c.ID = q.recvs.Pop()
			kept = append(kept, c)
		} else if id, held := q.endSend(c.ID); held {
			c.ID = id
			kept = append(kept, c)
		}
	}
	return len(kept), busy || n > 0, err
}

func (q *qp) NewWindow() (*verbs.Window, error) {
	if q.limits.Windows == verbs.NoWindows {
		return nil, fmt.Errorf("allocating a window: %w", syscall.EOPNOTSUPP)
	}
	if err := q.endpoint.provider.step("NewWindow"); err != nil {
		return nil, err
	}
	return q.QP.NewWindow()
}

func (q *qp) CloseWindow(w *verbs.Window) error {
	if err := q.endpoint.provider.fails("CloseWindow"); err != nil {
		return err
	}
	return q.QP.CloseWindow(w)
}

func (q *qp) Arm() error {
	if err := q.endpoint.provider.step("Arm"); err != nil {
		return err
	}
	if q.jitter != nil {
		q.jitter.pause()
	}
	return q.QP.Arm()
}

// endSend frees a send's slot, and those of the unsignalled sends before it. It
// finds none for one of those whose flush was overtaken by a later one.
func (q *qp) endSend(number uint64) (id uint64, held bool) {
	q.sends = slices.DeleteFunc(q.sends, func(s slot) bool {
		if s.number == number {
			id, held = s.id, true
		}
		return s.number == number || s.number < number && !s.signal
	})
	return id, held
}
