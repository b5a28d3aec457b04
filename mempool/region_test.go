package mempool_test

import (
	"strings"
	"testing"

	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/mempool"
)

func TestRegisterRefusesOverlaps(t *testing.T) {
	mem := make([]byte, 300)
	middle, err := mempool.Register(mem[100:200])
	must(t, err)
	buf := get(t, 1)
	for i, b := range [][]byte{mem, mem[100:200], mem[:101], mem[199:], mem[150:151], buf.Bytes()[1:]} {
		if _, err := mempool.Register(b); err == nil || !strings.Contains(err.Error(), "overlaps") {
			t.Errorf("range %d: got %v", i, err)
		}
	}
	must(t, buf.Release())
	if _, err := mempool.Register(mem[:0]); err == nil {
		t.Error("empty memory was registered")
	}
	for _, neighbor := range [][]byte{mem[:100], mem[200:]} {
		r, err := mempool.Register(neighbor)
		must(t, err)
		must(t, r.Close())
	}
	must(t, middle.Close())
}

func TestRegionClose(t *testing.T) {
	mem := make([]byte, 100)
	old, err := mempool.Register(mem)
	must(t, err)
	transfer := pool.Use(mem[10:20])
	if old.Close() == nil {
		t.Error("a region was closed under a transfer")
	}
	transfer.Done()
	must(t, old.Close())

	next, err := mempool.Register(mem)
	must(t, err)
	must(t, old.Close())
	if _, err := mempool.Register(mem); err == nil {
		t.Error("a second Close ended a later registration")
	}
	must(t, next.Close())
	must(t, new(mempool.Region).Close())
}
