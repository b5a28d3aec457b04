package rpc

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

// This file tests the order and the patience of the queues for room.

// claiming starts a wait for room, and returns once that is granted or queued.
func claiming(wait func() *Error) <-chan error {
	decided := start(func() error { return wait().public() })
	synctest.Wait()
	return decided
}

func newShare(m *memory, limit int64) *share {
	return &share{memory: m, limit: limit, transit: noProgress}
}

func TestShareAdmitsInOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sh := newShare(&memory{limit: mib, patience: time.Second}, 10)
		must(t, (&loan{share: sh}).await(t.Context(), 6).public())
		ctx, cancel := context.WithCancel(t.Context())
		large := claiming(func() *Error { return (&loan{share: sh}).await(ctx, 6) })
		small := claiming(func() *Error { return (&loan{share: sh}).await(t.Context(), 1) })
		if len(small) > 0 {
			t.Error("a small call has passed a large one, which a run of them would starve")
		}
		cancel()
		wantError(t, <-large, Canceled, sent, "MaxBytesInFlight")
		must(t, <-small)
	})
}

func TestBudgetWaitLastsWhileItsQueueMoves(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sh := newShare(&memory{limit: mib, patience: time.Second}, 1)
		var calls []<-chan error
		for range 8 {
			calls = append(calls, claiming(func() *Error {
				l := &loan{share: sh}
				err := l.await(t.Context(), 1)
				if err == nil {
					<-time.After(time.Second / 2)
					l.end()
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

// Each loan is too large for the memory, so one at a time is granted. The last
// connection waits three times its patience.
func TestConnectionsTakeTurnsWithBodiesBeyondMemory(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := &memory{limit: 8, patience: time.Second}
		var shares []*share
		for range 7 {
			shares = append(shares, newShare(m, 8))
		}
		asked := []int{0, 0, 0, 1, 2, 3, 4, 5, 6}
		granted := make(chan int, len(asked))
		for _, i := range asked {
			claiming(func() *Error {
				l := loan{share: shares[i]}
				defer l.end()
				err := l.await(t.Context(), 100)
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
		if want := []int{0, 0, 1, 2, 3, 4, 5, 6, 0}; !slices.Equal(got, want) {
			t.Errorf("the connections had their turns as %v, want %v", got, want)
		}
	})
}
