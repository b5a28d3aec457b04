package main

import (
	"context"
	"net"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/sluice-rdma/sluice/conn"
)

// A streamLayer is raft's StreamLayer on Sluice. A real node needs only the listener
// and Dial. The rest lets this program cut a node off without ending its process.
type streamLayer struct {
	net.Listener
	network string
	// alive ends at reset.
	alive  context.Context
	cancel context.CancelFunc

	mu    sync.Mutex
	conns []net.Conn
}

func listen(network, address string) (*streamLayer, error) {
	l, err := conn.Listen(network, address)
	if err != nil {
		return nil, err
	}
	s := &streamLayer{Listener: l, network: network}
	s.alive, s.cancel = context.WithCancel(context.Background())
	return s, nil
}

func (s *streamLayer) Dial(address raft.ServerAddress, timeout time.Duration) (net.Conn, error) {
	dialer := conn.Dialer{Timeout: timeout}
	return s.track(dialer.DialContext(s.alive, s.network, string(address)))
}

func (s *streamLayer) Accept() (net.Conn, error) { return s.track(s.Listener.Accept()) }

func (s *streamLayer) track(c net.Conn, err error) (net.Conn, error) {
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.alive.Err() != nil {
		abort(c)
		return nil, net.ErrClosed
	}
	s.conns = append(s.conns, c)
	return c, nil
}

// reset aborts every connection, present and future.
func (s *streamLayer) reset() {
	s.cancel()
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range s.conns {
		abort(c)
	}
	s.conns = nil
}

// abort takes a *conn.Conn, or the *net.TCPConn that SLUICE_TRANSPORTS=off gives.
func abort(c net.Conn) {
	_ = c.(interface{ SetLinger(int) error }).SetLinger(0) // it fails only if raft has closed c already
	c.Close()
}
