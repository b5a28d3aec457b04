//go:build linux && cgo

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
		if got := ackExponent(timeout, verbs.Limits{}, true); got != want {
			t.Errorf("%v gave %d, want %d", timeout, got, want)
		}
	}
}

func TestSoftwareGivesUpAnExpendablePathSooner(t *testing.T) {
	soft := verbs.Limits{KernelDriven: true}
	patience := func(expendable bool) time.Duration {
		return time.Duration(retryCount(soft)+1) * 4096 << ackExponent(0, soft, expendable)
	}
	if tied, untied := patience(true), patience(false); tied > 2*time.Second || untied < 3*time.Second {
		t.Errorf("a tied path is given up after %v, and an untied one after %v", tied, untied)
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
