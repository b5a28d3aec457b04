package main

import (
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// An alarm wakes a goroutine through Go's network poller, as a request would. In an
// idle process time.Sleep is up to a millisecond late, and spinning would take a core.
type alarm struct {
	*os.File
	fd    int
	count [8]byte
}

func newAlarm() (*alarm, error) {
	fd, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_NONBLOCK|unix.TFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("timerfd_create", err)
	}
	return &alarm{File: os.NewFile(uintptr(fd), "timerfd"), fd: fd}, nil
}

func (a *alarm) sleepUntil(due time.Time) error {
	left := time.Until(due)
	if left <= 0 {
		return nil
	}
	if err := unix.TimerfdSettime(a.fd, 0, &unix.ItimerSpec{Value: unix.NsecToTimespec(int64(left))}, nil); err != nil {
		return os.NewSyscallError("timerfd_settime", err)
	}
	_, err := a.Read(a.count[:])
	return err
}
