//go:build linux

package netpollconn_test

import (
	"context"
	"errors"
	"io"
	"net"
	"testing"
	"time"

	"github.com/cloudwego/netpoll"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/netpollconn"
)

func patient(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	t.Cleanup(cancel)
	return ctx
}

func TestOnDisconnectRunsThoughTheHandlerClosesFirst(t *testing.T) {
	s, reading, disconnected := stack{network: "tcp"}, make(chan bool), make(chan bool)
	l := s.listen(t)
	serveOn(t, l, netpollconn.NewEventLoop(func(_ context.Context, c netpoll.Connection) error {
		reading <- true
		_, err := c.Reader().Next(2)
		return errors.Join(err, c.Close())
	}, &netpollconn.Config{OnDisconnect: func(context.Context, netpoll.Connection) { disconnected <- true }}))
	for range 50 {
		peer := s.dial(t, l)
		must[int](t)(peer.Write([]byte{1}))
		within(patient(t), t, reading)
		_ = peer.Close()
		within(patient(t), t, disconnected)
	}
}

func TestLoopWithNoHandlerLeavesTheBytesToTheProgram(t *testing.T) {
	s, ended := stack{network: "tcp"}, make(chan netpoll.Connection, 1)
	l := s.listen(t)
	serveOn(t, l, netpollconn.NewEventLoop(nil, &netpollconn.Config{OnDisconnect: func(_ context.Context, c netpoll.Connection) { ended <- c }}))
	peer := s.dial(t, l)
	must[int](t)(peer.Write([]byte("hello")))
	_ = peer.Close()
	c := within(patient(t), t, ended)
	time.Sleep(20 * time.Millisecond) // in which a loop that closes has done so
	if got, err := c.Reader().ReadString(5); got != "hello" {
		t.Errorf("read %q, %v", got, err)
	}
}

func TestDeadlineFromBeforeWrapEndsNothing(t *testing.T) {
	own, peer := net.Pipe()
	defer peer.Close()
	_ = own.SetReadDeadline(time.Unix(1, 0))
	c := netpollconn.Wrap(own)
	defer c.Close()
	go func() { _, _ = peer.Write([]byte{1}) }()
	must[[]byte](t)(c.Reader().Next(1))
}

func TestWriteAnswersAPeerThatHasEndedItsOutput(t *testing.T) {
	c, peer := stack{network: "tcp"}.pair(t)
	_ = peer.(*conn.Conn).CloseWrite()
	testenv.Eventually(t, func() error {
		if c.IsActive() {
			return errors.New("it is active")
		}
		return nil
	})
	must[int](t)(c.Write([]byte("reply")))
	must[int](t)(io.ReadFull(peer, make([]byte, 5)))
	if err := c.Writer().Flush(); !errors.Is(err, netpoll.ErrConnClosed) {
		t.Errorf("Flush gave %v", err)
	}
}
