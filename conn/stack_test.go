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
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/faulty"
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
	// backend replaces the providers or the pool of the test environment.
	backend backend.Set
	// ctx is passed to every listen and dial.
	ctx context.Context
	// fallbackDelay is the dialer's.
	fallbackDelay time.Duration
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
	if testenv.Modelled() || f.Name == "siw" { // where the ties' own tests run, and nothing else is new
		return []stack{standard, smallest}
	}
	tied := standard
	tied.name, tied.network, tied.config.Transports = f.Name+"-tied", "tcp", []conn.Transport{standard.transport, conn.TCP}
	tied.config.AutoRDMANets = true
	return []stack{standard, smallest, tied}
}

// upgradedStacks returns the network "sluice", whose connections differ from tied ones only
// in how they begin.
func upgradedStacks() []stack {
	stacks := fabricStacks()
	if len(stacks) == 0 || testenv.Modelled() || testenv.InVM() {
		return nil
	}
	stacks[0].name, stacks[0].network = "sluice", "sluice"
	return stacks[:1]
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

// listenConfig and dialer return the stack's settings, with its providers and its
// pool. A connection that is made without them bypasses the card model.
func (s stack) listenConfig() *conn.ListenConfig {
	lc := &conn.ListenConfig{Config: s.config}
	testenv.Inject(lc, s.backend)
	return lc
}

func (s stack) dialer() *conn.Dialer {
	d := &conn.Dialer{Timeout: testenv.Patience, FallbackDelay: s.fallbackDelay, Config: s.config}
	testenv.Inject(d, s.backend)
	return d
}

func (s stack) tryListen(address string) (net.Listener, error) {
	if s.oracle {
		return new(net.ListenConfig).Listen(s.ctx, s.network, address)
	}
	return s.listenConfig().Listen(s.ctx, s.network, address)
}

func (s stack) dialFrom(ctx context.Context, local net.Addr, address string) (net.Conn, error) {
	if s.oracle {
		return (&net.Dialer{LocalAddr: local, Timeout: testenv.Patience}).DialContext(ctx, s.network, address)
	}
	d := s.dialer()
	d.LocalAddr = local
	return d.DialContext(ctx, s.network, address)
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
	return connect(t, s, s)
}

// connect is pair for ends with different settings.
func connect(t *testing.T, dialer, listener stack) (client, server duplex) {
	t.Helper()
	l := listener.listen(t)
	defer l.Close()
	return dialer.dial(t, l.Addr().String()), listener.accept(t, l)
}

// A faultyStack is the default fabric on a device and a pool of its own.
type faultyStack struct {
	stack
	*faulty.Provider
}

func newFaultyStack(t *testing.T, profile faulty.Profile) *faultyStack {
	s, p := fabricStacks()[0], faulty.Wrap(testenv.Current().Provider(t), profile)
	s.backend = backend.Set{RDMA: p, SHM: p, Pool: testenv.NewPool(t, 0)}
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	s.ctx = ctx
	t.Cleanup(func() {
		cancel()
		p.Release()
		if err := p.Violations(); err != nil {
			t.Error(err)
		}
	})
	return &faultyStack{s, p}
}

func TestCardModelIsUnderBothEnds(t *testing.T) {
	model, ok := testenv.Backend().SHM.(*faulty.Provider)
	if !ok {
		t.Skip("needs SLUICE_TEST_DEVICE; make test-devices runs it")
	}
	onFabric(t, func(t *testing.T, s stack) {
		before := len(model.Endpoints())
		s.pair(t)
		if n := len(model.Endpoints()) - before; n != 2 {
			t.Errorf("a connection has %d ends on the model", n)
		}
	})
}
