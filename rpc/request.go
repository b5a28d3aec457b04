package rpc

import (
	"context"
	"io"
	"sync"

	"github.com/sluice-rdma/sluice/internal/vector"
)

// A Request is a call as a handler of the buffer form sees it. Its body can be
// read until the handler returns, in any order and any number of times.
type Request struct {
	// Header is the request's header, which the handler may keep.
	Header []byte
	// Size is the size of the body.
	Size int64

	// These are copies of the serverCall's, since a handler may keep its Request.
	size   int64
	body   []byte
	remote *remoteBody
	ctx    context.Context

	// mu serializes pulls, and guards err.
	mu sync.Mutex
	// err fails all later pulls.
	err *Error
}

// Pull fills the buffers, in order, with the body from offset on. It fails if
// that range is not within the body, or if the handler's context ends. Nothing
// touches the buffers after it returns. See [Client.CallBuffers] for the kinds of memory.
func (r *Request) Pull(offset int64, into ...[]byte) error {
	size := vector.Size(into)
	if offset < 0 || offset > r.size-size {
		return errorf(InvalidArgument, "%d bytes at offset %d are not within the body of %d bytes", size, offset, r.size)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.err != nil:
	case r.remote == nil:
		r.err = faultOf(vector.Scatter(into, r.body[offset:][:size]))
	default:
		r.err = r.remote.fetch(r.ctx, offset, into, size)
	}
	return r.err.public()
}

// ReadAt implements [io.ReaderAt] with [Request.Pull].
func (r *Request) ReadAt(p []byte, offset int64) (int, error) {
	if offset >= r.size {
		return 0, io.EOF
	}
	n := int(min(int64(len(p)), r.size-max(offset, 0)))
	if err := r.Pull(offset, p[:n]); err != nil {
		return 0, err
	}
	if n < len(p) {
		return n, io.EOF
	}
	return n, nil
}

// close ends a pull that the handler has left running, and waits for it.
func (r *Request) close(stopPulls context.CancelFunc) {
	stopPulls()
	r.mu.Lock()
	defer r.mu.Unlock()
	r.err = errorf(InvalidArgument, "the request was read after its handler returned")
}

// A Response is the answer of a handler of the buffer form.
type Response struct {
	// Header is small, and reaches the caller before the body does.
	Header []byte
	// Body is the bytes of these buffers, in order. The client reads a large one in
	// place, so they must stay as they are until Release is called.
	Body [][]byte
	// Release, if not nil, is called once when nothing touches Header and Body any
	// more, however the call ends, and also if the handler returned an error.
	Release func()
}
