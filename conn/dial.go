package conn

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"runtime"
	"syscall"
	"time"

	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/poller"
	"github.com/sluice-rdma/sluice/internal/wire"
)

// A Dialer holds the settings for making connections. The zero value works, and
// its methods are safe for concurrent use.
type Dialer struct {
	// These are as in [net.Dialer]. On RDMA, LocalAddr also chooses the device. Timeout and
	// Deadline also bound the wait for a transport that the dial demands, which otherwise ends
	// after 15 seconds.
	LocalAddr       net.Addr
	Timeout         time.Duration
	Deadline        time.Time
	FallbackDelay   time.Duration
	Resolver        *net.Resolver
	Control         func(network, address string, c syscall.RawConn) error
	ControlContext  func(ctx context.Context, network, address string, c syscall.RawConn) error
	KeepAlive       time.Duration
	KeepAliveConfig net.KeepAliveConfig

	Config
}

// Dial connects to address, which has the form that [net.Dial] takes for TCP. As there, it waits
// for the server's kernel and not for its process, unless the network or the Transports demand a
// fast path. The connection is a [*Conn], except on Unix networks and with SLUICE_TRANSPORTS=off,
// where it is that of package net.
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
	tcpDialer := net.Dialer{
		LocalAddr: d.LocalAddr, Timeout: d.Timeout, Deadline: d.Deadline, FallbackDelay: d.FallbackDelay, Resolver: d.Resolver,
		Control: d.Control, ControlContext: d.ControlContext, KeepAlive: d.KeepAlive, KeepAliveConfig: d.KeepAliveConfig,
	}
	if d.passesThrough(network) {
		return tcpDialer.DialContext(ctx, network, address)
	}
	s, err := d.settings(network)
	if err != nil {
		return nil, &net.OpError{Op: "dial", Net: network, Source: d.LocalAddr, Err: err}
	}
	start := time.Now()
	c, err := s.connect(ctx, tcpDialer, address)
	if err != nil {
		if op, ok := errors.AsType[*net.OpError](err); ok {
			op.Net = network
		}
		return nil, err
	}
	if s.demands() {
		if err := c.demand(ctx, d.deadline(start)); err != nil {
			c.reset()
			return nil, &net.OpError{Op: "dial", Net: network, Source: d.LocalAddr, Addr: c.remote, Err: err}
		}
	}
	s.log.DebugContext(ctx, "sluice: connected", "local", c.local, "remote", c.remote)
	return c.public(), nil
}

// demandLimit bounds the wait for a transport that a dial or a listener demands.
const demandLimit = 15 * time.Second

func (d *Dialer) deadline(start time.Time) time.Time {
	deadline := earlier(time.Now().Add(demandLimit), d.Deadline)
	if d.Timeout != 0 {
		return earlier(start.Add(d.Timeout), deadline)
	}
	return deadline
}

// earlier returns t, or the deadline if there is one and that comes first.
func earlier(t, deadline time.Time) time.Time {
	if !deadline.IsZero() && deadline.Before(t) {
		return deadline
	}
	return t
}

// connect is all that a dial does as a rule: no fast path costs anything before it is needed.
func (s *settings) connect(ctx context.Context, d net.Dialer, address string) (*connection, error) {
	fast, hook := runtime.GOOS == "linux" && s.allowed != only(TCP), controlOf(&d)
	s.hook, s.bound, s.wary = hook.withValues(ctx), d.LocalAddr != nil, !backend.Trusts(ctx)
	var visit visit
	defer visit.end()
	if fast {
		d.SetMultipathTCP(false) // which has no urgent data
	}
	if fast && s.allowed.has(SHM) {
		d.ControlContext = hook.then(visit.begin)
	}
	if d.Timeout > 0 { // which is for all tries together
		d.Deadline = earlier(time.Now().Add(d.Timeout), d.Deadline)
	}
	tcp, err := withRoom(func() (net.Conn, error) { return d.DialContext(ctx, s.tcpNetwork, address) })
	if err != nil {
		return nil, err
	}
	c := newConnection(tcp.(*net.TCPConn), s, nil)
	makeRoom(c.stream.Socket().FD())
	if fast && s.greets {
		_ = c.stream.Greet(wire.Greeting{Messages: s.backend.Messages, Secret: wire.NewSecret()}) // the program's first call finds a failure
	}
	if fast && !s.demands() {
		c.scheduleLook()
	}
	visit.arrive(c)
	return c, nil
}

// A control is a net.Dialer's hook for a new socket. It may be nil.
type control func(ctx context.Context, network, address string, raw syscall.RawConn) error

func controlOf(d *net.Dialer) control {
	if plain := d.Control; d.ControlContext == nil && plain != nil {
		return func(_ context.Context, network, address string, raw syscall.RawConn) error {
			return plain(network, address, raw)
		}
	}
	return d.ControlContext
}

// withValues is for a call on the side, which runs the hook too, when ctx is long over.
func (hook control) withValues(ctx context.Context) control {
	if hook == nil {
		return nil
	}
	values := context.WithoutCancel(ctx)
	return func(_ context.Context, network, address string, raw syscall.RawConn) error {
		return hook(values, network, address, raw)
	}
}

func (hook control) then(last func(address string, raw syscall.RawConn)) control {
	return func(ctx context.Context, network, address string, raw syscall.RawConn) error {
		defer last(address, raw)
		if hook == nil {
			return nil
		}
		return hook(ctx, network, address, raw)
	}
}

// demand joins a path, or says why not.
func (c *connection) demand(ctx context.Context, deadline time.Time) error {
	bounded, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	deadline, _ = bounded.Deadline()
	c.demandBy = poller.Now() + time.Until(deadline)
	err := c.awaitJoin(bounded, byDemand)
	switch {
	case err == nil:
		return nil
	case errors.Is(ctx.Err(), context.Canceled):
		return ctx.Err()
	case errors.Is(err, context.DeadlineExceeded), errors.Is(err, syscall.ETIMEDOUT):
		return dialTimeout{err}
	case c.network != "rdma" && c.network != "shm":
		return fmt.Errorf("%w (%s rules out TCP)", err, c.limitedBy)
	}
	return err
}

// A dialTimeout satisfies the same checks as the error of a net.Dial that timed out.
type dialTimeout struct{ error }

func (e dialTimeout) Error() string {
	return "i/o timeout: TCP connected, and the fast path did not: " + e.error.Error()
}
func (dialTimeout) Timeout() bool     { return true }
func (dialTimeout) Temporary() bool   { return true }
func (e dialTimeout) Unwrap() []error { return []error{e.error, os.ErrDeadlineExceeded} }
