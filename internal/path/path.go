// Package path is what a stream needs of a fast path. Packages ring and rc provide it.
//
// A path only carries bytes, each with its offset in the stream. It has no say in when a
// connection begins or ends, and may itself end at any moment.
package path

import (
	"errors"
	"time"

	"github.com/sluice-rdma/sluice/internal/poller"
)

// A Path has one reader and one writer, which may overlap. No method blocks. It frees
// itself once both have stopped, and neither calls it after its own stop.
type Path interface {
	// Start comes before all else. changed, which must not block, is called when Err has come
	// to be set, and again when nothing more can arrive.
	Start(changed func())
	// Traits never change.
	Traits() Traits
	// Bell is where both wait.
	Bell() *poller.Bell
	// Ready polls, and reports whether want holds. offset is that of the reader's next byte.
	Ready(want Want, offset uint64) bool
	// Arm asks for the Bell to sound when want may have come to hold.
	Arm(want Want)

	// Read copies the bytes from offset on, and drops earlier ones. It returns nothing if they
	// have not arrived, io.EOF if the peer has called End there, and ErrDone if none can come.
	Read(p []byte, offset uint64) (int, error)
	// Unread returns how many bytes have arrived, at least.
	Unread() int
	StopReading()

	// Write takes a first part of bufs, which are not empty, if it has room. settled says that
	// Settled holds afterwards. n is Faulted if their memory cannot be read.
	Write(bufs [][]byte, offset uint64) (n int, settled bool)
	// End tells the peer that the stream ends at offset. It reports false if it has no room.
	End(offset uint64) bool
	// Leave returns the last bytes written, as far as the peer may not get them on the path.
	// confirmed says that they had all arrived, so that only a failure there can have lost them.
	Leave() (again []byte, confirmed bool)
	// Trim is called now and then while the path is written to, and until it returns false.
	// It gives back memory that is no longer needed.
	Trim() (again bool)
	StopWriting()

	// Fail ends the path, and Err says why it has ended. They and Counters may be called by any
	// goroutine, at any time.
	Fail(cause error)
	Err() error
	Counters() Counters
}

// A Direct path has a shorter way for the usual Write.
type Direct interface {
	// Put is like Write for all of p, which is not empty, or none. It leaves all that is unusual to Write.
	Put(p []byte, offset uint64) bool
}

// Faulted is Write's count for fault.Err, which Read returns as it is.
const Faulted = -1

// A Want is something that the reader or the writer waits for. A path that has ended is Ready
// for Input once that is all there, and for nothing else.
type Want uint8

const (
	// Input means that Read would not return nothing.
	Input Want = iota
	// Room means that Write would take something.
	Room
	// Open means that the peer has the path too, and has caught up with it.
	Open
	// Settled means that what was written would arrive although the process exited now.
	Settled
	// Delivered means that it has arrived.
	Delivered
)

// Traits are how paths differ.
type Traits struct {
	// Instant says that bytes are at the peer when Write returns. So when the peer's TCP
	// connection has ended, none is still to come.
	Instant bool
	// Software says that the kernel moves the bytes, on this host's CPUs.
	Software bool
	// Patience is how long a writer waits for a Want before it goes on over TCP.
	Patience time.Duration
}

// Counters count what a path has done. On shared memory there are no frames.
type Counters struct {
	FramesSent, FramesReceived uint64
	// RegisteredBytes is the pool's memory that the path holds now.
	RegisteredBytes int64
}

var (
	// ErrDone is Read's error for a path that has nothing more.
	ErrDone = errors.New("the fast path has ended")
	// ErrPeerLeft is matched by the cause of an end that the peer began.
	ErrPeerLeft = errors.New("the peer gave up the fast path, or its process has exited")
	// ErrSilent is matched by the cause of an end that no device reported.
	ErrSilent = errors.New("the fast path has stopped delivering; check that the network passes RDMA traffic")
)
