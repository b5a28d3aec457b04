// Package swap stands in for package net's listeners and dialers in net/http and its tests.
package swap

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/stream"
)

// dials gets a line when a connection is made and when it is closed, which says what carries it.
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
	return noted(listenConfig().Listen(context.Background(), networkFor(network), address))
}

// The tests need loopback addresses, which no device has. So in the guest they use the network
// "sluice", where the listener offers the devices' own.
var inVM = os.Getenv("RDMA_ADDR") != ""

var noSHM = []conn.Transport{conn.RDMA, conn.TCP}

func networkFor(network string) string {
	if inVM && strings.HasPrefix(network, "tcp") {
		return "sluice"
	}
	return network
}

func listenConfig() *conn.ListenConfig {
	lc := new(conn.ListenConfig)
	if inVM {
		lc.Transports = noSHM
		backend.Inject(lc, backend.Set{Loopback: true})
	}
	return lc
}

func FileListener(f *os.File) (net.Listener, error) {
	l, err := net.FileListener(f)
	if err != nil {
		return nil, err
	}
	return noted(listenConfig().Adopt(context.Background(), networkFor("tcp"), l))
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
	dialer := conn.Dialer(*d)
	if inVM {
		dialer.Transports = noSHM
	}
	dialled, err := dialer.DialContext(ctx, networkFor(network), address)
	if err != nil {
		return nil, err
	}
	// Most of these connections are too short to join unless they are asked.
	c := dialled.(*conn.Conn)
	if t := c.Transport(); t == conn.TCP {
		fmt.Fprintln(dials, "dialled tcp:", c.Fallbacks())
	} else {
		fmt.Fprintln(dials, "dialled", t)
	}
	return audited{c}, nil
}

// An audited connection asks the kernel how much TCP has carried.
type audited struct{ *conn.Conn }

func (c audited) Close() error {
	const tooFewToTell = 200 // beside the records that TCP always has
	stats := c.Stats()
	raw, _ := stream.Of(c.Conn).Socket().TCP.SyscallConn()
	_ = raw.Control(func(fd uintptr) {
		info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
		if all := stats.BytesRead + stats.BytesWritten; err != nil || all < tooFewToTell {
			return
		} else if info.Bytes_sent+info.Bytes_received < all/2+tooFewToTell/2 {
			fmt.Fprintln(dials, "closed, with most bytes by the path")
		} else {
			fmt.Fprintln(dials, "closed, with most bytes by TCP")
		}
	})
	return c.Conn.Close()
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
