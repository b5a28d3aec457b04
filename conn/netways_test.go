//go:build linux

package conn_test

import (
	"context"
	"errors"
	"net"
	"net/http/httptrace"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"syscall"
	"testing"
	"time"

	"go.uber.org/atomic"
	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/engine"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// onSocketStacks runs test on each kind of connection that has a TCP socket.
func onSocketStacks(t *testing.T, test func(*testing.T, stack)) {
	onHost(t)
	tied := loopback(t, "tcp", conn.SHM)
	tied.name = "tied"
	onStacks(t, append(append(tcpStacks()[1:], tied), upgradedStacks()...), test)
}

type traceCounts struct{ dnsStart, dnsDone, connectStart, connectDone atomic.Int32 }

func (c *traceCounts) in(ctx context.Context) context.Context {
	return httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
		DNSStart:     func(httptrace.DNSStartInfo) { c.dnsStart.Inc() },
		DNSDone:      func(httptrace.DNSDoneInfo) { c.dnsDone.Inc() },
		ConnectStart: func(_, _ string) { c.connectStart.Inc() },
		ConnectDone:  func(_, _ string, _ error) { c.connectDone.Inc() },
	})
}

func (c *traceCounts) all() [4]int32 {
	return [...]int32{c.dnsStart.Load(), c.dnsDone.Load(), c.connectStart.Load(), c.connectDone.Load()}
}

func TestHTTPTraceHooksFireAsWithNet(t *testing.T) {
	onSocketStacks(t, func(t *testing.T, s stack) {
		l, plain := s.listenOn(t, ":0"), plainTCP(t)
		for _, host := range []string{"localhost", "127.0.0.1"} {
			var got, want traceCounts
			s.ctx, plain.ctx = got.in(t.Context()), want.in(t.Context())
			s.dial(t, onPortOf(t, host, l))
			plain.dial(t, onPortOf(t, host, l))
			if got.all() != want.all() || got.connectDone.Load() != 1 {
				t.Errorf("for %s the hooks ran %v times, and with package net %v", host, got.all(), want.all())
			}
		}
	})
}

func socketOption(t *testing.T, raw syscall.RawConn, level, option int) (value int) {
	t.Helper()
	var err error
	noError(t, raw.Control(func(fd uintptr) { value, err = unix.GetsockoptInt(int(fd), level, option) }))
	noError(t, err)
	return value
}

func TestControlSeesTheSocketAndCanForbid(t *testing.T) {
	onSocketStacks(t, func(t *testing.T, s stack) {
		var verdict error
		var seen []string
		control := func(network, address string, _ syscall.RawConn) error {
			seen = append(seen, network+" "+address)
			return verdict
		}
		lc := s.listenConfig()
		lc.Control = control
		l, err := lc.Listen(s.ctx, s.network, s.anyPort())
		noError(t, err)
		defer l.Close()
		address := l.Addr().String()

		type key struct{}
		plain, withContext := s.dialer(), s.dialer()
		plain.Control = control
		withContext.ControlContext = func(ctx context.Context, network, address string, raw syscall.RawConn) error {
			return control(network, ctx.Value(key{}).(string), raw)
		}
		ctx := context.WithValue(s.ctx, key{}, address)
		for _, d := range []*conn.Dialer{plain, withContext} {
			verdict, seen = nil, nil
			c, err := d.DialContext(ctx, s.network, address)
			wantWorking(t, s.adopt(t, c, err), s.accept(t, l))
			verdict = errors.New("forbidden")
			wantOpError(t, errorOf(d.DialContext(ctx, s.network, address)), "dial", verdict)
			if len(seen) != 2 || seen[0] != "tcp4 "+address {
				t.Errorf("two dials showed %q", seen)
			}
		}
		wantIdle(t, l)
		wantNothingToAccept(t, l.(acceptor))
		wantOpError(t, errorOf(lc.Listen(s.ctx, s.network, s.anyPort())), "listen", verdict)
	})
}

// Multipath sockets lack options that a tied connection needs.
func TestTiedSocketIsNeverMultipath(t *testing.T) {
	onHostAlone(t)
	t.Setenv("GODEBUG", "multipathtcp=1")
	for _, network := range []string{"tcp", "sluice"} {
		s, protocol := loopback(t, network, conn.SHM), 0
		d := s.dialer()
		d.Control = func(_, _ string, raw syscall.RawConn) error {
			protocol = socketOption(t, raw, unix.SOL_SOCKET, unix.SO_PROTOCOL)
			return nil
		}
		c, err := d.Dial(network, s.listen(t).Addr().String())
		s.adopt(t, c, err)
		if protocol != unix.IPPROTO_TCP {
			t.Errorf("on %s the socket's protocol is %d", network, protocol)
		}
	}
}

func TestControlIsNotPassedByAnUntiedListener(t *testing.T) {
	onHostAlone(t)
	forbidden := errors.New("forbidden")
	d := conn.Dialer{Control: func(string, string, syscall.RawConn) error { return forbidden }}
	wantError(t, errorOf(d.Dial("tcp", loopback(t, "shm", conn.SHM).listen(t).Addr().String())), forbidden)
}

func TestResolverIsUsed(t *testing.T) {
	onHostAlone(t)
	for _, network := range []string{"tcp", "sluice", "shm"} {
		var asked atomic.Bool
		d := conn.Dialer{Resolver: &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
			asked.Store(true)
			return nil, errors.New("no name server")
		}}}
		if _, isDNS := errors.AsType[*net.DNSError](errorOf(d.Dial(network, "server.invalid:80"))); !isDNS || !asked.Load() {
			t.Errorf("on %s the resolver was not asked, or its error was lost", network)
		}
	}
}

func TestKeepAliveSettingsReachTheSocket(t *testing.T) {
	onHostAlone(t)
	s := tcpStacks()[1]
	lc, d := s.listenConfig(), s.dialer()
	lc.KeepAlive, d.KeepAliveConfig = 77*time.Second, net.KeepAliveConfig{Enable: true, Idle: 88 * time.Second}
	l, err := lc.Listen(s.ctx, "tcp", s.anyPort())
	noError(t, err)
	defer l.Close()
	c, err := d.Dial("tcp", l.Addr().String())
	for want, end := range map[int]duplex{88: s.adopt(t, c, err), 77: s.accept(t, l)} {
		raw, err := end.(*conn.Conn).TCPConn().SyscallConn()
		noError(t, err)
		if got := socketOption(t, raw, unix.IPPROTO_TCP, unix.TCP_KEEPIDLE); got != want {
			t.Errorf("the idle time is %d, want %d", got, want)
		}
	}
}

func TestKeepAliveSettingsStandForLiveness(t *testing.T) {
	onHostAlone(t)
	brief := net.KeepAliveConfig{Enable: true, Idle: engine.MinLiveness / 2, Interval: engine.MinLiveness / 2, Count: 1}
	lc := conn.ListenConfig{KeepAliveConfig: brief}
	l, err := lc.Listen(t.Context(), "shm", "127.0.0.1:0")
	noError(t, err)
	defer l.Close()
	_, err = mockDial(t, netip.AddrPort{}, addrOf(l.Addr()), func(verbs.Endpoint) setup.Bond { return setup.Bond{} })
	noError(t, err)
	s := loopback(t, "shm", conn.SHM)
	server := s.accept(t, l)

	mute, next := mockListen(t, netip.MustParseAddrPort(s.anyPort()))
	c, err := (&conn.Dialer{KeepAliveConfig: brief}).Dial("shm", mute.Addr().String())
	client := s.adopt(t, c, err)
	defer next().Abort()
	for _, end := range []duplex{client, server} {
		noError(t, end.SetDeadline(time.Now().Add(engine.DefaultLiveness/2)))
		wantError(t, readError(end), syscall.ECONNRESET, "liveness timeout of 60ms")
	}
}

func TestTCPConnIsOnlyForPlainTCP(t *testing.T) {
	onSocketStacks(t, func(t *testing.T, s stack) {
		client, server := s.pair(t)
		tcp := client.(*conn.Conn).TCPConn()
		if (tcp != nil) != (s.transport == conn.TCP) {
			t.Fatalf("on %v it is %v", s.transport, tcp)
		}
		if tcp != nil {
			wantWorking(t, tcp, server)
		}
	})
}

func TestUnixIsPassedThrough(t *testing.T) {
	onHostAlone(t)
	for _, network := range []string{"unix", "unixpacket"} {
		l, err := conn.Listen(network, filepath.Join(t.TempDir(), "s"))
		noError(t, err)
		c, err := conn.Dial(network, l.Addr().String())
		noError(t, err)
		noError(t, errors.Join(c.(*net.UnixConn).Close(), l.(*net.UnixListener).Close()))
	}
}

func TestOffReturnsPackageNetsTypes(t *testing.T) {
	onHostAlone(t)
	for _, value := range []string{"off", " OFF\t", "Off\n"} {
		t.Setenv("SLUICE_TRANSPORTS", value)
		l, err := conn.Listen("tcp4", "127.0.0.1:0")
		noError(t, err)
		c, err := conn.Dial("tcp", l.Addr().String())
		noError(t, err)
		if adopted, err := new(conn.ListenConfig).Adopt(t.Context(), "tcp", l); adopted != l {
			t.Errorf("Adopt gave a %T: %v", adopted, err)
		}
		noError(t, errors.Join(c.(*net.TCPConn).Close(), l.(*net.TCPListener).Close()))
	}

	// The configuration and the network's name come first, and "sluice" keeps its handshake.
	configured := loopback(t, "tcp", conn.SHM)
	configured.config.Transports = []conn.Transport{conn.SHM, conn.TCP}
	for _, s := range []stack{configured, loopback(t, "shm", conn.SHM), loopback(t, "sluice", conn.TCP)} {
		client, server := s.pair(t)
		wantWorking(t, client, server)
	}

	t.Setenv("SLUICE_TRANSPORTS", "off,tcp")
	err := errorOf(conn.Listen("tcp", "127.0.0.1:0"))
	wantError(t, err, asOpError(t, err, "listen"), "off alone")
}

func TestAcceptKeepsTheOrderOfTheDials(t *testing.T) {
	onStacks(t, append(allStacks(), upgradedStacks()...), func(t *testing.T, s stack) {
		l := s.listen(t)
		var clients []duplex
		for range scaled(32) {
			clients = append(clients, s.dial(t, l.Addr().String()))
			if s.network == "tcp" {
				clients = append(clients, plainTCP(t).dial(t, l.Addr().String()))
			}
		}
		for i, client := range clients {
			server, err := l.Accept()
			noError(t, err)
			if server.RemoteAddr().String() != client.LocalAddr().String() {
				t.Errorf("connection %d came from %v, and not %v", i, server.RemoteAddr(), client.LocalAddr())
			}
			noError(t, server.Close())
		}
	})
}

func TestDroppedListenerIsCollected(t *testing.T) {
	onHost(t)
	onStacks(t, append(allStacks(), upgradedStacks()...), func(t *testing.T, s stack) {
		l, err := s.tryListen(s.anyPort())
		noError(t, err)
		address := l.Addr().String()
		client, server, waiting := s.dial(t, address), s.accept(t, l), s.dial(t, address)
		testenv.Eventually(t, func() error {
			runtime.GC()
			again, err := s.tryListen(address)
			if err != nil {
				return err
			}
			return again.Close()
		})
		wantFatal(t, readError(waiting), "read", syscall.ECONNRESET)
		wantWorking(t, client, server)
	})
}

func TestDroppedTiedConnectionIsCollected(t *testing.T) {
	onHostAlone(t)
	s := modelledRDMA(t, "tcp")
	s.config.RDMANets = loopbackNet
	l := s.listenOn(t, ":0")
	address := onPortOf(t, "127.0.0.1", l)
	// The first loses its server's end, and the second its client's.
	kept := []duplex{s.dialIn(t, ownEnv(), address)}
	noError(t, errorOf(l.Accept()))
	noError(t, s.startDial(ownEnv(), address).wait(t))
	for _, c := range append(kept, s.accept(t, l)) {
		testenv.Eventually(t, func() error {
			runtime.GC()
			noError(t, c.SetDeadline(time.Now().Add(moment)))
			if err := readError(c); errors.Is(err, os.ErrDeadlineExceeded) {
				return err
			}
			return nil
		})
	}
}
