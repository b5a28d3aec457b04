package netpollconn

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"time"

	"github.com/cloudwego/netpoll"
	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/stream"
)

type connection struct {
	// These are first, for the alignment of their 64-bit atomics.
	intake intake
	in     reader

	net.Conn
	stream *stream.Conn // nil unless Conn is a *conn.Conn and the source
	source source
	events

	out writer
	// loans is allocated apart, so that a lent block does not keep the connection alive.
	loans *loans
	// writing serializes Write and Flush, because a net.Conn allows concurrent calls. The
	// other methods of out take no lock.
	writing               sync.Mutex
	readLimit, writeLimit limit
}

// Wrap returns a netpoll.Connection that owns c. Any net.Conn works; bytes are
// lent only by a *conn.Conn. The result also has the methods
//
//	SetOnDisconnect(netpoll.OnDisconnect) error
//	Unwrap() net.Conn
//
// The second returns c, to ask for its transport or its counters.
func Wrap(c net.Conn) netpoll.Connection {
	nc := newConnection(c)
	nc.start()
	return nc
}

func newConnection(c net.Conn) *connection {
	nc := &connection{Conn: c, loans: new(loans)}
	nc.in.conn, nc.out.conn = nc, nc
	return nc
}

// start chooses the source, and has that call peerEnded.
func (c *connection) start() {
	c.mu.Lock() // which peerEnded takes before the program can see the connection
	defer c.mu.Unlock()
	if own, ok := c.Conn.(*conn.Conn); ok && stream.Of(own).OnInputEnd(c.peerEnded) == nil {
		c.stream = stream.Of(own)
		c.source = c.stream
		c.stream.Forgive() // netpoll reads all that arrives, so its Close causes no reset
	} else {
		c.source = newPrefetcher(c.Conn, c.peerEnded)
	}
	c.readLimit.apply, c.writeLimit.apply = c.source.SetReadDeadline, c.Conn.SetWriteDeadline
}

func (c *connection) Unwrap() net.Conn       { return c.Conn }
func (c *connection) Reader() netpoll.Reader { return &c.in }
func (c *connection) Writer() netpoll.Writer { return &c.out }

// Read ends with a bare io.EOF, as a net.Conn's must. Like netpoll's, it calls
// Release, which ends the slices that the Reader has returned.
func (c *connection) Read(p []byte) (int, error) {
	n, err := c.read(p)
	c.noteRead(err)
	if err != nil && err != io.EOF {
		err = translate(err, netpoll.ErrReadTimeout)
	}
	return n, err
}

// Write flushes the Writer before it sends p.
func (c *connection) Write(p []byte) (int, error) { return c.send(p) }

func (c *connection) send(p []byte) (n int, err error) {
	c.writing.Lock()
	defer c.writing.Unlock()
	// Flush ends with the peer's output, as netpoll's does. Write goes on until Close, as a net.Conn's.
	if !c.IsActive() && (len(p) == 0 || c.isClosed()) {
		c.out.reset()
		return 0, translate(net.ErrClosed, nil)
	}
	c.writeLimit.start()
	err = c.out.flush()
	if err == nil && len(p) > 0 {
		n, err = c.Conn.Write(p)
	}
	if err != nil {
		return n, translate(err, netpoll.ErrWriteTimeout)
	}
	return n, nil
}

func (c *connection) writeBuffers(bufs [][]byte) (int64, error) {
	if own, ok := c.Conn.(*conn.Conn); ok {
		return own.WriteBuffers(bufs)
	}
	consumed := append(net.Buffers(nil), bufs...)
	return consumed.WriteTo(c.Conn)
}

func (c *connection) SetReadTimeout(d time.Duration) error  { return c.readLimit.setTimeout(d) }
func (c *connection) SetWriteTimeout(d time.Duration) error { return c.writeLimit.setTimeout(d) }
func (c *connection) SetReadDeadline(t time.Time) error     { return c.readLimit.setDeadline(t) }
func (c *connection) SetWriteDeadline(t time.Time) error    { return c.writeLimit.setDeadline(t) }

func (c *connection) SetDeadline(t time.Time) error {
	return errors.Join(c.SetReadDeadline(t), c.SetWriteDeadline(t))
}

// SetIdleTimeout sets the keep-alive period, as netpoll's does.
func (c *connection) SetIdleTimeout(d time.Duration) error {
	if keeper, ok := c.Conn.(interface{ SetKeepAlivePeriod(time.Duration) error }); ok && d > 0 {
		return keeper.SetKeepAlivePeriod(d)
	}
	return nil
}

// A limit bounds one direction's waits: by a deadline if there is one, and
// otherwise each by a timeout.
type limit struct {
	apply func(time.Time) error
	// renews says that the next wait needs its deadline applied.
	renews atomic.Bool

	// mu guards the fields below, and orders the calls of apply.
	mu       sync.Mutex
	timeout  time.Duration
	deadline time.Time
}

func (l *limit) setTimeout(d time.Duration) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if d >= 0 {
		l.timeout = d
	}
	l.set(time.Time{})
	return nil
}

func (l *limit) setDeadline(t time.Time) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.set(t)
	return nil
}

// set applies the deadline, or the timeout if there is none. Like netpoll, it
// ignores the error of a closed connection. The caller holds mu.
func (l *limit) set(deadline time.Time) {
	l.deadline = deadline
	l.renews.Store(deadline.IsZero() && l.timeout > 0)
	if l.renews.Load() {
		deadline = time.Now().Add(l.timeout)
	}
	_ = l.apply(deadline)
}

// start restarts the timeout, if there is one, before a wait.
func (l *limit) start() {
	if l.renews.Load() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.set(l.deadline)
	}
}

// lift takes the deadline away until the next start.
func (l *limit) lift() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.renews.Store(true)
	_ = l.apply(time.Time{})
}

// A failure matches both netpoll's error and its cause.
type failure struct {
	netError
	cause error
}

type netError = net.Error

func (f failure) Unwrap() []error { return []error{f.netError, f.cause} }
func (f failure) Temporary() bool { return f.Timeout() }

// timedOut is for a deadline of the program's. Package net reports that of a dial as a context does.
func timedOut(err error) bool {
	return errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, context.DeadlineExceeded)
}

// translate keeps ErrEOF for an orderly close. netpoll reports a reset with it too.
func translate(cause, timeout error) error {
	var kind error = netpoll.ErrConnClosed
	switch {
	case cause == io.EOF:
		kind = netpoll.ErrEOF
	case timedOut(cause):
		kind = timeout
	}
	exception, _ := errors.AsType[net.Error](netpoll.Exception(kind, "("+cause.Error()+")"))
	return failure{exception, cause}
}
