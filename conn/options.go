package conn

import (
	"cmp"
	"net"
	"time"

	"github.com/sluice-rdma/sluice/internal/engine"
)

// SetLinger is as in [net.TCPConn]. Zero makes Close a reset, and a positive
// number of seconds replaces [Config.CloseTimeout].
func (c *Conn) SetLinger(sec int) error {
	if c.tcp != nil {
		return c.tcp.SetLinger(sec)
	}
	return c.wrap("set", engine.Of(c).SetLinger(time.Duration(sec)*time.Second))
}

// SetReadBuffer is as in [net.TCPConn], and replaces [Config.WindowSize]. What
// the peer has been granted already stays granted.
func (c *Conn) SetReadBuffer(bytes int) error {
	if c.tcp != nil {
		return c.tcp.SetReadBuffer(bytes)
	}
	return c.wrap("set", engine.Of(c).SetWindow(bytes))
}

// SetWriteBuffer is as in [net.TCPConn]. It has no effect on the other
// transports, where the peer's window is the buffer.
func (c *Conn) SetWriteBuffer(bytes int) error {
	if c.tcp != nil {
		return c.tcp.SetWriteBuffer(bytes)
	}
	return c.wrap("set", engine.Of(c).CheckOpen())
}

// SetNoDelay is as in [net.TCPConn]. It has no effect on RDMA and shared memory.
// There a write goes out at once, except that writes of up to 4 KiB are coalesced
// while the peer's library is half its receive queue behind, until it catches up
// or for at most about 10 ms.
func (c *Conn) SetNoDelay(noDelay bool) error {
	if c.tcp != nil {
		return c.tcp.SetNoDelay(noDelay)
	}
	return c.wrap("set", engine.Of(c).CheckOpen())
}

// SetKeepAlive is as in [net.TCPConn], and turns [Config.LivenessTimeout] on or off.
func (c *Conn) SetKeepAlive(keepalive bool) error {
	if c.tcp != nil {
		return c.tcp.SetKeepAlive(keepalive)
	}
	return c.wrap("set", engine.Of(c).SetKeepAlive(keepalive, 0))
}

// SetKeepAlivePeriod is as in [net.TCPConn]. On the other transports it stands
// for [Conn.SetKeepAliveConfig] with only Idle set, and does not turn liveness on.
func (c *Conn) SetKeepAlivePeriod(d time.Duration) error {
	if c.tcp != nil {
		return c.tcp.SetKeepAlivePeriod(d)
	}
	return c.wrap("set", engine.Of(c).SetLiveness(livenessOf(net.KeepAliveConfig{Idle: d})))
}

// SetKeepAliveConfig is as in [net.TCPConn]. On the other transports, the liveness
// timeout becomes Idle plus Interval times Count. That second part is 15 seconds
// unless both are given, and with none of the three given the timeout stays.
func (c *Conn) SetKeepAliveConfig(config net.KeepAliveConfig) error {
	if c.tcp != nil {
		return c.tcp.SetKeepAliveConfig(config)
	}
	return c.wrap("set", engine.Of(c).SetKeepAlive(config.Enable, livenessOf(config)))
}

func livenessOf(config net.KeepAliveConfig) time.Duration {
	idle, probing := max(config.Idle, 0), max(config.Interval, 0)*time.Duration(max(config.Count, 0))
	if idle == 0 && probing == 0 {
		return 0
	}
	return cmp.Or(idle, engine.DefaultLiveness/2) + cmp.Or(probing, engine.DefaultLiveness/2)
}

// livenessFor returns the LivenessTimeout that a dialer's or a listener's fields stand for.
func livenessFor(period time.Duration, config net.KeepAliveConfig) time.Duration {
	switch {
	case config.Enable:
	case period < 0:
		return -1
	default:
		config = net.KeepAliveConfig{Idle: period}
	}
	if timeout := livenessOf(config); timeout > 0 {
		return max(timeout, engine.MinLiveness)
	}
	return 0
}
