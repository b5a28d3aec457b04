package fdwatch

import (
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// A File is a watched descriptor that a goroutine can claim, to wait for it in Go's
// poller with no goroutine between. It implements verbs.Channel. Wait may overlap
// any method, and the caller serialises the others.
type File struct {
	fd    int
	watch Watch
	ready func(uintptr) bool
	// Claim sets these, so that a descriptor that nobody waits for is
	// not in Go's poller.
	file *os.File
	raw  syscall.RawConn
}

// Open watches fd as Start does, and owns it if it succeeds. ready says whether what
// Wait waits for has happened. Wait calls it before it blocks, and after each new input.
func Open(fd int, f Func, ready func() bool) (*File, error) {
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, os.NewSyscallError("fcntl", err)
	}
	watch, err := Start(fd, f)
	if err != nil {
		return nil, err
	}
	return &File{fd: fd, watch: watch, ready: func(uintptr) bool { return ready() }}, nil
}

// Claim, which is called once, leaves input to Wait. A hangup still calls the Func.
func (f *File) Claim() error {
	f.file = os.NewFile(uintptr(f.fd), "events")
	f.raw, _ = f.file.SyscallConn() // which fails only for a nil file
	// This fails if Go's poller had no room for the descriptor.
	if err := f.file.SetWriteDeadline(time.Time{}); err != nil {
		return err
	}
	return f.watch.SetInput(false)
}

// Wait blocks until ready returns true, and reports false after Interrupt or Close.
// It must follow a Claim.
func (f *File) Wait() bool {
	if f.raw.Read(f.ready) == nil {
		return true
	}
	_ = f.file.SetReadDeadline(time.Time{}) // fails only after Close
	return false
}

// Interrupt ends the Wait that is under way, or else the next one. It must follow a Claim.
func (f *File) Interrupt() { _ = f.file.SetReadDeadline(time.Unix(1, 0)) }

// Close closes the descriptor. Once it has returned, ready is not running and is
// never called again. A second call does nothing.
func (f *File) Close() {
	f.watch.Stop()
	if f.file != nil {
		_ = f.file.Close()
	} else if f.fd >= 0 {
		_ = unix.Close(f.fd)
	}
	f.fd = -1
}
