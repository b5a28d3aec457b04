package vector

import (
	"errors"
	"math"
	"net"
	"os"
	"time"

	"github.com/sluice-rdma/sluice/internal/fault"
	"github.com/sluice-rdma/sluice/internal/socket"
)

// LongAgo is the deadline that interrupts a Writer or a Conn.
var LongAgo = socket.LongAgo

// A Writer can go on after its deadline has interrupted it, which TLS cannot.
type Writer interface {
	WriteBuffers(bufs ...[]byte) (int, error)
	SetWriteDeadline(time.Time) error
}

// A Conn is a Writer whose reads can go on too. It is given no empty slice to read into.
type Conn interface {
	Writer
	ReadBuffers(bufs [][]byte) (int, error)
	SetReadDeadline(time.Time) error
}

// Write writes bufs, and changes the list. After each interruption it asks stop, whose error ends
// it. With an error it returns what has not gone, and whether anything has.
func Write(w Writer, bufs [][]byte, stop func() error) (left [][]byte, begun bool, err error) {
	for err == nil {
		var n int
		n, err = w.WriteBuffers(bufs...)
		if err == nil {
			return nil, true, nil
		}
		bufs, begun = Skip(bufs, n), begun || n > 0
		if errors.Is(err, os.ErrDeadlineExceeded) {
			_ = w.SetWriteDeadline(time.Time{}) // the next write finds the connection closed
			err = stop()
		}
	}
	return bufs, begun, err
}

// Rest copies what Write has left, so that a frame can be finished without the program's memory.
// If that memory fails, the slices after it become zeros.
func Rest(left [][]byte) ([]byte, error) {
	rest := make([]byte, Size(left))
	return rest, fault.Gather(rest, left)
}

// Of returns a Conn for a socket of package net, and nil for any other connection.
func Of(c net.Conn) Conn {
	switch c := c.(type) {
	case *net.TCPConn:
		p := &plain{Conn: c}
		p.tcp.Init(c)
		return p
	case *net.UnixConn:
		return &plain{Conn: c}
	}
	return nil
}

type plain struct {
	net.Conn
	tcp socket.Socket
	// WriteTo uses up unwritten, whose array is that of parts.
	parts, unwritten net.Buffers
}

func (p *plain) WriteBuffers(bufs ...[]byte) (int, error) {
	p.parts = append(p.parts[:0], bufs...)
	defer clear(p.parts)
	p.unwritten = p.parts
	n, err := p.unwritten.WriteTo(p.Conn)
	return int(n), err
}

func (p *plain) ReadBuffers(bufs [][]byte) (int, error) {
	if p.tcp.TCP == nil {
		return p.Read(bufs[0])
	}
	return p.tcp.ReadVector(bufs[0], bufs[1:], math.MaxInt, true)
}
