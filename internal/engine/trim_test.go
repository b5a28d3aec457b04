//go:build linux

package engine_test

import (
	"os"
	"testing"

	"github.com/sluice-rdma/sluice/internal/shm"
	"github.com/sluice-rdma/sluice/mempool"
)

// Frames this small are no bulk data, which alone starts a trim on a card.
func TestRingShrinksAfterSmallFrames(t *testing.T) {
	p, err := shm.Open()
	check(t, err)
	before := mempool.ReadStats().RingBytes
	resting := before + 2*int64(max(os.Getpagesize(), 8<<10))
	a, b := pair(t, p)
	peak := before
	for range 64 {
		check(t, pass(a, b, 1<<10))
		peak = max(peak, mempool.ReadStats().RingBytes)
	}
	if peak-before < 16<<10 {
		t.Fatalf("the rings grew by only %d bytes", peak-before)
	}
	until(t, "the ring shrinks", func() bool { return mempool.ReadStats().RingBytes <= resting })
}
