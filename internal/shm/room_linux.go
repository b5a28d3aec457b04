package shm

import (
	"fmt"
	"math/bits"
	"os"

	"golang.org/x/sys/unix"
)

// room is what the process may still map. Go's runtime dies when it cannot map more, so
// segments get at most half of it.
type room struct {
	// bytes is the unused address space, and mappings the most that the process may have.
	bytes, mappings int64
}

// addressSpace is the least that Linux gives a process: 2 GiB, or 512 GiB with 64 bits.
const addressSpace = 1 << (31 + 8*(bits.UintSize/64))

func readRoom() room {
	const defaultMappings = 65530
	r := room{addressSpace, firstNumber("/proc/sys/vm/max_map_count", defaultMappings)}
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_AS, &limit) == nil && limit.Cur < 1<<62 {
		r.bytes = int64(limit.Cur)
		if bits.UintSize == 32 {
			r.bytes = min(r.bytes, addressSpace)
		}
	} else if bits.UintSize == 64 {
		return r
	}
	r.bytes -= firstNumber("/proc/self/statm", process.segments.Load()*segmentSize/int64(pageSize)) * int64(pageSize)
	return r
}

func firstNumber(path string, otherwise int64) (n int64) {
	text, _ := os.ReadFile(path) // /proc may be hidden
	if _, err := fmt.Sscan(string(text), &n); err != nil {
		return otherwise
	}
	return n
}

// admits says why the process should map no more than the segments that it has.
func (r room) admits(segments int64) error {
	switch {
	case segments >= r.mappings/2:
		return fmt.Errorf("%w: %d shm connections have half of the mappings that a process may have; raise the sysctl vm.max_map_count",
			unix.ENOMEM, segments)
	case (segments+2)*segmentSize > r.bytes:
		return fmt.Errorf("%w: %d shm connections of %d MiB each have half of the free address space; raise RLIMIT_AS (ulimit -v), or use a 64-bit build",
			unix.ENOMEM, segments, segmentSize>>20)
	}
	return nil
}
