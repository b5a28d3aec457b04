package rcqp_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/cm"
	"github.com/sluice-rdma/sluice/internal/race"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/mempool"
	"github.com/sluice-rdma/sluice/rcqp"
)

// pooled returns zeros in memory that a device can use in place.
func pooled(t *testing.T, size int) []byte {
	t.Helper()
	buf, err := mempool.Get(size)
	noError(t, err)
	t.Cleanup(func() { noError(t, buf.Release()) })
	clear(buf.Bytes())
	return buf.Bytes()[:size]
}

// scattered pairs each block of local with another of the window's, which has the same size.
func scattered(local []byte, r rcqp.Remote, block int) (batch []rcqp.Transfer) {
	for i, at := range rand.Perm(len(local) / block) {
		batch = append(batch, rcqp.Transfer{Local: local[i*block:][:block], Remote: r, Offset: int64(at * block)})
	}
	return batch
}

func wantSame(t *testing.T, batch []rcqp.Transfer, window []byte) {
	t.Helper()
	for _, tr := range batch {
		wantBytes(t, tr.Local, window[tr.Offset:][:len(tr.Local)])
	}
}

func wantZeros(t *testing.T, b []byte) {
	t.Helper()
	if n := len(b) - bytes.Count(b, []byte{0}); n > 0 {
		t.Fatalf("%d of %d bytes have been written to", n, len(b))
	}
}

// wantRoundTrip writes blocks to a window, and reads them back.
func wantRoundTrip(t *testing.T, user, owner *rcqp.QP, batch []rcqp.Transfer, local, window []byte) {
	t.Helper()
	_, _ = rand.NewChaCha8([32]byte{byte(rand.Uint32())}).Read(local) // it cannot fail
	want := slices.Clone(local)
	noError(t, user.WriteBatch(patient(t), batch))
	send(t, user, nil)
	expect(t, owner, nil)
	wantSame(t, batch, window)
	clear(local)
	noError(t, user.ReadBatch(patient(t), batch))
	wantBytes(t, local, want)
}

func TestScatteredBlocks(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		a, b := on.pair(t, cm.Config{})
		for _, c := range []struct{ count, block int }{{1, 1}, {256, 4 << 10}, {scaled(2500), 33}, {5, 300_001}} {
			size := c.count * c.block
			for _, local := range [][]byte{make([]byte, size), pooled(t, size)} {
				whole := make([]byte, size+2)
				w, r := exposeWritable(t, a, whole[1:][:size])
				wantAlive(t, a, b)
				wantRoundTrip(t, b, a, scattered(local, r, c.block), local, whole[1:])
				noError(t, w.Close())
				wantZeros(t, []byte{whole[0], whole[size+1]})
			}
		}
		noError(t, errors.Join(b.ReadBatch(patient(t), nil), b.WriteBatch(patient(t), nil)))
	})
}

func TestBatchIsCheckedWhole(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		a, b := on.pair(t, cm.Config{})
		const count = 1500 // more than one request holds
		ctx, window, ones := patient(t), make([]byte, count), bytes.Repeat([]byte{1}, count)
		_, target := exposeWritable(t, a, window)
		_, source := expose(t, a, ones)
		w, closed := exposeWritable(t, a, make([]byte, 1))
		noError(t, w.Close())
		for name, bad := range map[string]rcqp.Transfer{
			"beyond the end": {Local: make([]byte, 2), Remote: target, Offset: count - 1},
			"negative":       {Local: make([]byte, 1), Remote: target, Offset: -1},
			"closed":         {Local: make([]byte, 1), Remote: closed},
			"of no window":   {},
			"read-only":      {Local: make([]byte, 1), Remote: source},
		} {
			for _, n := range []int{3, count} {
				err := b.WriteBatch(ctx, append(scattered(ones[:n], target, 1), bad))
				if err == nil || errors.Is(err, rcqp.ErrWindowClosed) != (name == "closed") {
					t.Errorf("a write that is %s gave %v", name, err)
				}
				local := make([]byte, n)
				if name != "read-only" && b.ReadBatch(ctx, append(scattered(local, source, 1), bad)) == nil {
					t.Errorf("a read that is %s succeeded", name)
				}
				wantAlive(t, b, a)
				wantZeros(t, slices.Concat(window, local))
			}
		}
		noError(t, b.Write(ctx, []byte("word"), target, 7))
		noError(t, read(ctx, b, target, 6, []byte("\x00word\x00")))
	})
}

func TestBothEndsServeEachOther(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		a, b := on.pair(t, cm.Config{})
		size := scaled(beyondBuffers / 2)
		if race.Enabled { // under which a window is copied byte by byte
			size /= 8
		}
		ctx, data, ends := patient(t), pattern(size), [2]*rcqp.QP{a, b}
		var sources, targets [2]rcqp.Remote
		for i, q := range ends {
			_, sources[1-i] = expose(t, q, data)
			_, targets[1-i] = exposeWritable(t, q, make([]byte, size))
		}
		wantAlive(t, a, b)
		noError(t, together(6, func(i int) error {
			switch q, end := ends[i%2], i%2; i / 2 {
			case 0:
				return read(ctx, q, sources[end], 0, data)
			case 1:
				return errors.Join(q.Write(ctx, data, targets[end], 0), read(ctx, q, targets[end], 0, data))
			default:
				return q.Send(ctx, data[:100_000])
			}
		})())
		expect(t, a, data[:100_000])
		expect(t, b, data[:100_000])
	})
}

func TestTransfersGoOnWhileMessagesAreHeldUp(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		a, b, p := on.fullPair(t)
		ctx, written := patient(t), counters(a).BytesWritten
		sent := spawn(func() error { return a.Send(ctx, p) })
		awaitWritten(t, a, written)
		_, r := exposeWritable(t, b, make([]byte, len(p)))
		noError(t, errors.Join(a.Write(ctx, p, r, 0), read(ctx, a, r, 0, p)))
		for range 3 {
			expect(t, b, p)
		}
		noError(t, <-sent)
	})
}

func TestNoWriteLandsAfterTheWindowsClose(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		a, b := on.pair(t, cm.Config{})
		ctx, data := patient(t), pattern(300_000)
		for range scaled(20) {
			window := make([]byte, len(data))
			w, r := exposeWritable(t, a, window)
			var writes atomic.Int32
			writers := together(4, func(i int) error {
				for ; ; writes.Inc() {
					if err := b.Write(ctx, data[:len(data)>>(4*i)], r, 0); errors.Is(err, rcqp.ErrWindowClosed) {
						return nil
					} else if err != nil {
						return err
					}
				}
			})
			await(t, "the writers", func() bool { return writes.Load() >= 8 })
			noError(t, w.Close())
			clear(window)
			noError(t, writers())
			wantAlive(t, b, a)
			wantZeros(t, window)
		}
	})
}

func TestNoWriteLandsAfterTheQPsClose(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		a, b := on.pair(t, cm.Config{})
		ctx, data, window := patient(t), pattern(300_000), make([]byte, 300_000)
		_, r := exposeWritable(t, a, window)
		var writes atomic.Int32
		writer := spawn(func() (err error) {
			for ; err == nil; writes.Inc() {
				err = b.Write(ctx, data, r, 0)
			}
			return err
		})
		await(t, "the writer", func() bool { return writes.Load() >= 3 })
		noError(t, a.Close())
		clear(window)
		if err := <-writer; ctx.Err() != nil {
			t.Fatal(err)
		}
		wantZeros(t, window)
	})
}

func TestCancelledWriteLandsBeforeLaterOnes(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		a, b := on.pair(t, cm.Config{})
		window := make([]byte, 3<<20)
		_, r := exposeWritable(t, a, window)
		wantAlive(t, a, b)
		for d := 20 * time.Microsecond; d < 10*time.Millisecond; d *= 2 {
			src := bytes.Repeat([]byte{1}, len(window))
			if err := b.Write(timed(t, d), src, r, 0); err != nil {
				wantError(t, err, context.DeadlineExceeded)
			}
			copy(src, bytes.Repeat([]byte{2}, len(src)))
			noError(t, b.Write(patient(t), []byte{3}, r, 0))
			send(t, b, nil)
			expect(t, a, nil)
			if window[0] != 3 || bytes.IndexByte(window, 2) >= 0 {
				t.Fatal("the write went on after its call had returned")
			}
			clear(window)
			wantAlive(t, b, a)
			wantZeros(t, window)
		}
	})
}

// byLibrary returns two ends whose device, if they have one, takes no part in transfers.
func (on fabric) byLibrary(t *testing.T, cfg cm.Config) (a, b *rcqp.QP) {
	if on.device != nil && on.confines(t) {
		on = onCard(t, "bnxt_re")
	}
	return on.connect(t, cfg, cfg)
}

func TestCallsEndBesideAPausedPeer(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		a, b := on.byLibrary(t, cm.Config{})
		size := beyondBuffers
		window, data, dst := make([]byte, size), pattern(size), make([]byte, size)
		w, r := exposeWritable(t, a, window)
		thaw := freeze(t, a, b)
		for range 2 { // the second time, the first write has filled every buffer
			wantError(t, b.Read(brief(t), dst[:1<<20], r, 0), context.DeadlineExceeded)
			ctx, cancel := context.WithCancel(patient(t))
			time.AfterFunc(300*time.Millisecond, cancel)
			wantError(t, b.WriteBatch(ctx, scattered(data, r, 64<<10)), context.Canceled)
			_, err := b.Recv(brief(t))
			wantError(t, err, context.DeadlineExceeded)
			own, _ := expose(t, b, data)
			noError(t, own.Close())
		}
		thaw()
		noError(t, b.Write(patient(t), data[:100], r, 0))
		noError(t, read(patient(t), b, r, 0, data[:100]))
		noError(t, w.Close())
		wantZeros(t, dst)
		wantAlive(t, a, b)
	})
}

func TestOwnerDoesNotWaitForAPausedReader(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		a, b := on.byLibrary(t, cm.Config{CloseTimeout: 2 * testenv.Patience})
		data := make([]byte, beyondBuffers)
		w, r := expose(t, a, data)
		thawOwner := freeze(t, a, b)
		ctx, asked := patient(t), counters(b).BytesWritten
		reader := spawn(func() error { return b.Read(ctx, make([]byte, len(data)), r, 0) })
		awaitWritten(t, b, asked)
		thaw := freeze(t, b, a)
		written := counters(a).BytesWritten
		thawOwner()
		awaitWritten(t, a, written)
		await(t, "full buffers", func() bool {
			written = counters(a).BytesWritten
			time.Sleep(200 * time.Millisecond)
			return counters(a).BytesWritten == written
		})
		noError(t, errors.Join(w.Close(), a.Close()))
		thaw()
		wantError(t, <-reader, rcqp.ErrWindowClosed)
		_, err := b.Recv(ctx)
		wantError(t, err, io.EOF)
	})
}

func TestBatchesDoNotAllocateForEachBlock(t *testing.T) {
	if race.Enabled || testenv.Modelled() {
		t.Skip("the race detector and the card models allocate")
	}
	everywhere(t, func(t *testing.T, on fabric) {
		const count, block, limit = 256, 4 << 10, 4 // for a goroutine that answers on TCP, or a context's hook
		a, b := on.bare().pair(t, cm.Config{})
		ctx := patient(t)
		_, r := exposeWritable(t, a, make([]byte, count*block))
		wantAlive(t, a, b)
		for _, local := range [][]byte{make([]byte, count*block), pooled(t, count*block)} {
			batch := scattered(local, r, block)
			for i, call := range []func(context.Context, []rcqp.Transfer) error{b.ReadBatch, b.WriteBatch} {
				if n := testenv.Allocs(func() { noError(t, call(ctx, batch)) }); n > limit {
					t.Errorf("call %d allocates %d times", i, n)
				}
			}
		}
	})
}
