package engine_test

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/engine"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func errorOf[T any](_ T, err error) error { return err }

func both(p verbs.Provider) backend.Set { return backend.Set{RDMA: p, SHM: p} }

// device returns the test's fabric with the faults of profile.
func device(t *testing.T, profile faulty.Profile) *faulty.Provider {
	p := faulty.Wrap(testenv.Current().Provider(t), profile)
	t.Cleanup(p.Release)
	return p
}

// config returns the default settings, with liveness off, since a ping would hide a lost wake-up.
func config(t *testing.T) engine.Config {
	cfg, err := engine.Settings{LivenessTimeout: -1, CloseTimeout: testenv.Patience, Poll: "auto"}.Config(pool.Default())
	check(t, err)
	return cfg
}

// paths takes what a listener produces.
type paths chan *setup.Path

func (p paths) Admit(setup.Request) (setup.Admission, error) {
	return setup.Admission{Established: func(path *setup.Path) { p <- path }, Failed: func() {}}, nil
}

func (paths) Refused(netip.AddrPort, error) {}

// connect makes a connection through p that has not been started at either end.
func connect(t *testing.T, p verbs.Provider, cfg engine.Config) (dialer, acceptor *setup.Path) {
	t.Helper()
	accepted := make(paths, 1)
	l, err := setup.Listen(t.Context(), netip.MustParseAddrPort(testenv.Current().AnyPort()), setup.AnyFamily, cfg.Setup(p), accepted)
	check(t, err)
	defer l.Close()
	dialer, err = setup.Dial(t.Context(), netip.AddrPort{}, l.Addr(), cfg.Setup(p))
	check(t, err)
	return dialer, <-accepted
}

// start runs one end until the test ends.
func start(t *testing.T, path *setup.Path, cfg engine.Config) *engine.Conn {
	c := engine.New(path, cfg)
	t.Cleanup(func() { _, _ = c.SetLinger(0), c.Close() })
	check(t, c.SetDeadline(time.Now().Add(testenv.Patience)))
	return c
}

func pairWith(t *testing.T, p verbs.Provider, cfg engine.Config) (dialer, acceptor *engine.Conn) {
	t.Helper()
	a, b := connect(t, p, cfg)
	return start(t, a, cfg), start(t, b, cfg)
}

func pair(t *testing.T, p verbs.Provider) (dialer, acceptor *engine.Conn) {
	t.Helper()
	return pairWith(t, p, config(t))
}

// pass sends size bytes from one end to the other.
func pass(from, to *engine.Conn, size int) error {
	written := make(chan error, 1)
	go func() { written <- errorOf(from.Write(make([]byte, size))) }()
	return errors.Join(errorOf(io.ReadFull(to, make([]byte, size))), <-written)
}

// until waits for something that must come to hold.
func until(t *testing.T, what string, holds func() bool) {
	t.Helper()
	testenv.Eventually(t, func() error {
		if holds() {
			return nil
		}
		return errors.New("still waiting until " + what)
	})
}

func listen(t testing.TB, cfg conn.ListenConfig) net.Listener {
	l, err := cfg.Listen(t.Context(), testenv.Current().Network, testenv.Current().AnyPort())
	check(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return l
}

func accept(t testing.TB, l net.Listener) net.Conn {
	c, err := l.Accept()
	check(t, err)
	t.Cleanup(func() { _, _ = c.(*conn.Conn).SetLinger(0), c.Close() })
	check(t, c.SetDeadline(time.Now().Add(testenv.Patience)))
	return c
}
