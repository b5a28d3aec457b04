package pool

import (
	"context"
	"errors"
	"fmt"
	"math/bits"
	"slices"
)

// PowerOfTwo rounds size up to a power of two that a buffer can have.
func PowerOfTwo(size int) int { return 1 << bits.Len(uint(max(size, Alignment)-1)) }

// CloseFit rounds size up to one of four steps between powers of two, or to Alignment.
func CloseFit(size int) int {
	step := max(PowerOfTwo(size)/8, Alignment)
	return (max(size, 1) + step - 1) / step * step
}

// A waiter stands for one call of Await. It holds one wake-up, so that none is lost
// while the call is not listening.
type waiter chan struct{}

func (w waiter) wake() {
	select {
	case w <- struct{}{}:
	default:
	}
}

// wakeFirst follows whatever may have made room in l.
func (p *Pool) wakeFirst(l *ledger) {
	if len(p.waiters) > 0 && l == &p.unpinned {
		p.waiters[0].wake()
	}
}

// Lend returns a buffer for the program's own use, which is registered when a device
// first needs it. size comes from PowerOfTwo or CloseFit. It does not pass a call that waits.
func (p *Pool) Lend(size int) (Buffer, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.waiters) > 0 {
		return Buffer{}, p.refuse(size, fmt.Errorf("%w, and earlier calls wait for room", ErrExhausted))
	}
	b, err := p.lend(size)
	if err != nil {
		return Buffer{}, p.refuse(size, err)
	}
	return b, nil
}

// Await is like Lend, but waits for room, in the order of the calls.
func (p *Pool) Await(ctx context.Context, size int) (Buffer, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	var w waiter
	defer func() { p.leave(w) }()
	for {
		if int64(size) > p.unpinned.limit {
			p.refusals++
			return Buffer{}, fmt.Errorf("a buffer of %d KiB can never fit in %d KiB: %w; ask for less or call mempool.SetLimit",
				size>>10, p.unpinned.limit>>10, ErrExhausted)
		}
		if len(p.waiters) == 0 || p.waiters[0] == w {
			b, err := p.lend(size)
			if err == nil {
				return b, nil
			}
			if !errors.Is(err, ErrExhausted) {
				return Buffer{}, p.refuse(size, err)
			}
		}
		if ctx.Err() != nil {
			return Buffer{}, p.refuse(size, fmt.Errorf("%w: %w", ctx.Err(), ErrExhausted))
		}
		if w == nil {
			w = make(waiter, 1)
			p.waiters = append(p.waiters, w)
			continue // room may have come while lend had dropped the lock
		}
		p.mu.Unlock()
		select {
		case <-w:
		case <-ctx.Done():
		}
		p.mu.Lock()
	}
}

func (p *Pool) leave(w waiter) {
	if i := slices.Index(p.waiters, w); i >= 0 {
		p.waiters = slices.Delete(p.waiters, i, i+1)
		p.wakeFirst(&p.unpinned)
	}
}

func (p *Pool) refuse(size int, err error) error {
	p.refusals++
	return p.unpinned.explain(size, err)
}

// lend may drop the lock.
func (p *Pool) lend(size int) (Buffer, error) {
	c := p.classOf(classKey{size: size, lent: true})
	if warm := p.warmInsteadOf(c); warm != nil {
		return p.take(warm), nil
	}
	if len(c.open) == 0 {
		// A full cache asks often, and must not cost others their warm slabs for nothing.
		if p.dropping == 0 && !p.canMakeRoom(size) {
			return Buffer{}, ErrExhausted
		}
		if err := p.grow(c, true); err != nil {
			return Buffer{}, err
		}
	}
	return p.take(c), nil
}

// warmInsteadOf returns a class up to the next power of two that has a registered buffer
// free, if one of c's would displace a registration. Otherwise a load of mixed sizes
// would register for ever, under a budget that has no room for every class.
func (p *Pool) warmInsteadOf(c *class) *class {
	if p.pinned.admits(c.size, false) && (len(c.open) > 0 || p.unpinned.admits(c.size, true)) {
		return nil
	}
	for size := c.size; ; size = CloseFit(size + 1) {
		other := p.classes[classKey{size: size, lent: true}]
		if other != nil && len(other.open) > 0 && other.open[len(other.open)-1].shared.pinned.Load() {
			return other
		}
		if size == PowerOfTwo(size) {
			return nil
		}
	}
}

// canMakeRoom reports whether n unpinned bytes fit, once the empty slabs are given back.
func (p *Pool) canMakeRoom(n int) bool {
	room := p.unpinned.limit - p.unpinned.used
	for _, c := range p.classes {
		for _, s := range c.open {
			if room < int64(n) && c.ledger == &p.unpinned && s.empty() {
				room += int64(len(s.mem))
			}
		}
	}
	return room >= int64(n)
}
