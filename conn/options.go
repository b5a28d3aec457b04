package conn

import (
	"cmp"
	"net"
	"time"

	"github.com/sluice-rdma/sluice/internal/stream"
)

// SetLinger is as in [net.TCPConn]. Zero makes Close a reset, and a positive
// number of seconds replaces [Config.CloseTimeout].
func (c *Conn) SetLinger(sec int) error {
	if c.tcp != nil {
		return c.tcp.SetLinger(sec)
	}
	return c.wrap("set", stream.Of(c).SetLinger(time.Duration(sec)*time.Second))
}

// SetReadBuffer is as in [net.TCPConn], and replaces [Config.WindowSize]. What
// the peer has been granted already stays granted.
func (c *Conn) SetReadBuffer(bytes int) error {
	if c.tcp != nil {
		return c.tcp.SetReadBuffer(bytes)
	}
	return c.wrap("set", stream.Of(c).SetWindow(bytes))
}

// SetWriteBuffer is as in [net.TCPConn]. It has no effect on the other
// transports, where the peer's window is the buffer.
func (c *Conn) SetWriteBuffer(bytes int) error {
	if c.tcp != nil {
		return c.tcp.SetWriteBuffer(bytes)
	}
	return c.wrap("set", stream.Of(c).CheckOpen())
}

// SetNoDelay is as in [net.TCPConn]. It has no effect on the other transports,
// which never delay a write that can go.
func (c *Conn) SetNoDelay(noDelay bool) error {
	if c.tcp != nil {
		return c.tcp.SetNoDelay(noDelay)
	}
	return c.wrap("set", stream.Of(c).CheckOpen())
}

// SetKeepAlive is as in [net.TCPConn], and turns [Config.LivenessTimeout] on or off.
func (c *Conn) SetKeepAlive(keepalive bool) error {
	if c.tcp != nil {
		return c.tcp.SetKeepAlive(keepalive)
	}
	return c.wrap("set", stream.Of(c).SetKeepAlive(keepalive, 0))
}

// SetKeepAlivePeriod is as in [net.TCPConn]. On the other transports it stands
// for [Conn.SetKeepAliveConfig] with only Idle set, and does not turn liveness on.
func (c *Conn) SetKeepAlivePeriod(d time.Duration) error {
	if c.tcp != nil {
		return c.tcp.SetKeepAlivePeriod(d)
	}
	return c.wrap("set", stream.Of(c).SetLiveness(livenessOf(net.KeepAliveConfig{Idle: d})))
}

// SetKeepAliveConfig is as in [net.TCPConn]. On the other transports, the liveness
// timeout becomes Idle plus Interval times Count. That second part is 15 seconds
// unless both are given, and with none of the three given the timeout stays.
func (c *Conn) SetKeepAliveConfig(config net.KeepAliveConfig) error {
	if c.tcp != nil {
		return c.tcp.SetKeepAliveConfig(config)
	}
	return c.wrap("set", stream.Of(c).SetKeepAlive(config.Enable, livenessOf(config)))
}

func livenessOf(config net.KeepAliveConfig) time.Duration {
	idle, probing := max(config.Idle, 0), max(config.Interval, 0)*time.Duration(max(config.Count, 0))
	if idle == 0 && probing == 0 {
		return 0
	}
	return cmp.Or(idle, stream.DefaultLiveness/2) + cmp.Or(probing, stream.DefaultLiveness/2)
}
