package conn

import (
	"net"
	"time"

	"github.com/sluice-rdma/sluice/internal/socket"
)

// set changes an option of the socket, which a connection has whatever carries its bytes.
func (c *Conn) set(f func(*net.TCPConn) error) error {
	if c.c.closed.Load() { // the socket may outlast Close
		return c.wrap("set", net.ErrClosed)
	}
	return c.wrap("set", socket.Cause(f(c.c.stream.Socket().TCP)))
}

// SetLinger is as in [net.TCPConn]. A positive number of seconds also replaces [Config.CloseTimeout].
func (c *Conn) SetLinger(sec int) error { return c.wrap("set", c.c.stream.SetLinger(sec)) }

// SetReadBuffer is as in [net.TCPConn]. A fast path holds up to 1 MiB besides.
func (c *Conn) SetReadBuffer(bytes int) error {
	return c.set(func(tcp *net.TCPConn) error { return tcp.SetReadBuffer(bytes) })
}

// SetWriteBuffer is as in [net.TCPConn].
func (c *Conn) SetWriteBuffer(bytes int) error {
	return c.set(func(tcp *net.TCPConn) error { return tcp.SetWriteBuffer(bytes) })
}

// SetNoDelay is as in [net.TCPConn]. A fast path never delays a write.
func (c *Conn) SetNoDelay(noDelay bool) error {
	return c.set(func(tcp *net.TCPConn) error { return tcp.SetNoDelay(noDelay) })
}

// SetKeepAlive is as in [net.TCPConn].
func (c *Conn) SetKeepAlive(keepalive bool) error {
	return c.set(func(tcp *net.TCPConn) error { return tcp.SetKeepAlive(keepalive) })
}

// SetKeepAlivePeriod is as in [net.TCPConn].
func (c *Conn) SetKeepAlivePeriod(d time.Duration) error {
	return c.set(func(tcp *net.TCPConn) error { return tcp.SetKeepAlivePeriod(d) })
}

// SetKeepAliveConfig is as in [net.TCPConn].
func (c *Conn) SetKeepAliveConfig(config net.KeepAliveConfig) error {
	return c.set(func(tcp *net.TCPConn) error { return tcp.SetKeepAliveConfig(config) })
}

// configure applies the settings that are the socket's. They fail only on one that has ended.
func (s *settings) configure(tcp *net.TCPConn) {
	if s.liveness != 0 {
		const probes = 3
		_ = tcp.SetKeepAliveConfig(net.KeepAliveConfig{Enable: s.liveness > 0, Idle: s.liveness / 2, Interval: s.liveness / 2 / probes, Count: probes})
	}
	// A size that is set also ends the kernel's own tuning, which as a rule gets further.
	if s.window != 0 && s.window < tunedWindow {
		_ = tcp.SetReadBuffer(max(s.window, leastWindow))
	}
}

const (
	// leastWindow holds a segment of loopback's. Into less, Linux sends only when a timer of 200 ms ends.
	leastWindow = 64 << 10
	tunedWindow = 4 << 20
)
