package rpc

import (
	"context"
	"math"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

// This file tests the order and the patience of the two queues for room, budget and memory.

// claiming starts a wait for room, and returns once that is granted or queued.
func claiming(wait func() *Error) <-chan error {
	decided := start(func() error { return wait().public() })
	synctest.Wait()
	return decided
}

func TestBudgetAdmitsInOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBudget("the limit", math.MaxInt, 10, time.Second, noProgress)
		b.force(6)
		ctx, cancel := context.WithCancel(t.Context())
		large := claiming(func() *Error { return b.take(ctx, 6) })
		small := claiming(func() *Error { return b.take(t.Context(), 1) })
		if len(small) > 0 {
			t.Error("a small call has passed a large one, which a run of them would starve")
		}
		cancel()
		wantError(t, <-large, Canceled, sent, "the limit")
		must(t, <-small)
	})
}

func TestBudgetWaitLastsWhileItsQueueMoves(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBudget("the limit", 1, 10, time.Second, noProgress)
		var calls []<-chan error
		for range 8 {
			calls = append(calls, claiming(func() *Error {
				err := b.take(t.Context(), 1)
				if err == nil {
					<-time.After(time.Second / 2)
					b.give(1)
				}
				return err
			}))
		}
		for _, call := range calls {
			if err := <-call; err != nil {
				t.Error(err)
			}
		}
	})
}

// Each loan is too large for the memory, so one at a time is granted, outside it. The last
// connection waits three times its patience.
func TestConnectionsTakeTurnsOutsideMemory(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := &memory{limit: 8, patience: time.Second}
		var tenants []*tenant
		for range 7 {
			tenants = append(tenants, &tenant{memory: m, transit: noProgress})
		}
		asked := []int{0, 0, 0, 1, 2, 3, 4, 5, 6}
		granted := make(chan int, len(asked))
		for _, i := range asked {
			claiming(func() *Error {
				l := loan{tenant: tenants[i]}
				defer l.end()
				err := l.grow(t.Context(), 100)
				if err == nil {
					granted <- i
					<-time.After(time.Second / 2)
				}
				return err
			})
		}
		elapse(time.Minute)
		var got []int
		for len(granted) > 0 {
			got = append(got, <-granted)
		}
		if want := []int{0, 1, 2, 3, 4, 5, 6, 0, 0}; !slices.Equal(got, want) {
			t.Errorf("the connections had their turns as %v, want %v", got, want)
		}
	})
}
