package ring

import (
	"errors"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/internal/limits"
	"github.com/sluice-rdma/sluice/internal/pool"
)

// spendBudget stands for other rings that have taken all, until the test ends.
func spendBudget(t *testing.T) {
	spent := budget()
	resident.Add(spent)
	t.Cleanup(func() { resident.Sub(spent) })
}

// touched returns the memory that the kernel has given the segment.
func (l *lane) touched() int {
	var stat unix.Stat_t
	must(l.t, unix.Fstat(l.memfd, &stat))
	return int(stat.Blocks * 512)
}

func TestLightTrafficTouchesFewPages(t *testing.T) {
	for _, most := range []int{ampleLimit, minLimit} {
		if most == minLimit {
			spendBudget(t)
		}
		l := newLane(t)
		for range 4 * ringSize / 1000 {
			l.write(1000)
			l.drain()
		}
		if got := l.touched(); got > most+2*os.Getpagesize() {
			t.Errorf("it touched %d bytes, want about %d", got, most)
		}
	}
}

func TestRingFillsToTheBrimAndTrimGivesThePagesBack(t *testing.T) {
	before := Bytes()
	t.Run("in use", func(t *testing.T) {
		l := newLane(t)
		idle := Bytes()
		for range 2 {
			if n := l.fill(); n < ringSize/2 || Bytes() < idle+int64(n)-minLimit {
				t.Fatalf("it took %d bytes, and counts %d", n, Bytes()-idle)
			}
			if l.from.Trim(); !l.from.Trim() {
				t.Fatal("trimming ended with bytes unread")
			}
			l.drain()
			l.write(1)
			l.drain()
			if !l.from.Trim() || l.touched() < ringSize/2 {
				t.Fatal("a ring in use was trimmed")
			}
			if l.from.Trim() || l.touched() > 2*os.Getpagesize() || Bytes() != idle {
				t.Fatalf("an idle ring has %d bytes, and counts %d more than a new one", l.touched(), Bytes()-idle)
			}
			l.write(1)
			l.drain()
		}
	})
	if Bytes() != before || segments.Load() != 0 {
		t.Errorf("%d bytes and %d segments are still counted", Bytes()-before, segments.Load())
	}
}

func TestSpentBudgetKeepsARingSmall(t *testing.T) {
	spendBudget(t)
	l := newLane(t)
	for range 10 {
		if n := l.fill(); n == 0 || n > minLimit {
			t.Fatalf("it took %d bytes", n)
		}
		l.drain()
	}
}

func TestRingNeedsNoRegisteredMemory(t *testing.T) {
	before := pool.Default().Stats()
	if newLane(t).fill(); pool.Default().Stats() != before {
		t.Errorf("the pool went from %+v to %+v", before, pool.Default().Stats())
	}
}

func TestAdmit(t *testing.T) {
	must(t, Admit())
	original := maxMappings
	defer func() { maxMappings = original }()
	defer segments.Store(0)
	for name, c := range map[string]struct{ segments, mappings int64 }{
		"half of the mappings": {5, 10},
		"the whole budget":     {budget() / minLimit, 1 << 40},
	} {
		maxMappings = func() int64 { return c.mappings }
		if segments.Store(c.segments); !errors.Is(Admit(), unix.ENOMEM) {
			t.Errorf("with %s it gave %v", name, Admit())
		}
	}
}

func TestFreeAddressesFollowTheLimit(t *testing.T) {
	var original unix.Rlimit
	must(t, unix.Getrlimit(unix.RLIMIT_AS, &original))
	used := limits.Number("/proc/self/statm", 0) * int64(os.Getpagesize())
	const room = 8 << 30
	if used+room > addressSpace || original.Cur != unix.RLIM_INFINITY {
		t.Skip("the process has more mapped than Linux promises, or has a limit already")
	}
	must(t, unix.Setrlimit(unix.RLIMIT_AS, &unix.Rlimit{Cur: uint64(used + room), Max: original.Max}))
	defer func() { must(t, unix.Setrlimit(unix.RLIMIT_AS, &original)) }()
	segments.Store(room / segmentSize)
	defer segments.Store(0)
	if free := freeAddresses(); free > room+room/8 || free < room/2 || !errors.Is(Admit(), unix.ENOMEM) {
		t.Errorf("%d bytes are free, and Admit gave %v", free, Admit())
	}
}
