//go:build linux

package conn_test

import (
	"net"
	"slices"
	"strconv"
	"syscall"
	"testing"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

// loopback returns a stack with the default settings that must arrive at want.
func loopback(t *testing.T, network string, want conn.Transport) stack {
	return stack{network: network, host: "127.0.0.1", host6: "::1", transport: want, ctx: t.Context()}
}

func plainTCP(t *testing.T) stack {
	s := loopback(t, "tcp", conn.TCP)
	s.oracle = true
	return s
}

func TestTransportNames(t *testing.T) {
	for transport, want := range map[conn.Transport]string{conn.TCP: "tcp", conn.SHM: "shm", conn.RDMA: "rdma"} {
		if got := transport.String(); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestUnknownNetworks(t *testing.T) {
	l := plainTCP(t).listen(t)
	for _, network := range []string{"udp", "ip", "RDMA", "tcp5"} {
		_, listenErr := conn.Listen(network, "127.0.0.1:0")
		_, dialErr := conn.Dial(network, l.Addr().String())
		for op, err := range map[string]error{"listen": listenErr, "dial": dialErr} {
			wantOpError(t, err, op, net.UnknownNetworkError(network))
		}
	}
}

func TestOneListenerServesEveryDialer(t *testing.T) {
	checkLeaksOnHost(t)
	l := loopback(t, "tcp", conn.SHM).listen(t)
	tcpOnly := loopback(t, "tcp", conn.TCP)
	tcpOnly.config.Transports = []conn.Transport{conn.TCP}
	for _, dialer := range []stack{loopback(t, "tcp", conn.SHM), loopback(t, "shm", conn.SHM), tcpOnly, plainTCP(t)} {
		client := dialer.dial(t, l.Addr().String())
		server := loopback(t, "tcp", dialer.transport).accept(t, l)
		wantMirrored(t, client, server, l.Addr().String())
	}
}

func TestDialFallsBackToAPlainServer(t *testing.T) {
	checkLeaksOnHost(t)
	l := plainTCP(t).listen(t)
	_, err := conn.Dial("shm", l.Addr().String())
	wantFatal(t, err, "dial", syscall.ECONNREFUSED)

	// The server sees one connection, and no byte but the application's.
	client, server := loopback(t, "tcp", conn.TCP).dial(t, l.Addr().String()), plainTCP(t).accept(t, l)
	noError(t, putLast(client, []byte("only this")))
	noError(t, getLast(server, []byte("only this")))
}

func TestNetworksOfOneFamily(t *testing.T) {
	checkLeaksOnHost(t)
	for _, c := range []struct{ network, other, address string }{{"tcp4", "tcp6", "127.0.0.1:0"}, {"tcp6", "tcp4", "[::1]:0"}} {
		s := loopback(t, c.network, conn.SHM)
		l := s.listenOn(t, c.address)
		wantMirrored(t, s.dial(t, l.Addr().String()), s.accept(t, l), l.Addr().String())
		_, err := conn.Dial(c.other, l.Addr().String())
		wantOpError(t, err, "dial")
		_, err = conn.Listen(c.other, c.address)
		wantOpError(t, err, "listen")
	}
}

// Each form must reach the same address as with package net, or fail as well.
func TestAddressFormsAgreeWithNet(t *testing.T) {
	if testenv.InVM() {
		t.Skip("it uses no RDMA device")
	}
	checkLeaksOnHost(t)
	hosts := []string{"", "0.0.0.0", "[::]", "127.0.0.1", "[::1]", "[::ffff:127.0.0.1]", "[::ffff:0.0.0.0]", "[::1%lo]", "[::1%1]", "localhost", "[localhost]"}
	outcome := func(addr func() net.Addr, err error) string {
		if err != nil {
			return "an error"
		}
		a := addr().(*net.TCPAddr)
		return a.IP.String() + " " + a.Zone
	}
	l := loopback(t, "tcp", conn.SHM).listenOn(t, ":0")
	for _, network := range []string{"tcp", "tcp4", "tcp6"} {
		ours, oracle := loopback(t, network, conn.SHM), plainTCP(t)
		oracle.network = network
		for _, host := range hosts {
			var results [2][]string
			for i, s := range []stack{ours, oracle} {
				own, err := s.tryListen(host + ":0")
				results[i] = append(results[i], outcome(func() net.Addr { defer own.Close(); return own.Addr() }, err))
				for _, from := range []net.Addr{nil, &net.TCPAddr{IP: net.IPv4(127, 0, 0, 2)}, &net.TCPAddr{IP: net.IPv6loopback}} {
					c, err := s.dialFrom(s.ctx, from, host+":"+strconv.Itoa(l.Addr().(*net.TCPAddr).Port))
					results[i] = append(results[i], outcome(func() net.Addr {
						s.adopt(t, c, nil)
						return s.accept(t, l).LocalAddr()
					}, err))
				}
			}
			if !slices.Equal(results[0], results[1]) {
				t.Errorf("%s %s gave %q, and with package net %q", network, host, results[0], results[1])
			}
		}
	}
}

func TestListenerNeedsItsPortOnEveryTransport(t *testing.T) {
	checkLeaksOnHost(t)
	for _, holder := range []stack{plainTCP(t), loopback(t, "shm", conn.SHM)} {
		l := holder.listen(t)
		_, err := conn.Listen("tcp", l.Addr().String())
		wantOpError(t, err, "listen", syscall.EADDRINUSE)

		// The failure has left nothing bound.
		noError(t, l.Close())
		l2, err := conn.Listen("tcp", l.Addr().String())
		noError(t, err)
		noError(t, l2.Close())
	}
}
