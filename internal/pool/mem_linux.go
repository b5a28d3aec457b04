package pool

import (
	"math"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

func mapMemory(size int) ([]byte, error) {
	mem, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err == nil {
		// After a fork, copy-on-write could move the pages from under a device.
		_ = unix.Madvise(mem, unix.MADV_DONTFORK)
	}
	return mem, err
}

func unmapMemory(mem []byte) { _ = unix.Munmap(mem) }

// LockLimit returns RLIMIT_MEMLOCK, and whether it binds this process.
func LockLimit() (bytes int64, limited bool) {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil || limit.Cur > math.MaxInt64 {
		return 0, false
	}
	return int64(limit.Cur), !mayLockFreely()
}

// mayLockFreely looks for CAP_IPC_LOCK, which counts only in the first user namespace.
func mayLockFreely() bool {
	var caps [2]unix.CapUserData
	if unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &caps[0]) != nil ||
		caps[0].Effective&(1<<unix.CAP_IPC_LOCK) == 0 {
		return false
	}
	uids, err := os.ReadFile("/proc/self/uid_map")
	return err != nil || strings.Join(strings.Fields(string(uids)), " ") == "0 0 4294967295"
}
