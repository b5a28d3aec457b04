package shm

import (
	"errors"
	"math/bits"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/cpu"
	"golang.org/x/sys/unix"
)

// The layout of a segment: a control block and a will for each ring, and then the rings.
// Ring 0 leads from the dialer to the listener.
const (
	controlSize          = 512
	willOffset, willSize = 8 << 10, 28 << 10
	// ringOffset is a multiple of every page size that Linux has.
	ringOffset  = 64 << 10
	ringSize    = 2 << 20
	segmentSize = ringOffset + 2*ringSize

	seals = unix.F_SEAL_SHRINK | unix.F_SEAL_GROW | unix.F_SEAL_SEAL
)

// A word is a little-endian number that both processes can reach.
type word struct{ v atomic.Uint32 }

func wordAt(mem []byte, off uint32) *word { return (*word)(unsafe.Pointer(&mem[off : off+4][0])) }

func littleEndian(v uint32) uint32 {
	if cpu.IsBigEndian {
		return bits.ReverseBytes32(v)
	}
	return v
}

func (w *word) load() uint32   { return littleEndian(w.v.Load()) }
func (w *word) store(v uint32) { w.v.Store(littleEndian(v)) }

// take clears the word and reports whether it was set. It writes only if so.
func (w *word) take() bool { return w.v.Load() != 0 && w.v.Swap(0) != 0 }

// control is the shared state of one ring. What changes with every message is
// kept away from what the producer reads for every message.
type control struct {
	released word // the position up to which the consumer is done
	posted   word // the number of receives that the consumer has ever posted
	_        [120]byte
	armed    word // the consumer wants the doorbell rung
	starved  word // the producer waits for room
	refused  word // the status with which the consumer failed a request
	beats    word // counts the producer's heartbeats
}

func controlOf(segment []byte, ring int) *control {
	return (*control)(unsafe.Pointer(&segment[ring*controlSize]))
}

func willOf(segment []byte, ring int) []byte {
	return segment[willOffset+ring*willSize:][:willSize:willSize]
}

func ringOf(segment []byte, ring int) []byte {
	return segment[ringOffset+ring*ringSize:][:ringSize:ringSize]
}

// createSegment returns a memfd that nobody can shrink, which would make the
// other process fault.
func createSegment() (int, error) {
	fd, err := unix.MemfdCreate("sluice", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return -1, sysError("memfd_create", err)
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
		return nil, sysError("mmap", err)
	}
	_ = unix.Madvise(mem, unix.MADV_DONTFORK)
	_ = unix.Madvise(mem, unix.MADV_NOHUGEPAGE) // an idle connection should cost three small pages
	return mem, nil
}
