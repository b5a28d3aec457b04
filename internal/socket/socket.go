package socket

import (
	"errors"
	"net"
	"sync"
	"time"

	"github.com/sluice-rdma/sluice/internal/fault"
)

// ErrMark is what a read returns at the mark that ExpectMark announced.
var ErrMark = errors.New("the stream is at its mark")

// LongAgo is a deadline that interrupts a call. That says only that something may have changed:
// whoever meets it clears the deadline, and then looks.
var LongAgo = time.Unix(1, 0)

// BufferSize is the most that Fill reads ahead.
const BufferSize = 16 << 10

type buffer [BufferSize]byte

var buffers = sync.Pool{New: func() any { return new(buffer) }}

// A Socket is a TCP connection with an input buffer, which takes memory only while it holds
// bytes. One goroutine at a time reads, and one at a time writes.
//
// A call that may wait obeys the connection's deadline, and one that may not ignores it.
// Errors have no *net.OpError around them.
type Socket struct {
	TCP *net.TCPConn

	buf        *buffer
	start, end int
	// These are the arguments of ReadVector.
	more  [][]byte
	limit int
	system
}

// Buffered returns the bytes that Fill has read, until the next call that reads.
func (s *Socket) Buffered() []byte {
	if s.buf == nil {
		return nil
	}
	return s.buf[s.start:s.end]
}

// Discard drops the first n of them.
func (s *Socket) Discard(n int) {
	s.start += n
	if s.start == s.end && s.buf != nil {
		buffers.Put(s.buf)
		s.buf, s.start, s.end = nil, 0, 0
	}
}

// Fill reads more into the buffer, which is not full, and reports whether there was any.
func (s *Socket) Fill(wait bool) (bool, error) {
	n, err := s.receive(nil, wait)
	return n > 0, err
}

// fillWith is Fill around one read.
func (s *Socket) fillWith(read func([]byte) (int, error)) (int, error) {
	if s.buf == nil {
		s.buf = buffers.Get().(*buffer)
	}
	s.start, s.end = 0, copy(s.buf[:], s.Buffered())
	n, err := read(s.buf[s.end:])
	s.end += n
	s.Discard(0)
	return n, err
}

// Read fills p, which is not empty, from the buffer or else from the kernel. Unless it may
// wait, it can return nothing.
func (s *Socket) Read(p []byte, wait bool) (int, error) {
	if s.buf == nil {
		return s.receive(p, wait)
	}
	n, err := fault.Copy(p, s.Buffered())
	s.Discard(n)
	return n, err
}

// ReadVector is like Read, but the kernel may go on from p into more, up to limit bytes in all.
func (s *Socket) ReadVector(p []byte, more [][]byte, limit int, wait bool) (int, error) {
	s.more, s.limit = more, limit
	defer func() { s.more = nil }()
	return s.Read(p, wait)
}

// Cause strips the *net.OpError from an error of package net.
func Cause(err error) error {
	if op, shaped := err.(*net.OpError); shaped { //nolint:errorlint // only the outermost counts
		return op.Err
	}
	return err
}
