package shm

import (
	"errors"
	"math/bits"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func TestSegmentsTakeAtMostHalfOfTheRoom(t *testing.T) {
	for remedy, c := range map[string]struct {
		room
		want int64
	}{
		"RLIMIT_AS":        {room{201 * segmentSize, 1000}, 100},
		"vm.max_map_count": {room{1 << 40, 1000}, 500},
	} {
		segments := int64(0)
		for c.admits(segments) == nil {
			segments++
			c.bytes -= segmentSize
		}
		if err := c.admits(segments); segments != c.want || !errors.Is(err, unix.ENOMEM) || !strings.Contains(err.Error(), remedy) {
			t.Errorf("%d segments were admitted, and then: %v; want %d, and a word of %s", segments, err, c.want, remedy)
		}
	}
}

func TestRoomFollowsTheLimitOnAddressSpace(t *testing.T) {
	var before unix.Rlimit
	must(t, unix.Getrlimit(unix.RLIMIT_AS, &before))
	const far = 1 << 50
	if before.Cur < far || bits.UintSize == 32 {
		t.Skip("the address space is limited already")
	}
	must(t, unix.Setrlimit(unix.RLIMIT_AS, &unix.Rlimit{Cur: far, Max: before.Max}))
	defer func() { must(t, unix.Setrlimit(unix.RLIMIT_AS, &before)) }()
	if got := readRoom().bytes; got >= far || got < far/2 {
		t.Errorf("with a limit of %d bytes, %d count as free", int64(far), got)
	}
}

func TestQPIsRefusedWithoutRoom(t *testing.T) {
	many := readRoom().mappings
	process.segments.Add(many)
	defer process.segments.Sub(many)
	e := &endpoint{fd: -1, memfd: -1, cqDepth: 1}
	if _, _, err := e.CreateQP(roomy, nil); !errors.Is(err, unix.ENOMEM) {
		t.Errorf("got %v, want ENOMEM", err)
	}
}
