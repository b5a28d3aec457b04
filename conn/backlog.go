package conn

import (
	"cmp"
	"container/list"
	"net"
	"net/netip"
	"os"
	"sync"
	"time"
)

// orderWait is how long a connection that is still being set up holds back those that came
// after it from the same host.
const orderWait = 500 * time.Millisecond

// A backlog holds a listener's connections for Accept, in the order of their dials. A
// connection takes its place before its Dial can return, and fills it soon after.
type backlog struct {
	// mu guards the fields below, and those of the listener that say so. changed is
	// broadcast when they change.
	mu      sync.Mutex
	changed sync.Cond
	places  list.List // of *place
	// room is what is left of size, after handshakes and waiting connections that are not plain TCP.
	room, size int
	// plain counts the places of plain TCP connections and errors.
	plain int
	// arriving counts what may still take a place, for a backlog that drains to wait for.
	arriving int
	state    listenerState
	deadline time.Time
}

type listenerState uint8

const (
	listening listenerState = iota
	// draining is closed, and still hands out what it had taken from a socket that others share.
	draining
	closed
)

type place struct {
	element *list.Element
	host    netip.Addr
	taken   time.Time
	// filled says that c or err is set. roomy says that it counts against the room.
	filled, roomy bool
	c             *Conn
	err           error
}

// update runs f under the lock, and wakes every waiter.
func (b *backlog) update(f func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	f()
	b.changed.Broadcast()
}

// takeRoom is undone by freeRoom, or by a roomy fill.
func (b *backlog) takeRoom() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.room <= 0 {
		return false
	}
	b.room--
	return true
}

func (b *backlog) freeRoom() { b.update(func() { b.room++ }) }

func (b *backlog) takePlace(host netip.Addr) *place {
	b.mu.Lock()
	defer b.mu.Unlock()
	p := &place{host: host, taken: time.Now()}
	p.element = b.places.PushBack(p)
	return p
}

func (b *backlog) dropPlace(p *place) { b.update(func() { b.places.Remove(p.element) }) }

// fill resets c if the listener has closed meanwhile.
func (b *backlog) fill(p *place, c *Conn, err error, roomy bool) {
	var late bool
	b.update(func() {
		late = b.state == closed
		if late {
			return
		}
		p.filled, p.roomy, p.c, p.err = true, roomy, c, err
		if !roomy {
			b.plain++
		}
	})
	if late && c != nil {
		c.reset()
	}
}

// next waits for a filled place, and takes it out.
func (b *backlog) next() (*place, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for {
		switch {
		case b.state == closed, b.state == draining && b.places.Len()+b.arriving == 0:
			return nil, net.ErrClosed
		case !b.deadline.IsZero() && time.Until(b.deadline) <= 0:
			return nil, os.ErrDeadlineExceeded
		}
		p, recheck := b.first(time.Now())
		if p != nil {
			b.remove(p)
			return p, nil
		}
		b.wait(recheck, b.deadline)
	}
}

// first returns the first place that is filled and not held back, or else when one may come to be.
func (b *backlog) first(now time.Time) (_ *place, recheck time.Time) {
	held := map[netip.Addr]bool{}
	for e := b.places.Front(); e != nil; e = e.Next() {
		p := e.Value.(*place)
		switch ends := p.taken.Add(orderWait); {
		case p.filled && !held[p.host]:
			return p, recheck
		case !p.filled && now.Before(ends) && e.Next() != nil:
			held[p.host], recheck = true, cmp.Or(recheck, ends)
		}
	}
	return nil, recheck
}

func (b *backlog) remove(p *place) {
	b.places.Remove(p.element)
	if p.roomy {
		b.room++
	} else {
		b.plain--
	}
	b.changed.Broadcast()
}

// wait waits for a change, or the first of the times that is not zero.
func (b *backlog) wait(times ...time.Time) {
	for _, t := range times {
		if !t.IsZero() {
			defer time.AfterFunc(time.Until(t), func() { b.update(func() {}) }).Stop()
		}
	}
	b.changed.Wait()
}

// close resets the connections that have not been accepted, as TCP does.
func (b *backlog) close() {
	var waiting []*Conn
	b.update(func() {
		b.state = closed
		for e := b.places.Front(); e != nil; e = e.Next() {
			if p := e.Value.(*place); p.c != nil {
				waiting, p.c = append(waiting, p.c), nil
			}
		}
	})
	for _, c := range waiting {
		c.reset()
	}
}

func (c *Conn) reset() {
	_ = c.SetLinger(0) // which fails only after Close
	_ = c.Close()
}
