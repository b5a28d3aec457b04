// Package limits knows what the process may use, so that budgets can follow that.
package limits

import (
	"fmt"
	"io/fs"
	"math"
	"os"
	"path"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"time"
)

// Number returns the first number in a file, or otherwise if it has none.
func Number(path string, otherwise int64) (n int64) {
	text, _ := os.ReadFile(path) // /proc may be hidden
	if _, err := fmt.Sscan(string(text), &n); err != nil {
		return otherwise
	}
	return n
}

// Groups lists the folders of the process's control group for one controller and of those
// above it, in either version's layout. A container may see only the root.
func Groups(files fs.FS, controller string) (dirs []string) {
	text, _ := fs.ReadFile(files, "proc/self/cgroup") // without it there is no limit to find
	for line := range strings.Lines(string(text)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) < 3 || !path.IsAbs(fields[2]) || fields[1] != "" && !slices.Contains(strings.Split(fields[1], ","), controller) {
			continue
		}
		root := path.Join("sys/fs/cgroup", fields[1])
		for dir := path.Clean(fields[2]); dir != "/"; dir = path.Dir(dir) {
			dirs = append(dirs, path.Join(root, dir))
		}
		dirs = append(dirs, root)
	}
	return dirs
}

// memoryIn returns the least of the host's memory and the limits of the control groups.
func memoryIn(files fs.FS) int64 {
	least := int64(math.MaxInt64)
	lower := func(name, format string, unit int64) {
		text, _ := fs.ReadFile(files, name)
		var n int64
		if _, err := fmt.Sscanf(string(text), format, &n); err == nil && n > 0 { // or it says "max"
			least = min(least, n*unit)
		}
	}
	lower("proc/meminfo", "MemTotal: %d", 1<<10)
	for _, dir := range Groups(files, "memory") {
		for _, name := range [...]string{"memory.max", "memory.high", "memory.limit_in_bytes"} {
			lower(path.Join(dir, name), "%d", 1)
		}
	}
	return least
}

// Memory returns how many bytes the process may use: by its control group, GOMEMLIMIT or the host.
var Memory = Recent(func() int64 { return min(memoryIn(os.DirFS("/")), debug.SetMemoryLimit(-1)) })

// Recent returns read for limits that can change, and take some system calls to learn. The
// result is at most a few seconds old.
func Recent[T any](read func() T) func() T {
	const maxAge = 5 * time.Second
	var (
		mu      sync.Mutex // guards value and fetched
		value   T
		fetched time.Time
	)
	return func() T {
		mu.Lock()
		defer mu.Unlock()
		if age := time.Since(fetched); age > maxAge || age < 0 {
			value, fetched = read(), time.Now()
		}
		return value
	}
}
