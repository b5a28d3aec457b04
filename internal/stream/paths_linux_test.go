package stream

import (
	"cmp"
	"errors"
	"io"
	"net"
	"os"
	"runtime"
	"syscall"
	"testing"
	"time"
	"weak"

	"github.com/sluice-rdma/sluice/internal/link"
	"github.com/sluice-rdma/sluice/internal/linktest"
	"github.com/sluice-rdma/sluice/internal/path"
	"github.com/sluice-rdma/sluice/internal/poller"
	"github.com/sluice-rdma/sluice/internal/race"
	"github.com/sluice-rdma/sluice/internal/rc"
	"github.com/sluice-rdma/sluice/internal/ring"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/socket"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/wire"
)

// overflow writes until some bytes have gone by TCP, since the peer is not reading.
func (e *end) overflow() {
	for before := e.Counters().Overflows; e.Counters().Overflows == before; {
		e.send(16 << 10)
	}
}

func TestStalledReaderMovesTheWriterToTCPAndBack(t *testing.T) {
	onEachPath(t, func(t *testing.T, a, b *end, _ joiner) {
		for range 3 {
			a.overflow()
			b.send(100)
			if a.expect(100); a.writesOnPath() || !b.writesOnPath() {
				t.Fatal("the stalled direction has not left the path, or the other has")
			}
			b.expect(a.sent - b.got)
			moveOver(a, b)
		}
		if got := a.Counters(); got.BytesWritten != uint64(a.sent) || got.BytesRead != uint64(a.got) || a.ends.Load() != 0 {
			t.Errorf("it counts %+v, and %d paths have ended", got, a.ends.Load())
		}
	})
}

func TestPathsComeAndGoUnderASleepingReader(t *testing.T) {
	onEachPath(t, func(t *testing.T, a, b *end, join joiner) {
		for i, victim := range []*end{a, b} {
			read := inBackground(func() error { return b.readUpTo(b.got + 1) })
			awaitCall(t, &b.in.side)
			victim.fast.Fail(errGivenUp)
			awaitNoPath(a, b)
			join(a, b)
			a.send(1)
			must(t, read())
			moveOver(a, b)
			eventually(t, "each end is told once", func() bool { return int(a.ends.Load()) == i+1 && int(b.ends.Load()) == i+1 })
		}
		if a.lost.Load()+b.lost.Load() != 0 {
			t.Error("the connection counts as lost")
		}
	})
}

func TestEndWakesAReaderWhoseWriterHasNotUsedTheNewPath(t *testing.T) {
	onEachPath(t, func(t *testing.T, a, b *end, join joiner) {
		b.send(1) // which returns the credits, so that nothing is sent again
		a.expect(1)
		a.fast.Fail(errGivenUp)
		awaitNoPath(a, b)
		join(a, b)
		must(t, b.receive(b.TryRead, make([]byte, 1)))
		must(t, a.CloseWrite())
		b.expectEnd(a)
	})
}

func TestEndedPathIsLetGoWithoutAnotherRecord(t *testing.T) {
	onEachPath(t, func(t *testing.T, a, b *end, _ joiner) {
		a.overflow()
		a.fast.Fail(errGivenUp)
		awaitNoPath(a)
		eventually(t, "the reader has heard of the end", func() bool { return b.ends.Load() == 1 })
		b.expect(a.sent - b.got)
		read := inBackground(func() error { return b.readUpTo(b.got + 1) })
		awaitNoPath(b)
		a.send(1)
		must(t, read())
	})
}

func TestWatchdogReplaysWhatACutPathSwallowed(t *testing.T) {
	t.Parallel()
	a, b := joined(t, softJoiner(t))
	a.ep.Cut()
	a.send(100)
	if b.expect(100); !errors.Is(a.fast.Err(), path.ErrSilent) {
		t.Errorf("the path ended with %v", a.fast.Err())
	}
}

func TestWriteThatAnExitCouldLoseGoesOnTCPToo(t *testing.T) {
	a, b := joined(t, rcJoiner(t, testenv.Soft(), kernelDriven, link.DefaultDepth, 32<<20))
	a.ep.Cut()
	a.send(10 << 10)
	a.exit()
	b.expectEnd(a)
}

func TestSleepingCallsEnd(t *testing.T) {
	for name, c := range map[string]struct {
		end               func(*end) error
		readErr, writeErr error
	}{
		"Close":  {(*end).Close, net.ErrClosed, net.ErrClosed},
		"a shut": {func(e *end) error { return errors.Join(e.CloseRead(), e.CloseWrite()) }, io.EOF, syscall.EPIPE},
		"a deadline": {func(e *end) error {
			soon := time.Now().Add(time.Millisecond)
			return errors.Join(e.SetReadDeadline(soon), e.SetWriteDeadline(soon))
		}, os.ErrDeadlineExceeded, os.ErrDeadlineExceeded},
	} {
		t.Run(name, func(t *testing.T) {
			onEachPath(t, func(t *testing.T, a, b *end, _ joiner) {
				must(t, a.sock.TCP.SetWriteBuffer(64<<10))
				read := inBackground(func() error { return a.readUpTo(a.got + 1) })
				write := inBackground(func() error {
					n, err := a.Write(stretch(a.sent, period))
					a.sent += n
					return err
				})
				awaitCall(t, &a.in.side)
				eventually(t, "TCP is full", func() bool { return a.Counters().Overflows > 0 && !a.sock.Drained() })
				must(t, c.end(a))
				if readErr, writeErr := read(), write(); !errors.Is(readErr, c.readErr) || !errors.Is(writeErr, c.writeErr) {
					t.Errorf("Read gave %v, and Write %v", readErr, writeErr)
				}
				_ = a.Close() // it may be closed
				b.expectEnd(a)
			})
		})
	}
}

func TestDeadlineThatHasPassedHoldsBackBytesUntilItMoves(t *testing.T) {
	onEachPath(t, func(t *testing.T, a, b *end, _ joiner) {
		a.send(1)
		must(t, errors.Join(a.SetWriteDeadline(socket.LongAgo), b.SetReadDeadline(socket.LongAgo)))
		n, writeErr := a.Write([]byte{0})
		if readErr := b.readUpTo(a.sent); n != 0 || !errors.Is(writeErr, os.ErrDeadlineExceeded) || !errors.Is(readErr, os.ErrDeadlineExceeded) {
			t.Fatalf("Write gave %d, %v, and Read %v", n, writeErr, readErr)
		}
		must(t, errors.Join(a.SetWriteDeadline(time.Time{}), b.SetReadDeadline(patient())))
		a.send(1)
		b.expect(2)
	})
}

func TestEndOfTCPAloneEndsTheConnectionAndIsReported(t *testing.T) {
	onEachPath(t, func(t *testing.T, a, b *end, _ joiner) {
		must(t, a.watchFor(forRecords, false))
		must(t, errors.Join(a.sock.TCP.SetLinger(0), a.sock.TCP.Close()))
		for range 2 {
			if err := b.readUpTo(b.got + 1); !errors.Is(err, syscall.ECONNRESET) || b.lost.Load() != 1 {
				t.Errorf("Read gave %v, and the observer was told %d times", err, b.lost.Load())
			}
		}
	})
}

func TestRingIsTrimmedWhileNobodyCalls(t *testing.T) {
	a, b := joined(t, joinRing)
	idle := ring.Bytes()
	a.overflow()
	if b.expect(a.sent - b.got); ring.Bytes() <= idle {
		t.Fatal("the ring did not grow")
	}
	eventually(t, "it has shrunk", func() bool { return ring.Bytes() == idle })
	moveOver(a, b)
}

func TestOnlyABusyWriterThatWasAskedToBeatsOnTCP(t *testing.T) {
	t.Parallel()
	a, b := joined(t, joinRing)
	a.mu.Lock()
	a.chores.beat = true
	a.mu.Unlock()
	a.out.news.Or(newsBeat)
	for range 2 { // the second is the timer's
		eventually(t, "a record has come", func() bool {
			a.send(1)
			b.send(1)
			return !b.sock.Idle()
		})
		record := make([]byte, wire.HeaderSize)
		_, err := io.ReadFull(b.sock.TCP, record)
		if must(t, err); record[0] != byte(wire.Beat) || !a.sock.Idle() {
			t.Fatalf("the record is %x, or the other end has sent one too", record)
		}
	}
}

func TestClosedConnectionIsCollected(t *testing.T) {
	for _, join := range []joiner{joinRing, softJoiner(t)} {
		gone := func() weak.Pointer[end] {
			x, y := tcpPair(t)
			a, b := newEnd(t, x, poller.Auto), newEnd(t, y, poller.Auto)
			introduce(a, b)
			join(a, b)
			must(t, a.SetReadDeadline(time.Now().Add(time.Hour)))
			moveOver(a, b)
			moveOver(b, a)
			must(t, errors.Join(a.Close(), b.Close()))
			return weak.Make(a)
		}()
		eventually(t, "it is collected", func() bool { runtime.GC(); return gone.Value() == nil })
	}
}

func TestSteadyReadAndWriteDoNotAllocate(t *testing.T) {
	if race.Enabled {
		t.Skip("the race detector allocates")
	}
	fabric := testenv.Soft()
	source := linktest.NewSource(t, fabric.Provider(t), fabric.Host, link.Config{RecvDepth: link.DefaultDepth, SendDepth: link.DefaultDepth, Pool: testenv.NewPool(t, 32<<20)})
	for name, join := range map[string]joiner{
		"raw TCP": nil, "records": greet, "a ring": joinRing,
		"a queue pair": func(a, b *end) { // with no faulty wrapper, which allocates
			ends := []*end{b, a}
			source.Connect(func(from *setup.Path) {
				must(t, ends[0].Install(rc.New(from, 1, poller.Never), false))
				ends = ends[1:]
			})
		},
	} {
		a, b := plainPair(t, poller.Never)
		if name == "records" {
			join(a, b)
		} else if join != nil {
			a, b = joined(t, join)
		}
		in, out := make([]byte, 16<<10), make([]byte, 16<<10)
		echo := inBackground(func() error {
			for buf := make([]byte, len(in)); ; {
				n, err := b.Read(buf)
				if err == nil {
					_, err = b.Write(buf[:n])
				}
				if err != nil {
					return err
				}
			}
		})
		for _, size := range []int{1, 1000, len(out)} {
			if n := testenv.Allocs(func() {
				must(t, a.SetReadDeadline(patient()))
				_, writeErr := a.Write(out[:size/2])
				_, partsErr := a.WriteBuffers(out[size/2:size-1], out[:1])
				_, readErr := io.ReadFull(a, in[:size])
				must(t, cmp.Or(writeErr, partsErr, readErr))
			}); n != 0 {
				t.Errorf("%s: an echo of %d bytes allocates %d times", name, size, n)
			}
		}
		if must(t, a.CloseWrite()); echo() != io.EOF {
			t.Error("the echo did not end in order")
		}
	}
}
