package rpc

import (
	"sync"
	"sync/atomic"

	"github.com/sluice-rdma/sluice/internal/rcqp"
)

// Bodies wait while more than bulkBacklog is unwritten, and calls and replies
// while more than callBacklog is. So a small call is never far behind.
const (
	bulkBacklog = 2 * chunkSize
	callBacklog = 1 << 20
)

// A batch of small frames goes once it is over batchSize. It then fits a small
// receive as a rule, and the peer works on it while the next one gathers.
const batchSize = rcqp.SmallSize * 7 / 8

var writeBuffers = sync.Pool{New: func() any { return new([]byte) }}

// A writer queues frames and never blocks. On Sluice's own transports a frame
// usually goes out on the goroutine that adds it. Otherwise a goroutine writes
// whatever has gathered, for as long as there is any.
type writer struct {
	s *session
	// drainFunc is drain, bound once, so that starting it does not allocate.
	drainFunc func()
	backlog   atomic.Int64
	// writes counts those of drain that have ended.
	writes atomic.Uint64

	// mu guards the fields below.
	mu       sync.Mutex
	buf      *[]byte // nil if nothing is queued
	draining bool
	// taken, if not nil, is closed when buf is next taken to be written.
	taken chan struct{}
	// answers counts the frames in buf that the peer alone caused.
	answers int
}

// add queues a frame without sending it.
func (w *writer) add(kind frameKind, flags frameFlags, id uint64, parts ...[]byte) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.append(kind, flags, id, parts)
	w.backlog.Store(int64(len(*w.buf)))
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
	if w.answers++; w.answers > maxExposures {
		return violation("it has more than %d offers open", maxExposures)
	}
	w.append(kindRelease, 0, exposure, nil)
	w.start()
	return nil
}

func (w *writer) flush() {
	if w.backlog.Load() > 0 {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.start()
	}
}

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
	w.backlog.Store(int64(len(*w.buf)))
	if !w.draining {
		w.draining = true
		go w.drainFunc()
	}
}

func (w *writer) take() *[]byte {
	buf := w.buf
	w.buf, w.answers = nil, 0
	if w.backlog.Load() != 0 {
		w.backlog.Store(0)
	}
	if w.taken != nil {
		close(w.taken)
		w.taken = nil
	}
	return buf
}

func putWriteBuffer(buf *[]byte) {
	if *buf = (*buf)[:0]; cap(*buf) <= 2*callBacklog {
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
		_, err := w.s.conn.Write(*buf)
		w.writes.Add(1)
		putWriteBuffer(buf)
		if err != nil {
			w.s.writeFailed(err)
		}
	}
}

func (w *writer) hasRoom(limit int64) bool { return w.backlog.Load() <= limit }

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
		if w.start(); ready() {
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
