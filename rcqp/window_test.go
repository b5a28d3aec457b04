package rcqp_test

import (
	"bytes"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"math"
	"net"
	"slices"
	"syscall"
	"testing"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/cm"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/mempool"
	"github.com/sluice-rdma/sluice/rcqp"
)

// expose returns a window, and its Remote as a peer would get it.
func expose(t *testing.T, q *rcqp.QP, b []byte) (w *rcqp.Window, r rcqp.Remote) {
	t.Helper()
	return exposeWith(t, q.Expose, b)
}

func exposeWritable(t *testing.T, q *rcqp.QP, b []byte) (w *rcqp.Window, r rcqp.Remote) {
	t.Helper()
	return exposeWith(t, q.ExposeWritable, b)
}

func exposeWith(t *testing.T, open func(context.Context, []byte) (*rcqp.Window, error), b []byte) (w *rcqp.Window, r rcqp.Remote) {
	t.Helper()
	w, err := open(patient(t), b)
	noError(t, err)
	wire, err := w.Remote().MarshalBinary()
	noError(t, errors.Join(err, r.UnmarshalBinary(wire)))
	return w, r
}

func read(ctx context.Context, q *rcqp.QP, from rcqp.Remote, offset int, want []byte) error {
	got := make([]byte, len(want))
	if err := q.Read(ctx, got, from, int64(offset)); err != nil {
		return err
	}
	if !bytes.Equal(got, want) {
		return fmt.Errorf("the %d bytes at offset %d are wrong", len(want), offset)
	}
	return nil
}

func TestManyReadsAtOnce(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		a, b := on.pair(t, cm.Config{})
		ctx, data := patient(t), pattern(100_000)
		for owner, reader := range map[*rcqp.QP]*rcqp.QP{a: b, b: a} {
			_, r := expose(t, owner, data)
			noError(t, together(64, func(i int) (err error) {
				for j := 0; j < scaled(20) && err == nil; j++ {
					offset := i*1201 + j
					err = read(ctx, reader, r, offset, data[offset:][:1+i*j*7])
				}
				return err
			})())
		}
	})
}

func TestReadRanges(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		a, b := on.pair(t, cm.Config{})
		ctx, data := patient(t), pattern(5000)[7:][:1000]
		_, r := expose(t, a, data)
		if r.Size() != 1000 {
			t.Errorf("the size is %d", r.Size())
		}
		for _, c := range [][2]int{{0, 1000}, {0, 1}, {999, 1}, {333, 334}, {0, 0}, {1000, 0}} {
			noError(t, read(ctx, b, r, c[0], data[c[0]:][:c[1]]))
		}
		for _, c := range [][2]int64{{0, 1001}, {1, 1000}, {1000, 1}, {1001, 0}, {-1, 1}, {math.MaxInt64, 2}, {math.MinInt64, 0}} {
			if err := b.Read(ctx, make([]byte, c[1]), r, c[0]); err == nil {
				t.Errorf("read %d bytes at offset %d", c[1], c[0])
			}
		}
		wantAlive(t, a, b)
		copy(data, "changed")
		wantAlive(t, a, b)
		noError(t, read(ctx, b, r, 0, []byte("changed")))
		if _, err := a.Expose(ctx, nil); err == nil {
			t.Error("exposed nothing")
		}
	})
}

func TestLargeReads(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		const size = 2<<20 + 4097
		pooled := func() []byte {
			buf, err := mempool.Get(size)
			noError(t, err)
			t.Cleanup(func() { noError(t, buf.Release()) })
			return buf.Bytes()[:size]
		}
		sources, targets := [][]byte{make([]byte, size), pooled()}, [][]byte{make([]byte, size), pooled()}
		a, b := on.pair(t, cm.Config{})
		data := pattern(size)
		for _, source := range sources {
			copy(source, data)
			w, r := expose(t, a, source)
			for _, target := range targets {
				clear(target)
				noError(t, b.Read(patient(t), target[1:size-2], r, 3))
				wantBytes(t, target, slices.Concat([]byte{0}, data[3:], []byte{0, 0}))
			}
			noError(t, w.Close())
		}
	})
}

func TestCancelledReads(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		a, b := on.pair(t, cm.Config{})
		data := pattern(1 << 20)
		w, r := expose(t, a, data)
		dst := make([]byte, len(data))
		wantError(t, b.Read(timed(t, 0), dst, r, 0), context.DeadlineExceeded)
		_, err := a.Expose(timed(t, 0), data)
		wantError(t, err, context.DeadlineExceeded)
		for d := 20 * time.Microsecond; d < 5*time.Millisecond; d *= 2 {
			if err := b.Read(timed(t, d), dst, r, 0); err != nil {
				wantError(t, err, context.DeadlineExceeded)
			} else {
				wantBytes(t, dst, data)
			}
			clear(dst)
			noError(t, read(patient(t), b, r, 0, data[:100]))
			wantBytes(t, dst, make([]byte, len(dst)))
		}
		noError(t, w.Close())
		wantAlive(t, a, b)
	})
}

func TestCloseUnderReaders(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		a, b := on.pair(t, cm.Config{})
		ctx, data := patient(t), pattern(300_000)
		_, other := expose(t, a, data[:10])
		for range scaled(20) {
			source := slices.Clone(data)
			w, r := expose(t, a, source)
			var reads atomic.Int32
			readers := together(6, func(i int) error {
				for {
					err := read(ctx, b, r, 0, data[:len(data)>>(3*i)])
					if errors.Is(err, rcqp.ErrWindowClosed) {
						return nil
					} else if err != nil {
						return err
					}
					reads.Inc()
				}
			})
			await(t, "the readers", func() bool { return reads.Load() >= 6 })
			noError(t, w.Close())
			clear(source)
			noError(t, readers())
			noError(t, w.Close())
		}
		noError(t, read(ctx, b, other, 0, data[:10]))
		wantAlive(t, a, b)
	})
}

func TestCloseWithAFullByteWindow(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		a, b, p := on.fullPair(t)
		w, r := expose(t, a, p)
		noError(t, w.Close())
		wantError(t, read(patient(t), b, r, 0, p), rcqp.ErrWindowClosed)
		expect(t, b, p)
	})
}

func TestCloseGivesUpOnAFrozenReader(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		a, b := on.pair(t, cm.Config{CloseTimeout: 50 * time.Millisecond})
		w, r := expose(t, a, pattern(10))
		thaw := freeze(t, b, a)
		noError(t, w.Close())
		thaw()
		wantError(t, read(patient(t), b, r, 0, pattern(10)), rcqp.ErrWindowClosed)
		wantAlive(t, a, b)
	})
}

func TestThousandsOfWindows(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		testenv.CheckLeaks(t)
		a, b := on.pair(t, cm.Config{})
		ctx, data := patient(t), pattern(64)
		_, lasting := expose(t, a, data)
		noError(t, together(4, func(i int) error {
			owner, reader := a, b
			if i%2 == 1 {
				owner, reader = b, a
			}
			for range scaled(600) {
				w, err := owner.Expose(ctx, data)
				if err != nil {
					return err
				}
				if err := errors.Join(read(ctx, reader, w.Remote(), 0, data), w.Close()); err != nil {
					return err
				}
				if err := read(ctx, reader, w.Remote(), 0, data); !errors.Is(err, rcqp.ErrWindowClosed) {
					return errors.Join(errors.New("a stale Remote did not give ErrWindowClosed"), err)
				}
			}
			return nil
		})())
		noError(t, read(ctx, b, lasting, 0, data))
	})
}

func TestForeignRemotes(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		a, b := on.pair(t, cm.Config{})
		c, d := on.pair(t, cm.Config{})
		data := pattern(10)
		_, own := expose(t, b, data)
		_, other := expose(t, c, data)
		expose(t, a, data) // which has the same number as those
		for what, r := range map[string]rcqp.Remote{"its own": own, "another QP's": other, "the zero": {}} {
			if err := b.Read(patient(t), make([]byte, r.Size()), r, 0); err == nil {
				t.Errorf("a QP read %s Remote", what)
			}
		}
		wantAlive(t, a, b)
		wantAlive(t, c, d)
	})
}

func TestCloseWithOpenWindows(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		testenv.CheckLeaks(t)
		a, b := on.pair(t, cm.Config{})
		ctx, data := patient(t), pattern(50_000)
		w, r := expose(t, a, data)
		_, back := expose(t, b, data)
		for i := range 10 {
			expose(t, a, data[i:])
		}
		var reads atomic.Int32
		reader := spawn(func() (err error) {
			for ; err == nil; reads.Inc() {
				err = read(ctx, b, r, 0, data)
			}
			return err
		})
		await(t, "the reader", func() bool { return reads.Load() > 0 })
		noError(t, a.Close())
		for _, err := range []error{<-reader, read(ctx, b, r, 0, data)} {
			wantError(t, err, rcqp.ErrWindowClosed)
			wantError(t, err, syscall.EPIPE)
		}
		wantError(t, read(ctx, a, back, 0, data), net.ErrClosed)
		noError(t, w.Close())
	})
}

// The version, the token, the window, its size, that it is writable, zeros and the checksum.
const goldenRemote = "02" + "44332211" + "0700000000000000" + "0100000001000000" + "01" + "0000000000000000000000" + "39edd9c1"

func TestGoldenRemote(t *testing.T) {
	wire, err := hex.DecodeString(goldenRemote)
	noError(t, err)
	var r rcqp.Remote
	noError(t, r.UnmarshalBinary(wire))
	if got, want := fmt.Sprint(r), "{287454020 true 7 4294967297}"; got != want || r.Size() != 1<<32+1 {
		t.Errorf("got %s of size %d, want %s", got, r.Size(), want)
	}
	again, err := r.MarshalBinary()
	noError(t, err)
	wantBytes(t, again, wire)
}

func TestDamagedRemotes(t *testing.T) {
	wire, err := hex.DecodeString(goldenRemote)
	noError(t, err)
	damaged := [][]byte{append(slices.Clone(wire), 0), make([]byte, len(wire))}
	for i := range wire {
		damaged = append(damaged, wire[:i])
		for bit := range 8 {
			b := slices.Clone(wire)
			b[i] ^= 1 << bit
			damaged = append(damaged, b)
		}
	}
	for _, b := range damaged {
		var r rcqp.Remote
		if err := r.UnmarshalBinary(b); err == nil || r != (rcqp.Remote{}) {
			t.Errorf("%x gave %v and the error %v", b, r, err)
		}
	}
}
