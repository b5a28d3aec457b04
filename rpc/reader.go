package rpc

// A reader holds whole frames, so that nobody ever blocks with a frame half
// handled, or with a caller's memory in hand. It has one user at a time.
type reader struct {
	buf        []byte
	start, end int
	maxPayload int
	// need is the size of the incomplete frame at start.
	need int
}

const (
	smallReadBuffer = 4 << 10
	// largeReadBuffer is used once frames come faster than the small one takes them.
	largeReadBuffer = 2 * (chunkSize + smallReadBuffer)
)

func (r *reader) buffered() []byte { return r.buf[r.start:r.end] }

// next returns the next frame if it is all there. Its payload is valid until the
// next fill.
func (r *reader) next() (f frame, ok bool, err error) {
	f, r.need, err = parseFrame(r.buffered(), r.maxPayload)
	if err != nil || r.need > r.end-r.start {
		return f, false, err
	}
	r.start += r.need
	return f, true, nil
}

// fill calls read once, and returns how much it gave.
func (r *reader) fill(read func([]byte) (int, error)) (int, error) {
	size := max(len(r.buf), smallReadBuffer, r.need)
	if r.end == size || size > smallReadBuffer {
		size = max(size, largeReadBuffer)
	}
	if size > len(r.buf) || r.start == r.end || r.start+r.need > len(r.buf) {
		rest := r.buffered()
		if size > len(r.buf) {
			r.buf = make([]byte, size)
		}
		r.start, r.end = 0, copy(r.buf, rest)
	}
	n, err := read(r.buf[r.end:])
	if r.end += n; n > 0 {
		return n, nil // a lasting error comes again
	}
	return 0, err
}
