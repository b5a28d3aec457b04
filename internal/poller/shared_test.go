package poller

import (
	"runtime"
	"testing"

	"github.com/sluice-rdma/sluice/internal/race"
)

// A connection with more waiters than spinners can start the shared poller for every message.
func TestStartingTheSharedPollerDoesNotAllocate(t *testing.T) {
	if race.Enabled {
		t.Skip("the race detector allocates")
	}
	p := New(func() Host { return Host{CPUs: 2, Procs: 2} })
	w, cond := p.NewWaiter(), new(flag)
	cond.set.Store(true)
	startAndStop := func() {
		w.Sleep(Share, cond, Load{}, nil)
		for p.spinners.Load() > 0 {
			runtime.Gosched()
		}
	}
	if n := testing.AllocsPerRun(100, startAndStop); n != 0 {
		t.Errorf("a start allocates %v times", n)
	}
}
