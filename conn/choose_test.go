//go:build linux

package conn_test

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

func wantFallback(t *testing.T, c net.Conn, passed conn.Transport, reason conn.Reason, remedy string) {
	t.Helper()
	got := c.(*conn.Conn).Fallbacks()
	if !slices.ContainsFunc(got, func(f conn.Fallback) bool {
		return f.Transport == passed && f.Reason == reason && strings.Contains(f.Detail, remedy)
	}) {
		t.Errorf("the fallbacks are %v, want %v %s with %q", got, passed, reason, remedy)
	}
}

func TestFallbacksNameTheRemedy(t *testing.T) {
	checkLeaksOnHost(t)
	before := conn.ReadTotals().Fallbacks[conn.Refused]
	onTCP := loopback(t, "tcp", conn.TCP)
	wantFallback(t, onTCP.dial(t, plainTCP(t).listen(t).Addr().String()), conn.SHM, conn.Refused, "conn.Listen")
	if n := conn.ReadTotals().Fallbacks[conn.Refused] - before; n != 1 {
		t.Errorf("%d refusals were counted", n)
	}

	l := onTCP.listen(t)
	plainTCP(t).dial(t, l.Addr().String())
	wantFallback(t, onTCP.accept(t, l), conn.SHM, conn.PeerChoice, "conn.Dial")

	poor := onTCP
	poor.backend.Pool = testenv.NewPool(t, 4096)
	wantFallback(t, poor.dial(t, l.Addr().String()), conn.SHM, conn.NoMemory, "SetLimit")
	wantFallback(t, onTCP.dial(t, poor.listen(t).Addr().String()), conn.SHM, conn.Refused, "no registered memory")

	if got := loopback(t, "tcp", conn.SHM).dial(t, l.Addr().String()).(*conn.Conn).Fallbacks(); len(got) > 0 {
		t.Errorf("the best transport has the fallbacks %v", got)
	}
}

func TestEnvironment(t *testing.T) {
	l := loopback(t, "tcp", conn.SHM).listen(t)
	address := l.Addr().String()
	for value, want := range map[string]conn.Transport{"": conn.SHM, "  ": conn.SHM, " Tcp ,": conn.TCP, "RDMA , tcp": conn.TCP, "tcp,\tSHM\r\n": conn.SHM} {
		t.Setenv("SLUICE_TRANSPORTS", value)
		t.Setenv("SLUICE_RDMA_NETS", " 10.1.0.0/16 , FD00::/64,10.2.0.1, ")
		if c := loopback(t, "tcp", want).dial(t, address); want == conn.TCP {
			wantFallback(t, c, conn.SHM, conn.Disabled, "SLUICE_TRANSPORTS")
		}
	}

	// The configuration and the network's name come first.
	t.Setenv("SLUICE_TRANSPORTS", "tcp")
	configured := loopback(t, "tcp", conn.SHM)
	configured.config.Transports = []conn.Transport{conn.SHM}
	configured.dial(t, address)
	loopback(t, "shm", conn.SHM).dial(t, address)

	t.Setenv("SLUICE_TRANSPORTS", "rdma")
	if _, err := conn.Dial("tcp", address); err == nil || !strings.Contains(err.Error(), "SLUICE_TRANSPORTS") {
		t.Errorf("a dial that no allowed transport can serve gave %v", err)
	}

	for name, bad := range map[string]string{"SLUICE_TRANSPORTS": "udp", "SLUICE_RDMA_NETS": "10.1.0.0/33"} {
		t.Setenv("SLUICE_TRANSPORTS", "")
		t.Setenv("SLUICE_RDMA_NETS", "")
		t.Setenv(name, bad)
		_, dialErr := conn.Dial("tcp", address)
		_, listenErr := conn.Listen("tcp", "127.0.0.1:0")
		for _, err := range []error{dialErr, listenErr} {
			if err == nil || !strings.Contains(err.Error(), name) || !strings.Contains(err.Error(), bad) {
				t.Errorf("%s=%s gave %v", name, bad, err)
			}
		}
	}
}

func TestCurlReachesAListener(t *testing.T) {
	if _, err := exec.LookPath("curl"); err != nil && os.Getenv("CI") == "" && !testenv.InVM() {
		t.Skip("needs curl")
	}
	host := testenv.Current().Host
	l, err := conn.Listen("tcp", net.JoinHostPort(host, "0"))
	noError(t, err)
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write([]byte("hello")) })}
	served := spawn(func() error { return server.Serve(l) })
	out, err := exec.Command("curl", "-qsS", "--noproxy", "*", "http://"+l.Addr().String()).CombinedOutput()
	if err != nil || string(out) != "hello" {
		t.Errorf("curl gave %q, %v", out, err)
	}
	noError(t, server.Close())
	if err := served.wait(t); !errors.Is(err, http.ErrServerClosed) {
		t.Error(err)
	}
}

// onDevice returns a "tcp" stack in the VM that may use RDMA and TCP.
func onDevice(t *testing.T, want conn.Transport) stack {
	if !testenv.InVM() {
		t.Skip("needs an address with an RDMA device; make test-rdma runs it")
	}
	host := testenv.Current().Host
	return stack{network: "tcp", host: host, transport: want, ctx: t.Context(), config: conn.Config{
		Transports: []conn.Transport{conn.RDMA, conn.TCP},
		RDMANets:   []netip.Prefix{netip.MustParsePrefix(host + "/24")},
	}}
}

// dialPatiently gives the emulated device time to answer before TCP is tried.
func (s stack) dialPatiently(t *testing.T, address string) duplex {
	t.Helper()
	d := s.dialer()
	d.Timeout, d.FallbackDelay = 0, testenv.Patience
	c, err := d.DialContext(s.ctx, s.network, address)
	return s.adopt(t, c, err)
}

func TestTCPUpgradesToRDMA(t *testing.T) {
	s := onDevice(t, conn.RDMA)
	iwarp := testenv.Current().Name == "siw"
	everything := s
	everything.config = conn.Config{}
	for _, address := range []string{s.anyPort(), ":0"} {
		l := everything.listenOn(t, address)
		_, port, _ := net.SplitHostPort(l.Addr().String())
		address = net.JoinHostPort(s.host, port)

		best, unlisted, local := s, s, everything
		unlisted.config.RDMANets, unlisted.transport, local.transport = nil, conn.TCP, conn.SHM
		if iwarp {
			best.transport = conn.TCP
		}
		for _, dialer := range []stack{best, unlisted, local} {
			client := dialer.dialPatiently(t, address)
			wantMirrored(t, client, dialer.accept(t, l), address)
			if dialer.transport == conn.TCP && dialer.config.RDMANets == nil {
				wantFallback(t, client, conn.RDMA, conn.Unlisted, "SLUICE_RDMA_NETS")
			} else if dialer.transport == conn.TCP {
				wantFallback(t, client, conn.RDMA, conn.Unavailable, "iWARP")
			}
		}
		if stats := l.(*conn.Listener).Stats(); slices.Contains(stats.Transports, conn.RDMA) == iwarp || stats.Accepted[conn.SHM] != 1 {
			t.Errorf("the listener says %+v", stats)
		}
	}

	// Without TCP, iWARP is used too, and no list of networks is needed.
	s.config = conn.Config{Transports: []conn.Transport{conn.RDMA}}
	s.pair(t)
}

func TestPlainServerOnAnRDMAHostSeesNoAddedBytes(t *testing.T) {
	s, plain := onDevice(t, conn.TCP), plainTCP(t)
	l := plain.listenOn(t, s.anyPort())
	client, server := s.dialPatiently(t, l.Addr().String()), plain.accept(t, l)
	noError(t, putLast(client, []byte("only this")))
	noError(t, getLast(server, []byte("only this")))
	if testenv.Current().Name == "rxe" {
		wantFallback(t, client, conn.RDMA, conn.Refused, "conn.Listen")
	}
}

func TestSilenceOnRDMACostsOneDelay(t *testing.T) {
	s := onDevice(t, conn.TCP)
	if testenv.Current().Name == "siw" {
		t.Skip("iWARP is not tried beside TCP")
	}
	silent := faulty.Wrap(testenv.Current().Provider(t), faulty.Profile{})
	silent.HangStep("Connect")
	defer silent.Release()
	s.backend.RDMA = silent
	env, l := conn.NewDialEnv(func() time.Time { return longAgo }, time.Hour, time.Hour), plainTCP(t).listenOn(t, s.anyPort())

	// Only the first dial could wait for its delay and still finish.
	for _, delay := range []time.Duration{50 * time.Millisecond, time.Hour, time.Hour} {
		d := s.dialer()
		d.FallbackDelay = delay
		c, err := d.DialIn(s.ctx, env, "tcp", l.Addr().String())
		wantFallback(t, s.adopt(t, c, err), conn.RDMA, conn.Silent, "4791")
	}
}

func TestLoopbackListenerIsPrivate(t *testing.T) {
	s := onDevice(t, conn.RDMA)
	l := loopback(t, "tcp", conn.SHM).listen(t)
	if got := l.(*conn.Listener).Stats().Transports; slices.Contains(got, conn.RDMA) {
		t.Errorf("it listens on %v", got)
	}
	_, port, _ := net.SplitHostPort(l.Addr().String())
	s.network = "rdma"
	for _, from := range []string{os.Getenv("RDMA_PEER_ADDR"), s.host} {
		_, err := s.dialFrom(t.Context(), &net.TCPAddr{IP: net.ParseIP(from)}, net.JoinHostPort(s.host, port))
		wantFatal(t, err, "dial", syscall.ECONNREFUSED)
	}
	if _, err := conn.Listen("rdma", "127.0.0.1:0"); err == nil {
		t.Error("an RDMA listener took a loopback address")
	}
}

func TestStats(t *testing.T) {
	onSluice(t, func(t *testing.T, s stack) {
		before := conn.ReadTotals().Transports[s.transport]
		client, server := s.pair(t)
		data := noise(1, 100<<10)
		sent := spawn(func() error { return putLast(client, data) })
		noError(t, getLast(server, data))
		noError(t, sent.wait(t))

		size := uint64(len(data))
		a, b := client.(*conn.Conn).Stats(), server.(*conn.Conn).Stats()
		if own := s.transport != conn.TCP; a.BytesWritten != size || a.BytesRead != 0 || b.BytesRead != size ||
			own != (a.MessagesSent > 0) || own != (b.RegisteredBytes > 0) {
			t.Errorf("the ends count %+v and %+v", a, b)
		}
		open := conn.ReadTotals().Transports[s.transport]
		noError(t, errors.Join(client.Close(), server.Close()))
		closed := conn.ReadTotals().Transports[s.transport]
		if open.Open != before.Open+2 || closed.Open != before.Open || closed.Opened != before.Opened+2 ||
			open.BytesRead != before.BytesRead+size || closed.BytesWritten != before.BytesWritten+size {
			t.Errorf("the totals went from %+v to %+v to %+v", before, open, closed)
		}
	})
}

type logBuffer struct {
	mu sync.Mutex
	bytes.Buffer
}

func (b *logBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.Buffer.Write(p)
}

func (b *logBuffer) await(t *testing.T, phrase string) {
	t.Helper()
	testenv.Eventually(t, func() error {
		b.mu.Lock()
		defer b.mu.Unlock()
		if !strings.Contains(b.String(), phrase) {
			return errors.New("the log lacks " + phrase + ":\n" + b.String())
		}
		return nil
	})
}

func TestLogAndCountersOfTrouble(t *testing.T) {
	onDefaultFabric(t, func(t *testing.T, s stack) {
		var log logBuffer
		s.config.Logger = slog.New(slog.NewTextHandler(&log, nil))
		before := conn.ReadTotals()
		lc := s.listenConfig()
		lc.Backlog = 1
		l, err := lc.Listen(context.Background(), s.network, s.anyPort())
		noError(t, err)
		defer l.Close()
		client := s.dial(t, l.Addr().String())
		_, err = s.tryDial(l.Addr().String())
		wantFatal(t, err, "dial", syscall.ECONNREFUSED)
		log.await(t, "backlog is full")
		if stats := l.(*conn.Listener).Stats(); stats.Waiting != 1 || stats.Refused != 1 {
			t.Errorf("the listener says %+v", stats)
		}

		s.accept(t, l)
		noError(t, errors.Join(client.SetLinger(0), client.Close()))
		log.await(t, "connection lost")
		if after := conn.ReadTotals(); after.Refused <= before.Refused || after.Transports[s.transport].Lost <= before.Transports[s.transport].Lost {
			t.Errorf("the totals went from %+v to %+v", before, after)
		}

		loopbackTCP := loopback(t, "tcp", conn.TCP)
		loopbackTCP.config.Logger = s.config.Logger
		loopbackTCP.dial(t, plainTCP(t).listen(t).Addr().String())
		log.await(t, "reason=refused")
	})
}
