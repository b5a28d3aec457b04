package rpc

import (
	"context"
	"errors"
	"sync"
	"syscall"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/fault"
	"github.com/sluice-rdma/sluice/internal/vector"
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

const keptBuffer = 2 << 10

var writeBuffers = sync.Pool{New: func() any { return new([]byte) }}

// A writer queues frames and never blocks. On Sluice's own transports a frame
// usually goes out on the goroutine that adds it. Otherwise a goroutine writes
// whatever is queued, for as long as there is any. The bytes of a large body bypass the queue.
type writer struct {
	// The 64-bit atomics come first, which aligns them on 32-bit systems.

	// queued is the length of buf, for readers that do not hold mu.
	queued atomic.Int64
	// written counts the bytes that the connection has taken from blocking writes.
	written atomic.Uint64

	s *session
	// drainFunc is drain, bound once, so that starting it does not allocate.
	drainFunc func()
	// The goroutine that is draining owns these.
	head  [frameHeaderSize + 4]byte
	parts [][]byte

	// mu guards the fields below.
	mu  sync.Mutex
	buf *[]byte // nil if nothing is queued
	// kept is a small buffer from the last write, which saves a trip to the pool.
	kept *[]byte
	// draining says that a goroutine writes, and wanted that a body waits to be that one.
	draining, wanted bool
	// taken, if not nil, is closed when buf is next taken to be written, or draining ends.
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
	queue := appendFrame(w.queue(), kind, flags, id, parts...)
	*w.buf = queue
}

func (w *writer) queue() []byte {
	if w.buf == nil {
		w.buf, w.kept = w.kept, nil
	}
	if w.buf == nil {
		w.buf = writeBuffers.Get().(*[]byte)
	}
	return *w.buf
}

// sendMessage is like send, or with hold like add. It fails with the memory, and then queues nothing.
func (w *writer) sendMessage(kind frameKind, flags frameFlags, id uint64, m *message, inline [][]byte, hold bool) (err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	defer fault.Catch(&err, fault.Arm())
	queue := m.append(w.queue(), kind, flags, id, inline)
	*w.buf = queue
	if hold {
		w.queued.Store(int64(len(queue)))
	} else {
		w.start()
	}
	return nil
}

var errManyOffers = violation("it has more than %d offers open", maxOffers)

// release answers an offer. A peer that makes offers and never reads would grow
// the queue without bound.
func (w *writer) release(exposure uint64) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.answers++
	if w.answers > maxOffers {
		return errManyOffers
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
	if stream := w.s.stream; stream != nil && !w.draining && !w.wanted {
		b := *w.buf
		n := stream.TryWrite(b)
		if n == len(b) && cap(b) <= keptBuffer {
			w.kept, *w.buf = w.buf, b[:0]
			w.take()
			return
		}
		if n == len(b) {
			putWriteBuffer(w.take())
			return
		}
		*w.buf, w.answers = b[:copy(b, b[n:])], 0
	}
	w.queued.Store(int64(len(*w.buf)))
	if !w.draining && !w.wanted {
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
	w.wake()
	return buf
}

func (w *writer) wake() {
	if w.taken != nil {
		close(w.taken)
		w.taken = nil
	}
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
		if w.buf == nil || w.wanted {
			w.draining = false
			w.wake()
			w.mu.Unlock()
			return
		}
		buf := w.take()
		w.mu.Unlock()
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

func (w *writer) write(b []byte) (err error) {
	if w.s.direct != nil {
		w.parts = append(w.parts[:0], b)
		_, _, err = vector.Write(w, w.parts, context.Background().Err)
		clear(w.parts)
		return err
	}
	for len(b) > 0 && err == nil {
		var n int
		n, err = w.s.conn.Write(b[:min(len(b), opaquePiece)])
		w.written.Add(uint64(n))
		b = b[n:]
	}
	return err
}

// WriteBuffers and SetWriteDeadline make the writer a vector.Writer that counts.
func (w *writer) WriteBuffers(bufs ...[]byte) (int, error) {
	n, err := w.s.direct.WriteBuffers(bufs...)
	w.written.Add(uint64(n))
	return n, err
}

func (w *writer) SetWriteDeadline(t time.Time) error { return w.s.direct.SetWriteDeadline(t) }

func (w *writer) interrupt() { _ = w.SetWriteDeadline(vector.LongAgo) } // which fails only once a write does

// progress returns a count that changes while the peer reads, however slowly. For the next
// call to see that, it makes a Write that waits report what it has done, and try again:
// Linux wakes a writer only when a third of a buffer of megabytes is free.
func (w *writer) progress() uint64 {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.draining && w.s.direct != nil {
		w.interrupt()
	}
	return w.written.Load()
}

var intact = []byte{intactMark}

// sendBytes writes the queue and then the start of body, from where that lies, and returns how much
// of it. If ctx ends in the middle, a copy of the rest is queued. It fails only with the memory, which
// the peer then learns. The caller has the bulkTurn, and has the end of ctx call interrupt.
func (w *writer) sendBytes(ctx context.Context, tag uint64, body [][]byte) (n int, err error) {
	ahead := w.takeOver(ctx)
	if ahead == nil {
		return 0, nil
	}
	w.parts = vector.Take(append(w.parts[:0], *ahead, w.head[:]), body, maxBytes)
	n = int(vector.Size(w.parts[2:]))
	le.AppendUint32(appendFrameHeader(w.head[:0], kindBytes, 0, tag, 4), uint32(n))
	w.parts = append(w.parts, intact)
	w.s.stats.sentByStream.Add(uint64(n))

	left, _, failure := vector.Write(w, w.parts, ctx.Err)
	var rest []byte
	if failure != nil {
		rest, err = vector.Rest(left)
	}
	clear(w.parts)
	putWriteBuffer(ahead)
	w.handBack(rest)
	if failure != nil && !errors.Is(failure, syscall.EFAULT) {
		n = 0 // and if the connection has failed, draining the rest finds that out
	}
	return n, err
}

// takeOver makes the caller the goroutine that drains, and returns the queue, or else nil.
func (w *writer) takeOver(ctx context.Context) (ahead *[]byte) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.wanted = true
	ready := w.await(ctx.Done(), func() bool { return !w.draining })
	w.wanted = false
	if !ready || ctx.Err() != nil { // the last to drain may have cleared the interruption for that
		w.start()
		return nil
	}
	w.draining = true
	w.queue()
	return w.take()
}

// handBack undoes takeOver, and puts rest at the front of the queue.
func (w *writer) handBack(rest []byte) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(rest) > 0 {
		rest = append(rest, w.queue()...)
		*w.buf = rest
	}
	w.draining = false
	w.wake()
	w.start()
}

func (w *writer) hasRoom(limit int64) bool { return w.queued.Load() <= limit }

// awaitRoom reports false if cancel is closed, or the session fails, first.
func (w *writer) awaitRoom(limit int64, cancel <-chan struct{}) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.await(cancel, func() bool { return w.hasRoom(limit) })
}

// awaitWritten waits until everything that was queued has been written.
func (w *writer) awaitWritten() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.await(nil, func() bool { return w.buf == nil && !w.draining })
}

// await needs mu, and drops it while it waits.
func (w *writer) await(cancel <-chan struct{}, ready func() bool) (ok bool) {
	w.start()
	for ok = true; ok && !ready(); {
		if w.taken == nil {
			w.taken = make(chan struct{})
		}
		taken := w.taken
		w.mu.Unlock()
		select {
		case <-taken:
		case <-cancel:
			ok = false
		case <-w.s.failed:
			ok = false
		}
		w.mu.Lock()
		w.start()
	}
	return ok
}
