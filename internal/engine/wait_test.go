package engine_test

import (
	"errors"
	"io"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/internal/engine"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/poller"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

func on(t *testing.T, host poller.Host, mode poller.Mode) engine.Config {
	cfg := config(t)
	cfg.Poll, cfg.Poller = mode, poller.New(func() poller.Host { return host })
	return cfg
}

// readLater starts a Read of one byte, and returns a function that waits for it.
func readLater(t *testing.T, c *engine.Conn) (wait func()) {
	done := make(chan error, 1)
	go func() { done <- errorOf(io.ReadFull(c, make([]byte, 1))) }()
	return func() {
		t.Helper()
		check(t, <-done)
	}
}

func TestParkedReaderIsWokenByTheEventItself(t *testing.T) {
	for name, cfg := range map[string]engine.Config{
		"never":        on(t, poller.Host{CPUs: 8, Procs: 8}, poller.Never),
		"GOMAXPROCS=1": on(t, poller.Host{CPUs: 8, Procs: 1}, poller.Auto),
		"half a CPU":   on(t, poller.Host{CPUs: 8, Procs: 2, Quota: 0.5}, poller.Auto),
	} {
		t.Run(name, func(t *testing.T) {
			a, b := pairWith(t, testenv.Current().Provider(t), cfg)
			check(t, pass(a, b, 1))
			before := b.Counters()
			const reads = 20
			for range reads {
				parks := b.Counters().Parks
				wait := readLater(t, b)
				until(t, "the reader parks", func() bool { return b.Counters().Parks > parks })
				check(t, errorOf(a.Write([]byte{1})))
				wait()
			}
			// A tick may take a frame before its event does.
			if n := b.Counters(); n.DirectWakes-before.DirectWakes < reads/2 || n.Spins+n.Yields+n.SharedWakes > 0 {
				t.Errorf("the counters are %+v", n)
			}
		})
	}
}

func TestSpinnerAndSharedPollerNeedNoEvent(t *testing.T) {
	cfg, idle := on(t, poller.Host{CPUs: 2, Procs: 2}, poller.Always), on(t, poller.Host{}, poller.Never)
	open := func() (writer, reader *engine.Conn) {
		a, b := connect(t, testenv.Current().Provider(t), cfg)
		return start(t, a, idle), start(t, b, cfg)
	}
	a1, b1 := open()
	a2, b2 := open()
	wait1 := readLater(t, b1)
	until(t, "the first reader spins", func() bool { return b1.Counters().Yields > 0 })
	wait2 := readLater(t, b2)
	until(t, "the second is polled for", func() bool { n := b2.Counters(); return n.Parks > 0 && n.EmptyPolls > 100 })
	for _, a := range []*engine.Conn{a1, a2} {
		check(t, errorOf(a.Write([]byte{1})))
	}
	wait1()
	wait2()
	if first, second := b1.Counters(), b2.Counters(); first.Spins != 1 || first.Parks != 0 || second.SharedWakes != 1 || second.Spins != 0 {
		t.Errorf("the counters are %+v and %+v", first, second)
	}
}

func TestSpinningUnderAQuotaStopsByItself(t *testing.T) {
	_, b := pairWith(t, testenv.Current().Provider(t), on(t, poller.Host{CPUs: 8, Procs: 4, Quota: 4}, poller.Auto))
	go func() { _, _ = b.Read(make([]byte, 1)) }() // which the end of the test ends
	until(t, "the reader parks", func() bool { return b.Counters().Parks > 0 })
	if n := b.Counters(); n.EmptyPolls < 32 {
		t.Errorf("it did not spin first: %+v", n)
	}
}

// A connection that was polling leaves its CQ unarmed after a call. The tick has to
// take over, or the peer would get no credits back.
func TestTickServesAConnectionThatStopsCalling(t *testing.T) {
	a, b := pairWith(t, testenv.Current().Provider(t), on(t, poller.Host{CPUs: 8, Procs: 8}, poller.Always))
	wait := readLater(t, b)
	until(t, "the reader spins", func() bool { return b.Counters().Yields > 0 })
	check(t, errorOf(a.Write([]byte{1})))
	wait()
	const size = 3 << 20
	check(t, errorOf(a.Write(make([]byte, size))))
	until(t, "all of it is on the heap", func() bool { return b.Counters().BytesCopiedOut == size })
}

// The peer's library never runs, so no credit comes back and no event either. That is
// also what a first-release peer's silent keep-alive can look like.
func TestSmallWritesAreCoalescedUntilATick(t *testing.T) {
	cfg, p := config(t), device(t, faulty.Profile{})
	a, b := pairWith(t, p, cfg)
	check(t, errors.Join(pass(a, b, 1), pass(b, a, 1)))
	opening := a.Counters().FramesSent
	_, far := a.Addrs()
	for _, ep := range p.Endpoints() {
		if ep.LocalAddr().Port() == uint16(far.Port) {
			ep.Silence()
		}
	}
	// Of 16 credits, some are left after the peer has fallen 8 behind.
	for i := 0; a.Counters().BytesBuffered == 0; i++ {
		check(t, errorOf(a.Write([]byte{1})))
		if i > 8 {
			t.Fatalf("%d writes went as they came: %+v", i, a.Counters())
		}
	}
	// The tick may have sent the byte already. Either way, each write has its frame in the end.
	until(t, "the coalesced byte goes", func() bool {
		n := a.Counters()
		return n.FramesSent-opening >= n.BytesWritten-1
	})
}

func TestIdleSharedMemorySendsNoFrames(t *testing.T) {
	if testenv.InVM() || testenv.Modelled() {
		t.Skip("only shared memory has heartbeats")
	}
	cfg := config(t)
	cfg.Liveness = 120 * time.Millisecond
	a, b := pairWith(t, device(t, faulty.Profile{}), cfg)
	check(t, pass(a, b, 1))
	check(t, pass(b, a, 1))
	before := a.Counters()
	// Each liveness step polls once.
	until(t, "three timeouts have passed", func() bool { return a.Counters().Polls > before.Polls+20 })
	if after := a.Counters(); after.FramesSent != before.FramesSent || after.FramesReceived != before.FramesReceived {
		t.Errorf("frames went: %+v, and before %+v", after, before)
	}
	check(t, pass(a, b, 1))
}

func TestEndlessSpinnerHoldsNoReceives(t *testing.T) {
	cfg := on(t, poller.Host{CPUs: 8, Procs: 8}, poller.Always)
	cfg.Stream.Window = 1500 << 10
	a, b := pairWith(t, testenv.Current().Provider(t), cfg)
	written := make(chan error, 1)
	go func() { written <- errorOf(a.Write(make([]byte, cfg.Stream.Window+1))) }()
	until(t, "the writer has filled the window", func() bool { return a.Counters().BytesWritten == uint64(cfg.Stream.Window) })
	check(t, errorOf(b.Write(make([]byte, cfg.Stream.Window)))) // which is more than the receives hold
	check(t, errors.Join(errorOf(b.Read(make([]byte, 1<<20))), <-written))
}

func TestReadPollingEndsEvenIfPollingIsAlwaysOn(t *testing.T) {
	_, b := pairWith(t, testenv.Current().Provider(t), on(t, poller.Host{CPUs: 8, Procs: 8}, poller.Always))
	if n, err := b.ReadPolling(make([]byte, 1)); n != 0 || err != nil {
		t.Errorf("read %d bytes: %v", n, err)
	}
}
