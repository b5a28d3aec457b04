package shm

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/internal/fifo"
)

// A testRing is both ends of a ring, and a list of what must be in it.
type testRing struct {
	t       *testing.T
	memfd   int
	out     producer
	in      consumer
	random  *rand.Rand
	noise   []byte
	pending fifo.Queue[[]byte]
}

func newTestRing(t *testing.T, position uint32) *testRing {
	fd, err := createSegment()
	must(t, err)
	segment, err := mapSegment(fd)
	must(t, err)
	t.Cleanup(func() {
		must(t, unix.Munmap(segment))
		must(t, unix.Close(fd))
	})
	q := newQP(segment, 0, roomy, 0, -1)
	source := rand.NewChaCha8([32]byte{})
	r := &testRing{t: t, memfd: fd, out: q.out, random: rand.New(source), noise: make([]byte, 2*maxMessageSize)}
	_, _ = source.Read(r.noise) // it cannot fail
	r.out.head, r.out.released, r.out.budget = position, position, &budget{limit: ringSize}
	r.out.ctl.released.store(position)
	r.in = consumer{mem: r.out.mem, ctl: r.out.ctl, next: position}
	return r
}

func (r *testRing) put(size int) bool {
	body := r.noise[r.random.IntN(maxMessageSize):][:size]
	promised := r.out.holds(size)
	ok := r.out.put(recordSend, body[:size/3], body[size/3:])
	if ok != promised {
		r.t.Fatalf("holds gave %v and put %v for %d bytes at %#x", promised, ok, size, r.out.head)
	}
	if ok {
		r.pending.Push(body)
	} else if r.pending.Len() == 0 {
		r.t.Fatalf("an empty ring refused %d bytes at %#x", size, r.out.head)
	}
	return ok
}

func (r *testRing) take(count int) {
	for range min(count, r.pending.Len()) {
		kind, body, start, err := r.in.get()
		if want := r.pending.Pop(); kind != recordSend || !bytes.Equal(body, want) {
			r.t.Fatalf("the record at %#x has kind %d and %d bytes (%v), and not the %d that were put", start, kind, len(body), err, len(want))
		}
		r.in.ctl.released.store(r.in.next)
	}
	if r.pending.Len() == 0 {
		if kind, _, start, err := r.in.get(); kind != recordNone || err != nil {
			r.t.Fatalf("an empty ring has a record of kind %d at %#x (%v)", kind, start, err)
		}
	}
}

func (r *testRing) residentBytes() int64 {
	var stat unix.Stat_t
	must(r.t, unix.Fstat(r.memfd, &stat))
	return stat.Blocks * 512
}

// The ring starts just before positions wrap at 2³².
func TestRingKeepsRecordsThroughWrapsAndTrims(t *testing.T) {
	r := newTestRing(t, 1<<32-3*ringSize)
	refusals := 0
	for range 600 {
		largest := []int{40, 3000, maxMessageSize}[r.random.IntN(3)]
		for range r.random.IntN(60) {
			if !r.put(1 + r.random.IntN(largest)) {
				refusals++
			}
		}
		if r.random.IntN(4) == 0 {
			r.out.trim(restingExtent)
			r.out.budget.limit = ringSize * r.random.Int64N(2)
		}
		r.take(r.random.IntN(80))
	}
	r.take(r.pending.Len())
	if refusals == 0 {
		t.Error("the ring never filled")
	}
}

func TestRingFillsToTheBrim(t *testing.T) {
	for _, position := range []uint32{0, ringSize / 2, ringSize - recordAlign} {
		r := newTestRing(t, position)
		for r.put(recordAlign - recordHeaderSize) {
			if r.pending.Len() > ringSize/recordAlign {
				t.Fatal("the ring took more than it holds")
			}
		}
		r.out.trim(restingExtent)
		r.take(r.pending.Len())
	}
}

func TestLightTrafficTouchesFewPages(t *testing.T) {
	r := newTestRing(t, 0)
	for range 2 * ringSize / 64 {
		r.put(64)
		r.take(1)
	}
	if got := r.residentBytes(); got > 3*int64(unix.Getpagesize()) {
		t.Errorf("%d bytes are resident", got)
	}
}

func TestTrimGivesPagesBack(t *testing.T) {
	r := newTestRing(t, 0)
	for range ringSize/maxMessageSize - 1 {
		r.put(maxMessageSize)
	}
	busy := r.residentBytes()
	r.out.trim(restingExtent) // too early to free anything, which must not disarm the next one
	r.take(r.pending.Len())
	r.out.trim(restingExtent)
	if idle := r.residentBytes(); busy < ringSize/2 || idle > 4*int64(unix.Getpagesize()) {
		t.Errorf("%d bytes were resident after a burst, and %d after the trim", busy, idle)
	}
}

func TestResidentMemoryFollowsTheBytesInFlight(t *testing.T) {
	for _, size := range []int{1 << 10, 4 << 10, 16 << 10, 64 << 10} {
		const others = ringSize / 4 // what other rings hold
		r := newTestRing(t, 0)
		r.out.budget.resident.Add(others)
		for range 100 {
			r.put(size)
			r.take(1)
		}
		most := int64(max(leastWrap, size)+size) + 3*int64(pageSize)
		if got, counted := r.residentBytes(), r.out.budget.resident.Load()-others; got > most || got > counted+int64(pageSize) {
			t.Errorf("one record of %d bytes at a time keeps %d resident, and %d are counted", size, got, counted)
		}
	}
}

func TestSpentBudgetKeepsARingSmall(t *testing.T) {
	const size = 64 << 10
	r := newTestRing(t, 0)
	r.out.budget.limit = 0
	for range 100 {
		for r.put(size) {
			continue
		}
		r.take(1)
	}
	if got := r.residentBytes(); got > 3*size {
		t.Errorf("%d bytes are resident", got)
	}
	r.take(r.pending.Len())
	r.out.trim(restingExtent)
	if got := r.out.budget.resident.Load(); got != int64(restingExtent) {
		t.Errorf("%d bytes count as resident after a trim", got)
	}
}

func TestRingInUseShrinksAfterABurst(t *testing.T) {
	const size = 64 << 10
	r := newTestRing(t, 0)
	for range 20 {
		r.put(size)
	}
	for range 20 {
		r.take(20)
		r.out.tighten()
		r.put(size)
	}
	if got := r.residentBytes(); got > 2*size+4*int64(pageSize) {
		t.Errorf("%d bytes are resident", got)
	}
}
