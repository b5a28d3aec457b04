package pool_test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

func TestMain(m *testing.M) { testenv.Main(m) }

const unit = pool.Alignment

// A card pins memory, up to a limit of its own if it has one.
type card struct {
	limit                 int64
	pinned, registrations atomic.Int64
	stuck                 atomic.Bool
}

func (*card) Name() string         { return "card0" }
func (*card) Limits() verbs.Limits { return verbs.Limits{Pins: true, Windows: verbs.ExactWindows} }

func (c *card) Register(mem []byte, access verbs.Access) (*verbs.Region, error) {
	if c.limit > 0 && c.pinned.Load()+int64(len(mem)) > c.limit {
		return nil, syscall.ENOMEM
	}
	c.pinned.Add(int64(len(mem)))
	c.registrations.Add(1)
	return &verbs.Region{Mem: mem, Access: access}, nil
}

func (c *card) Deregister(r *verbs.Region) error {
	if c.stuck.Load() {
		return syscall.EBUSY
	}
	c.pinned.Add(-int64(len(r.Mem)))
	return nil
}

func reserve(t *testing.T, p *pool.Pool, dev verbs.Device, size, count int) (held []pool.Buffer) {
	t.Helper()
	for i := range count {
		b, err := p.Reserve(dev, size)
		if err != nil {
			t.Fatalf("buffer %d: %v", i, err)
		}
		held = append(held, b)
	}
	return held
}

func release(held []pool.Buffer) {
	for _, b := range held {
		b.Release()
	}
}

func TestGrowsWithDemandAndShrinksWhenIdle(t *testing.T) {
	const count = 1000
	p, dev := testenv.NewPool(t, 64<<20), new(card)
	held := reserve(t, p, dev, unit, count)
	seen := map[uint64]bool{}
	for _, b := range held {
		addr, r := verbs.Address(b.Bytes()), b.Region()
		if seen[addr] || addr%unit != 0 || !r.Contains(b.Bytes()) || r.Access&(verbs.RemoteRead|verbs.RemoteWrite) != 0 {
			t.Fatalf("the buffer at %#x is lent twice, unaligned, unregistered or open to peers", addr)
		}
		seen[addr] = true
	}
	s := p.Stats()
	if s.Buffers != count || s.PinnedBytes != dev.pinned.Load() || s.PinnedBytes > count*unit*9/8 || dev.registrations.Load() > count/10 {
		t.Errorf("%+v, with %d bytes in %d registrations", s, dev.pinned.Load(), dev.registrations.Load())
	}

	defer held[0].Release()
	release(held[1:])
	release(reserve(t, p, nil, unit, count))
	testenv.Eventually(t, func() error {
		if n := p.Stats().UnpinnedBytes; n != 0 {
			return fmt.Errorf("%d bytes that no device has registered are kept", n)
		}
		return nil
	})
	p.Trim() // pinned slabs would stay for longer
	if n := p.Stats().PinnedBytes; n != unit || dev.pinned.Load() != unit {
		t.Errorf("%d bytes are pinned for one buffer", n)
	}
}

func TestBorrowersLeaveRoomForNewConnections(t *testing.T) {
	p, dev := testenv.NewPool(t, 64*unit), new(card)
	var held []pool.Buffer
	for b, ok := p.Borrow(dev, unit); ok; b, ok = p.Borrow(dev, unit) {
		held = append(held, b)
	}
	if len(held) != 48 {
		t.Errorf("borrowers got %d of 64 buffers, want 48", len(held))
	}
	held = append(held, reserve(t, p, dev, unit, 16)...)
	if _, err := p.Reserve(dev, unit); !errors.Is(err, pool.ErrExhausted) || !errors.Is(err, syscall.ENOMEM) {
		t.Errorf("a buffer beyond the budget gave %v", err)
	}
	release(reserve(t, p, nil, unit, 1)) // unpinned memory has its own account
	release(held)
	release(reserve(t, p, dev, 64*unit, 1)) // empty slabs make way for another size
}

func TestShare(t *testing.T) {
	p := pool.New(16 * unit)
	p.AddBorrowers(new(card), 2)
	p.AddBorrowers(nil, 20) // unpinned memory has borrowers of its own
	if got := p.Share(new(card)); got != 4*unit {
		t.Errorf("a third borrower's share is %d, want %d", got, 4*unit)
	}
}

func TestSecondReleasePanics(t *testing.T) {
	b := reserve(t, testenv.NewPool(t, 0), nil, unit, 1)[0]
	b.Release()
	defer func() {
		if recover() == nil {
			t.Error("no panic")
		}
	}()
	b.Release()
}

// The budget has just room for every goroutine's largest buffer, so none may be
// refused.
func TestConcurrentUseAtTheLimit(t *testing.T) {
	const users, largest = 8, 4 * unit
	p, dev := testenv.NewPool(t, users*largest), new(card)
	var wg sync.WaitGroup
	for user := range users {
		wg.Go(func() {
			mark := bytes.Repeat([]byte{byte(user)}, largest)
			for i := range 2000 {
				b, err := p.Reserve(dev, largest-i%2*unit)
				if err != nil {
					t.Error(err)
					return
				}
				n := copy(b.Bytes(), mark)
				if i%50 == 0 {
					p.Trim()
				}
				if !bytes.Equal(b.Bytes(), mark[:n]) || dev.pinned.Load() > users*largest {
					t.Error("a buffer has two owners, or the budget is exceeded")
				}
				b.Release()
			}
		})
	}
	wg.Wait()
}

func TestKernelHasLessRoomThanTheBudget(t *testing.T) {
	p, dev := testenv.NewPool(t, 64<<20), &card{limit: 101 * unit}
	held := reserve(t, p, dev, unit, 101)
	if _, err := p.Reserve(dev, unit); !errors.Is(err, syscall.ENOMEM) || !strings.Contains(err.Error(), "card0") {
		t.Errorf("a failed registration gave %v", err)
	}
	if s := p.Stats(); s.PinnedBytes != dev.limit || s.Refusals != 1 {
		t.Errorf("after a failed registration: %+v", s)
	}
	release(held)
	release(reserve(t, p, dev, 100*unit, 1))
}

func TestSlabThatCannotBeDeregisteredStaysMapped(t *testing.T) {
	p, dev := pool.New(unit), new(card)
	b := reserve(t, p, dev, unit, 1)[0]
	mem := b.Bytes()
	dev.stuck.Store(true)
	b.Release()
	p.Trim()
	mem[0] = 1 // as the device still might
	if _, err := p.Reserve(dev, unit); !errors.Is(err, pool.ErrExhausted) {
		t.Errorf("got %v, want the slab to stay counted and unused", err)
	}
}

func TestRegistrationOnFirstUse(t *testing.T) {
	page := os.Getpagesize()
	p := testenv.NewPool(t, int64(3*page))
	b := reserve(t, p, nil, page, 1)[0]
	defer b.Release()
	m := pool.Use(b.Bytes())
	defer m.Done()
	first := new(card)
	for _, dev := range []*card{first, first, new(card)} {
		if r, err := m.RegionOn(dev); err != nil || !r.Contains(b.Bytes()) || dev.registrations.Load() != 1 {
			t.Fatalf("got %v after %d registrations", err, dev.registrations.Load())
		}
	}
	if _, err := m.RegionOn(new(card)); !errors.Is(err, pool.ErrExhausted) {
		t.Errorf("a registration beyond the budget gave %v", err)
	}
}

func TestPinCountsWholePages(t *testing.T) {
	page := os.Getpagesize()
	p, dev := testenv.NewPool(t, 0), &card{limit: 2}
	mem := make([]byte, 3*page)
	straddling := mem[2*page-int(verbs.Address(mem)%uint64(page))-1:][:2]
	r, err := p.Pin(dev, straddling, verbs.RemoteRead)
	if err != nil {
		t.Fatal(err)
	}
	if _, err := p.Pin(dev, mem, 0); !errors.Is(err, syscall.ENOMEM) {
		t.Errorf("a failed registration gave %v", err)
	}
	if got := p.Stats().PinnedBytes; got != int64(2*page) {
		t.Errorf("two bytes on two pages count as %d", got)
	}
	if err := p.Unpin(dev, r); err != nil {
		t.Error(err)
	}
}

func TestIdleRegistrationGivesWayToAConnection(t *testing.T) {
	page := os.Getpagesize()
	p, dev := testenv.NewPool(t, int64(4*page)), new(card)
	b := reserve(t, p, nil, 2*page, 1)[0]
	defer b.Release()
	m := pool.Use(b.Bytes())
	if _, err := m.RegionOn(dev); err != nil {
		t.Fatal(err)
	}
	if _, err := p.Reserve(dev, 3*page); !errors.Is(err, pool.ErrExhausted) {
		t.Errorf("with the registration in use, Reserve gave %v", err)
	}
	m.Done()
	reserve(t, p, dev, 3*page, 1)[0].Release()
}
