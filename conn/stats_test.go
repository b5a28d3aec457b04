package conn

import (
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/internal/engine"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

// A fakeStream has read as many bytes as its function returns.
type fakeStream func() uint64

func (f fakeStream) Counters() (c engine.Counters) {
	c.BytesRead = f()
	return c
}

func (fakeStream) Paths() engine.Paths { return engine.Paths{} }
func (fakeStream) Close() error        { return nil }

func TestBusyConnectionDoesNotHoldTheLedger(t *testing.T) {
	for name, call := range map[string]func(*meter){"ReadTotals": func(*meter) { ReadTotals() }, "retire": (*meter).retire} {
		t.Run(name, func(t *testing.T) {
			entered, release, done := make(chan struct{}, 2), make(chan struct{}), make(chan struct{})
			busy := newMeter(SHM, fakeStream(func() uint64 {
				entered <- struct{}{}
				<-release
				return 0
			}))
			defer busy.retire()
			defer close(release)
			go call(busy)
			<-entered
			go func() {
				newMeter(TCP, nil).retire()
				close(done)
			}()
			select {
			case <-done:
			case <-time.After(testenv.Patience):
				t.Error("another connection could not open and close")
			}
		})
	}
}

// ReadTotals may visit a meter that retired after it was listed.
func TestRetiredMeterCountsOnce(t *testing.T) {
	before, read := ReadTotals().Transports[RDMA].BytesRead, uint64(7)
	m := newMeter(RDMA, fakeStream(func() uint64 { return read }))
	m.retire()
	read++
	m.retire()
	if own, total := m.contribution().BytesRead, ReadTotals().Transports[RDMA].BytesRead-before; own != 7 || total != 7 {
		t.Errorf("the meter contributes %d bytes and the totals grew by %d, want 7", own, total)
	}
}
