package shm

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

func TestWhatTheRingHoldsNeedsNoSender(t *testing.T) {
	a, b := heapPair(roomy)
	postRecvs(t, b, roomy.RecvDepth, 8)
	msg, sent := make([]byte, 60<<10), 0
	for ; a.Holds(len(msg)); sent++ {
		must(t, send(a, msg, false))
		if a.waiting.Len() > 0 {
			t.Fatalf("message %d waits in this process", sent)
		}
	}
	if _, busy, _ := a.Poll(nil); busy || sent < ringSize/len(msg)-1 || a.out.ctl.starved.load() == 0 {
		t.Fatalf("after %d messages, busy is %v and starved %d", sent, busy, a.out.ctl.starved.load())
	}
}

func TestPollIsBusyOnceTheRingHoldsWhatItRefused(t *testing.T) {
	a, b := heapPair(roomy)
	const size = 60 << 10
	postRecvs(t, b, roomy.RecvDepth-2, size)
	for a.Holds(size) {
		must(t, send(a, make([]byte, size), false))
	}
	poll(t, b)
	postRecvs(t, b, roomy.RecvDepth/2, size) // which ends the views
	poll(t, b)
	if _, busy, err := a.Poll(make([]verbs.Completion, 1)); !busy || err != nil || !a.Holds(size) {
		t.Errorf("busy is %v, with %v", busy, err)
	}
}

func TestTrimFreesOnlyAnEmptyWill(t *testing.T) {
	if willSize%os.Getpagesize() != 0 {
		t.Skip("a will shares its pages")
	}
	fd, err := createSegment()
	must(t, err)
	defer unix.Close(fd)
	segment, err := mapSegment(fd)
	must(t, err)
	defer func() { must(t, unix.Munmap(segment)) }()
	a, b := newQP(segment, 0, roomy, 128, -1), newQP(segment, 1, roomy, 128, -1)
	own, others := a.Wills()
	_, seen := b.Wills()
	own[0], own[willSize-1], others[100] = 1, 2, 3
	a.Trim(false)
	if seen[willSize-1] != 2 || &own[0] != &segment[8<<10] || &others[0] != &segment[36<<10] {
		t.Error("the peer does not find the will")
	}
	own[0] = 0
	a.Trim(false)
	if seen[willSize-1] != 0 || others[100] != 3 {
		t.Errorf("its own will has %d, and the peer's %d", seen[willSize-1], others[100])
	}
}
