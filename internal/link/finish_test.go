package link

import "testing"

// spendAll sends the largest frames that may go, and returns how many bytes they carry.
func spendAll(l *Link) (carried int) {
	for room := l.room(); room > 0; room = l.room() {
		carried += room - HeaderSize
		l.credits.spend()
	}
	return carried
}

func TestFinishCarriesWhatCapacityPromised(t *testing.T) {
	for _, largeMap := range []uint64{0, 0b1010, 0b0101} {
		for spent := range uint16(3) {
			l := &Link{credits: newCredits(4, 4), tx: sender{slots: newSendSlots(1), peerSmall: SmallSize, peerLarge: LargeSize, peerLargeMap: largeMap}}
			l.Reserve()
			l.credits.spent = spent
			promised := l.Capacity()
			l.Finish(false)
			if carried := spendAll(l); promised == 0 || carried < promised || largeMap == 0 && carried != promised {
				t.Errorf("with the map %b and %d credits spent, it promised %d bytes and carried %d", largeMap, spent, promised, carried)
			}
		}
	}
}

func TestReserveIsSpentOnlyAfterFinish(t *testing.T) {
	l := &Link{credits: newCredits(4, 4), tx: sender{slots: newSendSlots(1), peerSmall: SmallSize}}
	if !l.Reserve() {
		t.Fatal("four receives leave no reserve")
	}
	for i, step := range []func(){func() {}, func() { l.Finish(false) }, func() { l.Finish(true) }} {
		step()
		spendAll(l)
		if left := int(l.credits.available()); left != 2-i {
			t.Errorf("step %d leaves %d credits", i, left)
		}
	}
	if short := (&Link{credits: newCredits(4, MinRecvDepth)}); short.Reserve() {
		t.Error("it holds back a credit that the rules need")
	}
}
