package pool

import (
	"testing"
	"testing/synctest"
	"time"
)

func TestSlabThatIsReleasedInUseIsGivenBackLater(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := New(1 << 20)
		b, err := p.Reserve(nil, Alignment)
		if err != nil {
			t.Fatal(err)
		}
		m := Use(b.Bytes())
		if _, err := m.RegionOn(fakeDevice{Pins: true}); err != nil {
			t.Fatal(err)
		}
		b.Release()
		p.Trim()
		<-time.After(3 * idlePeriod)
		if stats := p.Stats(); stats.PinnedBytes == 0 || stats.UnpinnedBytes == 0 {
			t.Fatalf("the slab was given back while it was in use: %+v", stats)
		}
		m.Done()
		<-time.After(2 * idlePeriod)
		if stats := p.Stats(); stats.PinnedBytes+stats.UnpinnedBytes != 0 {
			t.Errorf("the slab is still charged: %+v", stats)
		}
	})
}
