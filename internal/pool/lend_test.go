package pool_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

func lend(t *testing.T, p *pool.Pool, size int) pool.Buffer {
	t.Helper()
	b, err := p.Lend(size)
	if err != nil {
		t.Fatal(err)
	}
	return b
}

type outcome struct {
	pool.Buffer
	err error
}

// await returns once the call has ended or waits.
func await(ctx context.Context, p *pool.Pool, size int) chan outcome {
	done := make(chan outcome, 1)
	go func() {
		b, err := p.Await(ctx, size)
		done <- outcome{b, err}
	}()
	synctest.Wait()
	return done
}

func TestCloseFit(t *testing.T) {
	for size := 0; size <= 1<<30; size += 1 + size/37 {
		got := pool.CloseFit(size)
		if got < max(size, 1) || got-size > max(size/4, unit) || got%unit != 0 || pool.CloseFit(got) != got {
			t.Fatalf("%d bytes get %d", size, got)
		}
	}
}

func TestWaitersAreServedInOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := pool.New(4 * unit)
		defer p.Trim()
		first, second := lend(t, p, 2*unit), lend(t, p, 2*unit)
		large, small := await(t.Context(), p, 4*unit), await(t.Context(), p, unit)
		first.Release()
		synctest.Wait()
		if _, err := p.Lend(unit); !errors.Is(err, pool.ErrExhausted) || len(large)+len(small) > 0 {
			t.Fatalf("a small buffer passed the large one, and Lend gave %v", err)
		}
		second.Release()
		(<-large).Release()
		(<-small).Release()
	})
}

func TestWaitsEnd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := pool.New(4 * unit)
		defer p.Trim()
		defer lend(t, p, 2*unit).Release()
		ctx, cancel := context.WithCancel(t.Context())
		cancelled, behind := await(ctx, p, 3*unit), await(t.Context(), p, unit)
		cancel()
		if err := (<-cancelled).err; !errors.Is(err, context.Canceled) || !errors.Is(err, pool.ErrExhausted) {
			t.Errorf("a cancelled wait gave %v", err)
		}
		(<-behind).Release()
		(<-await(ctx, p, unit)).Release() // which takes no wait

		fits, outgrown := await(t.Context(), p, 3*unit), await(t.Context(), p, 4*unit)
		p.SetLimit(3 * unit)
		for _, err := range []error{(<-outgrown).err, (<-await(t.Context(), p, 4*unit)).err} {
			if !errors.Is(err, pool.ErrExhausted) || !strings.Contains(err.Error(), "never") {
				t.Errorf("a buffer beyond the limit gave %v", err)
			}
		}
		p.SetLimit(5 * unit)
		(<-fits).Release()
	})
}

func TestNoWakeUpIsLost(t *testing.T) {
	p := testenv.NewPool(t, 6*unit)
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	defer cancel()
	var wg sync.WaitGroup
	for user := range 8 {
		wg.Go(func() {
			for i := range 500 {
				b, err := p.Await(ctx, (1+(user+i)%6)*unit)
				if err != nil || ctx.Err() != nil || p.Stats().UnpinnedBytes > 6*unit {
					t.Errorf("got %v, %v and %+v", err, ctx.Err(), p.Stats())
					return
				}
				b.Release()
			}
		})
	}
	wg.Wait()
}

func TestMixedSizesStopRegistering(t *testing.T) {
	const largest = 512 * unit
	for _, limit := range []int64{2 * largest, 4 * largest, 64 * largest} {
		p, dev := testenv.NewPool(t, limit), new(card)
		var warm int64
		for round := range 6 {
			warm = dev.registrations.Load()
			for eighths := 5; eighths <= 8; eighths++ {
				b := lend(t, p, largest/8*eighths)
				if err := transfer(b.Bytes(), dev); err != nil {
					t.Fatalf("round %d: %v", round, err)
				}
				b.Release()
			}
		}
		if n := dev.registrations.Load() - warm; n > 0 {
			t.Errorf("with a budget of %d, the last round made %d registrations", limit, n)
		}
	}
}

func TestFullCacheLeavesAReserve(t *testing.T) {
	p, dev := testenv.NewPool(t, 16*unit), new(card)
	release(reserve(t, p, dev, unit, 1))
	cache := lend(t, p, 16*unit)
	connections := reserve(t, p, nil, unit, 4)
	if _, err := p.Reserve(nil, unit); !errors.Is(err, pool.ErrExhausted) {
		t.Errorf("a buffer beyond the reserve gave %v", err)
	}
	release(connections)
	if _, err := p.Lend(unit); !errors.Is(err, pool.ErrExhausted) {
		t.Errorf("the cache asked for the reserve, and got %v", err)
	}
	if dev.pinned.Load() != unit {
		t.Error("a lack of unpinned memory cost a card its warm slab")
	}
	cache.Release()
	defer release(reserve(t, p, nil, unit, 16))
	if _, err := p.Reserve(nil, unit); !errors.Is(err, pool.ErrExhausted) {
		t.Errorf("with no cache, a buffer beyond the limit gave %v", err)
	}
}
