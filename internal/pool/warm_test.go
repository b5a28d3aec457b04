package pool

import (
	"testing"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

type fakeDevice verbs.Limits

func (fakeDevice) Name() string                   { return "fake" }
func (d fakeDevice) Limits() verbs.Limits         { return verbs.Limits(d) }
func (fakeDevice) Deregister(*verbs.Region) error { return nil }
func (fakeDevice) Register(mem []byte, access verbs.Access) (*verbs.Region, error) {
	return &verbs.Region{Mem: mem, Access: access}, nil
}

func TestRegisteredSlabsStayWarm(t *testing.T) {
	card := fakeDevice{Pins: true}
	for name, tc := range map[string]struct {
		madeFor, usedBy verbs.Device
		periods         int
	}{
		"never registered":      {periods: 1},
		"made without pinning":  {madeFor: fakeDevice{}, periods: 1},
		"made for a card":       {madeFor: card, periods: warmPeriods},
		"registered on its use": {usedBy: card, periods: warmPeriods},
	} {
		t.Run(name, func(t *testing.T) {
			p := New(1 << 20)
			p.reaping = true // the test is the clock
			b, err := p.Reserve(tc.madeFor, Alignment)
			if err == nil && tc.usedBy != nil {
				m := Use(b.Bytes())
				_, err = m.RegionOn(tc.usedBy)
				m.Done()
			}
			if err != nil {
				t.Fatal(err)
			}
			b.Release()
			p.mu.Lock()
			periods := 0
			for p.dropEmpty(false) {
				periods++
			}
			p.mu.Unlock()
			if stats := p.Stats(); periods != tc.periods || stats.PinnedBytes+stats.UnpinnedBytes != 0 {
				t.Errorf("the slab stayed for %d periods, want %d, and left %+v", periods, tc.periods, stats)
			}
		})
	}
}

type countingDevice struct {
	fakeDevice
	registered int
}

func (d *countingDevice) Register(mem []byte, access verbs.Access) (*verbs.Region, error) {
	d.registered++
	return d.fakeDevice.Register(mem, access)
}

func TestGrowingAheadStopsAtTheBudget(t *testing.T) {
	p, dev := New(128<<10), &countingDevice{fakeDevice: fakeDevice{Pins: true}}
	defer p.Trim()
	p.mu.Lock()
	c := p.classOf(classKey{dev: dev, size: 64 << 10})
	p.mu.Unlock()
	if p.growAhead(c); dev.registered != 1 {
		t.Errorf("room for one buffer took %d registrations", dev.registered)
	}
}
