package rpc

import (
	"context"
	"sync"
	"testing"
	"time"

	"go.uber.org/atomic"
)

// These tests cover the mechanisms that only add speed, so that no other test would
// miss them. Each drives the state that triggers its mechanism, and not the clock.

func TestCallsAreBatchedWhileCallersWake(t *testing.T) {
	c, p := fabric.rawAccept(t, ClientConfig{}, rawPreface(0).opening())
	s, ctx := c.current.Load(), patient(t)
	// This stands for a caller that has its reply and has not run yet.
	s.woken.Add(1)
	callerRuns := sync.OnceFunc(s.woken.Done)
	defer callerRuns()

	// Two replies in one read start a batch. The third call stays open, so that the
	// read loop keeps the reader role.
	var calls []<-chan error
	var ids []uint64
	for range 3 {
		calls = append(calls, startCall(ctx, c, "m", nil))
		ids = append(ids, p.expect(kindCall).id)
	}
	p.write(append(rawMessage(kindReply, 0, ids[0], message{}), rawMessage(kindReply, 0, ids[1], message{})...))
	until(t, "the read loop starts a batch", s.batching.Load)

	const batch = 4
	callSize := int64(len(rawMessage(kindCall, 0, 0, message{name: []byte("m")})))
	queueBatch := func() {
		for range batch {
			calls = append(calls, startCall(ctx, c, "m", nil))
		}
		until(t, "the calls are held in the queue", func() bool { return s.out.queued.Load() == batch*callSize })
	}
	answer := func(n int) {
		for range n {
			p.write(rawMessage(kindReply, 0, p.expect(kindCall).id, message{}))
		}
	}

	// A batch that passes batchSize goes at once.
	queueBatch()
	calls = append(calls, start(func() error {
		_, err := c.Call(ctx, "m", make([]byte, batchSize))
		return err
	}))
	answer(batch + 1)

	// A smaller one goes when the woken callers have run.
	queueBatch()
	callerRuns()
	answer(batch)

	p.write(rawMessage(kindReply, 0, ids[2], message{}))
	for _, call := range calls {
		must(t, await(t, call))
	}
}

func TestCallersReadTheirOwnReplies(t *testing.T) {
	l := fabric.listener(t, fabric.anyPort)
	c := newClient(nil)
	s := newClientSession(fabric.connect(t, l.Addr().String()), c)
	c.sessions[s] = struct{}{}
	c.current.Store(s)
	defer c.Close()
	// The connection is always hot. Only the read loop asks, once for each read
	// that gave it frames.
	var loopReads atomic.Int32
	s.hot = func() bool {
		loopReads.Inc()
		return true
	}
	s.watching = true // so no Tick comes but the test's own
	loop := start(func() error {
		s.start()
		return nil
	})
	accepted, err := l.Accept()
	must(t, err)
	p := rawHandshake(t, accepted, rawPreface(0).opening())

	// After a reply on a hot connection, the read loop releases the role and ends.
	first := startCall(patient(t), c, "m", nil)
	id := p.expect(kindCall).id
	p.write(rawMessage(kindReply, 0, id, message{}))
	must(t, await(t, first))
	must(t, await(t, loop))

	// Each reply is there before its call, so it comes within any spin.
	for range 3 {
		id++
		p.write(rawMessage(kindReply, 0, id, message{}))
		must(t, s.stream.AwaitInput())
		must(t, roundTrip(patient(t), c, "m", nil))
		p.expect(kindCall)
	}
	if n := loopReads.Load(); n != 1 {
		t.Fatalf("the read loop read %d replies, want only the first", n)
	}

	// Once calls stop, the read loop comes back, and sees what the server sends.
	s.onTick()
	p.send(kindGoAway, 0, 0)
	until(t, "the session is retired", func() bool { return !s.usable.Load() })
}

func TestQuickHandlersRunOnTheReadLoop(t *testing.T) {
	onCarriers(t, func(t *testing.T, on carrier) {
		s := on.serve(t, nil)
		c := s.client(t, nil)
		session := s.session(t, c.current.Load().conn.LocalAddr())
		// The handler replies with the number of calls that have begun on the read loop.
		s.HandleFunc("count", func(context.Context, []byte) ([]byte, error) {
			return []byte{byte(session.inlined.Load())}, nil
		})
		for want := range byte(4) {
			if want > 0 {
				s.markQuick("count")
			}
			got, err := c.Call(patient(t), "count", nil)
			must(t, err)
			if got[0] != want {
				t.Fatalf("%d calls ran on the read loop, want %d", got[0], want)
			}
		}
	})
}

func TestAStreakOfShortCallsMakesAHandlerQuick(t *testing.T) {
	s := fabric.serve(t, nil)
	h := (*s.handlers.Load())["echo"]
	for _, step := range []struct {
		calls int
		took  time.Duration
		quick bool
	}{
		{firstDebt - 1, quickTime - 1, false},
		{1, quickTime - 1, true},
		{1, quickTime, false},
		{int(quickTime/inlineGain) - 1, 0, false},
		{1, 0, true},
		// A handler that sleeps once in a thousand calls stays off the loop.
		{1, 5 * time.Millisecond, false},
		{1000, 0, false},
		{int(mostDebt) - 1000, 0, true},
		// Savings cover an interruption, but neither many of them nor a call that blocks.
		{1000, 0, true},
		{1, 200 * time.Microsecond, true},
		{1, quickTime, false},
		{10 * int(mostDebt), 0, true},
		{1, 2 * tickPeriod, false},
	} {
		for range step.calls {
			h.took(step.took)
		}
		if s.isQuick("echo") != step.quick {
			t.Fatalf("after %+v, the debt is %d", step, h.debt.Load())
		}
	}
}
