package rcqp_test

import (
	"errors"
	"math"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/sluice-rdma/sluice/cm"
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/rcqp"
)

func mapMemory(t *testing.T, fd, size, protection, flags int) []byte {
	t.Helper()
	b, err := syscall.Mmap(fd, 0, size, protection, flags)
	noError(t, err)
	t.Cleanup(func() { noError(t, syscall.Munmap(b)) })
	return b
}

func mapFile(t *testing.T, data []byte, protection int) (*os.File, []byte) {
	t.Helper()
	f, err := os.Create(filepath.Join(t.TempDir(), "blocks"))
	noError(t, err)
	t.Cleanup(func() { f.Close() })
	_, err = f.Write(data)
	noError(t, err)
	return f, mapMemory(t, int(f.Fd()), len(data), protection, syscall.MAP_SHARED)
}

func TestShrunkenFileFailsOnlyTheCall(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		const size, left = 3 << 20, 3 << 19
		data := pattern(size)
		f, file := mapFile(t, data, syscall.PROT_READ|syscall.PROT_WRITE)
		a, b := on.connect(t, cm.Config{MaxMessageSize: size}, cm.Config{MaxMessageSize: size})
		if on.device != nil { // as for a file on disk, which the test's folder may not be on
			on.device.FailStep("Register")
		}
		_, mapped := exposeWritable(t, a, file)
		if on.device != nil {
			on.device.FailStep("")
		}
		_, plain := exposeWritable(t, b, make([]byte, size))
		wantAlive(t, a, b)
		ctx := patient(t)
		noError(t, read(ctx, b, mapped, 0, data))
		noError(t, f.Truncate(left))

		// The fault comes at the start of a frame, within one, and in a later one.
		for _, c := range [][2]int{{left, 1}, {left - 100, 200}, {left, 100_000}, {left - 100_000, 200_000}, {0, size}} {
			at, n := int64(c[0]), c[1]
			for what, call := range map[string]func() error{
				"reading its window": func() error { return b.Read(ctx, make([]byte, n), mapped, at) },
				"writing its window": func() error { return b.Write(ctx, data[at:][:n], mapped, at) },
				"writing from it":    func() error { return a.Write(ctx, file[at:][:n], plain, at) },
				"reading into it":    func() error { return a.Read(ctx, file[at:][:n], plain, at) },
				"sending it":         func() error { return a.Send(ctx, file[at:][:n]) },
				"sending a batch": func() error {
					_, err := a.SendBatch(ctx, [][]byte{file[at:][:n], nil})
					return err
				},
			} {
				if err := call(); !errors.Is(err, syscall.EFAULT) {
					t.Fatalf("%s, %d bytes at %d: got %v", what, n, at, err)
				}
				wantAlive(t, a, b)
			}
		}
		noError(t, errors.Join(b.Write(ctx, data[:left], mapped, 0), read(ctx, b, mapped, 0, data[:left])))
	})
}

func TestReadOnlyFileIsServed(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		data := pattern(300_000)
		_, file := mapFile(t, data, syscall.PROT_READ)
		a, b := on.connect(t, cm.Config{}, cm.Config{})
		_, r := expose(t, a, file)
		_, plain := exposeWritable(t, b, make([]byte, len(data)))
		wantAlive(t, a, b)
		noError(t, read(patient(t), b, r, 0, data))
		noError(t, errors.Join(a.Write(patient(t), file, plain, 0), read(patient(t), a, plain, 0, data)))
	})
}

func TestWindowOverTwoGiB(t *testing.T) {
	if math.MaxInt == math.MaxInt32 || testenv.InVM() {
		t.Skip("it needs 64 bits, and a device that does not pin")
	}
	everywhere(t, func(t *testing.T, on fabric) {
		size := int64(3<<30 + 4096)
		window := mapMemory(t, -1, int(size), syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_PRIVATE|syscall.MAP_ANON|syscall.MAP_NORESERVE)
		var cfg cm.Config
		backend.Inject(&cfg, backend.Set{Pool: testenv.NewPool(t, 2*size)})
		a, b := on.pair(t, cfg)
		w, r := exposeWritable(t, a, window)
		wantAlive(t, a, b)
		local := make([]byte, 5*1000)
		var batch []rcqp.Transfer
		for i, at := range []int64{0, 1<<30 - 1, 2<<30 - 500, 3<<30 - 1000, size - 1000} {
			batch = append(batch, rcqp.Transfer{Local: local[i*1000:][:1000], Remote: r, Offset: at})
		}
		wantRoundTrip(t, b, a, batch, local, window)
		if on.device != nil && (on.reads.Load() != 5000 || on.writes.Load() != 5000) {
			t.Errorf("the device read %d bytes, and wrote %d", on.reads.Load(), on.writes.Load())
		}
		noError(t, w.Close())
	})
}
