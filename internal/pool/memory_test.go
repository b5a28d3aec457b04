package pool_test

import (
	"errors"
	"os"
	"testing"

	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

func adopt(t *testing.T, p *pool.Pool, mem []byte) *pool.Memory {
	t.Helper()
	m, err := p.Adopt(mem)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := m.Close(); err != nil {
			t.Error(err)
		}
	})
	return m
}

// transfer registers the memory around b, as a call does, and is done with it.
func transfer(b []byte, dev *card) error {
	m := pool.Use(b)
	defer m.Done()
	_, err := m.RegionOn(dev)
	return err
}

func TestUseFindsOnlyWholeRanges(t *testing.T) {
	p, mem := testenv.NewPool(t, 0), make([]byte, 400)
	high, low := adopt(t, p, mem[200:300]), adopt(t, p, mem[100:200])
	for r, want := range map[[2]int]*pool.Memory{{100, 200}: low, {199, 200}: low, {200, 201}: high, {99, 101}: nil, {199, 201}: nil, {299, 301}: nil, {300, 301}: nil} {
		got := pool.Use(mem[r[0]:r[1]])
		if got != want {
			t.Errorf("the range %v was placed wrongly", r)
		}
		if got != nil {
			got.Done()
		}
	}
}

func TestMemoryIsRegisteredOncePerDevice(t *testing.T) {
	mem, cards := make([]byte, 3*unit), []*card{{}, {}}
	m := adopt(t, testenv.NewPool(t, 0), mem)
	for i := range 6 {
		if err := transfer(mem[i:], cards[i%2]); err != nil {
			t.Fatal(err)
		}
	}
	cards[0].stuck.Store(true)
	if m.Close() == nil {
		t.Error("Close hid that a device holds on to the memory")
	}
	cards[0].stuck.Store(false)
	err := m.Close()
	for _, dev := range cards {
		if err != nil || dev.registrations.Load() != 1 || dev.pinned.Load() != 0 {
			t.Errorf("after %d registrations, Close gave %v and left %d bytes", dev.registrations.Load(), err, dev.pinned.Load())
		}
	}
}

func TestIdleRegistrationsGiveWay(t *testing.T) {
	page := os.Getpagesize()
	p, dev := testenv.NewPool(t, int64(16*page)), &card{}
	first, second := make([]byte, 8*page), make([]byte, 8*page)
	adopt(t, p, first)
	adopt(t, p, second)
	user := pool.Use(first)
	if _, err := user.RegionOn(dev); err != nil {
		t.Fatal(err)
	}
	if err := transfer(second, dev); !errors.Is(err, pool.ErrExhausted) {
		t.Errorf("beside a registration in use, another gave %v", err)
	}
	user.Done()
	if err := transfer(second, dev); err != nil || dev.pinned.Load() != int64(len(second)) {
		t.Errorf("beside an idle registration, another gave %v, with %d bytes pinned", err, dev.pinned.Load())
	}
}
