package main

import (
	"runtime"
	"testing"
	"testing/synctest"
	"time"
)

// A moodyClient is fast for a spell of operations, and slow from then on.
type moodyClient struct {
	client
	spell int
}

func (c *moodyClient) run(n int, _ []time.Duration) error {
	fast := min(n, c.spell)
	c.spell -= fast
	time.Sleep(time.Duration(fast)*time.Microsecond + time.Duration(n-fast)*20*time.Millisecond)
	return nil
}

func TestFastSpellBesideHogsMakesNoEndlessBatch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		began, c := time.Now(), &moodyClient{spell: 10_000}
		n, err := calibrate(c, &workload{size: 64, setting: setting{hogs: runtime.NumCPU()}}, time.Second)
		if took := time.Since(began) + time.Duration(n)*20*time.Millisecond; err != nil || took > 10*time.Second {
			t.Errorf("the warm-up and a pass of %d can take %v (%v)", n, took, err)
		}
	})
}
