package rpc

import (
	"errors"
	"net"
	"os"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/conn"
)

// Bodies wait while more than bulkQueueLimit is unwritten, and calls and replies
// while more than callQueueLimit is. So a small call is never far behind.
const (
	bulkQueueLimit = 2 * chunkSize
	callQueueLimit = 1 << 20
	// A stream's receiver waits only at a length that calls and bodies seldom reach.
	answerQueueLimit = 2 * callQueueLimit
)

// A batch of small frames goes once it is over batchSize. It then fits a small
// receive as a rule, and the peer works on it while the next one fills.
const batchSize = (2 << 10) * 7 / 8

var writeBuffers = sync.Pool{New: func() any { return new([]byte) }}

// A writer queues frames and never blocks. On Sluice's own transports a frame
// usually goes out on the goroutine that adds it. Otherwise a goroutine writes
// whatever is queued, for as long as there is any.
type writer struct {
	// The 64-bit atomics come first, which aligns them on 32-bit systems.

	// queued is the length of buf, for readers that do not hold mu.
	queued atomic.Int64
	// written counts the bytes that the connection has taken from drain.
	written atomic.Uint64

	s *session
	// drainFunc is drain, bound once, so that starting it does not allocate.
	drainFunc func()

	// mu guards the fields below.
	mu       sync.Mutex
	buf      *[]byte // nil if nothing is queued
	draining bool
	// interrupted says that the write deadline is the one that progress set.
	interrupted bool
	// taken, if not nil, is closed when buf is next taken to be written.
	taken chan struct{}
	// answers counts the frames in buf that decline an offer, which the peer can
	// cause without any call.
	answers int
}

// add queues a frame without sending it.
func (w *writer) add(kind frameKind, flags frameFlags, id uint64, parts ...[]byte) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.append(kind, flags, id, parts)
	w.queued.Store(int64(len(*w.buf)))
}

// send queues a frame and sends all that is queued.
func (w *writer) send(kind frameKind, flags frameFlags, id uint64, parts ...[]byte) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.append(kind, flags, id, parts)
	w.start()
}

func (w *writer) append(kind frameKind, flags frameFlags, id uint64, parts [][]byte) {
	if w.buf == nil {
		w.buf = writeBuffers.Get().(*[]byte)
	}
	*w.buf = appendFrame(*w.buf, kind, flags, id, parts...)
}

// release answers an offer. A peer that makes offers and never reads would grow
// the queue without bound.
func (w *writer) release(exposure uint64) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.answers++
	if w.answers > maxExposures {
		return violation("it has more than %d offers open", maxExposures)
	}
	w.append(kindRelease, 0, exposure, nil)
	w.start()
	return nil
}

func (w *writer) flush() {
	if w.queued.Load() > 0 {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.start()
	}
}

// start writes what it can without blocking, and leaves the rest to drain. The
// caller holds mu.
func (w *writer) start() {
	if w.buf == nil {
		return
	}
	if stream := w.s.stream; stream != nil && !w.draining {
		b := *w.buf
		n := stream.TryWrite(b)
		if n == len(b) {
			putWriteBuffer(w.take())
			return
		}
		*w.buf, w.answers = b[:copy(b, b[n:])], 0
	}
	w.queued.Store(int64(len(*w.buf)))
	if !w.draining {
		w.draining = true
		go w.drainFunc()
	}
}

// take empties the queue, and passes its buffer to the caller, who holds mu.
func (w *writer) take() *[]byte {
	buf := w.buf
	w.buf, w.answers = nil, 0
	if w.queued.Load() != 0 {
		w.queued.Store(0)
	}
	if w.taken != nil {
		close(w.taken)
		w.taken = nil
	}
	return buf
}

func putWriteBuffer(buf *[]byte) {
	*buf = (*buf)[:0]
	if cap(*buf) <= 2*callQueueLimit {
		writeBuffers.Put(buf)
	}
}

func (w *writer) drain() {
	for {
		w.mu.Lock()
		buf := w.take()
		w.draining = buf != nil
		w.mu.Unlock()
		if buf == nil {
			return
		}
		err := w.write(*buf)
		putWriteBuffer(buf)
		if err != nil {
			w.s.writeFailed(err)
		}
	}
}

// opaquePiece is the most that one Write gets where progress cannot interrupt it. It is the
// size of a TLS record.
const opaquePiece = 16 << 10

// resumable reports whether a Write to c can go on after its deadline has interrupted it.
// TLS cannot, and nothing is known of other wrappers.
func resumable(c net.Conn) bool {
	switch c.(type) {
	case *conn.Conn, *net.TCPConn, *net.UnixConn:
		return true
	}
	return false
}

func (w *writer) write(b []byte) error {
	c := w.s.conn
	for len(b) > 0 {
		piece := b
		if !resumable(c) {
			piece = b[:min(len(b), opaquePiece)]
		}
		n, err := c.Write(piece)
		w.written.Add(uint64(n))
		b = b[n:]
		if err != nil && !w.resume(err) {
			return err
		}
	}
	return nil
}

// progress returns a count that changes while the peer reads, however slowly. For the next
// call to see that, it makes a Write that waits report what it has done, and try again:
// Linux wakes a writer only when a third of a buffer of megabytes is free.
func (w *writer) progress() uint64 {
	w.mu.Lock()
	defer w.mu.Unlock()
	if c := w.s.conn; w.draining && resumable(c) {
		w.interrupted = c.SetWriteDeadline(time.Unix(1, 0)) == nil
	}
	return w.written.Load()
}

// resume reports whether progress is what caused err, and then lets Write go on.
func (w *writer) resume(err error) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.interrupted || !errors.Is(err, os.ErrDeadlineExceeded) {
		return false
	}
	w.interrupted = false
	return w.s.conn.SetWriteDeadline(time.Time{}) == nil
}

func (w *writer) hasRoom(limit int64) bool { return w.queued.Load() <= limit }

// awaitRoom reports false if cancel is closed, or the session fails, first.
func (w *writer) awaitRoom(limit int64, cancel <-chan struct{}) bool {
	return w.await(cancel, func() bool { return w.hasRoom(limit) })
}

// awaitWritten waits until everything that was queued has been written.
func (w *writer) awaitWritten() bool {
	return w.await(nil, func() bool { return w.buf == nil && !w.draining })
}

func (w *writer) await(cancel <-chan struct{}, ready func() bool) bool {
	for {
		w.mu.Lock()
		w.start()
		if ready() {
			w.mu.Unlock()
			return true
		}
		if w.taken == nil {
			w.taken = make(chan struct{})
		}
		taken := w.taken
		w.mu.Unlock()
		select {
		case <-taken:
		case <-cancel:
			return false
		case <-w.s.failed:
			return false
		}
	}
}
