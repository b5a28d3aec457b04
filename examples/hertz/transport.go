package main

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"syscall"
	"time"

	"github.com/cloudwego/hertz/pkg/common/config"
	hertzerrors "github.com/cloudwego/hertz/pkg/common/errors"
	"github.com/cloudwego/hertz/pkg/network"
	"github.com/cloudwego/netpoll"
	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/netpollconn"
)

// This file holds all that Hertz needs to know of Sluice.

// A transport is the server's side. It is for server.WithTransport.
type transport struct {
	options *config.Options
	loop    netpoll.EventLoop
	onData  atomic.Pointer[network.OnData]
}

func newTransport(options *config.Options) network.Transporter {
	t := &transport{options: options}
	t.loop = netpollconn.NewEventLoop(t.onRequest, &netpollconn.Config{
		OnPrepare: t.onPrepare, OnConnect: t.onConnect, OnDisconnect: t.onDisconnect,
		ReadTimeout: options.ReadTimeout, WriteTimeout: options.WriteTimeout, IdleTimeout: options.KeepAliveTimeout,
	})
	return t
}

func (t *transport) ListenAndServe(onData network.OnData) (err error) {
	t.onData.Store(&onData)
	l := t.options.Listener
	if l == nil {
		l, err = conn.Listen(t.options.Network, t.options.Addr)
	}
	if err != nil {
		return err
	}
	return t.loop.Serve(l)
}

func (t *transport) Shutdown(ctx context.Context) error { return t.loop.Shutdown(ctx) }

// Close is Shutdown without the wait.
func (t *transport) Close() error {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	_ = t.loop.Shutdown(ctx) // it can only say that ctx has ended
	return nil
}

type cancelKey struct{}

func (t *transport) onPrepare(c netpoll.Connection) context.Context {
	ctx := context.Background()
	if t.options.OnAccept != nil {
		ctx = t.options.OnAccept(adapt(c))
	}
	if !t.options.SenseClientDisconnection {
		return ctx
	}
	ctx, cancel := context.WithCancel(ctx)
	_ = c.AddCloseCallback(func(netpoll.Connection) error { cancel(); return nil })
	return context.WithValue(ctx, cancelKey{}, cancel)
}

func (t *transport) onConnect(ctx context.Context, c netpoll.Connection) context.Context {
	if t.options.OnConnect == nil {
		return ctx
	}
	return t.options.OnConnect(ctx, adapt(c))
}

func (t *transport) onDisconnect(ctx context.Context, _ netpoll.Connection) {
	if cancel, ok := ctx.Value(cancelKey{}).(context.CancelFunc); ok {
		cancel()
	}
}

func (t *transport) onRequest(ctx context.Context, c netpoll.Connection) error {
	defer c.Reader().Release() //nolint:errcheck // Hertz closes without it, also in the middle of a request
	return (*t.onData.Load())(ctx, adapt(c))
}

// A dialer is the client's side. It is for client.WithDialer.
type dialer struct {
	// network replaces the "tcp" that Hertz always asks for.
	network string
}

var errTLS = errors.New("this dialer has no TLS, like Hertz's own on netpoll; use an http:// address")

func (d dialer) DialConnection(_, address string, timeout time.Duration, config *tls.Config) (network.Conn, error) {
	if config != nil {
		return nil, errTLS
	}
	c, err := netpollconn.NewDialer(nil).DialConnection(d.network, address, timeout)
	if err != nil {
		return nil, err
	}
	return adapt(c), nil
}

func (d dialer) DialTimeout(network, address string, timeout time.Duration, config *tls.Config) (net.Conn, error) {
	return d.DialConnection(network, address, timeout, config)
}

func (dialer) AddTLS(network.Conn, *tls.Config) (network.Conn, error) { return nil, errTLS }

// A connection is a network.Conn, which has the reader's and the writer's methods as its own.
type connection struct {
	netpoll.Connection
	in
	out
}

// With netpoll's whole Writer, io.WriteString would find a method that only buffers.
type (
	in  = network.Reader
	out = network.Writer
)

func adapt(c netpoll.Connection) *connection { return &connection{c, c.Reader(), c.Writer()} }

// bareEOF is for Hertz, which compares errors with io.EOF.
func bareEOF[T any](v T, err error) (T, error) {
	if errors.Is(err, netpoll.ErrEOF) {
		err = io.EOF
	}
	return v, err
}

func (c *connection) Peek(n int) ([]byte, error)       { return bareEOF(c.in.Peek(n)) }
func (c *connection) ReadBinary(n int) ([]byte, error) { return bareEOF(c.in.ReadBinary(n)) }
func (c *connection) ReadByte() (byte, error)          { return bareEOF(c.in.ReadByte()) }

// ToHertzError lets the client tell a stale pooled connection, and a timeout.
func (c *connection) ToHertzError(err error) error {
	switch {
	case errors.Is(err, netpoll.ErrConnClosed):
		return hertzerrors.ErrConnectionClosed
	case errors.Is(err, netpoll.ErrReadTimeout):
		return hertzerrors.ErrTimeout
	}
	return err
}

// HandleSpecificError keeps clients that have gone out of the server's log.
func (c *connection) HandleSpecificError(err error, _ string) (ignore bool) {
	return errors.Is(err, netpoll.ErrConnClosed) || errors.Is(err, syscall.ECONNRESET)
}

// transportOf tells a handler what carried its request.
func transportOf(c network.Conn) conn.Transport {
	inner := c.(*connection).Connection.(interface{ Unwrap() net.Conn }).Unwrap()
	if own, ok := inner.(*conn.Conn); ok {
		return own.Transport()
	}
	return conn.TCP // SLUICE_TRANSPORTS is off
}
