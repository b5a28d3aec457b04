package conn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/sluice-rdma/sluice/internal/hostaddr"
	"github.com/sluice-rdma/sluice/internal/setup"
)

// A Dialer holds the settings for making connections. The zero value works, and
// its methods are safe for concurrent use.
type Dialer struct {
	// LocalAddr is the [*net.TCPAddr] to dial from, if it is not nil. On RDMA it
	// chooses the device.
	LocalAddr net.Addr

	// Timeout bounds the whole dial, if it is not zero, and a name's addresses share
	// it as in package net. Without one, a handshake on RDMA or shared memory still
	// ends after 15 seconds with no answer.
	Timeout time.Duration

	// FallbackDelay is how long a dial waits for the answer to its request on RDMA before it
	// tries TCP as well, or on the network "sluice" the listener's next address. The default is
	// 300 ms. This host's own set-up does not count. A host that stays silent is dialled by TCP
	// alone for up to a minute.
	FallbackDelay time.Duration

	// Resolver is as in [net.Dialer].
	Resolver *net.Resolver

	// These are as in [net.Dialer], for the TCP socket. With either set, a "tcp" dial uses a
	// fast path only if it is tied to that socket. The networks "rdma" and "shm" have no
	// socket and call neither, and nor does "tcp" if Transports leaves TCP out.
	Control        func(network, address string, c syscall.RawConn) error
	ControlContext func(ctx context.Context, network, address string, c syscall.RawConn) error

	// These are as in [net.Dialer]. On a fast path they stand for
	// [Conn.SetKeepAliveConfig], unless LivenessTimeout is set.
	KeepAlive       time.Duration
	KeepAliveConfig net.KeepAliveConfig

	Config
}

// Dial connects to address, which has the form that [net.Dial] takes for TCP.
// It does not wait for the server to call Accept. The connection is a [*Conn], except
// on Unix networks and with SLUICE_TRANSPORTS=off, where it is that of package net.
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
	return d.dial(ctx, &processEnv, network, address)
}

func (d *Dialer) dial(ctx context.Context, env *dialEnv, network, address string) (net.Conn, error) {
	tcpDialer := net.Dialer{
		LocalAddr: d.LocalAddr, Resolver: d.Resolver, Control: d.Control, ControlContext: d.ControlContext,
		KeepAlive: d.KeepAlive, KeepAliveConfig: d.KeepAliveConfig,
	}
	if d.Timeout != 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, d.Timeout)
		defer cancel()
	}
	if d.passesThrough(network) {
		return tcpDialer.DialContext(ctx, network, address)
	}
	a := &attempt{env: env, network: network, address: address, tcpDialer: tcpDialer, fallbackDelay: cmp.Or(d.FallbackDelay, defaultFallbackDelay)}
	c, err := a.run(ctx, &d.Config)
	if err != nil {
		return nil, a.opError(nil, err)
	}
	a.report(ctx, c)
	return c, nil
}

func (a *attempt) opError(addr net.Addr, err error) error {
	if _, shaped := err.(*net.OpError); shaped { //nolint:errorlint // only the outermost counts
		return err
	}
	if errors.Is(err, context.DeadlineExceeded) {
		err = dialTimeout{err}
	}
	return &net.OpError{Op: "dial", Net: a.network, Source: a.tcpDialer.LocalAddr, Addr: addr, Err: err}
}

// A dialTimeout satisfies the same checks as the error of a net.Dial that timed out.
type dialTimeout struct{ error }

func (e dialTimeout) Error() string   { return "i/o timeout: " + e.error.Error() }
func (dialTimeout) Timeout() bool     { return true }
func (dialTimeout) Temporary() bool   { return true }
func (e dialTimeout) Unwrap() []error { return []error{e.error, os.ErrDeadlineExceeded} }

// An attempt is one dial.
type attempt struct {
	*settings
	env              *dialEnv
	network, address string
	tcpDialer        net.Dialer
	local            netip.AddrPort
	fallbackDelay    time.Duration
}

func (a *attempt) report(ctx context.Context, c *Conn) {
	for _, f := range c.fallbacks {
		record(func() { ledger.fallbacks[f.Reason]++ })
		a.log.InfoContext(ctx, "sluice: transport passed over", "remote", c.remote, "transport", f.Transport.String(), "reason", string(f.Reason), "detail", f.Detail)
	}
	a.log.DebugContext(ctx, "sluice: connected", "local", c.local, "remote", c.remote, "transport", c.transport.String())
}

func (a *attempt) run(ctx context.Context, cfg *Config) (_ *Conn, err error) {
	a.settings, err = cfg.settings(a.network, a.tcpDialer.KeepAlive, a.tcpDialer.KeepAliveConfig)
	if err != nil {
		return nil, err
	}
	if a.tcpDialer.LocalAddr != nil {
		local, ok := a.tcpDialer.LocalAddr.(*net.TCPAddr)
		if !ok {
			return nil, &net.AddrError{Err: "LocalAddr is not a *net.TCPAddr", Addr: a.tcpDialer.LocalAddr.String()}
		}
		a.local = addrPortOf(local)
	}
	if a.fallbackDelay < 0 {
		return nil, fmt.Errorf("invalid FallbackDelay %v: use a positive value, or zero for the default", a.fallbackDelay)
	}
	targets, err := a.family.DialAddrs(ctx, a.tcpDialer.Resolver, a.address, a.local.Addr())
	if err != nil {
		return nil, err
	}
	targets, headStart := a.preferListed(targets)
	return setup.DialEach(ctx, targets, headStart, a.dialAddr, func(c *Conn) { _ = c.Close() })
}

// preferListed puts the addresses that RDMA was asked for before a name's others, with
// enough of a head start that TCP to another does not overtake them.
func (a *attempt) preferListed(targets []netip.AddrPort) ([]netip.AddrPort, time.Duration) {
	if len(targets) == 1 || !a.allowed.has(RDMA) || a.upgrades {
		return targets, setup.HeadStart
	}
	var listed, others []netip.AddrPort
	for _, target := range targets {
		if covers(a.rdmaNets, target.Addr()) {
			listed = append(listed, target)
		} else {
			others = append(others, target)
		}
	}
	if len(listed) == 0 || len(others) == 0 {
		return targets, setup.HeadStart
	}
	return slices.Concat(listed, others), a.env.localDelay
}

func (a *attempt) dialAddr(ctx context.Context, target netip.AddrPort) (*Conn, error) {
	choice := &choice{attempt: a, target: target}
	c, err := choice.choose(ctx)
	if err != nil {
		return nil, a.opError(net.TCPAddrFromAddrPort(target), err)
	}
	c.fallbacks = choice.fallbacks
	return c, nil
}

func addrPortOf(addr *net.TCPAddr) netip.AddrPort {
	ap := addr.AddrPort()
	return netip.AddrPortFrom(hostaddr.Canonical(ap.Addr()), ap.Port())
}
