package pool

import (
	"errors"
	"fmt"
	"math/bits"
	"os"
	"syscall"
	"time"

	"github.com/sluice-rdma/sluice/internal/limits"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// defaultLimit is the budget where the system sets none: 4 GiB, or 512 MiB in a
// 32-bit address space.
const defaultLimit = 512 << 20 << (bits.UintSize / 64 * 3)

// A ledger counts the bytes of one kind of memory against its limit.
type ledger struct {
	used, limit int64
	pinned      bool
	// lent is the part of used that is in slabs for the program.
	lent int64
	// borrowers counts the queues that hold borrowed buffers of this kind.
	borrowers int64
	// retryAt holds off borrowing after the kernel has refused a slab that the
	// budget had room for, as it does when other libraries lock memory too.
	retryAt time.Time
}

func (l *ledger) admits(n int, essential bool) bool {
	if essential {
		return l.used+int64(n) <= l.limit
	}
	return l.used+int64(n) <= l.borrowable() && (l.retryAt.IsZero() || time.Now().After(l.retryAt))
}

// borrowable keeps a quarter of the budget for connections that are yet to come.
func (l *ledger) borrowable() int64 { return l.limit - l.limit/4 }

// overdraw takes n bytes for a connection from the reserve, which makes up for what the
// program holds, up to a quarter of the limit. It lies beyond the limit, because a program
// may count on getting all that it has set.
func (l *ledger) overdraw(n int) bool {
	if l.used+int64(n)-min(l.lent, l.limit/4) > l.limit {
		return false
	}
	l.used += int64(n)
	return true
}

func (l *ledger) refused() { l.retryAt = time.Now().Add(time.Second) }

// explain adds the remedy to a failure to get n bytes.
func (l *ledger) explain(n int, err error) error {
	remedy := "release buffers, close connections or call mempool.SetLimit"
	if errors.Is(err, ErrExhausted) {
		err = fmt.Errorf("%w (%w)", err, syscall.ENOMEM)
	} else if !errors.Is(err, syscall.ENOMEM) && !errors.Is(err, syscall.EPERM) {
		return err
	}
	if lock, limited := LockLimit(); l.pinned && limited {
		remedy = fmt.Sprintf("RLIMIT_MEMLOCK is %d KiB; raise it with ulimit -l or LimitMEMLOCK=", lock>>10)
	}
	return fmt.Errorf("no memory for %d KiB more, with %d of %d KiB in use: %w; %s", n>>10, l.used>>10, l.limit>>10, err, remedy)
}

func (p *Pool) ledgerOf(dev verbs.Device) *ledger {
	if dev != nil && dev.Limits().Pins {
		return &p.pinned
	}
	return &p.unpinned
}

// SetLimit changes the budget. Zero means the default: a quarter of the process's memory. For pinned
// memory it also leaves an eighth of RLIMIT_MEMLOCK to other libraries, and to what drivers lock unseen.
func (p *Pool) SetLimit(limit int64) {
	pinned, unpinned := limit, limit
	if limit == 0 {
		pinned = min(defaultLimit, limits.Memory()/4)
		unpinned = pinned
		if lock, limited := LockLimit(); limited {
			pinned = min(pinned, lock-lock/8)
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.pinned.limit, p.pinned.pinned, p.unpinned.limit = pinned, true, unpinned
	for _, w := range p.waiters {
		w.wake()
	}
}

// Limit returns the budget for dev's kind of memory.
func (p *Pool) Limit(dev verbs.Device) int64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.ledgerOf(dev).limit
}

// pinCost is what the kernel charges for registering mem.
func pinCost(dev verbs.Device, mem []byte) int {
	if !dev.Limits().Pins {
		return 0
	}
	page := os.Getpagesize()
	return (int(verbs.Address(mem)%uint64(page)) + len(mem) + page - 1) / page * page
}

// ChargeQueues counts the queues of one more connection against the budget, until RefundQueues.
func (p *Pool) ChargeQueues(dev verbs.Device) error {
	n := dev.Limits().QueueBytes
	if n == 0 {
		return nil
	}
	if !p.hasRoomToPin(n, true) {
		p.evict(n, true)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.charge(&p.pinned, n, true) {
		p.refusals++
		return p.pinned.explain(n, ErrExhausted)
	}
	return nil
}

// RefundQueues undoes ChargeQueues.
func (p *Pool) RefundQueues(dev verbs.Device) { p.refund(&p.pinned, dev.Limits().QueueBytes) }

// AddBorrowers changes the number of queues that compete for dev's kind of memory.
func (p *Pool) AddBorrowers(dev verbs.Device, n int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.ledgerOf(dev).borrowers += int64(n)
}

// Share returns how many bytes each borrower on dev may fairly hold.
func (p *Pool) Share(dev verbs.Device) int64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	l := p.ledgerOf(dev)
	return l.borrowable() / (l.borrowers + 1)
}
