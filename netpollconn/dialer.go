package netpollconn

import (
	"context"
	"net"
	"time"

	"github.com/cloudwego/netpoll"

	"github.com/sluice-rdma/sluice/conn"
)

type dialer struct{ settings conn.Dialer }

// NewDialer returns a dialer with a copy of d's settings, or with the defaults if d
// is nil. It takes the networks that conn.Dial does. Both of its methods return a
// connection as from [Wrap], so it also serves as a dialer for Kitex.
func NewDialer(d *conn.Dialer) netpoll.Dialer {
	if d == nil {
		return new(dialer)
	}
	return &dialer{*d}
}

func (d *dialer) DialConnection(network, address string, timeout time.Duration) (netpoll.Connection, error) {
	ctx := context.Background()
	if timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
	}
	c, err := d.settings.DialContext(ctx, network, address)
	switch {
	case timedOut(err):
		return nil, translate(err, netpoll.ErrDialTimeout)
	case err != nil:
		return nil, err
	}
	return Wrap(c), nil
}

func (d *dialer) DialTimeout(network, address string, timeout time.Duration) (net.Conn, error) {
	return d.DialConnection(network, address, timeout)
}
