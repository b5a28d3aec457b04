package mempool_test

import (
	"errors"
	"math"
	"strings"
	"testing"

	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
	"github.com/sluice-rdma/sluice/mempool"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func get(t *testing.T, size int) mempool.Buffer {
	t.Helper()
	b, err := mempool.Get(size)
	must(t, err)
	return b
}

func TestSizeClasses(t *testing.T) {
	for size, want := range map[int]int{0: 4096, 1: 4096, 4096: 4096, 4097: 8192, 1 << 20: 1 << 20, 1<<20 + 1: 2 << 20} {
		b := get(t, size)
		if mem := b.Bytes(); len(mem) != want || cap(mem) != want || verbs.Address(mem)%4096 != 0 {
			t.Errorf("Get(%d) gave %d of %d bytes at %p, want %d", size, len(mem), cap(mem), mem, want)
		}
		must(t, b.Release())
	}
	for _, size := range []int{-1, 1<<30 + 1, math.MaxInt} {
		if _, err := mempool.Get(size); err == nil {
			t.Errorf("Get(%d) succeeded", size)
		}
	}
}

func TestStaleHandleLeavesTheNextOwnerAlone(t *testing.T) {
	old := get(t, 1)
	must(t, old.Release())
	next := get(t, 1)
	for _, stale := range []mempool.Buffer{old, {}} {
		if err := stale.Release(); !errors.Is(err, mempool.ErrReleased) || stale.Bytes() != nil {
			t.Errorf("a stale handle has %d bytes, and releasing it gave %v", len(stale.Bytes()), err)
		}
	}
	must(t, next.Release())
}

func TestLimit(t *testing.T) {
	const limit = 64 << 10
	before := mempool.ReadStats()
	must(t, mempool.SetLimit(limit))
	t.Cleanup(func() {
		must(t, mempool.SetLimit(0))
		if s := mempool.ReadStats(); s.PinnedLimit != before.PinnedLimit || s.UnpinnedLimit != before.UnpinnedLimit {
			t.Errorf("the default was %+v, and is now %+v", before, s)
		}
	})
	for _, bad := range []int64{-1, 4095} {
		if mempool.SetLimit(bad) == nil {
			t.Errorf("SetLimit(%d) succeeded", bad)
		}
	}

	b := get(t, limit)
	if _, err := mempool.Get(1); !errors.Is(err, mempool.ErrExhausted) || !strings.Contains(err.Error(), "SetLimit") {
		t.Errorf("a Get beyond the limit gave %v", err)
	}
	want := mempool.Stats{PinnedLimit: limit, UnpinnedBytes: limit, UnpinnedLimit: limit, Buffers: 1, Refusals: before.Refusals + 1}
	if got := mempool.ReadStats(); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
	must(t, b.Release())
	must(t, get(t, 1).Release())
}

func TestReuseDoesNotAllocate(t *testing.T) {
	if n := testing.AllocsPerRun(100, func() { must(t, get(t, 1).Release()) }); n > 0 {
		t.Errorf("%v allocations for each Get and Release", n)
	}
}

func TestGetContextFitsClosely(t *testing.T) {
	for size, want := range map[int]int{0: 4096, 10_000: 12288, 1 << 20: 1 << 20, 9 << 20: 10 << 20} {
		b, err := mempool.GetContext(t.Context(), size)
		must(t, err)
		if mem := b.Bytes(); len(mem) != want || verbs.Address(mem)%4096 != 0 {
			t.Errorf("%d bytes got %d at %p, want %d", size, len(mem), mem, want)
		}
		must(t, b.Release())
	}
	for _, size := range []int{-1, 1<<30 + 1, math.MaxInt} {
		if _, err := mempool.GetContext(t.Context(), size); err == nil {
			t.Errorf("%d bytes got a buffer", size)
		}
	}
}
