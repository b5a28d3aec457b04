package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"sync"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/backend"
)

const dialTimeout = 15 * time.Second

// An endpoint is an address from the command line.
type endpoint struct {
	address string
	only    conn.Transport // zero for the best one
	// scheme is the network of package conn that the address names, or empty for "tcp".
	scheme  string
	backend backend.Set
}

var schemes = map[string]endpoint{
	"sluice": {scheme: "sluice"}, "rdma": {scheme: "rdma", only: conn.RDMA}, "shm": {scheme: "shm", only: conn.SHM}, "tcp": {only: conn.TCP},
}

func parseEndpoint(s string) (endpoint, error) {
	s = strings.TrimSpace(s)
	e := endpoint{address: s}
	if scheme, address, ok := strings.Cut(s, "://"); ok {
		e, ok = schemes[strings.ToLower(strings.TrimSpace(scheme))]
		if !ok {
			return e, usagef("%q in %s is not sluice, rdma, shm or tcp", scheme, s)
		}
		e.address = address
	}
	_, port, err := net.SplitHostPort(e.address)
	if err != nil || port == "" {
		return e, usagef("%q is not an address; give HOST:PORT", s)
	}
	if _, err := net.LookupPort("tcp", port); err != nil {
		return e, usagef("%q in %s is not a port; give a number up to 65535", port, s)
	}
	return e, nil
}

// network returns the name that package conn wants, and adjusts cfg, because there
// "tcp" means the best transport. With the two, conn never returns package net's types.
func (e endpoint) network(cfg *conn.Config) string {
	backend.Inject(cfg, e.backend)
	if e.only != 0 {
		cfg.Transports = []conn.Transport{e.only}
	} else if turnedOff() {
		cfg.Transports = []conn.Transport{conn.TCP}
	}
	return cmp.Or(e.scheme, "tcp")
}

// shortfall says why e got no better transports than it did.
func (e endpoint) shortfall(fallbacks []conn.Fallback) (reasons []string) {
	switch {
	case e.only != 0:
		return nil
	case turnedOff():
		return []string{"SLUICE_TRANSPORTS is off; unset it to use RDMA and shared memory"}
	}
	for _, f := range fallbacks {
		reasons = append(reasons, f.String())
	}
	return reasons
}

// explain has a connection join its transport now, names that, and says why it is not a better one.
func explain(c *conn.Conn, e endpoint) string {
	return strings.Join(append([]string{c.Transport().String()}, e.shortfall(c.Fallbacks())...), "; ")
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
	for _, reason := range e.shortfall(stats.Fallbacks) {
		fmt.Fprintf(log, "  %s\n", reason)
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

// addrPort is for the address of a connection or a listener of package conn.
func addrPort(a net.Addr) netip.AddrPort {
	ap := a.(*net.TCPAddr).AddrPort()
	return netip.AddrPortFrom(ap.Addr().Unmap(), ap.Port())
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
