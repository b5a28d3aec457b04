package main

import (
	"encoding/binary"
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"runtime/pprof"
	"syscall"
	"time"

	"github.com/sluice-rdma/sluice/mempool"
)

// A usage is what a process has consumed since it started, and what it holds.
type usage struct {
	CPU                                time.Duration // user and system
	Allocs, Goroutines, Resident, Pool int64
}

const usageSize = 5 * 8

func (u *usage) fields() [5]*int64 {
	return [...]*int64{(*int64)(&u.CPU), &u.Allocs, &u.Goroutines, &u.Resident, &u.Pool}
}

func (u usage) append(b []byte) []byte {
	for _, f := range u.fields() {
		b = binary.LittleEndian.AppendUint64(b, uint64(*f))
	}
	return b
}

// add takes what append gave.
func (u *usage) add(b []byte) {
	for i, f := range u.fields() {
		*f += int64(binary.LittleEndian.Uint64(b[8*i:]))
	}
}

func ownUsage(withMemory bool) (u usage, err error) {
	if withMemory {
		runtime.GC() // a sync.Pool empties in two
		debug.FreeOSMemory()
		u.Resident, _, _ = resident(os.Getpid()) // zero, except on Linux
		pool := mempool.ReadStats()
		u.Pool, u.Goroutines = pool.PinnedBytes+pool.UnpinnedBytes, int64(runtime.NumGoroutine())
	}
	var mem runtime.MemStats
	runtime.ReadMemStats(&mem)
	var r syscall.Rusage
	err = syscall.Getrusage(syscall.RUSAGE_SELF, &r)
	u.CPU, u.Allocs = time.Duration(r.Utime.Nano()+r.Stime.Nano()), int64(mem.Mallocs)
	return u, os.NewSyscallError("getrusage", err)
}

// profilePath is empty if the folder is.
func (t trial) profilePath(folder, side string) string {
	if folder == "" {
		return ""
	}
	return filepath.Join(folder, t.String()+"."+side+".pprof")
}

// startProfile starts a CPU profile, unless path is empty.
func startProfile(path string) (stop func() error, err error) {
	if path == "" {
		return func() error { return nil }, nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return nil, err
	}
	f, err := os.Create(path)
	if err != nil {
		return nil, err
	}
	if err := pprof.StartCPUProfile(f); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return func() error {
		pprof.StopCPUProfile()
		return f.Close()
	}, nil
}
