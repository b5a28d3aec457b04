// Package cm makes the connections of package rcqp.
//
// The network is "sluice" for the best transport that both ends have, down to TCP, or "rdma" or "shm"
// to demand one. Each connection has a TCP connection for all its life, as in package conn, and goes
// on over that when its fast path fails. Addresses have the form that package net takes for TCP. Both
// ends must use this package: a peer that uses package conn is refused. Errors are [*net.OpError]s.
package cm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"runtime"
	"syscall"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/message"
	"github.com/sluice-rdma/sluice/internal/socket"
	"github.com/sluice-rdma/sluice/internal/stream"
	"github.com/sluice-rdma/sluice/rcqp"
)

// handshakeLimit bounds the wait for the other end's hello.
const handshakeLimit = 15 * time.Second

// A RejectedError is the failure of a Dial that the listener's [Config.Admit] turned away.
// It matches syscall.ECONNREFUSED.
type RejectedError struct{ Reason string }

func (e *RejectedError) Error() string {
	return fmt.Sprintf("%v: the listener rejected the request: %q", syscall.ECONNREFUSED, e.Reason)
}

// Unwrap returns syscall.ECONNREFUSED.
func (e *RejectedError) Unwrap() error { return syscall.ECONNREFUSED }

// Dial connects to a listener, and waits for its answer but not for it to call Accept. A nil cfg
// means the defaults. ctx bounds only the call, which also ends after 15 seconds with no answer.
func Dial(ctx context.Context, network, address string, cfg *Config) (*rcqp.QP, error) {
	s, err := cfg.settings(network)
	if err != nil {
		return nil, &net.OpError{Op: "dial", Net: network, Err: err}
	}
	c, err := (&conn.Dialer{Config: s.conn}).DialContext(backend.WithTrust(ctx, s.message.TrustPeers), network, address)
	// Package net can give the socket's timeout in place of the context's error.
	if deadline, ok := ctx.Deadline(); ok && errors.Is(err, os.ErrDeadlineExceeded) && !time.Now().Before(deadline) {
		err = &net.OpError{Op: "dial", Net: network, Err: context.DeadlineExceeded}
	}
	if err != nil {
		return nil, err
	}
	own := c.(*conn.Conn)
	agreed, err := s.greet(ctx, own)
	if err != nil {
		_ = own.SetLinger(0) // which fails only after Close
		_ = own.Close()
		return nil, &net.OpError{Op: "dial", Net: network, Addr: c.RemoteAddr(), Err: err}
	}
	return start(own, agreed), nil
}

func (s *settings) greet(ctx context.Context, c *conn.Conn) (cfg message.Config, err error) {
	stop := context.AfterFunc(ctx, func() { _ = c.Close() })
	cfg = s.newConfig()
	_ = c.SetDeadline(time.Now().Add(handshakeLimit)) // the next call finds c closed
	// A window gets its keys when it is opened, so both ends must have the path before the first.
	c.Transport()
	_, _ = c.Write(cfg.Own.Append(nil)) // the answer, or its lack, says better what is wrong
	cfg.Peer, err = message.ReadHello(c)
	if err == nil && cfg.Peer.Busy {
		err = fmt.Errorf("%w: the listener says %q", syscall.ECONNREFUSED, cfg.Peer.Data)
	} else if err == nil && cfg.Peer.Rejects {
		err = &RejectedError{string(cfg.Peer.Data)}
	}
	if !stop() {
		return cfg, ctx.Err()
	}
	return cfg, socket.Cause(err)
}

func start(c *conn.Conn, cfg message.Config) *rcqp.QP {
	_ = c.SetDeadline(time.Time{}) // the next call finds c closed
	m, q := message.New(c, stream.Of(c), cfg), new(rcqp.QP)
	message.Attach(q, m)
	// A QP that the program has lost track of is closed, as package net does a socket.
	runtime.AddCleanup(q, func(m *message.Conn) { go m.Close() }, m)
	return q
}
