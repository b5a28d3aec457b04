//go:build linux

package conn_test

import (
	"net"
	"slices"
	"strconv"
	"syscall"
	"testing"

	"github.com/sluice-rdma/sluice/conn"
)

func TestTransportNames(t *testing.T) {
	for transport, want := range map[conn.Transport]string{conn.TCP: "tcp", conn.SHM: "shm", conn.RDMA: "rdma"} {
		if got := transport.String(); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestUnknownNetworks(t *testing.T) {
	l := plainTCP().listen(t)
	for _, network := range []string{"udp", "ip", "RDMA", "tcp5"} {
		_, listenErr := conn.Listen(network, "127.0.0.1:0")
		_, dialErr := conn.Dial(network, l.Addr().String())
		for op, err := range map[string]error{"listen": listenErr, "dial": dialErr} {
			wantOpError(t, err, op, net.UnknownNetworkError(network))
		}
	}
}

func TestEveryDialerReachesEveryListener(t *testing.T) {
	for _, fast := range demandingStacks() {
		t.Run(fast.name, func(t *testing.T) {
			if onIWARP() {
				t.Skip(`the network "tcp" does not use iWARP`)
			}
			alone(t)
			tcp, sluice, plain := fast.on("tcp"), fast.on("sluice"), plainTCP()
			for _, c := range []struct {
				listener stack
				dialers  []stack
			}{
				{tcp, []stack{fast, tcp, tcpOnly(), plain}},
				{sluice, []stack{fast, tcp, sluice, tcpOnly(), plain}},
				{fast, []stack{fast, tcp}},
			} {
				l := c.listener.listen(t)
				for _, dialer := range c.dialers {
					client := dialer.dial(t, l.Addr().String())
					wantMirrored(t, client, c.listener.expecting(dialer.transport).accept(t, l), l.Addr().String())
				}
			}
		})
	}
}

// The dialer is quiet and never asks, so the listener has to get it to join.
func TestListenerThatDemandsATransportGetsItFromAQuietDialer(t *testing.T) {
	onStacks(t, choosingStacks(lazily), func(t *testing.T, dialer stack) {
		listener := dialer.joining(asked)
		listener.config.Transports = []conn.Transport{dialer.transport}
		client, server := connect(t, dialer, listener)
		wantOnlyTheseBytes(t, client, server)
	})
}

func TestAcceptingEndsQuestionHasALocalDialerJoin(t *testing.T) {
	aloneOnHost(t)
	for _, network := range []string{"tcp", "sluice"} {
		s := shmStack().on(network)
		client, server := connect(t, s.joining(lazily), s)
		noError(t, onPath(conn.SHM, client, server))
		wantFastPathInUse(t, client, server)
	}
}

func TestDialThatDemandsATransportIsRefusedByAPlainServer(t *testing.T) {
	onStacks(t, demandingStacks(), func(t *testing.T, s stack) {
		address := plainTCP().listenOn(t, s.anyPort()).Addr().String()
		if onIWARP() { // where the question goes in band, and such a server only stays silent
			d := s.dialer()
			d.Timeout = 25 * moment
			wantTimeout(t, errorOf(d.Dial(s.network, address)), "dial")
			return
		}
		wantFatal(t, errorOf(s.tryDial(address)), "dial", syscall.ECONNREFUSED)
	})
}

func TestNetworksOfOneFamily(t *testing.T) {
	aloneOnHost(t)
	for _, c := range []struct{ network, other, address string }{{"tcp4", "tcp6", "127.0.0.1:0"}, {"tcp6", "tcp4", "[::1]:0"}} {
		s := loopback(c.network, conn.SHM)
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
	aloneOnHost(t)
	hosts := []string{"", "0.0.0.0", "[::]", "127.0.0.1", "[::1]", "[::ffff:127.0.0.1]", "[::ffff:0.0.0.0]", "[::1%lo]", "[::1%1]", "localhost", "[localhost]"}
	outcome := func(addr func() net.Addr, err error) string {
		if err != nil {
			return "an error"
		}
		a := addr().(*net.TCPAddr)
		return a.IP.String() + " " + a.Zone
	}
	l := loopback("tcp", conn.SHM).listenOn(t, ":0")
	for _, network := range []string{"tcp", "tcp4", "tcp6"} {
		ours, oracle := loopback(network, conn.SHM), plainTCP()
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

func TestFailedListenLeavesNothingBound(t *testing.T) {
	aloneOnHost(t)
	for _, holder := range []stack{plainTCP(), loopback("shm", conn.SHM)} {
		l := holder.listen(t)
		_, err := conn.Listen("tcp", l.Addr().String())
		wantOpError(t, err, "listen", syscall.EADDRINUSE)

		noError(t, l.Close())
		l2, err := conn.Listen("tcp", l.Addr().String())
		noError(t, err)
		noError(t, l2.Close())
	}
}
