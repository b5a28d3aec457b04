package rpc

import "sync"

// A reader buffers input until a frame is whole, so that no goroutine blocks in the
// middle of a frame or while it writes to a caller's memory. Only the goroutine
// with the reader role uses it.
//
// It waits for input with a small buffer. A larger one is taken only when that has filled,
// and given back as soon as it is empty.
type reader struct {
	buf        []byte
	start, end int
	small      []byte
	large      *largeBuffer // which is buf, unless a frame has outgrown it
	maxPayload int
	// need is the size of the incomplete frame at start.
	need int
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
	case len(rest) == 0:
		r.shrink()
	case full && r.large == nil:
		r.large = largeBuffers.Get().(*largeBuffer)
		r.buf = r.large[:]
	case full && r.start == 0:
		r.buf = make([]byte, min(2*len(r.buf), r.need))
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
