package engine

import (
	"slices"
	"testing"
	"testing/synctest"
)

// queueUp makes n goroutines wait for a turn that the caller holds. Each notes its
// number when it has the turn, and keeps it.
func queueUp(mu *mutex, tn *turn, n int, cancel map[int]chan struct{}) (order *[]int) {
	order = new([]int)
	tn.take(mu, nil)
	for i := range n {
		go func() {
			mu.Lock()
			defer mu.Unlock()
			if tn.take(mu, cancel[i]) {
				*order = append(*order, i)
			}
		}()
		synctest.Wait()
	}
	return order
}

func locked(mu *mutex, f func()) {
	mu.Lock()
	f()
	mu.Unlock()
	synctest.Wait()
}

func TestTurnGoesInOrderAndIsLostAtMostOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var (
			mu mutex
			tn turn
		)
		order := queueUp(&mu, &tn, 3, nil)
		locked(&mu, func() { // a running writer comes back before the first in line has woken
			tn.release()
			tn.take(&mu, nil)
		})
		if tn.first != promised || len(*order) != 0 {
			t.Fatalf("the first in line is in state %d, and %v have had the turn", tn.first, *order)
		}
		locked(&mu, func() {
			tn.release()
			if !tn.taken {
				t.Error("the turn could be taken from it a second time")
			}
		})
		for range 3 {
			locked(&mu, tn.release)
		}
		if !slices.Equal(*order, []int{0, 1, 2}) || tn.taken {
			t.Errorf("the order was %v, and taken is %t", *order, tn.taken)
		}
	})
}

func TestCancelledWaiterPassesTheTurnOn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var (
			mu mutex
			tn turn
		)
		cancel := map[int]chan struct{}{0: make(chan struct{}), 1: make(chan struct{})}
		order := queueUp(&mu, &tn, 3, cancel)
		locked(&mu, func() { // the first is promised the turn, and the second only queues
			tn.release()
			tn.take(&mu, nil)
		})
		locked(&mu, func() {
			close(cancel[0])
			close(cancel[1])
		})
		locked(&mu, tn.release)
		if !slices.Equal(*order, []int{2}) {
			t.Errorf("%v had the turn", *order)
		}
	})
}
