package conn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"runtime"
	"syscall"
	"time"

	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/desk"
	"github.com/sluice-rdma/sluice/internal/hostaddr"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/socket"
	"github.com/sluice-rdma/sluice/internal/wire"
)

// ListenConfig holds the settings for listening. The zero value works.
type ListenConfig struct {
	// Backlog is how many connections the listener takes from the kernel ahead of Accept, to
	// answer dialers that want a fast path at once. Others wait in the kernel's backlog, as
	// with package net. The default is 1024. Unless it demands a fast path, it takes no more than
	// an eighth of the process's descriptors.
	Backlog int

	// These are as in [net.ListenConfig]. Every connection comes through that socket.
	Control         func(network, address string, c syscall.RawConn) error
	KeepAlive       time.Duration
	KeepAliveConfig net.KeepAliveConfig

	Config
}

// Listen listens on address, which has the form that [net.Listen] takes for TCP. It serves plain
// TCP clients too, unless the network or the Transports demand a fast path. If it lacks or
// loses RDMA, it binds that as soon as it can.
//
// For RDMA it holds the same address and port on the network "tcp", and any free port on all of
// the host's addresses on the network "sluice". A listener on a loopback address never uses RDMA.
//
// The result is a [*Listener], except on the networks "unix" and "unixpacket" and with
// SLUICE_TRANSPORTS=off, where it is that of package net.
func Listen(network, address string) (net.Listener, error) {
	return new(ListenConfig).Listen(context.Background(), network, address)
}

// Listen is like the function [Listen], with lc's settings. ctx bounds only the
// call, and has no effect on the listener.
func (lc *ListenConfig) Listen(ctx context.Context, network, address string) (net.Listener, error) {
	if lc.passesThrough(network) {
		return lc.tcpConfig().Listen(ctx, network, address)
	}
	// A port that TCP picks may be taken on RDMA.
	const tries = 8
	for try := 1; ; try++ {
		l, err := lc.newListener(network)
		if err != nil {
			return nil, &net.OpError{Op: "listen", Net: network, Err: err}
		}
		tcp, err := lc.tcpConfig().Listen(ctx, l.tcpNetwork, address)
		if op, ok := errors.AsType[*net.OpError](err); ok {
			op.Net = network
		}
		if err != nil {
			return nil, err
		}
		l.useTCP(tcp.(*net.TCPListener), address)
		err = l.bind(ctx)
		_, port, _ := net.SplitHostPort(address)
		if (port == "" || port == "0") && try < tries && errors.Is(l.beside.err(), syscall.EADDRINUSE) {
			_ = l.close()
			continue
		}
		if err != nil {
			_ = l.close()
			return nil, l.opError("listen", err)
		}
		return l.start(ctx), nil
	}
}

// Adopt is like Listen for a TCP listener that exists, such as one from socket activation or
// from the process that this one replaces. The result serves TCP and shared memory at once, and
// RDMA when no other process holds its port there.
//
// If Adopt succeeds, use and close only its result. The socket keeps its own options, so
// Control is not called. On "tcp" with SLUICE_TRANSPORTS=off, the result is tcp itself.
func (lc *ListenConfig) Adopt(ctx context.Context, network string, tcp net.Listener) (net.Listener, error) {
	if lc.passesThrough(network) {
		return tcp, nil
	}
	socketListener, isTCP := tcp.(*net.TCPListener)
	l, err := lc.newListener(network)
	if err == nil && (!isTCP || socketListener == nil) {
		err = fmt.Errorf("a %T cannot be adopted; pass the *net.TCPListener that net.Listen or net.FileListener returns", tcp)
	}
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: network, Err: err}
	}
	l.useTCP(socketListener, "")
	l.shared = true
	if err := l.bind(ctx); err != nil {
		l.unbind()
		return nil, l.opError("listen", err)
	}
	return l.start(ctx), nil
}

func (lc *ListenConfig) tcpConfig() *net.ListenConfig {
	return &net.ListenConfig{Control: lc.Control, KeepAlive: lc.KeepAlive, KeepAliveConfig: lc.KeepAliveConfig}
}

func (lc *ListenConfig) newListener(network string) (*listener, error) {
	backlog := cmp.Or(lc.Backlog, 1024)
	s, err := lc.settings(network)
	if err := cmp.Or(err, backend.InRange("Backlog", backlog, 1, 1<<20)); err != nil {
		return nil, err
	}
	l := &listener{settings: s, backlog: backlog, conns: map[ends]*connection{}, names: map[wire.ID]*connection{}, expected: map[netip.AddrPort]*connection{}}
	l.changed.L = &l.mu
	l.binding, l.stopBinding = context.WithCancel(context.Background())
	return l, nil
}

func (l *listener) useTCP(tcp *net.TCPListener, address string) {
	l.tcp, l.addr, l.family = tcp, tcp.Addr(), setup.AnyFamily
	l.reusesPort = socket.SharesPort(tcp)
	l.shared = l.reusesPort
	addr := addrPortOf(l.addr)
	if socket.V6Only(tcp) {
		l.family = setup.IPv6
	} else if addr.Addr().Is4() {
		l.family = setup.IPv4
	}
	// The kernel does not always give a link-local listener's zone back.
	if asked, err := netip.ParseAddrPort(address); err == nil && addr.Addr().Zone() == "" {
		addr = netip.AddrPortFrom(hostaddr.Canonical(addr.Addr().WithZone(asked.Addr().Zone())), addr.Port())
	}
	l.beside.addr = addr
	// Any free port will do where the offer says which.
	l.anywhere.addr = netip.AddrPortFrom(addr.Addr(), 0)
	if l.greets {
		l.anywhere.addr = netip.AddrPortFrom(netip.IPv6Unspecified(), 0)
	}
}

// A binding is one of a listener's addresses on RDMA.
type binding struct {
	addr netip.AddrPort
	// keeper is nil if the listener does not use the binding, and why then says so.
	keeper *setup.Keeper
	why    error
}

func (b *binding) err() error {
	if b.keeper != nil {
		return b.keeper.Err()
	}
	return b.why
}

// bind takes the fast transports. It fails only if ctx ends, or the listener demands one and has none.
func (l *listener) bind(ctx context.Context) error {
	l.deskErr, l.beside.why = l.disabled(SHM), l.disabled(RDMA)
	if l.allowed.has(SHM) {
		l.mu.Lock()
		l.desk, l.deskErr = desk.Open(wire.Listener, addrPortOf(l.addr).Port(), l.serveDesk)
		l.mu.Unlock()
	}
	if l.allowed.has(RDMA) && !l.rdmaReaches(l.beside.addr.Addr()) {
		l.beside.why = setup.ErrLoopback
	} else if l.allowed.has(RDMA) {
		// Dialers that do not greet come beside the TCP port. On iWARP nobody can.
		l.keep(ctx, &l.beside)
		if l.greets || l.demands() {
			l.keep(ctx, &l.anywhere)
		}
	}
	switch shm, rdma := l.lacks(SHM), l.lacks(RDMA); {
	case ctx.Err() != nil:
		return ctx.Err()
	case !l.demands() || shm == nil || rdma == nil:
		return nil
	case l.allowed.has(RDMA):
		return rdma
	default:
		return shm
	}
}

func (l *listener) keep(ctx context.Context, b *binding) {
	cfg, family := l.setupConfig(), l.family
	cfg.NoIWARP = b == &l.beside
	if b == &l.anywhere || !l.greets && !l.demands() {
		cfg.Changed = l.logChange
	}
	if b == &l.anywhere && l.greets {
		family = setup.AnyFamily
	}
	keeper, err := setup.Keep(ctx, b.addr, family, cfg, (*acceptor)(l))
	if keeper != nil && errors.Is(err, errors.ErrUnsupported) && runtime.GOOS != "linux" { // where it will never come
		keeper.Close()
		keeper = nil
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	b.keeper, b.why = keeper, err
}

// lacks says why the listener is not on t now, or returns nil.
func (l *listener) lacks(t Transport) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case Suspended(t):
		return errSuspended
	case t == SHM:
		return l.deskErr
	case l.anywhere.keeper != nil:
		return l.anywhere.err()
	}
	return l.beside.err()
}

// unbind leaves the desk to the connections that are still open. RDMA's port is for the next process.
func (l *listener) unbind() {
	l.stopBinding()
	l.rebinding.Lock()
	defer l.rebinding.Unlock()
	l.mu.Lock()
	l.closed = true
	l.closeDeskIfUnused()
	keepers := [...]*setup.Keeper{l.beside.keeper, l.anywhere.keeper}
	l.mu.Unlock()
	for _, keeper := range keepers {
		if keeper != nil {
			keeper.Close()
		}
	}
}

// closeDeskIfUnused needs mu.
func (l *listener) closeDeskIfUnused() {
	if l.closed && len(l.conns) == 0 && l.desk != nil {
		go l.desk.Close() // which waits for its goroutine
		l.desk = nil
	}
}

var errStandby error = reasoned{Disabled, errors.New("File was called before Accept, so the listener leaves it to other processes until its first Accept")}

// standBy is for a listener that gives its socket away before any Accept. It may be a supervisor's,
// which only holds the port for its workers. So it leaves them the port on RDMA too.
func (l *listener) standBy() {
	l.rebinding.Lock()
	defer l.rebinding.Unlock()
	l.mu.Lock()
	keeper := l.beside.keeper
	if l.accepts || keeper == nil {
		l.mu.Unlock()
		return
	}
	l.beside.keeper, l.beside.why, l.standing = nil, errStandby, true
	l.mu.Unlock()
	keeper.Close()
}

// rebind ends a standby. Accept goes on meanwhile, since a bind may wait for a driver.
func (l *listener) rebind() {
	l.rebinding.Lock()
	defer l.rebinding.Unlock()
	if l.binding.Err() == nil {
		l.keep(l.binding, &l.beside)
	}
}

func (l *listener) logMissing(ctx context.Context, level slog.Level, addr net.Addr, f Fallback) {
	l.log.Log(ctx, level, "sluice: not listening on a transport", "local", addr, "transport", f.Transport.String(), "reason", string(f.Reason), "detail", f.Detail)
}

func (l *listener) logChange(addr netip.AddrPort, err error) {
	local := net.TCPAddrFromAddrPort(addr)
	if err != nil {
		l.logMissing(context.Background(), slog.LevelWarn, local, fallbackFor(RDMA, err))
		return
	}
	l.log.Info("sluice: now listening on a transport", "local", local, "transport", RDMA.String())
}
