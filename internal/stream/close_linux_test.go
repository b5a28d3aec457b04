package stream

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/link"
	"github.com/sluice-rdma/sluice/internal/path"
	"github.com/sluice-rdma/sluice/internal/poller"
	"github.com/sluice-rdma/sluice/internal/socket"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
	"github.com/sluice-rdma/sluice/internal/wire"
)

var kernelDriven = faulty.Profile{EditLimits: func(l *verbs.Limits) { l.KernelDriven = true }}

func (e *end) expectReset() {
	e.t.Helper()
	if err := e.readUpTo(1 << 30); !errors.Is(err, syscall.ECONNRESET) {
		e.t.Fatalf("after %d bytes came %v, want a reset", e.got, err)
	}
}

func TestCloseWriteLeavesTheOtherDirection(t *testing.T) {
	onEachPath(t, func(t *testing.T, a, b *end, _ joiner) {
		a.send(5000)
		must(t, a.CloseWrite())
		b.expectEnd(a)
		b.send(5000)
		if _, err := a.Write([]byte{0}); !errors.Is(err, syscall.EPIPE) || !b.writesOnPath() {
			t.Errorf("Write gave %v, or the peer has left the path", err)
		}
		must(t, b.Close())
		a.expectEnd(b)
	})
}

func TestBareExit(t *testing.T) {
	onEachPath(t, func(t *testing.T, a, b *end, _ joiner) {
		a.send(5000)
		a.exit()
		if b.expect(5000); a.fast.Traits().Instant {
			b.expectEnd(a)
		} else {
			b.expectReset()
		}
	})
}

func TestExitBehindACutPathIsAReset(t *testing.T) {
	t.Parallel()
	a, b := joined(t, softJoiner(t))
	a.ep.Cut()
	a.send(100)
	a.exit()
	b.expectReset()
}

func TestCloseSendsAgainWhatACutPathSwallowed(t *testing.T) {
	a, b := joined(t, softJoiner(t))
	a.ep.Cut()
	a.send(100)
	must(t, a.Close())
	b.expectEnd(a)
}

// swallowed returns a writer that has given up a cut path, which had more of its bytes than TCP takes.
func swallowed(t *testing.T) (a, b *end) {
	const size = 300 << 10
	a, b = joined(t, softJoiner(t))
	must(t, a.sock.TCP.SetWriteBuffer(16<<10))
	eventually(t, "the path takes that much", func() bool {
		for range link.DefaultDepth {
			b.expect(a.sent - b.got)
			if a.sent += a.TryWrite(stretch(a.sent, size)); a.sent-b.got == size {
				return true
			}
		}
		return false
	})
	a.ep.Cut()
	lost := 0
	eventually(t, "the peer's device has lost it all", func() bool {
		n, _ := b.fast.Read(make([]byte, size), uint64(b.got+lost))
		lost += n
		return lost == size
	})
	a.fast.Fail(errGivenUp)
	awaitNoPath(a)
	return a, b
}

func TestExitInTheMiddleOfAReplayIsAReset(t *testing.T) {
	a, b := swallowed(t)
	a.exit()
	b.expectReset()
}

func TestReplayGoesOnWhileNobodyCalls(t *testing.T) {
	a, b := swallowed(t)
	b.expect(a.sent - b.got)
}

func TestCloseNeedsNoHelpFromAStalledPeer(t *testing.T) {
	a, b := swallowed(t)
	must(t, a.Close())
	if _, err := a.Read(make([]byte, 1)); !errors.Is(err, net.ErrClosed) {
		t.Errorf("Read gave %v", err)
	}
	b.expectEnd(a)
}

// A socket whose process has gone answers any byte with a reset, and drops what it has not sent.
func TestTailOfAPeerThatHasExitedIsNotReset(t *testing.T) {
	onEachPath(t, func(t *testing.T, a, b *end, _ joiner) {
		b.overflow()
		b.fillKernel()
		// No frame is left to return the credit for this.
		a.send(1000)
		b.expect(1000)
		eventually(t, "it is delivered", func() bool { return a.fast.Ready(path.Delivered, 0) })
		must(t, b.CloseWrite())
		b.exit()
		eventually(t, "the writer has let the path go", func() bool {
			a.out.mu.Lock()
			defer a.out.mu.Unlock()
			return a.out.path == nil
		})
		a.expectEnd(b)
	})
}

// An exit with unread input is a reset, and a record can arrive after the last Read has had its bytes.
func TestRecordThatNoReadMetCostsNoTail(t *testing.T) {
	onEachPath(t, func(t *testing.T, a, b *end, _ joiner) {
		_, err := a.sock.TCP.Write(wire.Header{Kind: wire.Beat}.Append(nil))
		must(t, err)
		eventually(t, "the record has been noticed", func() bool { return !b.sock.Idle() && b.in.news.Load()&newsInput != 0 })
		b.overflow()
		b.fillKernel()
		must(t, b.CloseWrite())
		b.exit()
		a.expectEnd(b)
	})
}

// A device that fails can lose what it has confirmed.
func TestConfirmedFramesAreSentAgainToAPeerThatLives(t *testing.T) {
	a, b := joined(t, softJoiner(t))
	a.send(1000)
	eventually(t, "it is delivered", func() bool { return a.fast.Ready(path.Delivered, 0) })
	if n, err := b.fast.Read(make([]byte, 1000), uint64(b.got)); n != 1000 {
		t.Fatalf("%d bytes were taken from the stream's path: %v", n, err)
	}
	b.fast.Fail(errGivenUp)
	b.expect(1000)
}

func TestCloseWriteTowardsAPeerThatHasClosed(t *testing.T) {
	onEachPath(t, func(t *testing.T, a, b *end, _ joiner) {
		must(t, b.Close())
		a.expectEnd(b)
		awaitNoPath(a)
		must(t, a.CloseWrite())
	})
}

func TestReplayThatTheKernelNeverTakesEndsInAReset(t *testing.T) {
	a, b := joined(t, joinRing)
	a.cfg.CloseTimeout = time.Millisecond
	a.out.mu.Lock()
	// However large the kernel's buffers are, they do not take this.
	a.out.pending = bytes.Repeat(wire.Header{Kind: wire.Beat}.Append(nil), 4<<20)
	a.out.vital = len(a.out.pending)
	a.out.mu.Unlock()
	if err := a.CloseWrite(); err == nil {
		t.Error("CloseWrite has lost bytes, and does not say so")
	}
	eventually(t, "the peer's TCP has ended", b.sock.HungUp)
	b.expectReset()
}

// A Write that times out can leave part of a header behind, and a reset would drop all that the socket holds.
func TestCloseDoesNotWaitToSendARecordWithNoBytes(t *testing.T) {
	a, b := plainPair(t, poller.Never)
	greet(a, b)
	a.cfg.CloseTimeout = time.Millisecond
	a.send(1000)
	a.out.mu.Lock()
	a.out.pending = bytes.Repeat(wire.Header{Kind: wire.Beat}.Append(nil), 4<<20)
	a.out.mu.Unlock()
	must(t, a.CloseWrite())
	b.expectEnd(a)
}

// The peer's Close could take a header with nothing behind it for unread bytes.
// Beats stand in for whatever fills the kernel.
func TestCloseWaitsToSendTheLastWordAfterAMoved(t *testing.T) {
	a, b := joined(t, softJoiner(t))
	a.out.mu.Lock()
	a.leavePath()
	a.out.pending = append(a.out.pending, bytes.Repeat(wire.Header{Kind: wire.Beat}.Append(nil), 1<<20)...)
	a.out.mu.Unlock()
	closing := inBackground(a.Close)
	time.Sleep(100 * time.Millisecond) // in which a Close that does not wait is over
	b.expectEnd(a)
	must(t, closing())
}

func TestWriteThatSendsNothingLeavesNoHeader(t *testing.T) {
	a, b := plainPair(t, poller.Never)
	greet(a, b)
	must(t, a.sock.TCP.SetWriteDeadline(socket.LongAgo))
	if _, err := a.Write(stretch(0, 100)); !errors.Is(err, os.ErrDeadlineExceeded) || !b.sock.Idle() {
		t.Errorf("Write gave %v, or sent something", err)
	}
	must(t, a.SetWriteDeadline(patient()))
	a.send(10)
	must(t, a.Close())
	b.expectEnd(a)
}

// A socket that has filled can take a header and no more.
func TestUnreadHeaderCostsALongConnectionNoReset(t *testing.T) {
	a, b := plainPair(t, poller.Never)
	greet(a, b)
	b.Offer(new(wire.Offer))
	b.send(shortInput)
	a.expect(shortInput)
	_, err := b.sock.TCP.Write(wire.Header{Kind: wire.Data, Size: 1, Offset: shortInput}.Append(nil))
	must(t, err)
	eventually(t, "the header has come", func() bool { return !a.sock.Idle() })
	must(t, a.Close())
	b.expectEnd(a)
}

func TestCloseWithUnreadBytesResetsUnlessItForgives(t *testing.T) {
	for _, forgives := range []bool{false, true} {
		onEachPath(t, func(t *testing.T, a, b *end, _ joiner) {
			if forgives {
				a.Forgive()
			}
			b.send(10000)
			must(t, a.Close())
			if forgives {
				b.expectEnd(a)
			} else {
				b.expectReset()
			}
		})
	}
}

func TestUnreadRecordCostsNoReset(t *testing.T) {
	a, b := plainPair(t, poller.Never)
	greet(a, b)
	a.Ask()
	eventually(t, "the record has come", func() bool { return !b.sock.Idle() })
	must(t, b.Close())
	a.expectEnd(b)
}

func TestClosedSocketOutlastsALateRecord(t *testing.T) {
	a, b := plainPair(t, poller.Never)
	greet(a, b)
	b.fillKernel()
	must(t, b.Close())
	_, err := a.sock.TCP.Write(wire.Header{Kind: wire.Ask}.Append(nil))
	must(t, err)
	a.expectEnd(b)
}

func TestClosedSocketWaitsLongerForTheAnswerToItsAsk(t *testing.T) {
	a, b := plainPair(t, poller.Never)
	a.linger = time.Millisecond
	greet(a, b)
	a.Ask()
	must(t, b.Await(t.Context(), func() bool { return b.asks.Load() > 0 }))
	a.fillKernel()
	must(t, a.Close())
	time.Sleep(100 * time.Millisecond) // in which it must not give up
	_, err := b.sock.TCP.Write(wire.Header{Kind: wire.Beat}.Append(new(secret.Marker())[:]))
	must(t, err)
	b.expectEnd(a)
}

func TestInputEndIsToldWhileBytesAreUnread(t *testing.T) {
	onEachPath(t, func(t *testing.T, a, b *end, _ joiner) {
		ended := make(chan struct{})
		must(t, b.OnInputEnd(func() { close(ended) }))
		a.send(100)
		must(t, a.CloseWrite())
		<-ended
		b.expectEnd(a)
		must(t, b.Close())
	})
}

func TestPathOfAClosedConnectionIsFreed(t *testing.T) {
	testenv.CheckLeaks(t)
	for _, join := range []joiner{joinRing, softJoiner(t)} {
		a, b := plainPair(t, poller.Never)
		introduce(a, b)
		must(t, a.Close())
		join(a, b)
		if _, err := b.Read(make([]byte, 1)); err != io.EOF || a.Path() != nil {
			t.Errorf("the peer read %v, and the closed end has the path %v", err, a.Path())
		}
		awaitNoPath(b)
	}
}
