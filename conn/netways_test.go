//go:build linux

package conn_test

import (
	"context"
	"errors"
	"net"
	"net/http/httptrace"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"syscall"
	"testing"
	"time"

	"go.uber.org/atomic"
	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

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
	needsHost(t)
	onStacks(t, []stack{tcpOnly(), shmStack(), shmStack().on("tcp"), shmStack().on("sluice")}, func(t *testing.T, s stack) {
		l, plain := s.listenOn(t, ":0"), plainTCP()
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

func TestControlSeesTheSocketAndCanForbid(t *testing.T) {
	onJoined(t, func(t *testing.T, s stack) {
		var verdict error
		var seen []string
		s.listenControl = func(network, address string, _ syscall.RawConn) error {
			seen = append(seen, network+" "+address)
			return verdict
		}
		l := s.listen(t)
		address := l.Addr().String()

		type key struct{}
		plain, withContext := s.dialer(), s.dialer()
		plain.Control = s.listenControl
		withContext.ControlContext = func(ctx context.Context, network, address string, raw syscall.RawConn) error {
			own, _ := ctx.Value(key{}).(string)
			return s.listenControl(network, own, raw)
		}
		ctx := context.WithValue(s.ctx, key{}, address)
		for _, d := range []*conn.Dialer{plain, withContext} {
			verdict, seen = nil, nil
			c, err := d.DialContext(ctx, s.network, address)
			wantWorking(t, s.adopt(t, c, err), s.accept(t, l))
			verdict = errors.New("forbidden")
			wantOpError(t, errorOf(d.DialContext(ctx, s.network, address)), "dial", verdict)
			// A call on the side is a socket of the dial's too.
			if len(seen) < 2 || slices.ContainsFunc(seen, func(got string) bool { return got != "tcp4 "+address }) {
				t.Errorf("two dials showed %q", seen)
			}
		}
		wantNothingToAccept(t, l)
		wantOpError(t, errorOf(s.tryListen(s.anyPort())), "listen", verdict)
	})
}

// Multipath sockets have no urgent data.
func TestDialerIsNeverMultipath(t *testing.T) {
	t.Setenv("GODEBUG", "multipathtcp=1")
	onJoined(t, func(t *testing.T, s stack) {
		client, _ := s.pair(t)
		if protocol := socketOption(t, socketOf(t, client), unix.SOL_SOCKET, unix.SO_PROTOCOL); protocol != unix.IPPROTO_TCP {
			t.Errorf("the socket's protocol is %d", protocol)
		}
	})
}

func TestResolverIsUsed(t *testing.T) {
	aloneOnHost(t)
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

func TestSettingsReachTheSocket(t *testing.T) {
	onJoined(t, func(t *testing.T, s stack) {
		want := func(c net.Conn, level, option, value int) {
			t.Helper()
			if got := socketOption(t, socketOf(t, c), level, option); got != value {
				t.Errorf("option %d is %d, want %d", option, got, value)
			}
		}
		pair := func() (client, server duplex) {
			lc, d := s.listenConfig(), s.dialer()
			lc.KeepAlive, d.KeepAliveConfig = 77*time.Second, net.KeepAliveConfig{Enable: true, Idle: 88 * time.Second}
			l, err := lc.Listen(s.ctx, s.network, s.anyPort())
			noError(t, err)
			defer l.Close()
			raw, err := l.(*conn.Listener).SyscallConn()
			if noError(t, err); socketOption(t, raw, unix.SOL_SOCKET, unix.SO_ACCEPTCONN) != 1 {
				t.Error("the listener's socket does not listen")
			}
			c, err := d.Dial(s.network, l.Addr().String())
			return s.adopt(t, c, err), s.accept(t, l)
		}
		a, b := pair()
		want(a, unix.IPPROTO_TCP, unix.TCP_KEEPIDLE, 88)
		want(b, unix.IPPROTO_TCP, unix.TCP_KEEPIDLE, 77)
		noError(t, errors.Join(a.SetKeepAlivePeriod(99*time.Second), a.SetNoDelay(false), b.SetKeepAlive(false), b.SetWriteBuffer(50<<10)))
		want(a, unix.IPPROTO_TCP, unix.TCP_KEEPIDLE, 99)
		want(a, unix.IPPROTO_TCP, unix.TCP_NODELAY, 0)
		want(b, unix.SOL_SOCKET, unix.SO_KEEPALIVE, 0)
		want(b, unix.SOL_SOCKET, unix.SO_SNDBUF, 2*50<<10) // which Linux doubles

		s.config.LivenessTimeout, s.config.WindowSize = time.Minute, 100<<10
		a, b = pair()
		for _, c := range []duplex{a, b} {
			want(c, unix.IPPROTO_TCP, unix.TCP_KEEPIDLE, 30)
			want(c, unix.IPPROTO_TCP, unix.TCP_KEEPINTVL, 10)
			want(c, unix.IPPROTO_TCP, unix.TCP_KEEPCNT, 3)
			want(c, unix.SOL_SOCKET, unix.SO_RCVBUF, 2*100<<10)
		}
		s.config.LivenessTimeout = -1
		a, _ = pair()
		want(a, unix.SOL_SOCKET, unix.SO_KEEPALIVE, 0)
	})
}

func TestTCPConnIsOnlyForPlainTCP(t *testing.T) {
	onStacks(t, append(without(tcpStacks(), isOracle), joinedStacks()...), func(t *testing.T, s stack) {
		client, server := s.pair(t)
		tcp := client.(*conn.Conn).TCPConn()
		if (tcp != nil) != (s.transport == conn.TCP) || (server.(*conn.Conn).TCPConn() != nil) != (tcp != nil) {
			t.Fatalf("on %v it is %v", s.transport, tcp)
		}
		if tcp != nil {
			wantWorking(t, tcp, server)
		}
	})
}

// Its client uses this package, and could join at any time.
func TestSocketThatWasTakenStaysPlain(t *testing.T) {
	if onIWARP() {
		t.Skip(`the network "tcp" does not use iWARP`)
	}
	alone(t)
	for _, network := range []string{"tcp", "sluice"} {
		dialer := rdmaStack().on("tcp").joining(lazily)
		client, server := connect(t, dialer, rdmaStack().on(network).joining(lazily))
		noError(t, errors.Join(put(client, []byte("first")), get(server, []byte("first"))))
		tcp := server.(*conn.Conn).TCPConn()
		if tcp == nil {
			t.Fatalf("on %s there is no socket", network)
		}
		wantFallback(t, client, conn.RDMA, conn.Refused, "taken the socket")
		chat(t, client, tcp)
		wantOnlyTheseBytes(t, client, tcp)
	}
}

// An unreadFile can be sent only by its descriptor.
type unreadFile struct{ *os.File }

func (unreadFile) Read([]byte) (int, error) { return 0, errors.New("the file was read") }

func TestPlainTCPKeepsSendfile(t *testing.T) {
	onStacks(t, tcpStacks(), func(t *testing.T, s stack) {
		data, name := noise(2, s.bulk()), filepath.Join(t.TempDir(), "in")
		noError(t, os.WriteFile(name, data, 0o600))
		file, err := os.Open(name)
		noError(t, err)
		defer file.Close()
		a, b := s.pair(t)
		reader := spawn(func() error { return get(b, data) })
		n, err := a.ReadFrom(unreadFile{file})
		wantCopied(t, n, err, len(data), nil)
		waitAll(t, reader)
	})
}

func TestUnixIsPassedThrough(t *testing.T) {
	aloneOnHost(t)
	for _, network := range []string{"unix", "unixpacket"} {
		l, err := conn.Listen(network, filepath.Join(t.TempDir(), "s"))
		noError(t, err)
		c, err := conn.Dial(network, l.Addr().String())
		noError(t, err)
		noError(t, errors.Join(c.(*net.UnixConn).Close(), l.(*net.UnixListener).Close()))
	}
}

func TestOffReturnsPackageNetsTypes(t *testing.T) {
	aloneOnHost(t)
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

	// The configuration and the network's name come first, and "sluice" still takes greetings.
	configured := loopback("tcp", conn.SHM)
	configured.config.Transports = []conn.Transport{conn.SHM, conn.TCP}
	for _, s := range []stack{configured, loopback("shm", conn.SHM), loopback("sluice", conn.TCP)} {
		client, server := s.pair(t)
		wantWorking(t, client, server)
	}

	t.Setenv("SLUICE_TRANSPORTS", "off,tcp")
	err := errorOf(conn.Listen("tcp", "127.0.0.1:0"))
	wantError(t, err, asOpError(t, err, "listen"), "off alone")
}

func TestAcceptKeepsTheOrderOfTheDials(t *testing.T) {
	onAll(t, func(t *testing.T, s stack) {
		l := s.listen(t)
		var clients []duplex
		for range scaled(16) {
			clients = append(clients, s.dial(t, l.Addr().String()))
			if !s.demands() {
				clients = append(clients, plainTCP().dial(t, l.Addr().String()))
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
	onAll(t, func(t *testing.T, s stack) {
		l, err := s.tryListen(s.anyPort())
		noError(t, err)
		address := l.Addr().String()
		client, server, waiting := s.dial(t, address), s.accept(t, l), s.dial(t, address)
		runtime.KeepAlive(l)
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
