package ring

import (
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/cpu"
	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/internal/fdwatch"
	"github.com/sluice-rdma/sluice/internal/path"
	"github.com/sluice-rdma/sluice/internal/poller"
)

// patience outlasts a reader that has to wait its turn for a processor.
const patience = 5 * time.Millisecond

// A Ring is one end of a path in shared memory. It implements path.Path.
//
// An end whose writer has stopped shuts its socket down, as the end of its process does. That
// tells the peer that the ring holds all it ever will, and has the peer's writer stop too. A
// reader goes on until then, so no byte is lost when a ring is given up.
type Ring struct {
	in reader
	// broken belongs to the reader. It says how the peer broke the rules.
	broken error
	// silent says that the peer writes no more.
	silent atomic.Bool
	_      cpu.CacheLinePad
	out    writer
	_      cpu.CacheLinePad

	segment []byte
	fd      int
	file    *fdwatch.File
	bell    poller.Bell
	// These belong to the goroutine that sleeps on the socket.
	ringsSeen, ringsDrained uint32

	// mu guards the fields below.
	mu      sync.Mutex
	changed func()
	cause   error
	// users counts the reader and the writer, until they stop.
	users int
}

// New maps a segment, which stays the caller's. It takes socket, a connected Unix socket, even
// if it fails.
func New(socket, segment int, dialer bool) (*Ring, error) {
	r := &Ring{fd: socket, users: 2, changed: func() {}}
	var err error
	r.segment, err = mapSegment(segment)
	if err != nil {
		_ = unix.Close(socket)
		return nil, err
	}
	in, out := 0, 1
	if dialer {
		in, out = 1, 0
	}
	r.in = reader{ring: ringOf(r.segment, in), control: controlOf(r.segment, in)}
	r.out = writer{ring: ringOf(r.segment, out), control: controlOf(r.segment, out), limit: minLimit}
	r.file, err = fdwatch.Open(socket, r.socketEvent, r.takeRings)
	if err != nil {
		_ = unix.Close(socket)
	} else if claimErr := r.file.Claim(); claimErr != nil {
		err = claimErr
		r.file.Close()
	}
	if err != nil {
		_ = unix.Munmap(r.segment)
		return nil, err
	}
	segments.Inc()
	resident.Add(minLimit)
	r.bell.Attach(r.file)
	return r, nil
}

// Start implements path.Path.
func (r *Ring) Start(changed func()) {
	r.in.control.open.Store(1)
	r.mu.Lock()
	r.changed = changed
	ended := r.cause != nil
	r.mu.Unlock()
	if ended {
		changed()
	}
}

// Traits implements path.Path.
func (*Ring) Traits() path.Traits { return path.Traits{Instant: true, Patience: patience} }

// Bell implements path.Path.
func (r *Ring) Bell() *poller.Bell { return &r.bell }

// Counters implements path.Path.
func (*Ring) Counters() path.Counters { return path.Counters{} }

// Ready implements path.Path.
func (r *Ring) Ready(want path.Want, offset uint64) bool {
	switch want {
	case path.Input:
		return r.hasInput(offset)
	case path.Room:
		return r.makeRoom(minRecord) > 0
	case path.Open:
		return r.out.control.open.Load() != 0 && r.out.empty()
	}
	return true
}

// Arm implements path.Path.
func (r *Ring) Arm(want path.Want) {
	if want == path.Input {
		r.in.control.reader.Store(1)
	} else {
		r.out.control.writer.Store(1)
	}
}

// ringFor wakes the peer, once for each time that it has gone to sleep. A socket that is full
// will wake it anyway.
func (r *Ring) ringFor(sleeper *atomic.Uint32) {
	if sleeper.Swap(0) != 0 {
		r.out.control.rings.Add(1)
		_ = unix.Send(r.fd, ringByte[:], unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
	}
}

var ringByte [1]byte

// drainEvery is far below the some hundred single bytes that a socket holds.
const drainEvery = 16

// takeRings reports whether the peer has rung. Each new byte raises an event whether or not old
// ones are there, and reading them would wake the peer's poller for nothing. So it seldom does.
func (r *Ring) takeRings() bool {
	rings, seen := r.in.control.rings.Load(), r.ringsSeen
	r.ringsSeen = rings
	if rings-r.ringsDrained >= drainEvery {
		r.ringsDrained = rings
		var discard [4 * drainEvery]byte
		_, _ = unix.Read(r.fd, discard[:]) // the watch tells of the socket's end
	}
	return rings != seen
}

func (r *Ring) socketEvent(hangup bool) {
	if hangup && !r.silent.Swap(true) {
		r.bell.Attach(nil)
		r.end(path.ErrPeerLeft)()
	}
}

// end returns the function to tell of that.
func (r *Ring) end(cause error) func() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.cause == nil {
		r.cause = cause
	}
	return r.changed
}

// Fail implements path.Path.
func (r *Ring) Fail(cause error) { r.end(cause)() }

// Err implements path.Path.
func (r *Ring) Err() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.cause
}

// StopReading implements path.Path.
func (r *Ring) StopReading() { r.release() }

// StopWriting implements path.Path.
func (r *Ring) StopWriting() {
	resident.Sub(int64(r.out.limit))
	_ = unix.Shutdown(r.fd, unix.SHUT_WR)
	r.release()
}

func (r *Ring) release() {
	r.mu.Lock()
	r.users--
	last := r.users == 0
	r.mu.Unlock()
	if last {
		r.bell.Attach(nil)
		r.file.Close()
		_ = unix.Munmap(r.segment)
		segments.Dec()
	}
}
