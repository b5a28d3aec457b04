package conn

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"syscall"

	"github.com/sluice-rdma/sluice/internal/cm"
)

// ListenConfig holds the settings for listening. The zero value works.
type ListenConfig struct {
	// Backlog is how many connections on RDMA and shared memory may wait for
	// Accept. A dial beyond it is refused, or falls back to TCP. The default is 1024.
	Backlog int

	Config
}

// Listen listens on address, which has the form that [net.Listen] takes for TCP.
// With the network "tcp" it holds the same port on every transport that the host
// has, and fails with EADDRINUSE if that port is taken on any.
//
// A listener on a loopback address never uses RDMA. The result is a [*Listener].
func Listen(network, address string) (net.Listener, error) {
	return new(ListenConfig).Listen(context.Background(), network, address)
}

// Listen is like the function [Listen], with lc's settings. ctx bounds only the
// call, and has no effect on the listener.
func (lc *ListenConfig) Listen(ctx context.Context, network, address string) (net.Listener, error) {
	l, addr, err := lc.listen(ctx, network, address)
	if err == nil {
		return l, nil
	}
	if _, shaped := err.(*net.OpError); shaped { //nolint:errorlint // only the outermost counts
		return nil, err
	}
	opErr := &net.OpError{Op: "listen", Net: network, Err: err}
	if addr.IsValid() {
		opErr.Addr = net.TCPAddrFromAddrPort(addr)
	}
	return nil, opErr
}

func (lc *ListenConfig) listen(ctx context.Context, network, address string) (_ *Listener, addr netip.AddrPort, err error) {
	backlog := cmp.Or(lc.Backlog, 1024)
	s, err := lc.settings(ctx, network)
	if err = cmp.Or(err, inRange("Backlog", backlog, 1, 1<<20)); err != nil {
		return nil, addr, err
	}
	addrs, err := s.lookup(ctx, address)
	if err != nil {
		return nil, addr, err
	}
	addr = s.listenTarget(addrs[0])
	// A port that one transport picks may be taken on another.
	const tries = 16
	for try := 1; ; try++ {
		l := newListener(network, s, backlog)
		if err = l.bind(ctx, addr); err == nil {
			l.start(ctx)
			return l, addr, nil
		}
		_ = l.Close()
		if addr.Port() != 0 || !errors.Is(err, syscall.EADDRINUSE) || try == tries {
			return nil, addr, err
		}
	}
}

// bind takes addr on every allowed transport that the host has.
func (l *Listener) bind(ctx context.Context, addr netip.AddrPort) (err error) {
	if l.allowed.has(TCP) {
		where := addr.String()
		if addr.Addr().IsUnspecified() { // let package net choose the families that the host has
			_, port, _ := net.SplitHostPort(where)
			where = ":" + port
		}
		tcp, err := new(net.ListenConfig).Listen(ctx, l.tcpNetwork, where)
		if err != nil {
			return err
		}
		l.tcp, l.addr = tcp.(*net.TCPListener), tcp.Addr()
		addr = addrPortOf(l.addr.(*net.TCPAddr))
	}
	for _, t := range [...]Transport{SHM, RDMA} {
		if l.demanded != 0 && t != l.demanded || t == RDMA && addr.Addr().IsLoopback() && l.addr != nil {
			continue
		}
		if !l.allowed.has(t) {
			l.fallbacks = append(l.fallbacks, l.disabled(t))
			continue
		}
		var bound *cm.Listener
		if bound, err = l.bindOne(ctx, t, addr); err == nil {
			l.others, addr = append(l.others, bound), bound.Addr()
			l.working.Add(1)
			l.transports = append(l.transports, t)
			if l.addr == nil {
				l.addr = net.TCPAddrFromAddrPort(addr)
			}
		} else if errors.Is(err, syscall.EADDRINUSE) || ctx.Err() != nil {
			return err
		} else {
			l.fallbacks = append(l.fallbacks, fallbackFor(t, err))
		}
	}
	if l.tcp != nil {
		l.transports = append(l.transports, TCP)
	}
	if l.addr == nil {
		return err
	}
	return nil
}

func (l *Listener) bindOne(ctx context.Context, t Transport, addr netip.AddrPort) (*cm.Listener, error) {
	if t == RDMA && addr.Addr().IsLoopback() {
		return nil, errLoopback
	}
	cfg, err := l.cmConfig(ctx, t)
	if err != nil {
		return nil, err
	}
	bound, err := cm.Listen(ctx, addr, l.ipNetwork == "ip6", cfg, &acceptor{l, t})
	if errors.Is(err, syscall.EAFNOSUPPORT) && addr.Addr() == netip.IPv6Unspecified() && l.ipNetwork == "ip" {
		return l.bindOne(ctx, t, netip.AddrPortFrom(netip.IPv4Unspecified(), addr.Port()))
	}
	return bound, err
}
