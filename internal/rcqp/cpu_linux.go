package rcqp

import (
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"
)

func yieldThread() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }

// hasCPUQuota reports whether a control group limits the process's CPU time.
func hasCPUQuota() bool {
	groups, _ := os.ReadFile("/proc/self/cgroup")
	for line := range strings.Lines(string(groups)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) < 3 || !path.IsAbs(fields[2]) {
			continue
		}
		root, file := "/sys/fs/cgroup", "cpu.max"
		if fields[1] != "" {
			root, file = "/sys/fs/cgroup/"+fields[1], "cpu.cfs_quota_us"
		}
		for dir := fields[2]; ; dir = path.Dir(dir) {
			// No limit is written as "max" or as -1.
			if quota, _ := os.ReadFile(path.Join(root, dir, file)); len(quota) > 0 && quota[0] >= '0' && quota[0] <= '9' {
				return true
			}
			if dir == "/" {
				break
			}
		}
	}
	return false
}
