package conn

import (
	"net/netip"
	"testing"
	"testing/synctest"
	"time"
)

func TestBacklogHoldsBackOnlyOneHostAndNotForLong(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := &newListener("tcp", nil, 8).backlog
		one, other := netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")
		filled := func(host netip.Addr) *place {
			p := b.takePlace(host)
			b.fill(p, nil, nil, false)
			return p
		}
		start := time.Now()
		wantNext := func(want *place, at time.Duration) {
			t.Helper()
			if p, err := b.next(); p != want || time.Since(start) != at {
				t.Fatalf("got %+v after %v, want %+v after %v: %v", p, time.Since(start), want, at, err)
			}
		}

		slow, behind, apart := b.takePlace(one), filled(one), filled(other)
		wantNext(apart, 0)
		time.AfterFunc(orderWait/2, func() { b.fill(slow, nil, nil, false) })
		wantNext(slow, orderWait/2)
		wantNext(behind, orderWait/2)

		b.takePlace(one)
		time.Sleep(orderWait / 2)
		b.takePlace(other)
		second, first := filled(other), filled(one)
		wantNext(first, 3*orderWait/2)
		wantNext(second, 2*orderWait)
	})
}
