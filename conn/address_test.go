//go:build unix

package conn_test

import (
	"net"
	"strconv"
	"syscall"
	"testing"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

func asTCPAddr(t *testing.T, addr net.Addr) *net.TCPAddr {
	t.Helper()
	a, ok := addr.(*net.TCPAddr)
	if !ok || a.Port == 0 {
		t.Fatalf("got the address %#v, want a *net.TCPAddr with a port", addr)
	}
	return a
}

func onPortOf(t *testing.T, host string, l net.Listener) string {
	t.Helper()
	return net.JoinHostPort(host, strconv.Itoa(asTCPAddr(t, l.Addr()).Port))
}

// wantMirrored checks that both ends name each other alike, with the server at address.
func wantMirrored(t *testing.T, client, server net.Conn, address string) {
	t.Helper()
	name := func(a net.Addr) string { return asTCPAddr(t, a).String() }
	if name(client.RemoteAddr()) != address || name(server.LocalAddr()) != address ||
		name(client.LocalAddr()) != name(server.RemoteAddr()) || asTCPAddr(t, client.LocalAddr()).IP.IsUnspecified() {
		t.Fatalf("dialling %s gave the client %v->%v and the server %v->%v",
			address, client.LocalAddr(), client.RemoteAddr(), server.LocalAddr(), server.RemoteAddr())
	}
	wantWorking(t, client, server)
}

func TestAddressesOfBothFamilies(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		for _, host := range []string{s.host, s.host6} {
			l := s.listenOn(t, net.JoinHostPort(host, "0"))
			address := onPortOf(t, host, l)
			if l.Addr().String() != address {
				t.Fatalf("the listener is on %v, want %s", l.Addr(), address)
			}
			wantMirrored(t, s.dial(t, address), s.accept(t, l), address)
		}
	})
}

// Servers key maps by RemoteAddr.
func TestEachDialerHasItsOwnAddress(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		l := s.listen(t)
		seen := map[string]bool{l.Addr().String(): true}
		for range scaled(32) {
			s.dial(t, l.Addr().String())
			remote := s.accept(t, l).RemoteAddr().String()
			if seen[remote] {
				t.Fatalf("%s is used twice", remote)
			}
			seen[remote] = true
		}
	})
}

func TestWildcardListenerServesBothFamilies(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		s.needsWildcard(t)
		l := s.listenOn(t, ":0")
		if ip := asTCPAddr(t, l.Addr()).IP; !ip.IsUnspecified() {
			t.Errorf("the listener is on %v, want the unspecified address", ip)
		}
		for _, host := range []string{s.host, s.host6} {
			address := onPortOf(t, host, l)
			wantMirrored(t, s.dial(t, address), s.accept(t, l), address)
		}
	})
}

func TestHostNames(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		if s.transport == conn.RDMA && testenv.InVM() {
			t.Skip("the only name is that of loopback, which has no RDMA")
		}
		l := s.listenOn(t, "localhost:0")
		if !asTCPAddr(t, l.Addr()).IP.IsLoopback() {
			t.Fatalf("localhost became %v", l.Addr())
		}
		wantMirrored(t, s.dial(t, onPortOf(t, "localhost", l)), s.accept(t, l), l.Addr().String())

		// An empty host means this one.
		l = s.listen(t)
		wantWorking(t, s.dial(t, onPortOf(t, "", l)), s.accept(t, l))
	})
}

func TestDialFromALocalAddress(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		l, spare := s.listen(t), s.listen(t)
		noError(t, spare.Close())
		for _, local := range []*net.TCPAddr{asTCPAddr(t, spare.Addr()), {IP: net.ParseIP(s.host)}} {
			c, err := s.dialFrom(s.ctx, local, l.Addr().String())
			client := s.adopt(t, c, err)
			wantMirrored(t, client, s.accept(t, l), l.Addr().String())
			if got := asTCPAddr(t, client.LocalAddr()); !got.IP.Equal(local.IP) || local.Port != 0 && got.Port != local.Port {
				t.Errorf("dialling from %v gave the address %v", local, got)
			}
		}
		_, err := s.dialFrom(s.ctx, &net.UDPAddr{IP: net.ParseIP(s.host)}, l.Addr().String())
		wantOpError(t, err, "dial")
	})
}

func TestAddressIsHeldUntilClose(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		l := s.listen(t)
		address := l.Addr().String()
		_, err := s.tryListen(address)
		wantOpError(t, err, "listen", syscall.EADDRINUSE)
		wantMirrored(t, s.dial(t, address), s.accept(t, l), address)

		// A server that restarts binds its port while old connections linger.
		noError(t, l.Close())
		l = s.listenOn(t, address)
		wantMirrored(t, s.dial(t, address), s.accept(t, l), address)
	})
}

func TestMalformedAddresses(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		for _, address := range []string{s.host, s.host + ":65536", s.host + ":-1", s.host6 + ":0", "[" + s.host6 + ":0"} {
			l, err := s.tryListen(address)
			wantOpError(t, err, "listen")
			c, err := s.tryDial(address)
			wantOpError(t, err, "dial")
			if l != nil || c != nil {
				t.Errorf("%q gave an error and a value that is not nil", address)
			}
		}
	})
}

func TestErrorsNameBothEnds(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		a, _ := s.pair(t)
		noError(t, a.SetDeadline(longAgo))
		for op, err := range map[string]error{"read": readError(a), "write": put(a, []byte{0})} {
			e := asOpError(t, err, op)
			if asTCPAddr(t, e.Source).String() != a.LocalAddr().String() || asTCPAddr(t, e.Addr).String() != a.RemoteAddr().String() {
				t.Errorf("%v does not name %v->%v", err, a.LocalAddr(), a.RemoteAddr())
			}
		}
	})
}
