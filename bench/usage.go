package main

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"runtime/pprof"
	"syscall"
	"time"
)

// A usage is what a process has consumed since it started.
type usage struct {
	cpu    time.Duration // user and system
	allocs uint64
}

func ownUsage() (usage, error) {
	var mem runtime.MemStats
	runtime.ReadMemStats(&mem)
	var r syscall.Rusage
	if err := syscall.Getrusage(syscall.RUSAGE_SELF, &r); err != nil {
		return usage{}, os.NewSyscallError("getrusage", err)
	}
	return usage{time.Duration(r.Utime.Nano() + r.Stime.Nano()), mem.Mallocs}, nil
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
