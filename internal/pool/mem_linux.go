package pool

import (
	"math"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

// mapMemory returns size bytes, and the mapping that holds them. Where a huge page fits,
// it starts them on one, and asks for such pages.
func mapMemory(size int) (mem, mapping []byte, err error) {
	slack := 0
	if size >= hugePageSize {
		slack = hugePageSize
	}
	mapping, err = unix.Mmap(-1, 0, size+slack, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, nil, err
	}
	// After a fork, copy-on-write could move the pages from under a device.
	_ = unix.Madvise(mapping, unix.MADV_DONTFORK)
	if slack == 0 {
		return mapping, mapping, nil
	}
	_ = unix.Madvise(mapping, unix.MADV_HUGEPAGE) // a host that has none gives small pages
	return mapping[-verbs.Address(mapping)%hugePageSize:][:size:size], mapping, nil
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
