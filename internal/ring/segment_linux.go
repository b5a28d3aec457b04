package ring

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A segment has a control block for each direction, and then the two rings. Direction 0 leads
// from the dialer to the listener. Numbers are in the host's byte order.
const (
	controlSize = 256
	// ringOffset is a multiple of every page size that Linux has.
	ringOffset  = 64 << 10
	ringSize    = 1 << 20
	segmentSize = ringOffset + 2*ringSize

	seals = unix.F_SEAL_SHRINK | unix.F_SEAL_GROW | unix.F_SEAL_SEAL
)

// control is the shared state of one direction. What changes with every Read is kept away
// from what the writer looks at in every Write, by more than a processor prefetches.
type control struct {
	// released is the position of the first record that the reader is not done with.
	released atomic.Uint32
	_        [124]byte
	// reader and writer are set by one that sleeps, and cleared by whoever rings for it.
	reader, writer atomic.Uint32
	// open says that the reader has started.
	open atomic.Uint32
	// rings counts the bytes that the writer's end has put on the socket, or is about to.
	rings atomic.Uint32
}

func controlOf(segment []byte, direction int) *control {
	return (*control)(unsafe.Pointer(&segment[direction*controlSize]))
}

func ringOf(segment []byte, direction int) *[ringSize]byte {
	return (*[ringSize]byte)(segment[ringOffset+direction*ringSize:])
}

// headerAt returns the word at a position, whatever the peer has made that.
func headerAt(ring *[ringSize]byte, position uint32) *atomic.Uint64 {
	return (*atomic.Uint64)(unsafe.Pointer(&ring[position&(ringSize-headerSize)]))
}

// clearHeader is a plain store, which the next atomic one publishes. An atomic one would wait
// for every store before it.
func clearHeader(ring *[ringSize]byte, position uint32) {
	*(*uint64)(unsafe.Pointer(&ring[position&(ringSize-headerSize)])) = 0
}

// NewSegment returns a memfd that nobody can shrink, which would make the other process fault.
func NewSegment() (int, error) {
	fd, err := unix.MemfdCreate("sluice", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return -1, os.NewSyscallError("memfd_create", err)
	}
	err = unix.Ftruncate(fd, segmentSize)
	if err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals)
	}
	if err != nil {
		_ = unix.Close(fd)
		return -1, os.NewSyscallError("sizing shared memory", err)
	}
	return fd, nil
}

func mapSegment(fd int) ([]byte, error) {
	var (
		file unix.Stat_t
		fs   unix.Statfs_t
	)
	sealed, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	// Huge pages are refused too, because touching one faults if none is left.
	if err != nil || sealed&seals != seals || unix.Fstat(fd, &file) != nil || file.Size != segmentSize ||
		unix.Fstatfs(fd, &fs) != nil || fs.Type != unix.TMPFS_MAGIC {
		return nil, errors.New("the peer's shared memory is not a sealed memfd of the right size")
	}
	mem, err := unix.Mmap(fd, 0, segmentSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("%w; each connection on shm takes one mapping, so see vm.max_map_count and ulimit -v", os.NewSyscallError("mmap", err))
	}
	_ = unix.Madvise(mem, unix.MADV_DONTFORK)
	_ = unix.Madvise(mem, unix.MADV_NOHUGEPAGE) // an idle connection should cost three small pages
	return mem, nil
}
