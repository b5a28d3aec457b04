package conn_test

import (
	"errors"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
)

func TestInvalidSettingsAreErrors(t *testing.T) {
	onSluice(t, func(t *testing.T, s stack) {
		l := s.listen(t)
		for _, config := range []conn.Config{
			{RecvDepth: -1}, {RecvDepth: 2}, {RecvDepth: 65},
			{SendDepth: -1}, {SendDepth: 65},
			{WindowSize: -1}, {WindowSize: 1023},
			{CloseTimeout: -time.Second}, {Poll: "sometimes"},
			{TrafficClass: -1}, {TrafficClass: 256}, {Devices: []string{"a", "^b"}}, {Devices: []string{""}}, {AckTimeout: 14},
			{Transports: []conn.Transport{200}},
		} {
			bad := s
			bad.config = config
			_, err := bad.tryListen(s.anyPort())
			wantOpError(t, err, "listen")
			_, err = bad.tryDial(l.Addr().String())
			wantOpError(t, err, "dial")
		}
		_, err := (&conn.ListenConfig{Backlog: -1}).Listen(s.ctx, s.network, s.anyPort())
		wantOpError(t, err, "listen")
	})
}

// An error from one of these stops the accept loop of some servers.
func TestSocketOptionsAreAccepted(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		a, b := s.pair(t)
		noError(t, errors.Join(
			a.SetNoDelay(false), a.SetNoDelay(true),
			a.SetKeepAlive(false), a.SetKeepAlive(true), a.SetKeepAlivePeriod(time.Minute),
			a.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: time.Minute, Interval: time.Second, Count: 3}),
			a.SetReadBuffer(64<<10), a.SetWriteBuffer(64<<10)))
		data := noise(1, s.bulk()/8)
		waitAll(t, spawn(func() error { return put(b, data) }), spawn(func() error { return get(a, data) }))
		wantWorking(t, a, b)
	})
}

// A program that finds a descriptor reads from it, past the connection's own buffers.
func TestConnHidesItsDescriptor(t *testing.T) {
	var c net.Conn = new(conn.Conn)
	if _, ok := c.(syscall.Conn); ok {
		t.Error("*Conn has SyscallConn")
	}
	if _, ok := c.(interface{ NetConn() net.Conn }); ok {
		t.Error("*Conn has NetConn")
	}
}
