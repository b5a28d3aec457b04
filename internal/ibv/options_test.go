//go:build linux && (cgo || (sluice_purego && (amd64 || arm64)))

package ibv

import (
	"errors"
	"math"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

func TestAckTimeoutIsRoundedUp(t *testing.T) {
	for timeout, want := range map[time.Duration]uint8{
		1: 1, time.Millisecond: 8, 67 * time.Millisecond: 14, 4096 << 14: 14, 4096<<14 + 1: 15, time.Minute: 24, math.MaxInt64: 31,
	} {
		if got := ackExponent(timeout, verbs.Limits{}); got != want {
			t.Errorf("%v gave %d, want %d", timeout, got, want)
		}
	}
}

func TestDeviceGivesUpADeadPathWithinThreeSeconds(t *testing.T) {
	for _, l := range []verbs.Limits{{}, {KernelDriven: true}} {
		if patience := time.Duration(retryCount(l)+1) * 4096 << ackExponent(0, l); patience < time.Second || patience > 3*time.Second {
			t.Errorf("%+v gives up after %v", l, patience)
		}
	}
}

func TestOnlyAStaleConnectionIsWorthAnotherTry(t *testing.T) {
	const rejected = 8
	for reason, want := range map[int]bool{8: false, 10: true, 28: false, -10: false} {
		if err := (cmEvent{kind: rejected, status: reason}).cause(); errors.Is(err, verbs.ErrStale) != want {
			t.Errorf("reason %d gave %v", reason, err)
		}
	}
}
