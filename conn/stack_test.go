package conn_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/softqp"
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
	joins         joining
	// oracle says to use package net, so that a test which asks for something
	// that TCP does not do fails as well.
	oracle bool
	// backend replaces the provider or the pool of the test environment.
	backend backend.Set
	// listenControl and dialControl are the hooks for the sockets.
	listenControl, dialControl control
	// ctx is passed to every listen and dial.
	ctx context.Context
}

type control = func(network, address string, c syscall.RawConn) error

// A joining says when a stack's connections get their transport.
type joining int

const (
	// asked: before the test has them.
	asked joining = iota
	// lazily: once they are busy, so in mid-stream or never.
	lazily
	// racing: during the test's first calls.
	racing
)

// smallWindow is what any connection takes with nobody reading. smallBuffer, for SetWriteBuffer,
// spares a test that fills a connection the megabytes that the kernel would choose.
const smallWindow, smallBuffer = 8 << 10, 128 << 10

// onHost reports whether to run what does not depend on the device.
func onHost() bool { return !testenv.InVM() && !testenv.Modelled() }

// loopback returns a stack with the default settings that must arrive at want.
func loopback(network string, want conn.Transport) stack {
	return stack{name: network, network: network, host: "127.0.0.1", host6: "::1", transport: want, ctx: context.Background()}
}

func plainTCP() stack {
	s := loopback("tcp", conn.TCP)
	s.name, s.oracle = "net", true
	return s
}

func tcpOnly() stack {
	s := loopback("tcp", conn.TCP)
	s.name, s.config.Transports = "plain", []conn.Transport{conn.TCP}
	return s
}

func shmStack() stack { return loopback("shm", conn.SHM) }

// rdmaStack is on the guest's device, or on the host's stand-in.
func rdmaStack() stack {
	f, s := testenv.RDMA(), loopback("rdma", conn.RDMA)
	s.host, s.host6, s.backend = f.Host, f.Host6, f.Backend()
	return s
}

// onIWARP says that RDMA has TCP's ports, so that the network "tcp" does not use it.
func onIWARP() bool { return testenv.RDMA().Name == "siw" }

// needsWildcard skips a model of iWARP. A wildcard binds that address by address, and not on loopback.
func (s stack) needsWildcard(t *testing.T) {
	if s.transport != conn.RDMA || !testenv.Modelled() {
		return
	}
	if info, _ := s.backend.RDMA.Query(softqp.DeviceName); info.Limits.IWARP {
		t.Skip("the model cannot be reached on a wildcard")
	}
}

func (s stack) smallest() stack {
	s.name, s.config.RecvDepth, s.config.SendDepth = s.name+"-smallest", 3, 1
	return s
}

// on moves a stack that demands its transport to a network that may choose it.
func (s stack) on(network string) stack {
	s.name, s.network = network+"-"+s.transport.String(), network
	if s.transport == conn.RDMA {
		s.config.Transports, s.config.AutoRDMANets = []conn.Transport{conn.RDMA, conn.TCP}, true
	}
	return s
}

func (s stack) joining(when joining) stack {
	s.name, s.joins = s.name+[...]string{"", "-lazy", "-racing"}[when], when
	return s
}

func (s stack) expecting(transport conn.Transport) stack {
	s.transport = transport
	return s
}

func (s stack) demands() bool { return s.network == "shm" || s.network == "rdma" }

// demandingStacks returns a stack for each fast transport that is under test.
func demandingStacks() []stack {
	switch {
	case runtime.GOOS != "linux":
		return nil
	case onHost():
		return []stack{shmStack(), rdmaStack()}
	}
	return []stack{rdmaStack()}
}

// choosingStacks returns those transports on the networks "tcp" and "sluice".
func choosingStacks(when joining) (stacks []stack) {
	for _, s := range demandingStacks() {
		if !onIWARP() {
			stacks = append(stacks, s.on("tcp").joining(when))
		}
		stacks = append(stacks, s.on("sluice").joining(when))
	}
	return stacks
}

// joinedStacks returns every way to a connection that has its fast path from the start.
func joinedStacks() []stack { return append(demandingStacks(), choosingStacks(asked)...) }

func tcpStacks() []stack {
	if !onHost() {
		return nil
	}
	return []stack{plainTCP(), tcpOnly()}
}

func allStacks() []stack {
	if runtime.GOOS != "linux" {
		return tcpStacks()
	}
	stacks := append(append(tcpStacks(), demandingStacks()...), rdmaStack().smallest())
	if !onHost() { // where each row costs more, and the way to a join is the same
		return append(stacks, rdmaStack().on("sluice").joining(racing))
	}
	return slices.Concat(stacks, choosingStacks(asked), choosingStacks(lazily), choosingStacks(racing))
}

func without(stacks []stack, drop func(stack) bool) []stack { return slices.DeleteFunc(stacks, drop) }

func isOracle(s stack) bool { return s.oracle }

// onAll runs test on every stack, with package net as the oracle.
func onAll(t *testing.T, test func(*testing.T, stack)) { onStacks(t, allStacks(), test) }

// onSluice is for names that package net does not have.
func onSluice(t *testing.T, test func(*testing.T, stack)) {
	onStacks(t, without(allStacks(), isOracle), test)
}

// onJoined is for behaviour that TCP does not have.
func onJoined(t *testing.T, test func(*testing.T, stack)) { onStacks(t, joinedStacks(), test) }

// onStacks runs the stacks side by side, since much of a test is waiting.
func onStacks(t *testing.T, stacks []stack, test func(*testing.T, stack)) {
	inTurn(t, stacks, func(t *testing.T, s stack) {
		t.Parallel()
		test(t, s)
	})
}

// sideBySide is onStacks for a parallel test that waits for seconds. It starts all stacks at
// once, however few processors there are.
func sideBySide(t *testing.T, stacks []stack, test func(*testing.T, stack)) {
	if len(stacks) == 0 {
		t.Skip("the transport under test is not used here")
	}
	var running sync.WaitGroup
	for _, s := range stacks {
		running.Go(func() { t.Run(s.name, func(t *testing.T) { test(t, s) }) })
	}
	running.Wait()
}

// inTurn is onStacks for a test that reads or changes what the whole process shares.
func inTurn(t *testing.T, stacks []stack, test func(*testing.T, stack)) {
	if len(stacks) == 0 {
		t.Skip("the transport under test is not used here")
	}
	alone(t)
	for _, s := range stacks {
		t.Run(s.name, func(t *testing.T) {
			// Without privilege, one pool's budget is too small for several stacks at once.
			if s.backend.RDMA != nil {
				s.backend.Pool = testenv.NewPool(t, 0)
			}
			test(t, s)
		})
	}
}

// alone begins a test that is not parallel. It leaves the VM's leaks to TestMain, because each
// check there starts six processes.
func alone(t *testing.T) {
	// An earlier test's server may still be closing its ends, which would show in this one's counts.
	testenv.Eventually(t, func() error {
		if open := conn.Connections(); len(open) > 0 {
			return fmt.Errorf("an earlier test has left connections open: %+v", open)
		}
		return nil
	})
	conn.ForgetFailures()
	if !testenv.InVM() {
		testenv.CheckLeaks(t)
	}
	t.Cleanup(conn.CloseIdleDesks)
}

func needsHost(t *testing.T) {
	if !onHost() {
		t.Skip("it does not depend on the device")
	}
}

func aloneOnHost(t *testing.T) {
	needsHost(t)
	alone(t)
}

// scaled shrinks a size or a count for the emulated guest.
func scaled(n int) int {
	if testenv.InVM() {
		return max(n/8, 1)
	}
	return n
}

// bulk is a number of bytes that takes s many frames, or laps of a ring.
func (s stack) bulk() int {
	if s.config.SendDepth == 1 {
		return scaled(1<<20) + 17
	}
	return scaled(3<<20) + 17
}

func (s stack) anyPort() string { return net.JoinHostPort(s.host, "0") }

// listenConfig and dialer return the stack's settings, with its provider and its
// pool. A connection that is made without them bypasses the card model.
func (s stack) listenConfig() *conn.ListenConfig {
	lc := &conn.ListenConfig{Control: s.listenControl, Config: s.config}
	testenv.Inject(lc, s.backend)
	return lc
}

func (s stack) dialer() *conn.Dialer {
	d := &conn.Dialer{Timeout: testenv.Patience, Control: s.dialControl, Config: s.config}
	testenv.Inject(d, s.backend)
	return d
}

func (s stack) tryListen(address string) (net.Listener, error) {
	if s.oracle {
		return (&net.ListenConfig{Control: s.listenControl}).Listen(s.ctx, s.network, address)
	}
	return s.listenConfig().Listen(s.ctx, s.network, address)
}

func (s stack) dialFrom(ctx context.Context, local net.Addr, address string) (net.Conn, error) {
	if s.oracle {
		return (&net.Dialer{LocalAddr: local, Timeout: testenv.Patience, Control: s.dialControl}).DialContext(ctx, s.network, address)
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

// join asks for a new connection's transport when the stack says to.
func (s stack) join(c net.Conn) error {
	switch own, _ := c.(*conn.Conn); {
	case s.oracle || s.joins == lazily:
	case s.joins == racing:
		go own.Transport()
	case own.Transport() != s.transport:
		return fmt.Errorf("the transport is %v, want %v: %v", own.Transport(), s.transport, own.Fallbacks())
	}
	return nil
}

// adopt checks a new connection's transport, bounds its calls and closes it when t ends.
func (s stack) adopt(t *testing.T, c net.Conn, err error) duplex {
	t.Helper()
	noError(t, err)
	t.Cleanup(func() { _ = c.Close() })
	noError(t, s.join(c))
	noError(t, c.SetDeadline(patience()))
	return c.(duplex)
}

// pair returns both ends of a connection.
func (s stack) pair(t *testing.T) (client, server duplex) {
	t.Helper()
	return connect(t, s, s)
}

// connect is pair for ends with different settings.
func connect(t *testing.T, dialer, listener stack) (client, server duplex) {
	t.Helper()
	l := listener.listen(t)
	return dialer.dial(t, l.Addr().String()), listener.accept(t, l)
}

// A faultyStack is RDMA on a device and a pool of its own.
type faultyStack struct {
	stack
	*faulty.Provider
}

func newFaultyStack(t *testing.T, profile faulty.Profile) *faultyStack {
	if runtime.GOOS != "linux" {
		t.Skip("fast paths need Linux")
	}
	s, p := rdmaStack(), faulty.Wrap(testenv.RDMA().Provider(t), profile)
	s.backend.RDMA, s.backend.Pool = p, testenv.NewPool(t, 0)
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
	model, ok := testenv.Backend().RDMA.(*faulty.Provider)
	if !ok {
		t.Skip("needs SLUICE_TEST_DEVICE; make test-devices runs it")
	}
	alone(t)
	before := len(model.Endpoints())
	rdmaStack().on("sluice").pair(t)
	if n := len(model.Endpoints()) - before; n != 2 {
		t.Errorf("a connection has %d ends on the model", n)
	}
}
