// Package swap stands in for package net's listeners and dialers in net/http and its tests.
package swap

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"

	"github.com/sluice-rdma/sluice/conn"
)

// dials gets a line for each connection that is made, which says what carries it.
var dials *os.File

// ports holds those that this process has listened on.
var ports sync.Map

func init() {
	// Names come from the hosts file or from the tests, and never from a server.
	net.DefaultResolver.PreferGo = true
	net.DefaultResolver.Dial = func(context.Context, string, string) (net.Conn, error) {
		return nil, errors.New("swap: these tests may not use DNS")
	}
	// It stays nil in the tests' children that have an environment of their own.
	dials, _ = os.OpenFile(os.Getenv("NETHTTP_DIALS"), os.O_WRONLY|os.O_APPEND, 0)
}

// TCPConn is what the tests use of a *net.TCPConn.
type TCPConn interface {
	net.Conn
	io.ReaderFrom
	CloseRead() error
	CloseWrite() error
}

// TCPListener is what the tests use of a *net.TCPListener.
type TCPListener interface{ File() (*os.File, error) }

func Listen(network, address string) (net.Listener, error) {
	return noted(conn.Listen(network, address))
}

func FileListener(f *os.File) (net.Listener, error) {
	l, err := net.FileListener(f)
	if err != nil {
		return nil, err
	}
	return noted(new(conn.ListenConfig).Adopt(context.Background(), "tcp", l))
}

func noted(l net.Listener, err error) (net.Listener, error) {
	if err == nil {
		_, port, _ := net.SplitHostPort(l.Addr().String())
		ports.Store(port, true)
	}
	return l, err
}

type Dialer conn.Dialer

// DialContext reaches only the tests' own listeners.
func (d *Dialer) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	host, port, _ := net.SplitHostPort(address)
	_, own := ports.Load(port)
	if ip := net.ParseIP(host); !own || ip != nil && !ip.IsLoopback() {
		fmt.Fprintln(dials, "not dialled:", address)
		return nil, &net.OpError{Op: "dial", Net: network, Err: errors.New("swap: no test has listened on " + address)}
	}
	c, err := (*conn.Dialer)(d).DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	switch own := c.(*conn.Conn); {
	case own.Info().Tied:
		fmt.Fprintln(dials, "tied", own.Transport())
	case own.Transport() == conn.TCP:
		fmt.Fprintln(dials, "tcp:", own.Fallbacks())
	default:
		fmt.Fprintln(dials, "untied", own.Transport())
	}
	return c, nil
}

func (d *Dialer) Dial(network, address string) (net.Conn, error) {
	return d.DialContext(context.Background(), network, address)
}

func Dial(network, address string) (net.Conn, error) { return new(Dialer).Dial(network, address) }

func DialTCP(network string, _, remote *net.TCPAddr) (TCPConn, error) {
	c, err := Dial(network, remote.String())
	tcp, _ := c.(TCPConn)
	return tcp, err
}
