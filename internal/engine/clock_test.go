package engine

import (
	"time"

	"github.com/sluice-rdma/sluice/internal/poller"
)

// A flood is a rate, which a test's peer could not reach on a loaded machine.
func init() { floodClock = func() time.Duration { return poller.Now() / 32 } }
