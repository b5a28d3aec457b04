package conn

import (
	"net/netip"
	"testing"
)

func TestRejoinTriesFewAddressesAtATimeAndAllInTheEnd(t *testing.T) {
	var offered []netip.AddrPort
	for i := range 16 {
		offered = append(offered, netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, 0, byte(i), 1}), 7000))
	}
	good, first := offered[9], offered[0]
	tried := map[netip.AddrPort]bool{}
	for failures := range 5 {
		addrs := candidates(good, first, offered, failures)
		if len(addrs) != 2+maxUnproven || addrs[0] != good || addrs[1] != first {
			t.Fatalf("after %d failures it tries %v", failures, addrs)
		}
		for _, addr := range addrs {
			tried[addr] = true
		}
	}
	if len(tried) != len(offered) {
		t.Errorf("%d of %d addresses had a turn", len(tried), len(offered))
	}
	if addrs := candidates(first, first, offered[:1], 1); len(addrs) != 1 {
		t.Errorf("for one address it tries %v", addrs)
	}
}

func TestRejoinPauseGrowsOnlyWhileTriesFail(t *testing.T) {
	q := rejoinQueue{pause: firstRejoinPause, failures: 1}
	q.waiting.Push(&rejoin{pause: lastRejoinPause})
	q.waiting.Push(&rejoin{pause: firstRejoinPause})
	for range 10 {
		q.pause = q.nextPause()
	}
	if q.pause != lastRejoinPause {
		t.Errorf("after failures the pause is %v", q.pause)
	}
	q.failures = 0
	if pause := q.nextPause(); pause != firstRejoinPause {
		t.Errorf("after a success the pause is %v", pause)
	}
}
