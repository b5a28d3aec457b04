package poller

import (
	"slices"
	"sync"
	"time"

	"go.uber.org/atomic"
)

// A Condition is what a goroutine waits for on a fast path.
type Condition interface {
	// Ready polls once. The shared poller calls it too, so it must not block.
	Ready() bool
	// Arm asks for an event on the Bell's channel, for any change from now on.
	Arm()
}

// A Waiter is one goroutine's way of waiting. It learns from each wait.
type Waiter struct {
	poller  *Poller
	id      uint32
	history History
	// polling says that the last wait needed no event.
	polling atomic.Bool
	signal  chan bool

	// The shared poller owns these while it has the waiter.
	cond    Condition
	since   time.Duration
	endless bool
}

var lastID atomic.Uint32

// NewWaiter returns one that has learnt nothing yet.
func (p *Poller) NewWaiter() *Waiter {
	return &Waiter{poller: p, id: lastID.Inc(), signal: make(chan bool, 1)}
}

// Polling reports whether the last wait needed no event. It may overlap a wait.
func (w *Waiter) Polling() bool { return w.polling.Load() }

// Wait returns when cond may be ready. Whoever makes it so, other than through the channel of
// bell, rings that.
func (w *Waiter) Wait(cond Condition, load Load, bell *Bell) {
	way := w.Spin(cond, load)
	if way != Spin {
		w.Sleep(way, cond, load, bell)
	}
}

// Spin is the part of Wait that stays on the goroutine. It returns Spin if cond is ready, and
// otherwise the way to Sleep.
func (w *Waiter) Spin(cond Condition, load Load) Way {
	p := w.poller
	s := Spinner{Plan: p.plan(&w.history, load), poller: p, history: &w.history}
	if s.Way != Spin {
		return s.Way
	}
	// Most waits of a busy connection are over before they would need a spinner's place.
	for s.Yields == 0 && s.polls < pollsPerCheck-1 {
		s.polls++
		if cond.Ready() {
			return w.paid()
		}
	}
	p.spinners.Inc()
	defer p.spinners.Dec()
	for {
		switch s.Next() {
		case Stop:
			return Park
		case HandOver:
			return Share
		case Yield:
			s.Yield()
		}
		if cond.Ready() {
			return w.paid()
		}
	}
}

func (w *Waiter) paid() Way {
	w.history.Paid()
	if !w.polling.Load() {
		w.polling.Store(true)
	}
	return Spin
}

// Sleep is the rest of Wait.
func (w *Waiter) Sleep(way Way, cond Condition, load Load, bell *Bell) {
	if way == Share {
		w.cond, w.since, w.endless = cond, 0, load.Mode == Always
		w.poller.share(w)
		if <-w.signal {
			w.paid()
			return
		}
		w.history.Wasted()
	}
	w.polling.Store(false)
	bell.park(w, cond)
	w.poller.noteEvent(w)
}

// A Channel is the descriptor on which a fast path's events come.
type Channel interface {
	// Wait blocks in Go's network poller until an event comes, or Interrupt.
	Wait() (fired bool)
	// Interrupt ends the Wait that is under way, or else the next one.
	Interrupt()
}

// A Bell lets several goroutines sleep on one Channel. The first sleeps on the channel itself,
// so that an event wakes it with no goroutine between, as on TCP. When it wakes, for whatever
// reason, it wakes the others. The zero value has no channel, and wakes only by Ring.
type Bell struct {
	// mu guards the fields below.
	mu      sync.Mutex
	channel Channel
	// direct says that a goroutine sleeps on the channel, and rung that it has been interrupted.
	direct, rung bool
	others       []*Waiter
}

// Attach gives the bell its channel, or with nil takes that away, and wakes every waiter.
func (b *Bell) Attach(channel Channel) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.ring()
	b.channel = channel
}

// Ring wakes every waiter.
func (b *Bell) Ring() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.ring()
}

func (b *Bell) ring() {
	if b.direct && !b.rung {
		b.rung = true
		b.channel.Interrupt()
	}
	b.wakeOthers()
}

func (b *Bell) wakeOthers() {
	for _, w := range b.others {
		w.signal <- true
	}
	clear(b.others)
	b.others = b.others[:0]
}

// park takes its place before it arms and looks, so that neither an event nor a Ring is missed.
func (b *Bell) park(w *Waiter, cond Condition) {
	b.mu.Lock()
	channel := b.channel
	direct := !b.direct && channel != nil
	if direct {
		b.direct = true
	} else {
		b.others = append(b.others, w)
	}
	b.mu.Unlock()

	cond.Arm()
	ready := cond.Ready()
	switch {
	case !ready && !direct:
		<-w.signal
		return
	case !ready:
		channel.Wait()
	}

	b.mu.Lock()
	defer b.mu.Unlock()
	if direct {
		b.direct, b.rung = false, false
		b.wakeOthers()
	} else if i := slices.Index(b.others, w); i >= 0 {
		b.others = slices.Delete(b.others, i, i+1)
	} else {
		<-w.signal
	}
}
