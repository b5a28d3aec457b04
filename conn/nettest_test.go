package conn_test

import (
	"net"
	"testing"

	"golang.org/x/net/nettest"
)

func TestNettest(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		l := s.listen(t)
		nettest.TestConn(t, func() (client, server net.Conn, stop func(), err error) {
			if err := l.SetDeadline(patience()); err != nil {
				return nil, nil, nil, err
			}
			client, err = s.tryDial(l.Addr().String())
			if err != nil {
				return nil, nil, nil, err
			}
			if err = s.join(client); err == nil {
				server, err = l.Accept()
			}
			if err != nil {
				_ = client.Close()
				return nil, nil, nil, err
			}
			return client, server, func() { _, _ = client.Close(), server.Close() }, nil
		})
	})
}
