//go:build linux

package soak

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"runtime"
	"runtime/debug"
	"runtime/pprof"
	"sync"
	"testing"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

var duration = flag.Duration("soak", 2*time.Second, "how long to soak")

func TestMain(m *testing.M) { testenv.Main(m) }

// The run is cut into periods. After each, the load pauses with the listeners and
// the lasting connections open, and what the process holds is counted.
const periods = 10

func TestSoak(t *testing.T) {
	w := newWorld(t)
	jobs := []struct {
		name string
		run  func(*rand.Rand) error
		done *atomic.Int64
	}{
		{name: "lasting streams", run: w.useLastingStream}, {name: "short streams", run: w.churn}, {name: "broken streams", run: w.breakStream},
		{name: "calls", run: w.call}, {name: "calls", run: w.call}, {name: "broken clients", run: w.breakClient},
		{name: "streams across a switch", run: w.shaky.stream}, {name: "calls across a switch", run: w.shaky.call},
	}
	for i := range jobs {
		jobs[i].done = atomic.NewInt64(0)
	}
	var first holdings
	for period := range periods {
		ctx, cancel := context.WithTimeout(t.Context(), *duration/periods)
		var wg sync.WaitGroup
		for i := range jobs {
			job, seed := &jobs[i], rand.Uint64()
			wg.Go(func() {
				r := rand.New(rand.NewPCG(seed, 0))
				for ctx.Err() == nil {
					watchdog := time.AfterFunc(2*testenv.Patience, func() { hung(job.name) })
					if err := job.run(r); err != nil {
						t.Errorf("%s: %v", job.name, err)
						cancel()
					}
					watchdog.Stop()
					job.done.Inc()
				}
			})
		}
		wg.Wait()
		cancel()
		if t.Failed() {
			return
		}
		if *duration < time.Minute && period != 0 && period != periods-1 {
			continue
		}
		var now holdings
		testenv.Eventually(t, func() error {
			now = count()
			if period == 0 {
				first = now
			}
			return now.within(first)
		})
		t.Logf("period %d: %d MiB checked; %+v", period+1, w.checked.Load()>>20, now)
	}
	for i := range jobs {
		t.Logf("%d %s", jobs[i].done.Load(), jobs[i].name)
	}
}

func hung(job string) {
	_ = pprof.Lookup("goroutine").WriteTo(os.Stderr, 2)
	panic("one of the " + job + " hangs")
}

type holdings struct{ Goroutines, Descriptors, HeapKiB, ResidentKiB, PoolKiB int }

func count() holdings {
	runtime.GC() // a sync.Pool empties in two
	debug.FreeOSMemory()
	pool.Default().Trim()
	var mem runtime.MemStats
	runtime.ReadMemStats(&mem)
	descriptors, _ := os.ReadDir("/proc/self/fd")
	statm, _ := os.ReadFile("/proc/self/statm")
	var size, resident int
	_, _ = fmt.Sscan(string(statm), &size, &resident)
	pooled := pool.Default().Stats()
	return holdings{runtime.NumGoroutine(), len(descriptors), int(mem.HeapAlloc >> 10), resident * os.Getpagesize() >> 10, int(pooled.PinnedBytes+pooled.UnpinnedBytes) >> 10}
}

// within allows for what the runtime keeps, and for the last two broken devices,
// which the dialer remembers with the bodies that they were moving.
func (h holdings) within(first holdings) error {
	if h.Goroutines > first.Goroutines+4 || h.Descriptors > first.Descriptors || h.PoolKiB > first.PoolKiB+1<<10 ||
		h.HeapKiB > first.HeapKiB+6<<10 || h.ResidentKiB > 2*first.ResidentKiB+128<<10 {
		return fmt.Errorf("the process holds %+v, and held %+v", h, first)
	}
	return nil
}
