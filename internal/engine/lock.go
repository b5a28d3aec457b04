package engine

import (
	"runtime"
	"sync"

	"go.uber.org/atomic"
)

var (
	// lockTries is about a microsecond's worth, where another CPU exists.
	lockTries = 1000 * min(1, runtime.NumCPU()-1)
	// triesBeforeSleep outlasts a holder that copies a frame. A sleeper would go on on the
	// holder's thread, and so would often come to share a CPU with its peer.
	triesBeforeSleep = 32 * lockTries
)

// A mutex is one that a spinner can hold from poll to poll, and give up when another
// goroutine asks for it.
type mutex struct {
	sync.Mutex
	contenders atomic.Int32
}

func (m *mutex) Lock() {
	if !m.TryLock() {
		m.contend(true)
	}
}

// lockSoon is Lock for a goroutine that must not sleep.
func (m *mutex) lockSoon() bool { return m.TryLock() || m.contend(false) }

func (m *mutex) contend(maySleep bool) bool {
	m.contenders.Inc()
	defer m.contenders.Dec()
	// A spinner lets go within a poll, which is much less than a sleep would cost.
	tries := lockTries
	if maySleep {
		tries = triesBeforeSleep
	}
	for range tries {
		if m.TryLock() {
			return true
		}
	}
	if maySleep {
		m.Mutex.Lock()
	}
	return maySleep
}

// yield lets those who ask for the lock have it first.
func (m *mutex) yield() {
	if m.contenders.Load() == 0 {
		return
	}
	m.Unlock()
	for i := 0; m.contenders.Load() != 0; i++ {
		if i > lockTries {
			runtime.Gosched()
		}
	}
	m.Lock()
}

// A turn lets one call at a time use a direction, so that writes do not interleave.
// The others queue in order. Only the first of them is woken, and while it wakes, a
// running goroutine may take the turn again. It is then promised the next one.
//
//	none --(release)--> called --(finds it taken)--> promised --(release)--> handed --> none
//	                      +--(finds it free)--> none
type turn struct {
	taken         bool
	first         firstInLine
	queued        int
	call, handOff chan struct{}
}

type firstInLine uint8

const (
	none firstInLine = iota
	called
	promised
	handed
)

// take reports false if cancel is closed first. It drops mu while it waits.
func (t *turn) take(mu *mutex, cancel <-chan struct{}) bool {
	if t.taken {
		return t.queue(mu, cancel)
	}
	t.taken = true
	return true
}

func (t *turn) queue(mu *mutex, cancel <-chan struct{}) bool {
	if t.call == nil {
		t.call, t.handOff = make(chan struct{}, 1), make(chan struct{}, 1)
	}
	await := func(signal chan struct{}) bool {
		mu.Unlock()
		defer mu.Lock()
		select {
		case <-signal:
			return true
		case <-cancel:
			return false
		}
	}
	t.queued++
	defer func() { t.queued-- }()
	if !await(t.call) {
		return false
	}
	if !t.taken {
		t.taken, t.first = true, none
		return true
	}
	t.first = promised
	if !await(t.handOff) && t.first == handed {
		<-t.handOff
	}
	mine := t.first == handed
	t.first = none
	return mine
}

func (t *turn) release() {
	if t.first == promised {
		t.first = handed
		t.handOff <- struct{}{}
		return
	}
	t.taken = false
	if t.queued > 0 && t.first == none {
		t.first = called
		t.call <- struct{}{}
	}
}

// A side is what reading and writing have in common.
type side struct {
	turn     turn
	waiter   waiter
	deadline deadline
}

// enter takes the lock and the side's turn.
func (c *Conn) enter(s *side) {
	c.mu.Lock()
	s.turn.take(&c.mu, nil)
}

// leave undoes enter. The call may have polled, so it first makes sure that somebody
// goes on doing that.
func (c *Conn) leave(s *side) {
	s.turn.release()
	c.ensureWatched()
	c.mu.Unlock()
}
