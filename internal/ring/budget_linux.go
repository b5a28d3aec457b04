package ring

import (
	"fmt"
	"math/bits"
	"os"

	"go.uber.org/atomic"
	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/internal/limits"
)

// segments counts those that the process has mapped.
var segments atomic.Int64

// budget is the most that the rings which this process writes may have resident.
func budget() int64 { return min(256<<20, limits.Memory()/16) }

// addressSpace is the least that Linux gives a process: 2 GiB, or 512 GiB with 64 bits.
const addressSpace = 1 << (31 + 8*(bits.UintSize/64))

var maxMappings = limits.Recent(func() int64 { return limits.Number("/proc/sys/vm/max_map_count", 65530) })

// freeAddresses returns how much address space is unused.
func freeAddresses() int64 {
	free := int64(addressSpace)
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_AS, &limit) == nil && limit.Cur < uint64(free) {
		free = int64(limit.Cur)
	} else if bits.UintSize == 64 {
		return free
	}
	return free - limits.Number("/proc/self/statm", 0)*int64(os.Getpagesize())
}

// Admit says why the process should have no further ring, or returns nil. Go's runtime dies when
// it cannot map more, so segments get at most half of what is left to map.
func Admit() error {
	switch n := segments.Load(); {
	case n >= maxMappings()/2:
		return fmt.Errorf("%w: %d connections on shm have half of the mappings that a process may have; raise the sysctl vm.max_map_count", unix.ENOMEM, n)
	case (n+2)*segmentSize > freeAddresses():
		return fmt.Errorf("%w: %d connections on shm have half of the free address space; raise RLIMIT_AS (ulimit -v), or use a 64-bit build", unix.ENOMEM, n)
	case (n+1)*minLimit > budget():
		return fmt.Errorf("%w: %d connections on shm have all of the %d MiB that rings may take; raise the process's memory limit", unix.ENOMEM, n, budget()>>20)
	}
	return nil
}
