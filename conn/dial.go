package conn

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"time"

	"github.com/sluice-rdma/sluice/internal/cm"
)

// A Dialer holds the settings for making connections. The zero value works, and
// its methods are safe for concurrent use.
type Dialer struct {
	// LocalAddr is the [*net.TCPAddr] to dial from, if it is not nil. On RDMA it
	// chooses the device.
	LocalAddr net.Addr

	// Timeout bounds the whole dial, if it is not zero. Without one, a handshake
	// on RDMA or shared memory still ends after 15 seconds.
	Timeout time.Duration

	// FallbackDelay is how long a "tcp" dial waits for an answer on RDMA before it
	// tries TCP as well. The default is 300 ms. A host that was silent is then
	// dialled by TCP alone for a minute.
	FallbackDelay time.Duration

	Config
}

// Dial connects to address, which has the form that [net.Dial] takes for TCP.
// The connection is a [*Conn]. It does not wait for the server to call Accept.
func Dial(network, address string) (net.Conn, error) {
	return DialContext(context.Background(), network, address)
}

// DialContext is like [Dial], and gives up when ctx ends. Once it has returned,
// ctx has no effect on the connection.
func DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	return new(Dialer).DialContext(ctx, network, address)
}

// Dial is like the function [Dial], with the dialer's settings.
func (d *Dialer) Dial(network, address string) (net.Conn, error) {
	return d.DialContext(context.Background(), network, address)
}

// DialContext is like the function [DialContext], with the dialer's settings.
func (d *Dialer) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	if d.Timeout != 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, d.Timeout)
		defer cancel()
	}
	a := &attempt{network: network, address: address, localAddr: d.LocalAddr, fallbackDelay: d.FallbackDelay}
	c, err := a.run(ctx, &d.Config)
	if err == nil {
		a.report(ctx, c)
		return c, nil
	}
	if _, shaped := err.(*net.OpError); shaped { //nolint:errorlint // only the outermost counts
		return nil, err
	}
	if errors.Is(err, context.DeadlineExceeded) {
		err = dialTimeout{err}
	}
	return nil, &net.OpError{Op: "dial", Net: network, Source: d.LocalAddr, Addr: a.tried, Err: err}
}

// A dialTimeout matches what package net's does.
type dialTimeout struct{ error }

func (e dialTimeout) Error() string   { return "i/o timeout: " + e.error.Error() }
func (dialTimeout) Timeout() bool     { return true }
func (dialTimeout) Temporary() bool   { return true }
func (e dialTimeout) Unwrap() []error { return []error{e.error, os.ErrDeadlineExceeded} }

// An attempt is one dial.
type attempt struct {
	*settings
	network, address string
	localAddr        net.Addr
	local            netip.AddrPort
	// tried is the first address that was dialled, for the error.
	tried net.Addr

	fallbackDelay time.Duration
	fallbacks     []Fallback
	triedTCP      bool
}

func (a *attempt) report(ctx context.Context, c *Conn) {
	c.fallbacks = a.fallbacks
	for _, f := range c.fallbacks {
		record(func() { ledger.fallbacks[f.Reason]++ })
		a.log.InfoContext(ctx, "sluice: transport passed over", "remote", c.remote, "transport", f.Transport.String(), "reason", string(f.Reason), "detail", f.Detail)
	}
	a.log.DebugContext(ctx, "sluice: connected", "local", c.local, "remote", c.remote, "transport", c.transport.String())
}

func (a *attempt) run(ctx context.Context, cfg *Config) (_ *Conn, err error) {
	if a.settings, err = cfg.settings(ctx, a.network); err != nil {
		return nil, err
	}
	if a.localAddr != nil {
		local, ok := a.localAddr.(*net.TCPAddr)
		if !ok {
			return nil, &net.AddrError{Err: "LocalAddr is not a *net.TCPAddr", Addr: a.localAddr.String()}
		}
		a.local = addrPortOf(local)
	}
	if a.address == "" {
		return nil, &net.AddrError{Err: "missing address"}
	}
	if a.fallbackDelay < 0 {
		return nil, fmt.Errorf("invalid FallbackDelay %v: use a positive value, or zero for the default", a.fallbackDelay)
	}
	targets, err := a.targets(ctx)
	if err != nil {
		return nil, err
	}
	a.tried = net.TCPAddrFromAddrPort(targets[0])
	return a.choose(ctx, targets)
}

func (a *attempt) targets(ctx context.Context) (targets []netip.AddrPort, err error) {
	addrs, err := a.lookup(ctx, a.address)
	if err != nil {
		return nil, err
	}
	for _, addr := range addrs {
		addr = a.dialTarget(addr)
		if ip := a.local.Addr(); !ip.IsValid() || ip.IsUnspecified() || ip.Is4() == addr.Addr().Is4() {
			targets = append(targets, addr)
		}
	}
	if len(targets) == 0 {
		return nil, &net.AddrError{Err: "no address of LocalAddr's family found", Addr: a.address}
	}
	return targets, nil
}

// dialEach tries the targets in turn, and returns the first one's error.
func (a *attempt) dialEach(ctx context.Context, t Transport, targets []netip.AddrPort) (_ *Conn, first error) {
	for _, target := range targets {
		c, err := a.dialOne(ctx, t, target)
		if err == nil || ctx.Err() != nil {
			return c, err
		}
		if first == nil {
			first = err
		}
	}
	return nil, first
}

func (a *attempt) dialOne(ctx context.Context, t Transport, target netip.AddrPort) (*Conn, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	cfg, err := a.cmConfig(ctx, t)
	switch {
	case err != nil:
		return nil, err
	case t == RDMA && target.Addr().IsLoopback():
		return nil, errLoopback
	}
	link, err := cm.Dial(ctx, a.sourceFor(target), target, cfg)
	if err != nil {
		return nil, err
	}
	return newStreamConn(a.network, t, link, a.settings), nil
}

// sourceFor returns the local address, which is not valid if any will do.
func (a *attempt) sourceFor(target netip.AddrPort) netip.AddrPort {
	switch ip, port := a.local.Addr(), a.local.Port(); {
	case ip.IsValid() && !ip.IsUnspecified():
		return a.local
	case port == 0:
		return netip.AddrPort{}
	case target.Addr().Is4():
		return netip.AddrPortFrom(netip.IPv4Unspecified(), port)
	default:
		return netip.AddrPortFrom(netip.IPv6Unspecified(), port)
	}
}
