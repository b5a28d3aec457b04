package stream

import (
	"errors"
	"fmt"
	"io"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sluice-rdma/sluice/internal/coarse"
	"github.com/sluice-rdma/sluice/internal/fault"
	"github.com/sluice-rdma/sluice/internal/path"
	"github.com/sluice-rdma/sluice/internal/poller"
	"github.com/sluice-rdma/sluice/internal/rc"
	"github.com/sluice-rdma/sluice/internal/socket"
	"github.com/sluice-rdma/sluice/internal/wire"
)

// maxRecord is the most bytes between two chances to move to a path. A mebibyte goes with its headers.
const maxRecord = 1<<20 + 64<<10

var errShut = fmt.Errorf("%w: CloseWrite was called, or the connection has failed", syscall.EPIPE)

type writer struct {
	side
	// bufs is the rest of the call that is under way, with no empty slice at its start. one is
	// its array if that is a Write.
	bufs [][]byte
	one  [1][]byte
	// direct is path again, if that has the shorter way.
	direct path.Direct
	// trimming says that the trim timer runs.
	trimming bool
	// want is what the call waits for.
	want path.Want
	// wroteRaw says that there is a tail, or is about to be.
	wroteRaw atomic.Bool

	// The last Data record has owed bytes to come.
	owed int
	// pending holds records that the kernel has not taken. While they have the size held, they wait
	// for something else to go. Without their first vital bytes, the peer's stream would be wrong.
	pending     []byte
	held, vital int
	// framed says that TCP carries records, and flushing that a goroutine tries on with pending.
	framed, flushing bool
	// unsaid says that no Data record has followed the last Moved, and moving that the path has
	// not been left since.
	unsaid, moving bool
	// instant says that the path which the last Moved meant is Instant.
	instant bool
	// unasked says that a record has been queued with none of the program's new bytes.
	unasked bool
	// finished says that TCP's output has been shut down, and spared that sparesRecords has said yes.
	finished, spared bool
	// tail has the last raw bytes for a client that may yet greet, and markAfter is when a mark
	// may next be tried.
	tail      []byte
	markAfter time.Duration

	impatience *time.Timer
	trim, beat coarse.Timer
	// parts and vector keep their arrays from call to call.
	parts, vector     [][]byte
	stalls, overflows atomic.Uint64
}

// Ready and Arm make the writer a poller.Condition.
func (w *writer) Ready() bool {
	ending := uint32(newsClosed | newsExpired | newsShut | newsPath | newsImpatient)
	if w.want == path.Delivered { // for a close
		ending = newsPath | newsImpatient
	}
	return w.news.Load()&ending != 0 || w.path.Ready(w.want, 0)
}

func (w *writer) Arm() { w.path.Arm(w.want) }

// Write implements io.Writer. The bytes that it counts are at the peer, in the kernel, or with
// a device that will have sent them before an exit could stop it.
func (c *Conn) Write(p []byte) (int, error) {
	w := &c.out
	w.mu.Lock()
	if w.mayPut(p) && w.direct.Put(p, w.offset) {
		w.put(len(p))
		w.mu.Unlock()
		return len(p), nil
	}
	return c.writeAndUnlock(p)
}

func (c *Conn) writeAndUnlock(p []byte) (int, error) {
	w := &c.out
	defer w.mu.Unlock()
	w.one[0], w.bufs = p, w.one[:]
	n, err := c.write(mayPark)
	w.one[0] = nil
	return n, err
}

// mayPut and put are all that most small Writes on a fast path take.
func (w *writer) mayPut(p []byte) bool {
	return w.direct != nil && w.moved && w.trimming && w.news.Load() == 0 && len(p) > 0
}

func (w *writer) put(n int) {
	w.offset += uint64(n)
	w.add(n)
}

// WriteBuffers writes the slices as one Write.
func (c *Conn) WriteBuffers(bufs ...[]byte) (int, error) { return c.writeParts(bufs, mayPark) }

// TryWrite writes as much as a fast path takes without waiting. It leaves errors, and the promise
// about an exit, to Write and Close.
func (c *Conn) TryWrite(bufs ...[]byte) int {
	n, _ := c.writeParts(bufs, mayNotWait)
	return n
}

func (c *Conn) writeParts(bufs [][]byte, how patience) (int, error) {
	w := &c.out
	if how == mayPark {
		w.mu.Lock()
	} else if !w.mu.TryLock() {
		return 0, nil
	}
	defer w.mu.Unlock()
	if len(bufs) == 1 && w.mayPut(bufs[0]) && w.direct.Put(bufs[0], w.offset) {
		w.put(len(bufs[0]))
		return len(bufs[0]), nil
	}
	w.parts = append(w.parts[:0], bufs...)
	w.bufs = w.parts
	n, err := c.write(how)
	clear(w.parts)
	return n, err
}

// write sends bufs.
func (c *Conn) write(how patience) (total int, err error) {
	w := &c.out
	w.advance(0)
	for err == nil {
		if news := w.news.Load(); news != 0 {
			err = refusal(news, errShut)
			if err != nil {
				break
			}
			c.tendOutput(len(w.bufs) > 0)
		}
		if len(w.bufs) == 0 {
			break
		}
		var n int
		switch {
		case w.moved:
			n, err = c.writePath(how)
		case w.path != nil && w.owed == 0 && w.path.Ready(path.Open, 0) && !c.sparesRecords() && c.frameOutput(how):
			err = c.moveToPath(how)
		case how == mayPark:
			n, err = c.writeTCP()
		}
		total += n
		if len(w.bufs) == 0 || n == 0 && how == mayNotWait {
			break
		}
		if err == errAgain { //nolint:errorlint // it is never wrapped
			err = nil
		}
	}
	w.add(total)
	if len(w.pending) > 0 {
		c.flushSoon()
	}
	return total, err
}

// advance drops the first n bytes of bufs.
func (w *writer) advance(n int) {
	w.offset += uint64(n)
	for len(w.bufs) > 0 && n >= len(w.bufs[0]) {
		n -= len(w.bufs[0])
		w.bufs = w.bufs[1:]
	}
	if n > 0 {
		w.bufs[0] = w.bufs[0][n:]
	}
}

// writePath sends one piece on the path, or else waits for room.
func (c *Conn) writePath(how patience) (int, error) {
	w := &c.out
	n, settled := w.path.Write(w.bufs, w.offset)
	if n == path.Faulted {
		return 0, fault.Err
	}
	w.advance(n)
	if !w.trimming {
		c.startTrim()
	}
	switch {
	case how != mayPark:
	case n == 0:
		w.stalls.Add(1)
		if !c.awaitPath(path.Room) && w.news.Load()&(newsClosed|newsExpired|newsShut) == 0 {
			w.overflows.Add(1)
			c.leavePath()
		}
	case len(w.bufs) == 0 && !settled:
		c.settle()
	}
	return n, nil
}

// settle returns once what was written no longer depends on this process.
func (c *Conn) settle() {
	if !c.awaitPath(path.Settled) {
		c.leavePath()
		for c.flush(true) == errAgain && refusal(c.out.news.Load(), errShut) == nil { //nolint:errorlint // it is never wrapped
		}
	}
}

// awaitPath reports false if the path's patience, or news, come before want.
func (c *Conn) awaitPath(want path.Want) bool {
	w := &c.out
	w.want = want
	load := c.briefLoad(&w.side, true)
	if way := w.waiter.Spin(w, load); way != poller.Spin {
		c.startPatience()
		for !w.Ready() {
			w.waiter.Sleep(way, w, load, w.path.Bell())
			way = poller.Park
		}
		w.impatience.Stop()
		w.news.And(^uint32(newsImpatient))
	}
	return w.path.Ready(want, 0)
}

// startPatience has newsImpatient come in time. If that comes late, it costs one detour by TCP.
func (c *Conn) startPatience() {
	w := &c.out
	if w.impatience == nil {
		w.impatience = time.AfterFunc(w.traits.Patience, func() { c.tell(&w.side, newsImpatient) })
	} else {
		w.impatience.Reset(w.traits.Patience)
	}
}

// sparesRecords reports true once for a peer that may have closed. A record would draw its reset,
// and so fail the one Write that TCP still takes.
func (c *Conn) sparesRecords() bool {
	w := &c.out
	if w.spared || w.moving {
		return false
	}
	w.spared = c.sock.HungUp()
	return w.spared
}

// moveToPath tells the peer on TCP. The kernel must have that before the path gets a byte.
func (c *Conn) moveToPath(how patience) error {
	w := &c.out
	if !w.moving {
		w.instant = w.traits.Instant
		if w.unsaid { // the last one may have meant another path
			w.queue(wire.Data, w.offset, 0)
		}
		w.pending, w.unsaid, w.moving = wire.Header{Kind: wire.Moved, Offset: w.offset}.Append(w.pending), true, true
	}
	err := c.flush(how == mayPark)
	w.moved = len(w.pending) == 0 && err == nil
	return err
}

// leavePath goes on over TCP, from the first byte that the peer may not get otherwise.
// It reports whether those had all arrived.
func (c *Conn) leavePath() (confirmed bool) {
	w := &c.out
	w.moved, w.moving = false, false
	again, confirmed := w.path.Leave()
	if len(again) > 0 && !w.finished {
		w.queue(wire.Replay, w.offset-uint64(len(again)), len(again))
		w.pending, w.unasked = append(w.pending, again...), true
		w.vital = len(w.pending)
	}
	return confirmed
}

// queue adds the header of a record that has the stream's bytes.
func (w *writer) queue(kind wire.Kind, offset uint64, size int) {
	w.pending = wire.Header{Kind: kind, Size: size, Offset: offset}.Append(w.pending)
	if w.unsaid && !w.instant { // without it, the peer would not take TCP's end for the stream's
		w.vital = len(w.pending)
	}
	w.unsaid, w.moving = false, false
}

// writeTCP sends the pending records and a first part of bufs, in one system call.
func (c *Conn) writeTCP() (int, error) {
	w := &c.out
	c.takeLateRecords()
	unsure := c.unsure.Load()
	if unsure {
		c.Pump()
		w.wroteRaw.Store(w.wroteRaw.Load() || c.unsure.Load())
	}
	if !w.framed && w.news.Load()&newsChores != 0 { // a greeting that has just been found
		c.doChores(true)
	}
	limit, size := maxRecord, 0
	if w.owed > 0 {
		limit = w.owed
	}
	vector := append(w.vector[:0], nil)
	for i := 0; i < len(w.bufs) && size < limit; i++ {
		b := w.bufs[i][:min(len(w.bufs[i]), limit-size)]
		vector, size = append(vector, b), size+len(b)
	}
	queued, unsaid, moving := w.framed && w.owed == 0, w.unsaid, w.moving
	if queued {
		w.queue(wire.Data, w.offset, size)
		w.owed = size
	}
	vector[0] = w.pending
	n, err := c.sock.Write(vector, true)
	n = w.flushed(n)
	if w.framed {
		w.owed -= n
	} else if unsure {
		w.noteTail(vector[1:], n)
	}
	clear(vector)
	w.vector = vector
	if err != nil && queued { // nothing has gone, so the header need not go either
		w.pending, w.owed, w.unsaid, w.moving = w.pending[:len(w.pending)-wire.HeaderSize], 0, unsaid, moving
		w.vital = min(w.vital, len(w.pending))
	}
	if err != nil {
		return 0, c.outputFailed(err)
	}
	w.advance(n)
	c.noteTCP(&w.side, n)
	return n, nil
}

// flushed notes that the kernel has taken n bytes, and returns how many were not pending ones.
func (w *writer) flushed(n int) int {
	own := min(n, len(w.pending))
	w.held, w.vital = 0, max(0, w.vital-own)
	switch {
	case own < len(w.pending):
		w.pending = w.pending[own:]
	case cap(w.pending) > 1<<10:
		w.pending = nil
	default:
		w.pending = w.pending[:0]
	}
	return n - own
}

// flush gives the kernel the pending records, or without wait as much as it takes.
func (c *Conn) flush(wait bool) error {
	w := &c.out
	for len(w.pending) > 0 {
		w.vector = append(w.vector[:0], w.pending)
		n, err := c.sock.Write(w.vector, wait)
		w.vector[0] = nil
		if err != nil {
			return c.outputFailed(err)
		}
		if n == 0 {
			break
		}
		w.flushed(n)
	}
	return nil
}

// flushSoon is flush for a call that may not wait. A goroutine tries on while the kernel is full.
func (c *Conn) flushSoon() {
	w := &c.out
	if len(w.pending) == w.held {
		return
	}
	_ = c.flush(false) // the next Write meets the error again
	if len(w.pending) == 0 || w.flushing {
		return
	}
	w.flushing = true
	go func() {
		for d, more := time.Duration(0), true; more; {
			d = pause(d)
			w.mu.Lock()
			more = c.flush(false) == nil && len(w.pending) > 0
			w.flushing = more
			w.mu.Unlock()
		}
	}()
}

// outputFailed takes in an error of the socket, and returns what the step that met it should.
func (c *Conn) outputFailed(err error) error {
	if errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, syscall.EFAULT) {
		return c.interrupted(&c.out.side, err)
	}
	c.out.pending = nil
	c.Pump()
	if why := c.whyEnded(); errors.Is(why, syscall.ECONNREFUSED) { // the peer has said why it hung up
		return why
	}
	return err
}

// NewFrame returns registered memory for WriteFrame. It reports false if that would save nothing.
func (c *Conn) NewFrame() (rc.Frame, bool) {
	if p, ok := c.Path().(*rc.Path); ok {
		return p.NewFrame()
	}
	return rc.Frame{}, false
}

// TryWriteFrame is like Write for all of the first n bytes of f, if they can go now with no copy. It
// then takes f.
func (c *Conn) TryWriteFrame(f rc.Frame, n int) bool {
	c.out.mu.Lock()
	defer c.out.mu.Unlock()
	return c.writeInPlace(f, n)
}

func (c *Conn) writeInPlace(f rc.Frame, n int) bool {
	w := &c.out
	p, onRDMA := w.path.(*rc.Path)
	if !onRDMA || !w.moved || w.news.Load()&^newsTrim != 0 || n == 0 {
		return false
	}
	sent, settled := p.WriteFrame(f, n, w.offset)
	if sent {
		w.offset += uint64(n)
		w.count.Add(uint64(n))
	}
	if sent && !settled {
		c.settle()
		c.flushSoon()
	}
	return sent
}

// WriteFrame is like Write for the first n bytes of f. It takes f, unless it fails.
func (c *Conn) WriteFrame(f rc.Frame, n int) (int, error) {
	w := &c.out
	w.mu.Lock()
	defer w.mu.Unlock()
	if c.writeInPlace(f, n) {
		return n, nil
	}
	w.one[0], w.bufs = f.Bytes()[:n], w.one[:]
	n, err := c.write(mayPark)
	w.one[0] = nil
	if err == nil {
		f.Release()
	}
	return n, err
}

// SendFile has the kernel send up to limit bytes of a regular file, while TCP is raw and there is no
// path. It reports false if it has not tried.
func (c *Conn) SendFile(file io.Reader, limit int64) (n int64, tried bool, err error) {
	w := &c.out
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.news.Load() != 0 || w.framed || w.path != nil || c.unsure.Load() {
		return 0, false, nil
	}
	n, err = c.sock.TCP.ReadFrom(&io.LimitedReader{R: file, N: min(limit, maxRecord)})
	w.offset += uint64(n)
	w.count.Add(uint64(n))
	c.noteTCP(&w.side, int(n))
	err = c.interrupted(&w.side, socket.Cause(err))
	if err == errAgain { //nolint:errorlint // it is never wrapped
		return n, n > 0, nil
	}
	return n, true, err
}
