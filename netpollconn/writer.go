package netpollconn

import (
	"errors"
	"fmt"
	"slices"

	"github.com/cloudwego/netpoll"

	"github.com/sluice-rdma/sluice/internal/rc"
)

// A writer implements netpoll.Writer. Its methods must not overlap, except that
// Flush and the connection's Write exclude each other.
type writer struct {
	conn *connection
	// parts is what the next Flush sends, and size what MallocLen counts of it.
	parts []part
	size  int
	// unsent is left from a Flush that timed out.
	unsent []byte

	// free is the rest of the newest block or send buffer. extends says that it
	// continues the last part.
	free     []byte
	extends  bool
	blocks   []*block
	buffers  []*sendBuffer
	appended []*netpoll.LinkBuffer
	// bulk says that the last Flush was too large for a small message.
	bulk bool
	// gathered is the list for one vectored write. Its capacity is reused between flushes.
	gathered [][]byte
}

type part struct {
	bytes []byte
	// buffer is set if bytes is the whole used part of it, which can then be sent in place.
	buffer *sendBuffer
	// flushed marks the bytes of an appended buffer that MallocLen does not count.
	flushed bool
}

// A sendBuffer is registered memory that Malloc lends to the program until the
// next Flush. The writer owns it, unless the stream has taken it to send in place.
type sendBuffer struct {
	rc.Frame
	// shared says that it holds several parts, so that it must be copied. sent says
	// that the stream has taken it, and will release it.
	shared, sent bool
}

func (w *writer) MallocLen() int { return w.size }

func (w *writer) Malloc(n int) ([]byte, error) {
	if n <= 0 {
		return nil, nil
	}
	if n > len(w.free) {
		w.grow(n)
	} else if !w.extends {
		if last := len(w.buffers) - 1; last >= 0 {
			w.buffers[last].shared = true
		}
		w.parts = append(w.parts, part{bytes: w.free[:0]})
	}
	last := &w.parts[len(w.parts)-1]
	p := w.free[:n:n]
	last.bytes, w.free = last.bytes[:len(last.bytes)+n], w.free[n:]
	w.size, w.extends = w.size+n, true
	return p, nil
}

// grow starts a part with room for n bytes. A small message is copied when it is
// posted, so registered memory would save it nothing.
func (w *writer) grow(n int) {
	s, loans := w.conn.stream, w.conn.loans
	if s != nil && n <= rc.FrameSize && (w.bulk || w.size+n > rc.SmallSize) && loans.mayLend(toWriter) {
		if registered, ok := s.NewFrame(); ok {
			f := &sendBuffer{Frame: registered}
			loans.add(toWriter, 1)
			w.buffers, w.free = append(w.buffers, f), f.Bytes()
			w.parts = append(w.parts, part{bytes: w.free[:0], buffer: f})
			return
		}
	}
	b := newBlock(max(n, min(w.size, maxBlock)))
	w.blocks, w.free = append(w.blocks, b), b.grow(b.room())
	w.parts = append(w.parts, part{bytes: w.free[:0]})
}

func (w *writer) WriteByte(b byte) error {
	p, err := w.Malloc(1)
	p[0] = b
	return err
}

func (w *writer) WriteString(s string) (int, error) {
	p, err := w.Malloc(len(s))
	return copy(p, s), err
}

func (w *writer) WriteBinary(b []byte) (int, error) {
	if len(b) > netpoll.BinaryInplaceThreshold {
		w.add(w.refer(b), len(b))
		return len(b), nil
	}
	p, err := w.Malloc(len(b))
	return copy(p, b), err
}

func (w *writer) add(p part, size int) {
	w.parts, w.size, w.extends = append(w.parts, p), w.size+size, false
}

func (w *writer) Append(other netpoll.Writer) error {
	from, ok := other.(*netpoll.LinkBuffer)
	if !ok {
		return fmt.Errorf("netpollconn: Append takes a *netpoll.LinkBuffer, and not a %T", other)
	}
	if from == nil {
		return nil
	}
	// The caller may close its own buffer once the bytes have moved.
	own, flushed := netpoll.NewLinkBuffer(), from.Len()
	w.appended = append(w.appended, own)
	if err := errors.Join(own.Append(from), own.Flush()); err != nil {
		return err
	}
	// The parts refer to the buffer's own memory, which may not be filled yet.
	for _, b := range nodesOf(own) {
		if n := min(flushed, len(b)); n > 0 {
			w.add(part{bytes: b[:n], flushed: true}, 0)
			b, flushed = b[n:], flushed-n
		}
		w.add(part{bytes: b}, len(b))
	}
	return nil
}

// nodesOf gives GetBytes room to spare, because its own estimate can miss a node.
func nodesOf(buf *netpoll.LinkBuffer) [][]byte {
	for room := 8; ; room *= 4 {
		if nodes := buf.GetBytes(make([][]byte, room)); len(nodes) < room {
			return nodes
		}
	}
}

// refer notes bytes that are sent from where they are, which may be in a send buffer.
func (w *writer) refer(b []byte) part {
	for _, f := range w.buffers {
		f.shared = f.shared || f.Holds(b)
	}
	return part{bytes: b}
}

// split makes the last n bytes that MallocLen counts start a part, and returns its index.
func (w *writer) split(n int) int {
	w.extends = false
	i := len(w.parts)
	for ; n > 0 && (w.parts[i-1].flushed || n >= len(w.parts[i-1].bytes)); i-- {
		if !w.parts[i-1].flushed {
			n -= len(w.parts[i-1].bytes)
		}
	}
	if n > 0 {
		p := &w.parts[i-1]
		rest := p.bytes[len(p.bytes)-n:]
		p.bytes, p.buffer = p.bytes[:len(p.bytes)-n], nil
		w.parts = slices.Insert(w.parts, i, part{bytes: rest})
	}
	return i
}

func (w *writer) WriteDirect(p []byte, remainCap int) error {
	if remainCap > w.size {
		return fmt.Errorf("netpollconn: WriteDirect cannot go %d bytes before the end of %d", remainCap, w.size)
	}
	if len(p) > 0 && remainCap >= 0 {
		at := w.split(remainCap)
		w.parts, w.size = slices.Insert(w.parts, at, w.refer(p)), w.size+len(p)
	}
	return nil
}

func (w *writer) MallocAck(n int) error {
	if n < 0 || n > w.size {
		return fmt.Errorf("netpollconn: MallocAck cannot keep %d of %d bytes", n, w.size)
	}
	if last := len(w.parts) - 1; w.extends && w.size-n < len(w.parts[last].bytes) {
		p := &w.parts[last] // it stays whole, so a send buffer can still go in place
		p.bytes = p.bytes[:len(p.bytes)-(w.size-n)]
		w.free = p.bytes[len(p.bytes):cap(p.bytes)]
	} else {
		at := w.split(w.size - n)
		clear(w.parts[at:])
		w.parts = w.parts[:at]
	}
	w.size = n
	return nil
}

func (w *writer) Flush() error {
	_, err := w.conn.send(nil)
	return err
}

// flush keeps what it could not send, as netpoll does.
func (w *writer) flush() (err error) {
	w.bulk = w.size > rc.SmallSize
	if len(w.unsent) > 0 {
		w.gathered, w.unsent = append(w.gathered, w.unsent), nil
	}
	for _, p := range w.parts {
		if f := p.buffer; f != nil && !f.shared && err == nil {
			err = w.sendGathered()
			if err == nil {
				var n int
				n, err = w.conn.stream.WriteFrame(f.Frame, len(p.bytes))
				p.bytes, f.sent = p.bytes[n:], err == nil
			}
		}
		if len(p.bytes) > 0 {
			w.gathered = append(w.gathered, p.bytes)
		}
	}
	if err == nil {
		err = w.sendGathered()
	}
	if err != nil {
		w.unsent = slices.Concat(w.gathered...)
	}
	w.reset()
	return err
}

// sendGathered leaves in gathered what it could not send.
func (w *writer) sendGathered() error {
	if len(w.gathered) == 0 {
		return nil
	}
	n, err := w.conn.writeBuffers(w.gathered)
	sent := 0
	for ; sent < len(w.gathered) && n >= int64(len(w.gathered[sent])); sent++ {
		n -= int64(len(w.gathered[sent]))
	}
	w.gathered = slices.Delete(w.gathered, 0, sent)
	if n > 0 {
		w.gathered[0] = w.gathered[0][n:]
	}
	return err
}

// reset drops what was allocated, and so ends the slices that Malloc returned.
func (w *writer) reset() {
	for _, buf := range w.appended {
		_ = buf.Close()
	}
	for _, f := range w.buffers {
		if !f.sent {
			f.Release()
		}
		w.conn.loans.add(toWriter, -1)
	}
	clear(w.parts)
	clear(w.buffers)
	clear(w.gathered)
	w.parts, w.buffers, w.gathered, w.blocks = w.parts[:0], w.buffers[:0], w.gathered[:0], releaseAll(w.blocks)
	w.size, w.free, w.extends, w.appended = 0, nil, false, nil
}
