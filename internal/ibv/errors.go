//go:build linux && (cgo || (sluice_purego && (amd64 || arm64)))

package ibv

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
)

// callError is for a call that failed with errno.
func callError(call string, errno error) error {
	switch {
	case errors.Is(errno, syscall.EMFILE):
		return fmt.Errorf("%s: %w; each RDMA connection takes two descriptors, so raise ulimit -n", call, errno)
	case errors.Is(errno, syscall.EACCES) && !needsPermission(call):
		return fmt.Errorf("%s: %w: %s", call, errno, changedUser)
	}
	return fmt.Errorf("%s: %w", call, errno)
}

// needsPermission reports whether the call opens a file, takes a port or pins memory.
func needsPermission(call string) bool {
	return strings.HasPrefix(call, "ibv_") || call == "rdma_create_event_channel" || call == "rdma_bind_addr" || call == "rdma_resolve_addr"
}

// The kernel takes a command only from a thread that shares the very credentials
// with which the descriptor was opened. A change of user gives each thread a copy
// of its own, so from then on a call works or fails by the thread that it runs on.
const changedUser = "the process has changed its user or groups since it started, after which the kernel refuses its RDMA commands; " +
	"start it as the user that it is to run as"

func identity() [4]int { return [4]int{os.Getuid(), os.Geteuid(), os.Getgid(), os.Getegid()} }

var firstIdentity = identity()

// checkIdentity turns those failures by chance into one that is certain.
func checkIdentity() error {
	if identity() != firstIdentity {
		return fmt.Errorf("%w: %s", syscall.EACCES, changedUser)
	}
	return nil
}

// orShortage returns err, unless the process is out of descriptors. The libraries
// report that as a missing file or device.
func orShortage(err error) error {
	const mostAtOnce = 4
	for range mostAtOnce {
		fd, errno := syscall.Open("/", syscall.O_RDONLY|syscall.O_CLOEXEC, 0)
		if errors.Is(errno, syscall.EMFILE) || errors.Is(errno, syscall.ENFILE) {
			return callError("opening the RDMA libraries and devices", errno)
		}
		if errno == nil {
			defer syscall.Close(fd)
		}
	}
	return err
}
