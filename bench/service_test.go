package main

import (
	"errors"
	"io"
	"maps"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"
)

func TestServiceAndMemoryWorkloads(t *testing.T) {
	if inVM() {
		t.Skip("they do not depend on the fabric")
	}
	out, err := bench(t, append(smokeArgs(), "-contenders", "sluice-tcp|go-tcp|rpc-shm|grpc-tcp", "-connections", "10",
		"-workloads", "service-(mixed|work|sleep|open-5k)|memory-64k-250")...)
	if err != nil {
		t.Fatal(err)
	}
	wantRows(t, out, map[string]int{"sluice-rpc-shm": 4, "grpc-tcp": 4})
	wantLines(t, out, `sluice-tcp +10 +64 KiB every 250ms( +[1-9][\d.]+ MiB){6} +\d+% +\d+\.\d\dx$`)
}

func TestMixedCallerKeepsItsShares(t *testing.T) {
	got := map[int]int{}
	call := mixedCaller([]sizeShare{{1, 3}, {9, 1}}, func(req []byte) ([]byte, error) {
		got[len(req)]++
		return req, nil
	})
	err := errors.Join(call.repeat(8, nil, false), call(true))
	if want := map[int]int{1: 7, 9: 3}; err != nil || !maps.Equal(got, want) {
		t.Errorf("two cycles and a check made %v, want %v; error %v", got, want, err)
	}
}

// All calls are due at once, and only the first is slow.
func TestOpenLoopCountsTheWaitBehindAStall(t *testing.T) {
	const stall = 5 * time.Millisecond
	left := stall
	c := newCallClient(&workload{calls: callWorkload{callers: 1, perSecond: 1e9}}, io.NopCloser(nil), func() caller {
		return func(bool) error {
			time.Sleep(left)
			left = 0
			return nil
		}
	})
	times := make([]time.Duration, 10)
	if err := c.run(len(times), times); err != nil || slices.Min(times) < stall-time.Microsecond {
		t.Errorf("got %v and error %v, want at least %v each", times, err, stall)
	}
}

func TestResidentCountsSharedMappings(t *testing.T) {
	const size = 64 << 20
	if inVM() {
		t.Skip("it does not depend on the fabric")
	}
	mem, err := syscall.Mmap(-1, 0, size, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_SHARED|syscall.MAP_ANON)
	if err != nil {
		t.Fatal(err)
	}
	clear(mem)
	share, whole, err := resident(os.Getpid())
	if err := errors.Join(err, syscall.Munmap(mem)); err != nil || share < size || whole < share {
		t.Errorf("got a share of %d in %d bytes, want at least %d; error %v", share, whole, size, err)
	}
}
