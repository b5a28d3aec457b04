package rpc

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/atomic"
)

func TestNestedWaitsEnd(t *testing.T) {
	for setting, tc := range map[string]struct {
		cfg  ServerConfig
		size int
	}{
		"MaxCalls":         {ServerConfig{MaxCalls: 1}, 8},
		"MaxBytesInFlight": {ServerConfig{MaxBytesInFlight: 150 * kib}, 100 * kib},
		"MaxMemory":        {ServerConfig{MaxMemory: mib, MaxBytesInFlight: 2 * mib}, 600 * kib},
	} {
		inBubble(t, tc.cfg, func(t *testing.T, s *service) {
			c := s.client(t, nil)
			s.HandleFunc("forward", func(ctx context.Context, req []byte) ([]byte, error) { return c.Call(ctx, "echo", req) })
			for _, ctx := range []context.Context{t.Context(), within(t, time.Hour)} {
				began := time.Now()
				wantError(t, roundTrip(ctx, c, "forward", make([]byte, tc.size)), ResourceExhausted, sent, setting)
				if took := time.Since(began); took < 30*time.Second || took > 38*time.Second {
					t.Errorf("the wait under %s took %v", setting, took)
				}
			}
			mustEcho(t, c, tc.size)
			wantMemory(t, s, 0, 0)
		})
	}
}

func TestSlowHandlerCostsNeitherItsConnectionNorAPatientCall(t *testing.T) {
	inBubble(t, ServerConfig{MaxCalls: 1}, func(t *testing.T, s *service) {
		c, g := s.client(t, nil), s.gate("wait")
		slow := startCall(t.Context(), c, "wait", make([]byte, 100*kib))
		<-g.entered
		wantError(t, roundTrip(within(t, time.Minute), c, "echo", nil), DeadlineExceeded, notSent, "waited for room under the server's MaxCalls")
		queued := startCall(within(t, 2*time.Hour), c, "echo", nil)
		elapse(time.Hour)
		g.open()
		must(t, <-slow)
		must(t, <-queued)
	})
}

func TestWaitLastsWhileTheBodyAheadMoves(t *testing.T) {
	for _, cfg := range []ServerConfig{{MaxCalls: 1}, {MaxBytesInFlight: mib}, {MaxMemory: mib}, {}} {
		inBubble(t, cfg, func(t *testing.T, s *service) {
			s.HandleFunc("put", func(context.Context, []byte) ([]byte, error) { return nil, nil })
			c := s.client(t, &ClientConfig{Dial: tapped(s.on, func(b []byte) []byte {
				<-time.After(time.Duration(len(b)) * 3 * time.Second / chunkSize)
				return b
			}, nil)})
			first, second := startBuffers(t.Context(), c, "put", vast(1)), startBuffers(t.Context(), c, "put", vast(1))
			must(t, <-first)
			must(t, <-second)
		})
	}
}

func TestSometimesSlowHandlerHoldsUpItsConnectionOnce(t *testing.T) {
	inBubble(t, ServerConfig{}, func(t *testing.T, s *service) {
		c := s.client(t, nil)
		s.HandleFunc("moody", func(_ context.Context, req []byte) ([]byte, error) {
			<-time.After(time.Duration(len(req)) * time.Second)
			return req, nil
		})
		began := time.Now()
		for range 10 {
			for range 100 {
				must(t, roundTrip(t.Context(), c, "moody", nil))
			}
			startCall(t.Context(), c, "moody", []byte{1})
			synctest.Wait()
		}
		if held := time.Since(began); held == 0 || held > 2*tickPeriod {
			t.Errorf("ten slow calls held up the quick ones for %v", held)
		}
		elapse(time.Second)
	})
}

func TestPauseIsNotHeldAgainstThePeer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for paused := range stallSteps {
			w := watchStall(time.Minute, noProgress, nil, nil)
			for range paused {
				w.expired(w.due)
			}
			w.expired(w.due.Add(time.Hour))
			for step := 1; step <= stallSteps; step++ {
				expired := w.expired(w.due)
				if expired != (step == stallSteps) {
					t.Errorf("%d steps after a pause in step %d, expired is %v", step, paused, expired)
				}
			}
		}
	})
}

// Each waiter must leave in constant time, so it may look at no other.
func TestCancelledWaiterTouchesNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const waiters = 1000
		m := &memory{limit: mib, patience: time.Minute}
		newLoan := func() *loan { return &loan{share: newShare(m, mib)} }
		must(t, newLoan().await(t.Context(), mib).public())

		stay, leave := context.WithCancel(t.Context())
		defer leave()
		for range 2 {
			go newLoan().await(stay, mib) //nolint:errcheck // it is cancelled
			synctest.Wait()
		}
		// Whoever goes through the queue finds that this claim fits, and grants it.
		m.mu.Lock()
		bystander := m.waiting.Back().Value.(*share).claims.Front().Value.(*claim)
		bystander.size = 0
		m.mu.Unlock()

		ctx, cancel := context.WithCancel(t.Context())
		var left atomic.Int32
		for range waiters {
			go func() {
				l := newLoan()
				defer l.end()
				if l.await(ctx, mib) != nil {
					left.Inc()
				}
			}()
		}
		synctest.Wait()
		cancel()
		synctest.Wait()
		if left.Load() != waiters || m.waiting.Len() != 2 || bystander.element == nil {
			t.Errorf("%d waiters left, and %d of two stay", left.Load(), m.waiting.Len())
		}
	})
}
