package poller

import (
	"fmt"
	"io/fs"
	"path"
	"strings"
	"time"

	"github.com/sluice-rdma/sluice/internal/limits"
)

// throttleMemory is how long after it was last throttled a group counts as Throttled.
const throttleMemory = 3 * refreshEvery

// A cgroup reads the CPU limit of the process's control group, in either version's layout.
type cgroup struct {
	files fs.FS
	// throttles is the count of throttled periods in dir, at the last read.
	dir            string
	throttles      uint64
	throttledUntil time.Duration
}

// read returns the tightest quota from the group up to the root, in CPUs, or zero.
func (g *cgroup) read(now time.Duration) (quota float64, throttled bool) {
	var tightest string
	for _, dir := range limits.Groups(g.files, "cpu") {
		if q := g.quotaOf(dir); q > 0 && (quota == 0 || q < quota) {
			quota, tightest = q, dir
		}
	}
	if quota == 0 {
		return 0, false
	}
	var throttles uint64
	_, count, _ := strings.Cut(g.text(tightest, "cpu.stat"), "nr_throttled ")
	_, _ = fmt.Sscan(count, &throttles) // a group that does not count is never throttled
	if tightest == g.dir && throttles > g.throttles {
		g.throttledUntil = now + throttleMemory
	}
	g.dir, g.throttles = tightest, throttles
	return quota, now < g.throttledUntil
}

// quotaOf is zero or negative for no limit, which is written as "max" or as -1.
func (g *cgroup) quotaOf(dir string) float64 {
	limit := g.text(dir, "cpu.max")
	if limit == "" {
		limit = g.text(dir, "cpu.cfs_quota_us") + " " + g.text(dir, "cpu.cfs_period_us")
	}
	var quota, period int64
	if _, err := fmt.Sscan(limit, &quota, &period); err != nil || period <= 0 {
		return 0
	}
	return float64(quota) / float64(period)
}

func (g *cgroup) text(dir, name string) string {
	b, _ := fs.ReadFile(g.files, path.Join(dir, name)) // a missing file sets no limit
	return string(b)
}
