package faulty

import (
	"errors"
	"slices"
	"syscall"
	"testing"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A lenientQP takes any work, and completes the signalled sends.
type lenientQP struct {
	verbs.QP
	done []verbs.Completion
}

func (q *lenientQP) Post(_ []verbs.RecvWR, sends []verbs.SendWR) error {
	for _, wr := range sends {
		if wr.Signal {
			q.done = append(q.done, verbs.Completion{ID: wr.ID})
		}
	}
	return nil
}

func (q *lenientQP) Poll(out []verbs.Completion) (int, bool, error) {
	n := copy(out, q.done)
	q.done = q.done[n:]
	return n, n > 0, nil
}

func newQP() *qp {
	e := &Endpoint{provider: Wrap(nil, Profile{}), cqDepth: 4}
	return &qp{QP: new(lenientQP), endpoint: e, caps: verbs.Caps{SendDepth: 3, RecvDepth: 3, InlineSize: 1}}
}

func post(t *testing.T, q *qp, sends ...verbs.SendWR) {
	t.Helper()
	for i := range sends {
		sends[i].Buf = []byte{0}
	}
	if err := q.Post(nil, sends); err != nil {
		t.Fatal(err)
	}
}

func expect(t *testing.T, q *qp, want ...verbs.Completion) {
	t.Helper()
	out := make([]verbs.Completion, 4)
	n, _, err := q.Poll(out)
	if err != nil || !slices.EqualFunc(out[:n], want, func(a, b verbs.Completion) bool { return a.ID == b.ID && a.Status == b.Status }) {
		t.Fatalf("got %+v, %v; want %+v", out[:n], err, want)
	}
}

func TestViolationsAreRecorded(t *testing.T) {
	for name, tc := range map[string]struct {
		recvs int
		sends []verbs.SendWR
		want  error
	}{
		"receive queue": {4, nil, syscall.ENOMEM},
		"send queue":    {0, make([]verbs.SendWR, 4), syscall.ENOMEM},
		"CQ":            {3, make([]verbs.SendWR, 2), syscall.EOVERFLOW},
		"inline":        {0, []verbs.SendWR{{Op: verbs.OpSendInline, Buf: []byte{1, 2}}}, syscall.EINVAL},
	} {
		q := newQP()
		err := q.Post(make([]verbs.RecvWR, tc.recvs), tc.sends)
		if recorded := q.endpoint.provider.Violations(); !errors.Is(err, tc.want) || !errors.Is(recorded, tc.want) {
			t.Errorf("%s: got %v and recorded %v, want %v", name, err, recorded, tc.want)
		}
	}
}

func TestFailedReadFlushesWhatFollows(t *testing.T) {
	q := newQP()
	q.endpoint.FailReads()
	post(t, q, verbs.SendWR{ID: 7, Signal: true}, verbs.SendWR{ID: 8, Op: verbs.OpRead}, verbs.SendWR{ID: 9})
	expect(t, q, verbs.Completion{ID: 7}, verbs.Completion{ID: 8, Status: verbs.RetryExceeded}, verbs.Completion{ID: 9, Status: verbs.Flushed})
}

func TestSilentSendsEndOnlyInAFlush(t *testing.T) {
	q := newQP()
	q.endpoint.Silence()
	post(t, q, verbs.SendWR{ID: 7, Signal: true})
	expect(t, q)
	q.endpoint.disconnected.Store(true)
	expect(t, q, verbs.Completion{ID: 7, Status: verbs.Flushed})
}
