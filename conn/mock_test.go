//go:build linux

package conn_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/engine"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/socket"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/tie"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// The mock peers here make real handshakes on shm, and then do as a test says.

// onHost is for tests of what does not depend on the device.
func onHost(t *testing.T) {
	if testenv.InVM() || testenv.Modelled() {
		t.Skip("it does not depend on the device")
	}
}

func onHostAlone(t *testing.T) {
	onHost(t)
	testenv.CheckLeaks(t)
}

func patient(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	t.Cleanup(cancel)
	return ctx
}

func addrOf(a net.Addr) netip.AddrPort { return netip.MustParseAddrPort(a.String()) }

func mockConfig(t *testing.T) setup.Config {
	cfg, err := engine.Settings{}.Config(pool.Default())
	noError(t, err)
	return cfg.Setup(testenv.Current().Provider(t))
}

// mockDial's path ends with t.
func mockDial(t *testing.T, from, to netip.AddrPort, bond func(verbs.Endpoint) setup.Bond) (*setup.Path, error) {
	cfg := mockConfig(t)
	cfg.Bond = func(ep verbs.Endpoint) (setup.Bond, error) { return bond(ep), nil }
	path, err := setup.Dial(patient(t), from, to, cfg)
	if err == nil {
		t.Cleanup(path.Abort)
	}
	return path, err
}

// A mockTie has announced a port, which connect then uses.
type mockTie struct {
	*setup.Path
	secret tie.Secret
	port   uint16
	to     net.Addr
}

func announce(t *testing.T, l net.Listener, secret tie.Secret) *mockTie {
	t.Helper()
	port, release, err := socket.ReservePort(true)
	noError(t, err)
	t.Cleanup(release)
	path, err := mockDial(t, netip.AddrPort{}, addrOf(l.Addr()), func(verbs.Endpoint) setup.Bond {
		return setup.Bond{Kind: setup.Tie, Port: port, Digest: secret.Hash()}
	})
	noError(t, err)
	return &mockTie{path, secret, port, l.Addr()}
}

func useReserved(_, _ string, raw syscall.RawConn) error { return socket.UseReserved(raw) }

func (m *mockTie) connect(t *testing.T) duplex {
	t.Helper()
	d := net.Dialer{LocalAddr: &net.TCPAddr{Port: int(m.port)}, Control: useReserved}
	c, err := d.Dial("tcp", m.to.String())
	return plainTCP(t).adopt(t, c, err)
}

// held connects, and waits until the listener holds the socket.
func (m *mockTie) held(t *testing.T) duplex {
	t.Helper()
	c := m.connect(t)
	m.Send(tie.Connected())
	noError(t, getNote(patient(t), m.Path, tie.Held(addrOf(c.LocalAddr()), addrOf(c.RemoteAddr()))))
	return c
}

func getNote(ctx context.Context, path *setup.Path, want tie.Note) error {
	note, err := path.Receive(ctx)
	if err == nil && !bytes.Equal(note, want) {
		return fmt.Errorf("got the note %x, want %x", note, want)
	}
	return err
}

// A mockListener says that it will tie, and passes each path to its function, which must end it.
type mockListener func(setup.Request, *setup.Path)

func (m mockListener) Admit(r setup.Request) (setup.Admission, error) {
	return setup.Admission{Bond: setup.Bond{Kind: setup.Tie}, Established: func(path *setup.Path) { m(r, path) }, Failed: func() {}}, nil
}

func (mockListener) Refused(netip.AddrPort, error) {}

type arrival struct {
	setup.Request
	*setup.Path
}

// mockListen returns a function that waits for the next path, which the caller must end.
func mockListen(t *testing.T, addr netip.AddrPort) (*setup.Keeper, func() arrival) {
	arrivals := make(chan arrival, 4)
	k, err := setup.Listen(t.Context(), addr, setup.AnyFamily, mockConfig(t), mockListener(func(r setup.Request, path *setup.Path) { arrivals <- arrival{r, path} }))
	noError(t, err)
	t.Cleanup(k.Close)
	return k, func() (a arrival) {
		waitAll(t, spawn(func() error { a = <-arrivals; return nil }))
		return a
	}
}

// A pendingDial runs while the test plays the server.
type pendingDial struct {
	task
	c net.Conn
}

// ownEnv remembers no other test's failures, and forgets nothing.
func ownEnv() *conn.DialEnv {
	return conn.NewDialEnv(func() time.Time { return longAgo }, never, never)
}

func (s stack) startDial(env *conn.DialEnv, address string) *pendingDial {
	d, p := s.dialer(), new(pendingDial)
	p.task = spawn(func() (err error) { p.c, err = d.DialIn(s.ctx, env, s.network, address); return err })
	return p
}

func (s stack) finishDial(t *testing.T, p *pendingDial) duplex {
	t.Helper()
	err := p.wait(t)
	return s.adopt(t, p.c, err)
}

func (s stack) dialIn(t *testing.T, env *conn.DialEnv, address string) duplex {
	t.Helper()
	return s.finishDial(t, s.startDial(env, address))
}

// modelledRDMA has a card model in the place of RDMA, and takes a peer's silence for slowness.
func modelledRDMA(t *testing.T, network string) *faultyStack {
	s := newFaultyStack(t, faulty.Devices["mlx5"])
	s.network, s.transport, s.fallbackDelay = network, conn.RDMA, testenv.Patience
	s.config.Transports = []conn.Transport{conn.RDMA, conn.TCP}
	return s
}

func (s stack) expecting(transport conn.Transport) stack {
	s.transport = transport
	return s
}

// wantOnlyTheseBytes checks that nothing is added in either direction, where the server speaks first.
func wantOnlyTheseBytes(t *testing.T, client, server duplex) {
	t.Helper()
	noError(t, errors.Join(putLast(server, []byte("banner")), getLast(client, []byte("banner"))))
	noError(t, errors.Join(putLast(client, []byte("request")), getLast(server, []byte("request"))))
}

// wantIdle waits until no handshake or connection is left in l's backlog.
func wantIdle(t *testing.T, l net.Listener) {
	t.Helper()
	testenv.Eventually(t, func() error {
		if stats := l.(*conn.Listener).Stats(); stats.Waiting != 0 {
			return fmt.Errorf("the listener says %+v", stats)
		}
		return nil
	})
}

func wantNothingToAccept(t *testing.T, l acceptor) {
	t.Helper()
	noError(t, l.SetDeadline(time.Now().Add(moment)))
	wantTimeout(t, acceptError(l), "accept")
	noError(t, l.SetDeadline(patience()))
}

func awaitHung(t *testing.T, s *faultyStack) {
	t.Helper()
	testenv.Eventually(t, func() error {
		if s.Hung() == 0 {
			return errors.New("no call hangs")
		}
		return nil
	})
}
