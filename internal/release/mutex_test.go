package release

import (
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

func TestMutexExcludes(t *testing.T) {
	const goroutines, turns = 8, 20000
	var m Mutex
	var wg sync.WaitGroup
	count := 0
	for range goroutines {
		wg.Go(func() {
			for i := range turns {
				if i%2 == 0 || !m.TryLock() {
					m.Lock()
				}
				count++
				m.Unlock()
			}
		})
	}
	wg.Wait()
	if count != goroutines*turns {
		t.Errorf("%d of %d turns counted", count, goroutines*turns)
	}
}

// sleeper returns once a goroutine sleeps in Lock. The channel is closed when that has the lock.
func sleeper(m *Mutex) <-chan struct{} {
	locked := make(chan struct{})
	go func() {
		m.Lock()
		close(locked)
		m.Unlock()
	}()
	for atomic.LoadUint32(&m.wanted) == 0 {
		time.Sleep(time.Millisecond)
	}
	return locked
}

func TestSleeperOutlivesAnUnlockThatMissedIt(t *testing.T) {
	var m Mutex
	m.Lock()
	locked := sleeper(&m)
	m.held.Store(0)
	<-locked
}

func TestNewcomerDoesNotPassASleeper(t *testing.T) {
	var m Mutex
	m.Lock()
	locked := sleeper(&m)
	m.Unlock()
	m.Lock()
	select {
	case <-locked:
	default:
		t.Error("it had the lock first")
	}
}
