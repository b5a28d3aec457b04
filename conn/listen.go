package conn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"runtime"
	"slices"
	"syscall"
	"time"

	"github.com/sluice-rdma/sluice/internal/engine"
	"github.com/sluice-rdma/sluice/internal/hostaddr"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/socket"
)

// ListenConfig holds the settings for listening. The zero value works.
type ListenConfig struct {
	// Backlog is how many connections on RDMA and shared memory, or on the network "sluice",
	// may be in their handshake or wait for Accept. A dial beyond it gets plain TCP on "tcp",
	// waits for up to five seconds on "sluice", and is otherwise refused. The default is 1024.
	Backlog int

	// Control is as in [net.ListenConfig], for the TCP socket. If it sets SO_REUSEPORT, the
	// listener serves TCP at once, and takes each fast transport when that is free. As with
	// package net, a dial in the very moment of Close may then be reset, unless the host has
	// net.ipv4.tcp_migrate_req set.
	Control func(network, address string, c syscall.RawConn) error

	// These are as in [net.ListenConfig]. On a fast path they stand for
	// [Conn.SetKeepAliveConfig], unless LivenessTimeout is set.
	KeepAlive       time.Duration
	KeepAliveConfig net.KeepAliveConfig

	Config
}

// Listen listens on address, which has the form that [net.Listen] takes for TCP.
// With the network "tcp" it holds the same port on every transport that the host
// has, and fails with EADDRINUSE if that port is taken on any. A transport that
// it lacks or loses, it binds as soon as it can.
//
// With the network "sluice" it holds that address on TCP. For RDMA it takes any free port on
// all of the host's addresses, where it admits only dialers that have come by TCP first.
//
// A listener on a loopback address never uses RDMA. The result is a [*Listener], except
// on the networks "unix" and "unixpacket" and with SLUICE_TRANSPORTS=off, where it is
// that of package net.
func Listen(network, address string) (net.Listener, error) {
	return new(ListenConfig).Listen(context.Background(), network, address)
}

// Listen is like the function [Listen], with lc's settings. ctx bounds only the
// call, and has no effect on the listener.
func (lc *ListenConfig) Listen(ctx context.Context, network, address string) (net.Listener, error) {
	if lc.passesThrough(network) {
		return lc.tcpConfig().Listen(ctx, network, address)
	}
	l, addr, err := lc.listen(ctx, network, address)
	if err != nil {
		return nil, listenError(network, addr, err)
	}
	return l.start(ctx), nil
}

// Adopt is like Listen for a TCP listener that exists, such as one from socket activation or
// from the process that this one replaces. The network is "tcp" or "sluice". The result
// serves TCP at once, and takes each fast transport when no other process holds it.
//
// If Adopt succeeds, use and close only its result. The socket keeps its own options, so
// Control is not called. On "tcp" with SLUICE_TRANSPORTS=off, the result is tcp itself.
func (lc *ListenConfig) Adopt(ctx context.Context, network string, tcp net.Listener) (net.Listener, error) {
	if lc.passesThrough(network) {
		return tcp, nil
	}
	socketListener, isTCP := tcp.(*net.TCPListener)
	l, err := lc.newListener(network)
	switch {
	case err != nil:
	case !isTCP || socketListener == nil:
		err = fmt.Errorf("a %T cannot be adopted; pass the *net.TCPListener that net.Listen or net.FileListener returns", tcp)
	case l.demanded != 0:
		err = fmt.Errorf("%w; a TCP listener is adopted for tcp or sluice", net.UnknownNetworkError(network))
	case !l.upgrades && !l.allowed.has(TCP):
		err = fmt.Errorf("%s rules out TCP, which the listener to adopt is; add tcp there", l.limitedBy)
	}
	if err != nil {
		return nil, listenError(network, netip.AddrPort{}, err)
	}
	l.shared.Store(true)
	l.useTCP(socketListener)
	if err := l.bindFast(ctx, socketAddr(l.addr)); err != nil {
		l.tcp = nil
		l.shared.Store(false)
		_ = l.close()
		return nil, listenError(network, socketAddr(l.addr), err)
	}
	return l.start(ctx), nil
}

func listenError(network string, addr netip.AddrPort, err error) error {
	if _, shaped := err.(*net.OpError); shaped { //nolint:errorlint // only the outermost counts
		return err
	}
	opErr := &net.OpError{Op: "listen", Net: network, Err: err}
	if addr.IsValid() {
		opErr.Addr = net.TCPAddrFromAddrPort(addr)
	}
	return opErr
}

func (lc *ListenConfig) tcpConfig() *net.ListenConfig {
	return &net.ListenConfig{Control: lc.Control, KeepAlive: lc.KeepAlive, KeepAliveConfig: lc.KeepAliveConfig}
}

func (lc *ListenConfig) newListener(network string) (*listener, error) {
	backlog := cmp.Or(lc.Backlog, 1024)
	s, err := lc.settings(network, lc.KeepAlive, lc.KeepAliveConfig)
	if err := cmp.Or(err, engine.InRange("Backlog", backlog, 1, 1<<20)); err != nil {
		return nil, err
	}
	return newListener(network, s, backlog), nil
}

func (lc *ListenConfig) listen(ctx context.Context, network, address string) (l *listener, addr netip.AddrPort, err error) {
	// A port that one transport picks may be taken on another.
	const tries = 16
	for try := 1; ; try++ {
		l, err = lc.newListener(network)
		if err == nil {
			addr, err = l.family.ListenAddr(ctx, address)
		}
		if err != nil {
			return nil, addr, err
		}
		err = l.bind(ctx, lc.tcpConfig(), addr)
		if err == nil {
			return l, addr, nil
		}
		_ = l.close()
		if addr.Port() != 0 || !errors.Is(err, syscall.EADDRINUSE) || try == tries {
			return nil, addr, err
		}
	}
}

// bind takes addr on every allowed transport that the host has.
func (l *listener) bind(ctx context.Context, tcpConfig *net.ListenConfig, addr netip.AddrPort) error {
	if !l.allowed.has(TCP) && !l.upgrades {
		return l.bindFast(ctx, addr)
	}
	where := addr.String()
	if addr.Addr().IsUnspecified() { // let package net choose the families that the host has
		_, port, _ := net.SplitHostPort(where)
		where = ":" + port
	}
	tcp, err := tcpConfig.Listen(ctx, l.tcpNetwork, where)
	if err != nil {
		return err
	}
	l.useTCP(tcp.(*net.TCPListener))
	l.reusesPort.Store(socket.SharesPort(l.tcp))
	l.shared.Store(l.reusesPort.Load())
	return l.bindFast(ctx, socketAddr(l.addr))
}

func (l *listener) useTCP(tcp *net.TCPListener) {
	l.tcp, l.addr = tcp, tcp.Addr()
	if socket.V6Only(tcp) {
		l.family = setup.IPv6
	}
}

// bindFast is the part of bind that follows TCP.
func (l *listener) bindFast(ctx context.Context, addr netip.AddrPort) (err error) {
	wanted := slices.DeleteFunc([]Transport{SHM, RDMA}, func(t Transport) bool { return l.demanded != 0 && t != l.demanded })
	// A transport that fails before another has chosen the port gets a second turn.
	var portless []Transport
	for _, t := range wanted {
		if t == RDMA && addr.Addr().IsLoopback() && !l.backend.Loopback && l.addr != nil {
			continue
		}
		if !l.allowed.has(t) {
			l.fast = append(l.fast, fastTransport{transport: t, off: l.disabled(t)})
			continue
		}
		err = l.keep(ctx, t, addr)
		switch last := l.fast[len(l.fast)-1]; {
		case errors.Is(err, syscall.EADDRINUSE) && !l.shared.Load() && !l.upgrades, err != nil && ctx.Err() != nil:
			return err
		case err == nil && l.addr == nil:
			addr = last.keeper.Addr()
			l.addr = net.TCPAddrFromAddrPort(addr)
		case err != nil && addr.Port() == 0 && last.keeper != nil:
			last.keeper.Close()
			l.fast, portless = l.fast[:len(l.fast)-1], append(portless, t)
		}
	}
	if l.addr == nil {
		return err
	}
	for _, t := range portless {
		_ = l.keep(ctx, t, addr) // its keeper has the error
	}
	return nil
}

// keep adds t to the listener, and says why it does not listen there yet.
func (l *listener) keep(ctx context.Context, t Transport, addr netip.AddrPort) error {
	f, err := fastTransport{transport: t}, setup.ErrLoopback
	if t != RDMA || !addr.Addr().IsLoopback() || l.backend.Loopback {
		f.keeper, err = l.startKeeper(ctx, t, addr)
	}
	if err != nil && f.keeper != nil && runtime.GOOS != "linux" { // where it will never come
		f.keeper.Close()
		f.keeper = nil
	}
	if err != nil && f.keeper == nil {
		f.off = fallbackFor(t, err)
	}
	l.fast = append(l.fast, f)
	return err
}

func (l *listener) startKeeper(ctx context.Context, t Transport, addr netip.AddrPort) (*setup.Keeper, error) {
	cfg := l.setupConfig(t)
	cfg.Changed = func(addr netip.AddrPort, err error) { l.logChange(t, addr, err) }
	family := l.family
	if l.upgrades { // the offer tells the dialer where, so any free port will do
		family, addr = setup.AnyFamily, netip.AddrPortFrom(netip.IPv6Unspecified(), 0)
		if t == SHM {
			addr = netip.AddrPortFrom(hostaddr.OwnLoopback(), 0)
		}
	}
	return setup.Keep(ctx, addr, family, cfg, &acceptor{l, t})
}
