//go:build linux

package netpollconn_test

import (
	"context"
	"errors"
	"testing"

	"github.com/cloudwego/netpoll"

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
