package engine

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sluice-rdma/sluice/internal/remote"
)

func TestTeardownThatHangsHoldsACallOnlyForAWhile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, start := new(Conn), time.Now()
		c.mu.Lock()
		err := c.awaitTeardown(&path{destroyed: make(chan struct{})})
		if !errors.Is(err, remote.ErrStillInUse) || time.Since(start) != teardownWait {
			t.Errorf("got %v after %v", err, time.Since(start))
		}
	})
}
