package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"time"

	"github.com/sluice-rdma/sluice/conn"
)

const dialTimeout = 15 * time.Second

// An endpoint is an address from the command line.
type endpoint struct {
	address string
	only    conn.Transport // zero for the best one
}

func parseEndpoint(s string) (endpoint, error) {
	e := endpoint{address: s}
	if scheme, address, ok := strings.Cut(s, "://"); ok {
		e = endpoint{address, map[string]conn.Transport{"rdma": conn.RDMA, "shm": conn.SHM, "tcp": conn.TCP}[strings.ToLower(scheme)]}
		if e.only == 0 {
			return e, usagef("%q in %s is not rdma, shm or tcp", scheme, s)
		}
	}
	if _, port, err := net.SplitHostPort(e.address); err != nil || port == "" {
		return e, usagef("%q is not an address; give HOST:PORT", s)
	}
	return e, nil
}

// network returns the name that package conn wants, and adjusts cfg, because
// there "tcp" means the best transport.
func (e endpoint) network(cfg *conn.Config) string {
	if e.only == 0 {
		return "tcp"
	}
	if e.only == conn.TCP {
		cfg.Transports = []conn.Transport{conn.TCP}
	}
	return e.only.String()
}

func (e endpoint) dial(ctx context.Context, d conn.Dialer) (*conn.Conn, error) {
	d.Timeout = dialTimeout
	network := e.network(&d.Config)
	c, err := d.DialContext(ctx, network, e.address)
	if err != nil {
		return nil, err
	}
	return c.(*conn.Conn), nil
}

// listen also logs the address, the transports, and why there are no more.
func (e endpoint) listen(ctx context.Context, log io.Writer) (net.Listener, error) {
	var lc conn.ListenConfig
	network := e.network(&lc.Config)
	l, err := lc.Listen(ctx, network, e.address)
	if err != nil {
		return nil, err
	}
	stats := l.(*conn.Listener).Stats()
	fmt.Fprintf(log, "listening on %s %v\n", l.Addr(), stats.Transports)
	if e.only == 0 {
		for _, f := range stats.Fallbacks {
			fmt.Fprintf(log, "  %v\n", f)
		}
	}
	return l, nil
}

// serve runs handle for up to limit connections at a time; others wait in the
// backlog. When ctx ends, it closes l and waits for the handlers.
func serve(ctx context.Context, l net.Listener, limit int, log io.Writer, handle func(*conn.Conn) error) error {
	var handlers sync.WaitGroup
	defer handlers.Wait()
	defer l.Close()
	defer context.AfterFunc(ctx, func() { _ = l.Close() })()
	slots := make(chan struct{}, limit)
	for {
		slots <- struct{}{}
		c, err := l.Accept()
		switch {
		case err == nil:
			handlers.Go(func() {
				defer func() { <-slots }()
				if err := handle(c.(*conn.Conn)); err != nil {
					fmt.Fprintf(log, "%s: %v\n", c.RemoteAddr(), err)
				}
			})
		case ctx.Err() != nil:
			return nil
		case errors.Is(err, net.ErrClosed):
			return err
		default: // out of descriptors, most likely, until a connection ends
			<-slots
			fmt.Fprintln(log, err)
			time.Sleep(time.Second)
		}
	}
}

func reset(c *conn.Conn) {
	_ = c.SetLinger(0)
	_ = c.Close()
}

// within gives up on f after d, even if f is stuck in a driver.
func within[T any](ctx context.Context, d time.Duration, f func(context.Context) (T, error)) (T, error) {
	ctx, cancel := context.WithTimeout(ctx, d)
	defer cancel()
	type outcome struct {
		value T
		err   error
	}
	done := make(chan outcome, 1)
	go func() {
		value, err := f(ctx)
		done <- outcome{value, err}
	}()
	select {
	case o := <-done:
		return o.value, o.err
	case <-ctx.Done():
		var none T
		return none, fmt.Errorf("no answer in time (%w); if a driver is hung, the kernel log says so", ctx.Err())
	}
}
