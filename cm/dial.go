// Package cm makes the connections of package rcqp, through rdma_cm or on shared memory.
//
// The network is "rdma" (InfiniBand, RoCE or iWARP) or "shm" (processes of one user on one
// Linux host), and addresses have the form that package net takes for TCP. Both ends must
// use this package: a peer that uses package conn is refused. Errors are [*net.OpError]s.
package cm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"runtime"
	"syscall"

	"github.com/sluice-rdma/sluice/internal/engine"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/rcqp"
)

// A RejectedError is the failure of a Dial that the listener's [Config.Admit] turned away.
// It matches syscall.ECONNREFUSED.
type RejectedError struct{ Reason string }

func (e *RejectedError) Error() string {
	return fmt.Sprintf("%v: %v", syscall.ECONNREFUSED, setup.Rejection(e.Reason))
}

// Unwrap returns syscall.ECONNREFUSED.
func (e *RejectedError) Unwrap() error { return syscall.ECONNREFUSED }

// Dial connects to a listener, and does not wait for it to call Accept. A nil cfg means the
// defaults. ctx bounds only the call, which also ends after 15 seconds with no answer.
// The addresses of a name are tried as in package net.
func Dial(ctx context.Context, network, address string, cfg *Config) (*rcqp.QP, error) {
	s, err := cfg.settings(network)
	var targets []netip.AddrPort
	if err == nil {
		targets, err = setup.AnyFamily.DialAddrs(ctx, nil, address, netip.Addr{})
	}
	if err != nil {
		return nil, &net.OpError{Op: "dial", Net: network, Err: err}
	}
	path, err := setup.DialEach(ctx, targets, setup.HeadStart, func(ctx context.Context, target netip.AddrPort) (*setup.Path, error) {
		path, err := s.dial(ctx, target)
		if err != nil {
			return nil, &net.OpError{Op: "dial", Net: network, Addr: net.TCPAddrFromAddrPort(target), Err: err}
		}
		return path, nil
	}, func(late *setup.Path) { _ = s.start(late).Close() })
	if err != nil {
		return nil, err
	}
	return s.start(path), nil
}

func (s *settings) dial(ctx context.Context, target netip.AddrPort) (*setup.Path, error) {
	if err := cmp.Or(ctx.Err(), s.checkAddr(target)); err != nil {
		return nil, err
	}
	path, err := setup.Dial(ctx, netip.AddrPort{}, target, s.setup)
	if reason, rejected := errors.AsType[setup.Rejection](err); rejected {
		return nil, &RejectedError{string(reason)}
	}
	return path, err
}

func (s *settings) checkAddr(addr netip.AddrPort) error {
	if s.network == "rdma" && addr.Addr().IsLoopback() {
		_, unsupported := s.setup.Open()
		return cmp.Or(unsupported, setup.ErrLoopback)
	}
	return nil
}

func (s *settings) start(path *setup.Path) *rcqp.QP {
	cfg, peer := s.engine, path.Link.Endpoint().RemoteAddr()
	cfg.Lost = func(err error) {
		s.log.Warn("sluice: connection lost", "remote", peer, "transport", s.network, "error", err)
	}
	c, q := engine.New(path, cfg), new(rcqp.QP)
	engine.Attach(q, c)
	// A QP that the program has lost track of is closed, as package net does a socket.
	runtime.AddCleanup(q, func(c *engine.Conn) { go c.Close() }, c)
	return q
}
