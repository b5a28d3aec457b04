package conn

import (
	"io"
	"math"
	"net"
	"os"
	"runtime"
	"sync"
	"time"

	"github.com/sluice-rdma/sluice/internal/stream"
)

type handle = stream.Handle //nolint:unused // package stream reaches it through an interface

// A Conn is a TCP connection whose bytes may take a faster path. It implements [net.Conn], and is
// safe for concurrent use: concurrent Writes do not interleave.
//
// io.EOF is bare and means that the peer's stream is complete. Every other error is a
// [*net.OpError]. A lost peer matches syscall.ECONNRESET.
type Conn struct {
	handle //nolint:unused // package stream reaches it through an interface
	// Goroutines and lists refer to c, and not to this, which can therefore be collected.
	c       *connection
	cleanup runtime.Cleanup
}

// public returns the program's handle. One that becomes unreachable is closed, as package net
// does a socket.
func (c *connection) public() *Conn {
	p := &Conn{c: c}
	stream.Attach(p, &c.stream)
	p.cleanup = runtime.AddCleanup(p, func(c *connection) { go c.close() }, c)
	return p
}

// wrap gives an error the shape that package net's have. It also keeps c alive, so that its
// cleanup cannot close the connection during the call.
func (c *Conn) wrap(op string, err error) error {
	runtime.KeepAlive(c)
	if err == nil || err == io.EOF {
		return err
	}
	return &net.OpError{Op: op, Net: c.c.network, Source: c.c.local, Addr: c.c.remote, Err: err}
}

// LocalAddr returns a [*net.TCPAddr], which the caller must not change.
func (c *Conn) LocalAddr() net.Addr { return c.c.local }

// RemoteAddr returns a [*net.TCPAddr], which the caller must not change.
func (c *Conn) RemoteAddr() net.Addr { return c.c.remote }

// Read implements [net.Conn]. Bytes that arrived before the peer was lost are
// still returned.
func (c *Conn) Read(p []byte) (int, error) {
	n, err := c.c.stream.Read(p)
	return n, c.wrap("read", err)
}

// Write implements [net.Conn]. After a timeout, the count is exact and the
// caller may go on from there. Nothing touches p once Write has returned.
func (c *Conn) Write(p []byte) (int, error) {
	n, err := c.c.stream.Write(p)
	return n, c.wrap("write", err)
}

// WriteBuffers writes the slices in order, as one Write and in as few messages
// as it can. It leaves bufs unchanged. Use it in place of [net.Buffers.WriteTo],
// which makes one Write for each slice on all but package net's own types.
func (c *Conn) WriteBuffers(bufs [][]byte) (int64, error) {
	n, err := c.c.stream.WriteBuffers(bufs...)
	return int64(n), c.wrap("writev", err)
}

type scratch [64 << 10]byte

var scratches = sync.Pool{New: func() any { return new(scratch) }}

// ReadFrom implements [io.ReaderFrom]. It sends a file with sendfile on plain TCP, and reads it
// straight into registered memory on RDMA.
func (c *Conn) ReadFrom(r io.Reader) (total int64, err error) {
	source := &io.LimitedReader{R: r, N: math.MaxInt64}
	if limited, ok := r.(*io.LimitedReader); ok {
		source = limited
	}
	file := regularFile(source.R)
	for err == nil && source.N > 0 {
		var n int64
		n, err = c.copyPiece(source, file)
		total += n
	}
	if err == io.EOF {
		err = nil
	}
	return total, c.wrap("readfrom", err)
}

// regularFile returns r if it is one. Any other reader may block for ever, and must hold neither
// pinned memory nor the connection meanwhile. io.Copy hands over a file in a wrapper of package os.
func regularFile(r io.Reader) io.Reader {
	if file, ok := r.(interface{ Stat() (os.FileInfo, error) }); ok {
		if info, err := file.Stat(); err == nil && info.Mode().IsRegular() {
			return r
		}
	}
	return nil
}

func (c *Conn) copyPiece(source *io.LimitedReader, file io.Reader) (int64, error) {
	s := &c.c.stream
	if file != nil {
		if n, tried, err := s.SendFile(file, source.N); tried {
			source.N -= n
			if n == 0 && err == nil {
				err = io.EOF
			}
			return n, err
		}
		if frame, ok := s.NewFrame(); ok {
			n, readErr := source.Read(frame.Bytes()[:len(scratch{})])
			n, err := s.WriteFrame(frame, n)
			if err != nil {
				frame.Release()
				return int64(n), err
			}
			return int64(n), readErr
		}
	}
	buf := scratches.Get().(*scratch)
	defer scratches.Put(buf)
	n, readErr := source.Read(buf[:])
	if n > 0 {
		if n, err := s.Write(buf[:n]); err != nil {
			return int64(n), err
		}
	}
	return int64(n), readErr
}

// WriteTo implements [io.WriterTo].
func (c *Conn) WriteTo(w io.Writer) (total int64, err error) {
	for err == nil {
		// An idle connection holds no buffer.
		err = c.c.stream.AwaitInput()
		if err != nil {
			break
		}
		buf := scratches.Get().(*scratch)
		var n, written int
		n, err = c.c.stream.Read(buf[:])
		if n > 0 {
			written, err = w.Write(buf[:n])
		}
		scratches.Put(buf)
		total += int64(written)
		if written < n && err == nil {
			err = io.ErrShortWrite
		}
	}
	if err == io.EOF {
		err = nil
	}
	return total, c.wrap("writeto", err)
}

// Close ends the connection and every blocked call. As on TCP, it does not wait for the peer, and
// the process may exit right after.
func (c *Conn) Close() error {
	c.cleanup.Stop()
	return c.wrap("close", c.c.close())
}

// CloseWrite ends the outgoing stream. The peer reads what was written, and then io.EOF.
func (c *Conn) CloseWrite() error { return c.wrap("close", c.c.stream.CloseWrite()) }

// CloseRead ends the incoming stream, so that Read returns io.EOF. A connection that is plain TCP
// then stays so.
func (c *Conn) CloseRead() error { return c.wrap("close", c.c.stream.CloseRead()) }

// SetDeadline implements [net.Conn].
func (c *Conn) SetDeadline(t time.Time) error {
	if err := c.SetReadDeadline(t); err != nil {
		return err
	}
	return c.SetWriteDeadline(t)
}

// SetReadDeadline implements [net.Conn].
func (c *Conn) SetReadDeadline(t time.Time) error {
	return c.wrap("set", c.c.stream.SetReadDeadline(t))
}

// SetWriteDeadline implements [net.Conn].
func (c *Conn) SetWriteDeadline(t time.Time) error {
	return c.wrap("set", c.c.stream.SetWriteDeadline(t))
}
