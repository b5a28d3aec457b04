package rc

import (
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/link"
	"github.com/sluice-rdma/sluice/internal/linktest"
	"github.com/sluice-rdma/sluice/internal/path"
	"github.com/sluice-rdma/sluice/internal/poller"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

func TestMain(m *testing.M) { testenv.Main(m) }

type end struct {
	*Path
	ep      *faulty.Endpoint
	changes atomic.Int32
	stop    func()
}

// connect returns two ends on softqp that are open.
func connect(t *testing.T, profile faulty.Profile) (a, b *end, card *faulty.Provider) {
	fabric := testenv.Soft()
	card = faulty.Wrap(fabric.Provider(t), profile)
	queues := link.Config{RecvDepth: link.DefaultDepth, SendDepth: link.DefaultDepth, Pool: testenv.NewPool(t, 32<<20)}
	linktest.NewSource(t, card, fabric.Host, queues).Connect(func(from *setup.Path) {
		e := &end{Path: New(from, 1, poller.Never), ep: from.Link.Endpoint().(*faulty.Endpoint)}
		e.stop = sync.OnceFunc(func() { e.StopWriting(); e.StopReading() })
		e.Start(func() { e.changes.Add(1) })
		t.Cleanup(func() {
			card.Release()
			e.stop()
			if err := errors.Join(e.AwaitTeardown(), card.Violations()); err != nil {
				t.Error(err)
			}
		})
		a, b = e, a
	})
	eventually(t, "both ends are open", func() bool { return b.Ready(path.Open, 0) && a.Ready(path.Open, 0) })
	return a, b, card
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	testenv.Eventually(t, func() error {
		if !holds() {
			return fmt.Errorf("never true: %s", what)
		}
		return nil
	})
}

func (e *end) write(t *testing.T, text string, offset uint64) {
	t.Helper()
	if n, _ := e.Write([][]byte{[]byte(text)}, offset); n != len(text) {
		t.Fatalf("it took %d of %d bytes", n, len(text))
	}
}

func (e *end) expect(t *testing.T, offset uint64, want string, wantErr error) {
	t.Helper()
	b := make([]byte, 100)
	if n, err := e.Read(b, offset); string(b[:n]) != want || !errors.Is(err, wantErr) {
		t.Fatalf("at offset %d it read %q, %v; want %q, %v", offset, b[:n], err, want, wantErr)
	}
}

func (e *end) awaitLoss(t *testing.T) {
	t.Helper()
	eventually(t, "the path has said that it has ended, and that no more can arrive", func() bool { return e.changes.Load() == 2 })
}

func TestReadFollowsOffsets(t *testing.T) {
	a, b, _ := connect(t, faulty.Profile{})
	a.write(t, "012", 0)
	a.write(t, "345", 3)
	a.write(t, "678", 6)
	a.write(t, "later", 20)
	a.End(25)
	b.expect(t, 4, "45678", nil)
	if b.expect(t, 9, "", nil); b.Ready(path.Input, 9) {
		t.Error("it is ready with the bytes behind a gap")
	}
	b.expect(t, 20, "later", nil)
	b.expect(t, 25, "", io.EOF)
}

func TestBytesOutlastThePath(t *testing.T) {
	a, b, _ := connect(t, faulty.Profile{})
	a.write(t, "last words", 0)
	a.stop()
	b.awaitLoss(t)
	if err := errors.Join(b.AwaitTeardown(), b.Err()); !errors.Is(err, path.ErrPeerLeft) || b.Counters().RegisteredBytes != 0 {
		t.Errorf("it ended with %v and %+v", err, b.Counters())
	}
	b.expect(t, 0, "last words", nil)
	b.expect(t, 10, "", path.ErrDone)
	if n, _ := b.Write([][]byte{{1}}, 0); n != 0 || b.End(0) || b.Ready(path.Room, 0) || b.Ready(path.Delivered, 0) || !b.Ready(path.Input, 10) {
		t.Error("a path that has ended is ready for more than its end")
	}
}

func TestWatchdogEndsASilentPath(t *testing.T) {
	t.Parallel()
	a, b, _ := connect(t, faulty.Profile{})
	// This peer never reads, but its device answers.
	beside, _, _ := connect(t, faulty.Profile{})
	beside.write(t, "unread", 0)
	a.ep.Cut()
	a.write(t, "lost", 0)
	a.awaitLoss(t)
	if again, confirmed := a.Leave(); !errors.Is(a.Err(), path.ErrSilent) || string(again) != "lost" || confirmed {
		t.Errorf("it ended with %v, and left %q, %v", a.Err(), again, confirmed)
	}
	if err := errors.Join(b.Err(), beside.Err()); err != nil {
		t.Errorf("a path with nothing unconfirmed ended too: %v", err)
	}
}

func TestLostPathLeavesWhatWasNotConsumed(t *testing.T) {
	a, b, _ := connect(t, faulty.Profile{})
	a.write(t, "consumed", 0)
	b.expect(t, 0, "consumed", nil)
	b.write(t, "the credit", 0)
	a.write(t, "confirmed", 8)
	eventually(t, "it is delivered", func() bool { return a.Ready(path.Delivered, 0) })
	a.ep.Break(verbs.RetryExceeded)
	a.Ready(path.Input, 10)
	a.awaitLoss(t)
	for _, want := range []string{"confirmed", ""} {
		if again, confirmed := a.Leave(); string(again) != want || !confirmed {
			t.Errorf("it left %q, %v; want %q", again, confirmed, want)
		}
	}
}

func TestFailedCompletionIsABetterCauseThanTheDisconnect(t *testing.T) {
	a, _, _ := connect(t, faulty.Profile{})
	a.ep.BreakAndDisconnect(verbs.RemoteAccessError)
	if a.awaitLoss(t); !strings.Contains(a.Err().Error(), verbs.RemoteAccessError.String()) {
		t.Errorf("it ended with %v", a.Err())
	}
}

func TestOnlyWhatAnExitWouldSendIsSettled(t *testing.T) {
	a, _, _ := connect(t, faulty.Profile{EditLimits: func(l *verbs.Limits) { l.KernelDriven = true }})
	a.ep.Cut()
	for sent := 0; sent <= softwareExitable; {
		n, settled := a.Write([][]byte{make([]byte, 2000)}, uint64(sent))
		if sent += n; n == 0 || settled != (sent <= softwareExitable) || a.Ready(path.Settled, 0) != settled {
			t.Fatalf("with %d bytes unconfirmed, settled is %v", sent, settled)
		}
	}
}

func TestTickServesAPathThatNobodyCalls(t *testing.T) {
	t.Parallel()
	a, b, _ := connect(t, faulty.Profile{})
	reserved, offset, buf := a.Counters().RegisteredBytes, uint64(0), make([]byte, FrameSize)
	eventually(t, "both ends have borrowed", func() bool {
		for range link.DefaultDepth {
			n, _ := a.Write([][]byte{buf}, offset)
			_, _ = b.Read(buf, offset)
			offset += uint64(n)
		}
		return a.Counters().RegisteredBytes > reserved && b.Counters().RegisteredBytes > reserved
	})
	a.write(t, "this asks for no completion", offset)
	b.expect(t, offset, "this asks for no completion", nil)
	for _, e := range []*end{a, b} {
		eventually(t, "it has confirmed all, given back all, and stopped ticking", func() bool {
			e.mu.Lock()
			defer e.mu.Unlock()
			frames, _ := e.link.Unconfirmed()
			return frames == 0 && e.link.RegisteredBytes() == reserved && !e.ticking
		})
	}
}

func TestWriterThatMakesNoCallFreesThePeersLargeReceives(t *testing.T) {
	t.Parallel()
	a, b, _ := connect(t, faulty.Profile{})
	eventually(t, "the pool has large buffers", func() bool {
		warm, _ := b.link.Pool().BorrowReady(b.memory.Device, link.LargeSize)
		if warm.Held() {
			t.Cleanup(warm.Release)
		}
		return warm.Held()
	})
	reserved, buf := b.Counters().RegisteredBytes, make([]byte, 20<<10)
	for sent := 0; sent < len(buf); {
		n, _ := a.Write([][]byte{buf[sent:]}, uint64(sent))
		sent += n
	}
	for got := 0; got < len(buf); {
		n, _ := b.Read(buf, uint64(got))
		got += n
	}
	eventually(t, "the reader has given back all", func() bool { return b.Counters().RegisteredBytes == reserved })
}

func TestCompletionThatNobodyWaitsForIsSeen(t *testing.T) {
	t.Parallel()
	a, _, _ := connect(t, faulty.Profile{})
	eventually(t, "it has stopped ticking", func() bool {
		a.mu.Lock()
		defer a.mu.Unlock()
		return !a.ticking
	})
	a.link.Endpoint().(*faulty.Endpoint).Break(verbs.RetryExceeded)
	eventually(t, "the path is lost", func() bool { return a.Err() != nil })
}

func TestHungDriverHoldsUpNoCall(t *testing.T) {
	a, b, card := connect(t, faulty.Profile{})
	b.write(t, "x", 0)
	card.HangStep("Destroy")
	a.Fail(errors.New("given up"))
	eventually(t, "the driver hangs", func() bool { return card.Hung() > 0 })
	a.awaitLoss(t)
	a.expect(t, 0, "x", nil)
	a.expect(t, 1, "", path.ErrDone)
	a.stop()
}

func TestFramesGoWithoutACopy(t *testing.T) {
	a, b, _ := connect(t, faulty.Profile{})
	other, _, _ := connect(t, faulty.Profile{})
	offset, buf := uint64(0), make([]byte, FrameSize)
	eventually(t, "a frame goes whole", func() bool {
		for range link.DefaultDepth {
			n, _ := a.Write([][]byte{buf}, offset)
			_, _ = b.Read(buf, offset)
			offset += uint64(n)
		}
		f, lent := a.NewFrame()
		if !lent {
			return false
		}
		copy(f.Bytes(), "in place")
		if sent, _ := other.WriteFrame(f, 8, 0); sent {
			t.Fatal("another path sent it")
		}
		sent, _ := a.WriteFrame(f, FrameSize, offset)
		if !sent {
			f.Release()
		}
		return sent
	})
	b.Ready(path.Input, offset)
	got, held := b.ReadBuffer(offset + 3)
	if len(got) != FrameSize-3 {
		t.Fatalf("ReadBuffer gave %d bytes", len(got))
	}
	defer held.Release()
	b.stop()
	if err := b.AwaitTeardown(); err != nil || string(got[:5]) != "place" {
		t.Errorf("after the teardown it holds %q: %v", got[:5], err)
	}
}
