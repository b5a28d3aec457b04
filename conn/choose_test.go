//go:build linux

package conn_test

import (
	"errors"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

func TestFallbacksNameTheRemedy(t *testing.T) {
	aloneOnHost(t)
	before := conn.ReadTotals().Fallbacks[conn.Refused]
	onTCP := loopback("tcp", conn.TCP)
	wantFallback(t, onTCP.dial(t, plainTCP().listen(t).Addr().String()), conn.SHM, conn.Refused, "conn.Listen")
	if n := conn.ReadTotals().Fallbacks[conn.Refused] - before; n != 1 {
		t.Errorf("%d refusals were counted", n)
	}

	l := onTCP.listen(t)
	plainTCP().dial(t, l.Addr().String())
	wantFallback(t, onTCP.accept(t, l), conn.SHM, conn.PeerChoice, "conn.Dial")
	if got := loopback("tcp", conn.SHM).dial(t, l.Addr().String()).(*conn.Conn).Fallbacks(); len(got) > 0 {
		t.Errorf("the best transport has the fallbacks %v", got)
	}

	ample := rdmaStack().on("tcp").expecting(conn.TCP)
	poor, _ := ample.withPool(t, 4096)
	wantFallback(t, poor.dial(t, ample.listen(t).Addr().String()), conn.RDMA, conn.NoMemory, "memory budget")
	wantFallback(t, ample.dial(t, poor.listen(t).Addr().String()), conn.RDMA, conn.Refused, "no registered memory")
}

func TestEnvironment(t *testing.T) {
	aloneOnHost(t)
	l := loopback("tcp", conn.SHM).listen(t)
	address := l.Addr().String()
	for value, want := range map[string]conn.Transport{"": conn.SHM, "  ": conn.SHM, " Tcp ,": conn.TCP, "RDMA , tcp": conn.TCP, "tcp,\tSHM\r\n": conn.SHM} {
		t.Setenv("SLUICE_TRANSPORTS", value)
		t.Setenv("SLUICE_RDMA_NETS", " 10.1.0.0/16 , FD00::/64,10.2.0.1, ")
		if c := loopback("tcp", want).dial(t, address); want == conn.TCP {
			wantFallback(t, c, conn.SHM, conn.Disabled, "SLUICE_TRANSPORTS")
		}
	}

	// The configuration and the network's name come first.
	t.Setenv("SLUICE_TRANSPORTS", "tcp")
	configured := loopback("tcp", conn.SHM)
	configured.config.Transports = []conn.Transport{conn.SHM}
	configured.dial(t, address)
	loopback("shm", conn.SHM).dial(t, address)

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

func TestTCPUsesRDMAOnListedNetworks(t *testing.T) {
	alone(t)
	s := rdmaStack().on("tcp")
	s.needsWildcard(t)
	s.config.AutoRDMANets = false
	everything := s
	everything.config = conn.Config{}
	for _, address := range []string{s.anyPort(), ":0"} {
		l := everything.listenOn(t, address)
		address = onPortOf(t, s.host, l)

		listed, unlisted, local := s, s.expecting(conn.TCP), everything.expecting(conn.SHM)
		listed.config.RDMANets = []netip.Prefix{netip.MustParsePrefix(s.host + "/24")}
		if onIWARP() {
			listed.transport = conn.TCP
		}
		for _, dialer := range []stack{listed, unlisted, local} {
			client := dialer.dial(t, address)
			wantMirrored(t, client, dialer.accept(t, l), address)
			if dialer.transport == conn.TCP && dialer.config.RDMANets == nil {
				wantFallback(t, client, conn.RDMA, conn.Unlisted, "SLUICE_RDMA_NETS")
			} else if dialer.transport == conn.TCP {
				wantFallback(t, client, conn.RDMA, conn.Unavailable, "iWARP")
			}
		}
		if stats := statsOf(l); slices.Contains(stats.Transports, conn.RDMA) == onIWARP() || stats.Accepted[conn.SHM] != 1 {
			t.Errorf("the listener says %+v", stats)
		}
	}

	// Without TCP, iWARP is used too, and no list of networks is needed.
	s.config = conn.Config{Transports: []conn.Transport{conn.RDMA}}
	s.pair(t)
}

func TestNetworksInTheEnvironment(t *testing.T) {
	aloneOnHost(t)
	s := rdmaStack().on("tcp")
	s.config.AutoRDMANets = false
	l := s.listen(t)
	for nets, want := range map[string]conn.Transport{"": conn.TCP, " Auto ": conn.RDMA, "10.1.0.0/16, AUTO": conn.RDMA, "127.0.0.1": conn.RDMA, "10.1.0.0/16": conn.TCP} {
		t.Setenv("SLUICE_RDMA_NETS", nets)
		s.expecting(want).dial(t, l.Addr().String())
	}
}

func TestLoopbackListenerIsPrivate(t *testing.T) {
	alone(t)
	for _, network := range []string{"tcp", "sluice", "rdma"} {
		s := rdmaStack()
		s.network, s.backend.Loopback = network, false
		if network != "rdma" && !onIWARP() {
			if stats := statsOf(s.listenOn(t, ":0")); !slices.Contains(stats.Transports, conn.RDMA) {
				t.Fatalf("a wildcard on %s says %+v", network, stats)
			}
		}
		l, err := s.tryListen("127.0.0.1:0")
		if err != nil && network == "rdma" {
			continue
		}
		noError(t, err)
		if stats := statsOf(l); slices.Contains(stats.Transports, conn.RDMA) {
			t.Errorf("on %s it says %+v", network, stats)
		}
		noError(t, l.Close())
	}
}

// What one dial has found out, the next does not pay for.
func TestFailureIsRemembered(t *testing.T) {
	alone(t)
	client, server := newFaultyStack(t, faulty.Profile{}), newFaultyStack(t, faulty.Profile{})
	dialer, listener := client.on("sluice").expecting(conn.TCP), server.on("sluice")
	l := listener.listen(t)
	server.FailStep("CreateQP")
	start := time.Now()
	wantFallback(t, dialer.dial(t, l.Addr().String()), conn.RDMA, conn.Refused, "no registered memory")
	tries := len(client.Endpoints())
	for range 3 {
		wantFallback(t, dialer.dial(t, l.Addr().String()), conn.RDMA, conn.Refused, "no registered memory")
	}
	if n := len(client.Endpoints()) - tries; n > 0 && time.Since(start) < conn.FirstMemory {
		t.Errorf("later dials made %d endpoints", n)
	}

	// A dial that demands the transport tries all the same, and its success counts for all.
	server.FailStep("")
	demanding := dialer.expecting(conn.RDMA)
	demanding.config.Transports = []conn.Transport{conn.RDMA}
	demanding.dial(t, l.Addr().String())
	dialer.expecting(conn.RDMA).dial(t, l.Addr().String())
}

func TestConnectionMadeDuringAnOutageJoinsAfterIt(t *testing.T) {
	alone(t)
	for _, network := range rdmaNetworks() {
		f := newFaultyStack(t, faulty.Profile{})
		f.FailStep("Resolve")
		a, b := f.on(network).expecting(conn.TCP).pair(t)
		chat(t, a, b)
		f.FailStep("")
		chatUntilOn(t, conn.RDMA, a, b)
		wantFastPathInUse(t, a, b)
		if why := a.(*conn.Conn).Fallbacks(); slices.ContainsFunc(why, func(f conn.Fallback) bool { return f.Transport == conn.RDMA }) {
			t.Errorf("the fallbacks are still %v", why)
		}
	}
}

// rdmaNetworks returns those that may choose RDMA.
func rdmaNetworks() []string {
	if onIWARP() {
		return []string{"sluice"}
	}
	return []string{"tcp", "sluice"}
}
