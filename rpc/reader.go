package rpc

import (
	"sync"

	"github.com/sluice-rdma/sluice/internal/vector"
)

// A reader buffers input until a frame is whole, so that no caller that reads for itself blocks in
// the middle of one. Only the goroutine with the reader role uses it.
//
// It waits for input with a small buffer. A larger one is taken only when that has filled,
// and given back as soon as it is empty.
type reader struct {
	buf        []byte
	start, end int
	small      []byte
	large      *largeBuffer // which is buf, unless a frame has outgrown it
	maxPayload int
	// need is the size of the frame at start, or of the one that next has just returned.
	need int
	// parts is a piece of a body's target, and keeps its array.
	parts [][]byte
}

const smallReadBuffer = 4 << 10

type largeBuffer [2 * (chunkSize + smallReadBuffer)]byte

var largeBuffers = sync.Pool{New: func() any { return new(largeBuffer) }}

func (r *reader) buffered() []byte { return r.buf[r.start:r.end] }

// next sets f to the next frame if it is all there. Its payload is valid until the
// next fill.
func (r *reader) next(f *frame) (ok bool, err error) {
	r.need, err = f.parse(r.buffered(), r.maxPayload)
	if err != nil || r.need > r.end-r.start {
		return false, err
	}
	r.start += r.need
	return true, nil
}

// take returns up to n buffered bytes, which are valid until the next fill.
func (r *reader) take(n int) []byte {
	b := r.buf[r.start:min(r.end, r.start+n)]
	r.start += len(b)
	return b
}

// readParts reads once into parts while nothing is buffered, and returns how much they got. If they
// are all the bytes that are left before the next frame, the same read goes on into the buffer.
func (r *reader) readParts(c vector.Conn, left int) (int, error) {
	r.shrink()
	if vector.Size(r.parts) == int64(left) {
		r.parts = append(r.parts, r.buf)
	}
	n, err := c.ReadBuffers(r.parts)
	clear(r.parts)
	r.start, r.end = 0, max(0, n-left)
	return min(n, left), err
}

// fill calls read once, and returns how much it gave.
func (r *reader) fill(read func([]byte) (int, error)) (int, error) {
	r.makeRoom()
	n, err := read(r.buf[r.end:])
	r.end += n
	if n > 0 {
		return n, nil // if the error persists, the next read returns it
	}
	return 0, err
}

func (r *reader) makeRoom() {
	rest, full := r.buffered(), r.end == len(r.buf)
	switch {
	case len(rest) == 0 && r.need <= smallReadBuffer:
		r.shrink()
	case r.large == nil && r.need > smallReadBuffer && len(rest) == 0, r.large == nil && full:
		r.large = largeBuffers.Get().(*largeBuffer)
		r.buf = r.large[:]
	case full && r.start == 0:
		r.buf = make([]byte, min(2*len(r.buf), r.need))
	case len(rest) == 0:
	case r.start == 0 || r.start+r.need <= len(r.buf) && !full:
		return
	}
	r.start, r.end = 0, copy(r.buf, rest)
}

func (r *reader) shrink() {
	if r.large != nil {
		largeBuffers.Put(r.large)
		r.large = nil
	}
	if r.small == nil {
		r.small = make([]byte, smallReadBuffer)
	}
	r.buf = r.small
}

// await reads until it has a frame.
func (r *reader) await(read func([]byte) (int, error)) (frame, error) {
	for {
		var f frame
		ok, err := r.next(&f)
		if ok || err != nil {
			return f, err
		}
		if _, err := r.fill(read); err != nil {
			return f, err
		}
	}
}
