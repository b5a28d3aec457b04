package conn_test

import (
	"context"
	"io"
	"net"
	"os"
	"runtime"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

// roles are the programs that the test binary can be run as, by roleVariable.
var roles = map[string]func(args []string) error{}

const roleVariable = "SLUICE_TEST_ROLE"

func TestMain(m *testing.M) {
	if name := os.Getenv(roleVariable); name != "" {
		if err := roles[name](os.Args[1:]); err != nil {
			_, _ = os.Stderr.WriteString(name + ": " + err.Error() + "\n")
			os.Exit(1)
		}
		os.Exit(0)
	}
	testenv.Main(m)
}

// A duplex is what *net.TCPConn and *conn.Conn have in common.
type duplex interface {
	net.Conn
	io.ReaderFrom
	io.WriterTo
	CloseRead() error
	CloseWrite() error
	SetLinger(sec int) error
	SetNoDelay(noDelay bool) error
	SetKeepAlive(keepAlive bool) error
	SetKeepAlivePeriod(d time.Duration) error
	SetKeepAliveConfig(config net.KeepAliveConfig) error
	SetReadBuffer(bytes int) error
	SetWriteBuffer(bytes int) error
}

// An acceptor is what *net.TCPListener and Sluice's listener have in common.
type acceptor interface {
	net.Listener
	SetDeadline(t time.Time) error
}

// A stack is one way to make connections: a row of the test matrix.
type stack struct {
	name, network string
	host, host6   string
	config        conn.Config
	transport     conn.Transport
	// oracle says to use package net, so that a test which asks for something
	// that TCP does not do fails as well.
	oracle bool
	// ctx may carry a backend.Override.
	ctx context.Context
}

const smallWindow = 8 << 10

func tcpStacks() []stack {
	if testenv.InVM() || testenv.Modelled() {
		return nil
	}
	oracle := stack{name: "net", network: "tcp", host: "127.0.0.1", host6: "::1", transport: conn.TCP, ctx: context.Background()}
	fallback := oracle
	oracle.oracle = true
	fallback.name, fallback.config.Transports = "fallback", []conn.Transport{conn.TCP}
	return []stack{oracle, fallback}
}

// fabricStacks returns the current fabric at its default and its smallest settings.
func fabricStacks() []stack {
	if runtime.GOOS != "linux" {
		return nil
	}
	f := testenv.Current()
	standard := stack{name: f.Name, network: f.Network, host: f.Host, host6: f.Host6, transport: conn.SHM, ctx: context.Background()}
	if f.Network == "rdma" {
		standard.transport = conn.RDMA
	}
	smallest := standard
	smallest.name, smallest.config = f.Name+"-smallest", conn.Config{RecvDepth: 3, SendDepth: 1, WindowSize: smallWindow}
	return []stack{standard, smallest}
}

func allStacks() []stack { return append(tcpStacks(), fabricStacks()...) }

// onAll runs test on every stack, with package net as the oracle.
func onAll(t *testing.T, test func(*testing.T, stack)) { onStacks(t, allStacks(), test) }

// onSluice is for names that package net does not have.
func onSluice(t *testing.T, test func(*testing.T, stack)) {
	var stacks []stack
	for _, s := range allStacks() {
		if !s.oracle {
			stacks = append(stacks, s)
		}
	}
	onStacks(t, stacks, test)
}

// onFabric is for behaviour that TCP does not have.
func onFabric(t *testing.T, test func(*testing.T, stack)) { onStacks(t, fabricStacks(), test) }

// onDefaultFabric is onFabric where the queue depths play no part.
func onDefaultFabric(t *testing.T, test func(*testing.T, stack)) {
	stacks := fabricStacks()
	onStacks(t, stacks[:min(1, len(stacks))], test)
}

func onStacks(t *testing.T, stacks []stack, test func(*testing.T, stack)) {
	if len(stacks) == 0 {
		t.Skip("the transport under test is not used here")
	}
	checkLeaksOnHost(t)
	for _, s := range stacks {
		t.Run(s.name, func(t *testing.T) { test(t, s) })
	}
}

// checkLeaksOnHost leaves the VM to TestMain, because each check there starts six processes.
func checkLeaksOnHost(t *testing.T) {
	if !testenv.InVM() {
		testenv.CheckLeaks(t)
	}
}

// scaled shrinks a size or a count for the emulated guest.
func scaled(n int) int {
	if testenv.InVM() {
		return max(n/8, 1)
	}
	return n
}

// bulk is a number of bytes that takes s many frames and window updates.
func (s stack) bulk() int {
	if s.config.WindowSize != 0 {
		return scaled(1<<20) + 17
	}
	return scaled(8<<20) + 17
}

func (s stack) anyPort() string { return net.JoinHostPort(s.host, "0") }

func (s stack) tryListen(address string) (net.Listener, error) {
	if s.oracle {
		return new(net.ListenConfig).Listen(s.ctx, s.network, address)
	}
	return (&conn.ListenConfig{Config: s.config}).Listen(s.ctx, s.network, address)
}

func (s stack) dialFrom(ctx context.Context, local net.Addr, address string) (net.Conn, error) {
	if s.oracle {
		return (&net.Dialer{LocalAddr: local, Timeout: testenv.Patience}).DialContext(ctx, s.network, address)
	}
	return (&conn.Dialer{LocalAddr: local, Timeout: testenv.Patience, Config: s.config}).DialContext(ctx, s.network, address)
}

func (s stack) tryDial(address string) (net.Conn, error) { return s.dialFrom(s.ctx, nil, address) }

func (s stack) listen(t *testing.T) acceptor { return s.listenOn(t, s.anyPort()) }

func (s stack) listenOn(t *testing.T, address string) acceptor {
	t.Helper()
	l, err := s.tryListen(address)
	noError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	noError(t, l.(acceptor).SetDeadline(patience()))
	return l.(acceptor)
}

func (s stack) dial(t *testing.T, address string) duplex {
	t.Helper()
	c, err := s.tryDial(address)
	return s.adopt(t, c, err)
}

func (s stack) accept(t *testing.T, l net.Listener) duplex {
	t.Helper()
	c, err := l.Accept()
	return s.adopt(t, c, err)
}

// adopt checks a new connection's transport, bounds its calls and closes it when t ends.
func (s stack) adopt(t *testing.T, c net.Conn, err error) duplex {
	t.Helper()
	noError(t, err)
	t.Cleanup(func() { _ = c.Close() })
	if !s.oracle {
		if got := c.(*conn.Conn).Transport(); got != s.transport {
			t.Fatalf("the transport is %v, want %v", got, s.transport)
		}
	}
	noError(t, c.SetDeadline(patience()))
	return c.(duplex)
}

// pair returns both ends of a connection, whose listener has closed.
func (s stack) pair(t *testing.T) (client, server duplex) {
	t.Helper()
	l := s.listen(t)
	defer l.Close()
	return s.dial(t, l.Addr().String()), s.accept(t, l)
}
