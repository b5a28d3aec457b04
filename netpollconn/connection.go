package netpollconn

import (
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"time"

	"github.com/cloudwego/netpoll"
	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/engine"
)

type connection struct {
	in reader // first, for the alignment of its 64-bit atomic

	net.Conn
	stream *engine.Conn // nil unless Conn is on one of Sluice's own transports
	source source
	events

	intake intake
	out    writer
	// loans is allocated apart, so that a lent block does not keep the connection alive.
	loans *loans
	// firstReader is spent by the first call of Reader, or by Close if that comes first.
	firstReader sync.Once
	// reading serializes Read, and writing Write and Flush, because a net.Conn
	// allows concurrent calls. The other methods of in and out take no lock.
	reading, writing      sync.Mutex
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
	nc.source.OnInputEnd(nc.peerEnded)
	return nc
}

func newConnection(c net.Conn) *connection {
	nc := &connection{Conn: c, loans: new(loans)}
	if own, ok := c.(*conn.Conn); ok {
		nc.stream = engine.Of(own)
	}
	if nc.stream != nil {
		nc.source = nc.stream
	} else {
		nc.source = newPrefetcher(c)
	}
	nc.in.conn, nc.out.conn = nc, nc
	nc.intake.r = &nc.in
	nc.readLimit.apply, nc.writeLimit.apply = nc.source.SetReadDeadline, c.SetWriteDeadline
	return nc
}

func (c *connection) Unwrap() net.Conn       { return c.Conn }
func (c *connection) Writer() netpoll.Writer { return &c.out }

func (c *connection) Reader() netpoll.Reader {
	c.firstReader.Do(func() {}) // from here on, the program may hold slices
	return &c.in
}

// releaseUnusedReader ends the reader's loans if the program never asked for the
// Reader. Such a program holds no slice, and has no Release to call. The
// connection must be closed already, so that no Read blocks.
func (c *connection) releaseUnusedReader() {
	c.reading.Lock()
	defer c.reading.Unlock()
	c.firstReader.Do(func() { _ = c.in.Release() })
}

// fill waits until n bytes are buffered.
func (c *connection) fill(n int) error {
	c.readLimit.start()
	c.intake.want = n
	for c.in.buffered() < n {
		if err := c.source.Drain(&c.intake, n-c.in.buffered()); err != nil {
			return translate(err, netpoll.ErrReadTimeout)
		}
	}
	return nil
}

// Read ends with a bare io.EOF, as a net.Conn's must. Like netpoll's, it calls
// Release, which ends the slices that the Reader has returned.
func (c *connection) Read(p []byte) (int, error) {
	c.reading.Lock()
	defer c.reading.Unlock()
	if err := c.in.await(min(1, len(p))); errors.Is(err, io.EOF) {
		return 0, io.EOF
	} else if err != nil {
		return 0, err
	}
	n := 0
	c.in.skip(min(len(p), c.in.buffered()), func(s span) { n += copy(p[n:], s.bytes) })
	return n, c.in.Release()
}

// Write flushes the Writer before it sends p.
func (c *connection) Write(p []byte) (int, error) { return c.send(p) }

func (c *connection) send(p []byte) (n int, err error) {
	c.writing.Lock()
	defer c.writing.Unlock()
	if !c.IsActive() {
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
	// renews says that each wait needs a deadline of its own.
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

// A failure matches both netpoll's error and its cause.
type failure struct {
	netError
	cause error
}

type netError = net.Error

func (f failure) Unwrap() []error { return []error{f.netError, f.cause} }
func (f failure) Temporary() bool { return f.Timeout() }

// translate keeps ErrEOF for an orderly close. netpoll reports a reset with it too.
func translate(cause, timeout error) error {
	var kind error = netpoll.ErrConnClosed
	switch {
	case cause == io.EOF:
		kind = netpoll.ErrEOF
	case errors.Is(cause, os.ErrDeadlineExceeded):
		kind = timeout
	}
	exception, _ := errors.AsType[net.Error](netpoll.Exception(kind, "("+cause.Error()+")"))
	return failure{exception, cause}
}
