package conn

import (
	"io"
	"net"
	"runtime"
	"slices"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/engine"
	"github.com/sluice-rdma/sluice/internal/setup"
)

type handle = engine.Handle //nolint:unused // package engine reaches it through an interface

// A Conn is a connection on any transport. It implements [net.Conn], and is safe
// for concurrent use: concurrent Writes do not interleave.
//
// io.EOF is bare and means that the peer ended its stream in order. Every other
// error is a [*net.OpError]. A lost peer matches syscall.ECONNRESET.
type Conn struct {
	// Exactly one of handle and tcp is set.
	handle //nolint:unused // package engine reaches it through an interface
	tcp    *net.TCPConn

	network       string
	transport     Transport
	local, remote net.Addr
	peerUID       int
	fallbacks     []Fallback
	meter         *meter
	cleanup       runtime.Cleanup
}

func newTCPConn(network string, tcp *net.TCPConn) *Conn {
	c := &Conn{tcp: tcp, network: network, transport: TCP, local: tcp.LocalAddr(), remote: tcp.RemoteAddr()}
	return c.metered(nil)
}

// newStreamConn starts a connection on a fast path. If it is tied, it has TCP's addresses.
func newStreamConn(network string, t Transport, path *setup.Path, s *settings, tie engine.Tie) *Conn {
	ep := path.Link.Endpoint()
	local, remote := net.Addr(net.TCPAddrFromAddrPort(ep.LocalAddr())), net.Addr(net.TCPAddrFromAddrPort(ep.RemoteAddr()))
	if tie.Conn != nil {
		local, remote = tie.Conn.LocalAddr(), tie.Conn.RemoteAddr()
	}
	cfg, log := s.engine, s.log
	cfg.Lost = func(err error) {
		record(func() { ledger.closed[t].Lost++ })
		log.Warn("sluice: connection lost", "local", local, "remote", remote, "transport", t.String(), "error", err)
	}
	cfg.Tie = tie
	if tie.Switched != nil {
		cfg.Tie.Switched = func(s engine.Switch) {
			defer reportSwitch(log, local, remote, switchOf(s))
			tie.Switched(s)
		}
	}
	c := &Conn{network: network, transport: t, local: local, remote: remote, peerUID: peerUID(ep)}
	engine.Attach(c, engine.New(path, cfg))
	return c.metered(engine.Of(c))
}

func (c *Conn) metered(s meteredStream) *Conn {
	c.meter = newMeter(c.transport, s)
	c.cleanup = runtime.AddCleanup(c, (*meter).abandoned, c.meter)
	return c
}

// counted adds n to a TCP connection's counter.
func counted[N int | int64](counter *atomic.Uint64, n N, err error) (N, error) {
	counter.Add(uint64(n))
	return n, err
}

// wrap gives an error of the stream the shape that package net's have. It also
// keeps c alive, so that its cleanup cannot close the stream during the call.
func (c *Conn) wrap(op string, err error) error {
	runtime.KeepAlive(c)
	if err == nil || err == io.EOF {
		return err
	}
	return &net.OpError{Op: op, Net: c.network, Source: c.local, Addr: c.remote, Err: err}
}

// Transport returns what the connection began on. It never changes; [Conn.Info] has the path in use.
func (c *Conn) Transport() Transport { return c.transport }

// Fallbacks says why each better transport that could have reached the peer was
// not used. For a connection on TCP, there is at least one.
func (c *Conn) Fallbacks() []Fallback { return slices.Clone(c.fallbacks) }

// LocalAddr returns a [*net.TCPAddr], which the caller must not change.
func (c *Conn) LocalAddr() net.Addr { return c.local }

// RemoteAddr returns a [*net.TCPAddr], which the caller must not change.
func (c *Conn) RemoteAddr() net.Addr { return c.remote }

// Read implements [net.Conn]. Bytes that arrived before the peer was lost are
// still returned.
func (c *Conn) Read(p []byte) (int, error) {
	if c.tcp != nil {
		n, err := c.tcp.Read(p)
		return counted(&c.meter.in, n, err)
	}
	n, err := engine.Of(c).Read(p)
	return n, c.wrap("read", err)
}

// Write implements [net.Conn]. After a timeout, the count is exact and the
// caller may go on from there. Nothing touches p once Write has returned.
func (c *Conn) Write(p []byte) (int, error) {
	if c.tcp != nil {
		n, err := c.tcp.Write(p)
		return counted(&c.meter.out, n, err)
	}
	n, err := engine.Of(c).Write(p)
	return n, c.wrap("write", err)
}

// WriteBuffers writes the slices in order, as one Write and in as few messages
// as it can. It leaves bufs unchanged. Use it in place of [net.Buffers.WriteTo],
// which makes one Write for each slice on all but package net's own types.
func (c *Conn) WriteBuffers(bufs [][]byte) (int64, error) {
	if c.tcp != nil {
		consumed := net.Buffers(slices.Clone(bufs))
		n, err := consumed.WriteTo(c.tcp)
		return counted(&c.meter.out, n, err)
	}
	n, err := engine.Of(c).WriteBuffers(bufs)
	return n, c.wrap("writev", err)
}

// ReadFrom implements [io.ReaderFrom]. On RDMA it reads a file straight into
// registered memory, and on TCP it uses sendfile or splice where package net does.
func (c *Conn) ReadFrom(r io.Reader) (int64, error) {
	if c.tcp != nil {
		return c.readFromTCP(r)
	}
	n, readErr, writeErr := engine.Of(c).CopyFrom(r)
	if writeErr != nil {
		return n, c.wrap("readfrom", writeErr)
	}
	return n, c.wrap("readfrom", readErr)
}

// readFromTCP unwraps r, because package net splices only from its own types.
func (c *Conn) readFromTCP(r io.Reader) (n int64, err error) {
	inner := r
	limited, isLimited := r.(*io.LimitedReader)
	if isLimited {
		inner = limited.R
	}
	if src, ok := inner.(*Conn); ok && src.tcp != nil {
		defer func() { src.meter.in.Add(uint64(n)) }()
		r = src.tcp
		if isLimited {
			unwrapped := &io.LimitedReader{R: r, N: limited.N}
			defer func() { limited.N = unwrapped.N }()
			r = unwrapped
		}
	}
	n, err = c.tcp.ReadFrom(r)
	return counted(&c.meter.out, n, err)
}

func (c *Conn) writeToTCP(w io.Writer) (n int64, err error) {
	if dst, ok := w.(*Conn); ok && dst.tcp != nil {
		return dst.readFromTCP(c)
	}
	n, err = c.tcp.WriteTo(w)
	return counted(&c.meter.in, n, err)
}

// WriteTo implements [io.WriterTo].
func (c *Conn) WriteTo(w io.Writer) (int64, error) {
	if c.tcp != nil {
		return c.writeToTCP(w)
	}
	n, readErr, writeErr := engine.Of(c).CopyTo(w)
	if writeErr != nil {
		return n, c.wrap("writeto", writeErr)
	}
	return n, c.wrap("writeto", readErr)
}

// Close ends the connection and every blocked call. It waits only until the bytes that were
// written have left this process, for which it does not need the peer's, so the process may
// exit right after. It fails if that takes longer than [Config.CloseTimeout]. As on TCP, it
// does not report that the connection was lost.
func (c *Conn) Close() error {
	c.cleanup.Stop()
	defer c.meter.retire()
	if c.tcp != nil {
		return c.tcp.Close()
	}
	return c.wrap("close", engine.Of(c).Close())
}

// CloseWrite ends the outgoing stream. The peer reads what was written, and then io.EOF.
// It waits as Close does.
func (c *Conn) CloseWrite() error {
	if c.tcp != nil {
		return c.tcp.CloseWrite()
	}
	return c.wrap("close", engine.Of(c).CloseWrite())
}

// CloseRead ends the incoming stream, so that Read returns io.EOF.
func (c *Conn) CloseRead() error {
	if c.tcp != nil {
		return c.tcp.CloseRead()
	}
	return c.wrap("close", engine.Of(c).CloseRead())
}

// SetDeadline implements [net.Conn].
func (c *Conn) SetDeadline(t time.Time) error {
	if c.tcp != nil {
		return c.tcp.SetDeadline(t)
	}
	return c.wrap("set", engine.Of(c).SetDeadline(t))
}

// SetReadDeadline implements [net.Conn].
func (c *Conn) SetReadDeadline(t time.Time) error {
	if c.tcp != nil {
		return c.tcp.SetReadDeadline(t)
	}
	return c.wrap("set", engine.Of(c).SetReadDeadline(t))
}

// SetWriteDeadline implements [net.Conn].
func (c *Conn) SetWriteDeadline(t time.Time) error {
	if c.tcp != nil {
		return c.tcp.SetWriteDeadline(t)
	}
	return c.wrap("set", engine.Of(c).SetWriteDeadline(t))
}
