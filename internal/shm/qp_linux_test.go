package shm

import (
	"bytes"
	"errors"
	"strings"
	"syscall"
	"testing"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

var roomy = verbs.Caps{SendDepth: 64, RecvDepth: 64, InlineSize: maxMessageSize}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got %v, want %v", err, want)
	}
}

// heapPair returns two connected QPs that need no socket while neither is armed.
func heapPair(caps verbs.Caps) (a, b *qp) {
	segment, cqDepth := make([]byte, segmentSize), caps.SendDepth+caps.RecvDepth
	a, b = newQP(segment, 0, caps, cqDepth, -1), newQP(segment, 1, caps, cqDepth, -1)
	a.readDepth, b.readDepth = 2, 2
	return a, b
}

func register(t *testing.T, mem []byte, access verbs.Access) *verbs.Region {
	t.Helper()
	r, err := device{}.Register(mem, access)
	must(t, err)
	t.Cleanup(func() { _ = device{}.Deregister(r) }) // the test may have done it
	return r
}

func recvs(t *testing.T, count, size int) []verbs.RecvWR {
	r := register(t, make([]byte, size), verbs.LocalWrite)
	wrs := make([]verbs.RecvWR, count)
	for i := range wrs {
		wrs[i] = verbs.RecvWR{ID: uint64(i), Buf: r.Mem, Region: r}
	}
	return wrs
}

func postRecvs(t *testing.T, q *qp, count, size int) {
	t.Helper()
	must(t, q.Post(recvs(t, count, size), nil))
}

func send(q *qp, msg []byte, signal bool) error {
	return q.Post(nil, []verbs.SendWR{{Op: verbs.OpSendInline, Buf: msg, Signal: signal}})
}

func poll(t *testing.T, q *qp) []verbs.Completion {
	t.Helper()
	out := make([]verbs.Completion, 128)
	n, _, err := q.Poll(out)
	must(t, err)
	return out[:n]
}

func wantStatus(t *testing.T, q *qp, want verbs.Status) {
	t.Helper()
	if got := poll(t, q); len(got) == 0 || got[0].Status != want {
		t.Fatalf("got %+v, want %v", got, want)
	}
}

func TestReceiveQueueIsBounded(t *testing.T) {
	a, _ := heapPair(verbs.Caps{SendDepth: 1, RecvDepth: 3})
	postRecvs(t, a, 3, 8)
	wantError(t, a.Post(recvs(t, 1, 8), nil), syscall.ENOMEM)
}

func TestSendSlotsAreFreedOnlyByPolling(t *testing.T) {
	a, b := heapPair(verbs.Caps{SendDepth: 2, RecvDepth: 8, InlineSize: 8})
	msg := []byte("x")
	postRecvs(t, b, 8, 8)
	must(t, send(a, msg, false))
	must(t, send(a, msg, true))
	if got := poll(t, b); len(got) != 2 {
		t.Fatalf("the peer got %+v", got)
	}
	wantError(t, send(a, msg, true), syscall.ENOMEM)
	wantStatus(t, a, verbs.Success)

	must(t, send(a, msg, false))
	must(t, send(a, msg, false))
	poll(t, b)
	poll(t, a)
	wantError(t, send(a, msg, true), syscall.ENOMEM) // nothing was signalled
}

func TestInvalidPosts(t *testing.T) {
	r := register(t, make([]byte, maxMessageSize+1), verbs.LocalWrite)
	for name, wr := range map[string]verbs.SendWR{
		"empty":           {Op: verbs.OpSend, Region: r},
		"too much inline": {Op: verbs.OpSendInline, Buf: r.Mem[:5], Tail: r.Mem[:4]},
		"too large":       {Op: verbs.OpSend, Buf: r.Mem, Region: r},
		"no READ depth":   {Op: verbs.OpRead, Buf: r.Mem, Region: r},
	} {
		a, _ := heapPair(verbs.Caps{SendDepth: 1, RecvDepth: 1, InlineSize: 8})
		a.readDepth = 0
		if err := a.Post(nil, []verbs.SendWR{wr}); !errors.Is(err, syscall.EINVAL) {
			t.Errorf("%s: got %v, want EINVAL", name, err)
		}
	}
}

func TestLocalKeysAndBounds(t *testing.T) {
	mem := make([]byte, 64)
	dead := register(t, mem, verbs.LocalWrite)
	must(t, device{}.Deregister(dead))
	wantError(t, device{}.Deregister(dead), syscall.EINVAL)
	for name, tc := range map[string]struct {
		region  *verbs.Region
		canSend bool
	}{
		"no region":      {},
		"another device": {region: &verbs.Region{Mem: mem, Access: verbs.LocalWrite}},
		"deregistered":   {region: dead},
		"starts later":   {region: register(t, mem[1:], verbs.LocalWrite)},
		"ends sooner":    {region: register(t, mem[:63], verbs.LocalWrite)},
		"read-only":      {region: register(t, mem, 0), canSend: true},
	} {
		t.Run(name, func(t *testing.T) {
			for _, op := range []verbs.Op{verbs.OpSend, verbs.OpRead} {
				a, b := heapPair(roomy)
				postRecvs(t, b, 1, 64)
				must(t, a.Post(nil, []verbs.SendWR{{Op: op, Signal: true, Buf: mem, Region: tc.region}}))
				if op == verbs.OpSend && tc.canSend {
					wantStatus(t, a, verbs.Success)
					continue
				}
				wantStatus(t, a, verbs.LocalProtection)
				wantError(t, send(a, mem, true), syscall.EINVAL)
			}
			a, b := heapPair(roomy)
			must(t, b.Post([]verbs.RecvWR{{Buf: mem, Region: tc.region}}, nil))
			must(t, send(a, mem, false))
			wantStatus(t, b, verbs.LocalProtection)
		})
	}
}

func TestBindRules(t *testing.T) {
	mem := make([]byte, 64)
	bind := func(q *qp, w *verbs.Window, r *verbs.Region, want verbs.Status) {
		t.Helper()
		must(t, q.Post(nil, []verbs.SendWR{{Op: verbs.OpBind, Signal: true, Buf: mem, Region: r, Window: w}}))
		wantStatus(t, q, want)
	}
	bindable := register(t, mem, verbs.WindowBind)
	a, b := heapPair(roomy)
	w, err := a.NewWindow()
	must(t, err)
	bind(b, w, bindable, verbs.BindError)
	bind(a, w, bindable, verbs.Success)
	bind(a, w, bindable, verbs.BindError)
	must(t, a.CloseWindow(w))
	wantError(t, a.CloseWindow(w), syscall.EINVAL)

	a, _ = heapPair(roomy)
	w, err = a.NewWindow()
	must(t, err)
	bind(a, w, register(t, mem, verbs.LocalWrite), verbs.BindError)
}

func TestFullRingHoldsSendsBack(t *testing.T) {
	const count = 2 * ringSize / maxMessageSize
	a, b := heapPair(roomy)
	postRecvs(t, b, count, maxMessageSize)
	msg := make([]byte, maxMessageSize)
	for i := range count {
		msg[0], msg[len(msg)-1] = byte(i), byte(i)
		must(t, send(a, msg, true))
	}
	completed := len(poll(t, a))
	if completed == 0 || completed >= count/2 {
		t.Fatalf("%d of %d sends completed, in a ring that holds fewer than half", completed, count)
	}
	for received := 0; received < count; {
		views := poll(t, b)
		// Views are lent until receives are posted, so the ring is still full.
		if len(views) == 0 || len(poll(t, a)) > 0 {
			t.Fatalf("after %d messages, %d more came", received, len(views))
		}
		for _, c := range views {
			if c.Size != len(msg) || c.View[0] != byte(received) || c.View[c.Size-1] != byte(received) {
				t.Fatalf("message %d is wrong", received)
			}
			received++
		}
		postRecvs(t, b, len(views), maxMessageSize)
		completed += len(poll(t, a))
	}
	if completed != count {
		t.Errorf("%d of %d sends completed", completed, count)
	}
}

// A caller that sleeps after a Poll that is not busy relies on this.
func TestLongReadIsServedInBusyPolls(t *testing.T) {
	a, b := heapPair(roomy)
	source := register(t, bytes.Repeat([]byte("0123456"), ringSize/2), verbs.RemoteRead)
	target := register(t, make([]byte, len(source.Mem)), verbs.LocalWrite)
	must(t, a.Post(nil, []verbs.SendWR{{
		Op: verbs.OpRead, Signal: true, Buf: target.Mem, Region: target, RemoteKey: source.RKey, RemoteAddr: verbs.Address(source.Mem),
	}}))
	drain := func(q *qp) (completions, polls int) {
		for ; ; polls++ {
			n, busy, err := q.Poll(make([]verbs.Completion, 4))
			must(t, err)
			if completions += n; !busy {
				return completions, polls
			}
		}
	}
	for done := 0; done == 0; {
		if _, polls := drain(b); polls == 0 {
			t.Fatal("the READ stalled")
		}
		done, _ = drain(a)
	}
	if !bytes.Equal(target.Mem, source.Mem) {
		t.Error("the READ got wrong data")
	}
}

func TestPeerThatBreaksTheRules(t *testing.T) {
	header := func(kind recordKind, size uint32) func(*producer) {
		return func(p *producer) { wordAt(p.mem, 0).store(uint32(kind)<<kindShift | size) }
	}
	records := func(count int, kind recordKind, size int) func(*producer) {
		return func(p *producer) {
			for range count {
				p.put(kind, make([]byte, size), nil)
			}
		}
	}
	for name, tc := range map[string]struct {
		write func(*producer)
		want  string
	}{
		"unknown kind":       {header(9, 1), "corrupted"},
		"size without kind":  {header(recordNone, 1), "corrupted"},
		"huge message":       {header(recordSend, maxMessageSize+1), "corrupted"},
		"wrap at the start":  {header(recordWrap, 0), "corrupted"},
		"short READ request": {records(1, recordRead, 8), "corrupted"},
		"unrequested data":   {records(1, recordData, 8), "corrupted"},
		"no receive":         {records(1, recordSend, 8), "no receive posted"},
		"too many READs":     {records(3, recordRead, readRequestSize), "more READs"},
		"unknown key":        {records(1, recordRead, readRequestSize), "not exposed"},
	} {
		a, b := heapPair(roomy)
		tc.write(&a.out)
		if _, _, err := b.Poll(make([]verbs.Completion, 8)); err == nil || !strings.Contains(err.Error(), tc.want) {
			t.Errorf("%s: got %v, want %q", name, err, tc.want)
		}
	}
}
