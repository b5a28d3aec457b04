package release

import (
	"sync"
	"sync/atomic"
	"time"
)

// A Mutex is a sync.Mutex whose Unlock has no fence. That is a quarter of a small Write on a ring.
// It suits a lock for which goroutines seldom compete.
type Mutex struct {
	held atomic.Uint32
	// wanted says that the holder of queue waits on freed. Newcomers then queue behind it. It is
	// a bare word so that Lock is small enough to be inlined.
	wanted uint32
	queue  sync.Mutex
	freed  chan struct{}
	timer  *time.Timer
}

// TryLock reports whether it has taken the lock.
func (m *Mutex) TryLock() bool { return m.held.CompareAndSwap(0, 1) }

// Lock waits for the lock.
func (m *Mutex) Lock() {
	if atomic.LoadUint32(&m.wanted) != 0 || !m.held.CompareAndSwap(0, 1) {
		m.await()
	}
}

// Unlock may be called by another goroutine than Lock was.
func (m *Mutex) Unlock() {
	Store32(&m.held, 0)
	if atomic.LoadUint32(&m.wanted) != 0 {
		m.wake()
	}
}

func (m *Mutex) wake() {
	select {
	case m.freed <- struct{}{}:
	default:
	}
}

const (
	// briefTries outlast a holder that only copies a small message.
	briefTries = 1 << 10
	firstPause = time.Millisecond
)

func (m *Mutex) await() {
	m.queue.Lock()
	defer m.queue.Unlock()
	if m.freed == nil {
		m.freed, m.timer = make(chan struct{}, 1), time.NewTimer(firstPause)
	}
	defer m.timer.Stop()
	for range briefTries {
		if m.held.Load() == 0 && m.TryLock() {
			return
		}
	}
	atomic.StoreUint32(&m.wanted, 1)
	defer atomic.StoreUint32(&m.wanted, 0)
	// With no fence, an Unlock can miss wanted while its own store is not yet seen here. So
	// this looks again by itself.
	for pause := firstPause; !m.TryLock(); pause = min(2*pause, time.Second) {
		m.timer.Reset(pause)
		select {
		case <-m.freed:
		case <-m.timer.C:
		}
	}
}
