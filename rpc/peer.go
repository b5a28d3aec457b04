package rpc

import (
	"context"
	"crypto/tls"
	"net"

	"github.com/sluice-rdma/sluice/conn"
)

// A Peer is the client at the other end of a server's connection. It must not be changed.
type Peer struct {
	// Conn is the connection that the listener gave. The server alone may read and write it.
	Conn net.Conn
	// TLS is nil unless that is a TLS connection.
	TLS *tls.ConnectionState
	// Credentials are those of the client's [ClientConfig].
	Credentials Metadata
}

func newPeer(c net.Conn, credentials Metadata) *Peer {
	p := &Peer{Conn: c, Credentials: credentials}
	if secure, ok := c.(interface{ ConnectionState() tls.ConnectionState }); ok {
		state := secure.ConnectionState()
		p.TLS = &state
	}
	return p
}

// UID returns the user that the client runs as, if the connection is on shared memory, where
// the kernel says so.
func (p *Peer) UID() (uid int, ok bool) {
	c := p.Conn
	if secure, wraps := c.(*tls.Conn); wraps {
		c = secure.NetConn()
	}
	if own, ok := c.(*conn.Conn); ok {
		return own.PeerUID()
	}
	return 0, false
}

// PeerOf returns the client whose call a handler's ctx belongs to, or nil for any other context.
func PeerOf(ctx context.Context) *Peer {
	if c, ok := ctx.Value(incomingKey{}).(*callContext); ok {
		return c.s.client
	}
	return nil
}

// PeerAddr returns the address of that client, or nil.
func PeerAddr(ctx context.Context) net.Addr {
	if p := PeerOf(ctx); p != nil {
		return p.Conn.RemoteAddr()
	}
	return nil
}

// Draining returns a channel that is closed when the server that a handler's ctx belongs to
// begins to shut down. A handler that could run for ever should then return. For any other
// context it is nil.
func Draining(ctx context.Context) <-chan struct{} {
	if c, ok := ctx.Value(incomingKey{}).(*callContext); ok {
		return c.s.server.closing
	}
	return nil
}
