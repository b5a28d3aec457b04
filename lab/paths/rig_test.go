//go:build linux

package paths

import (
	"errors"
	"flag"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

var long = flag.Bool("long", false, "run at full length")

const roleVariable = "SLUICE_TEST_ROLE"

// setUp has a routing table, ahead of the local one, that sends this host's packets for its
// own addresses across a cable. cleanUp removes all whose name starts with "lab".
const (
	setUp         = `modprobe -a tcp_diag bonding sch_ingress cls_u32 act_gact; ip rule add pref 50 iif lo to 198.18.0.0/16 table 200`
	removeDevices = `for d in /sys/class/infiniband/lab*; do [ ! -e $d ] || rdma link del ${d##*/} & done; wait`
	cleanUp       = removeDevices + `
for d in /sys/class/net/lab*; do echo link del ${d##*/}; done | ip -force -batch - 2>/dev/null || true
for n in /run/netns/lab*; do [ ! -e $n ] || ip netns del ${n##*/}; done
ip rule del pref 50`
)

// The tests run in a child, because a device cannot be deleted while a process has it open.
func TestMain(m *testing.M) {
	switch role := os.Getenv(roleVariable); {
	case role == "puppet":
		obey()
	case role != "" || !testenv.InVM():
		os.Exit(m.Run())
	}
	tests := exec.Command(os.Args[0], os.Args[1:]...)
	tests.Env, tests.Stdout, tests.Stderr = append(os.Environ(), roleVariable+"=tests"), os.Stdout, os.Stderr
	if err := errors.Join(script(setUp), tests.Run(), script(cleanUp)); err != nil {
		fmt.Fprintln(os.Stderr, "FAIL:", err)
		os.Exit(1)
	}
}

func inVM(t *testing.T) {
	if !testenv.InVM() {
		t.Skip("needs lab/rdma-vm")
	}
}

// withPuppets is inVM for a test whose own process opens no device. It can remove them at its end,
// and each that stays slows the start of every later process.
func withPuppets(t *testing.T) {
	inVM(t)
	t.Cleanup(func() { must(t, script(removeDevices)) })
}

func onIWARP() bool { return testenv.Current().Name == "siw" }

func onRoCE(t *testing.T) {
	if testenv.Current().Name != "rxe" {
		t.Skip("needs lab/rdma-vm with VM_FABRIC=rxe")
	}
}

// sideBySide runs all the tests at once, which t.Parallel would not on two processors.
func sideBySide(t *testing.T, tests map[string]func(*testing.T)) {
	var wg sync.WaitGroup
	for name, test := range tests {
		wg.Go(func() { t.Run(name, test) })
	}
	wg.Wait()
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func script(text string) error {
	if out, err := exec.Command("sh", "-ec", text).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", text, err, out)
	}
	return nil
}

// batch gives ip, tc or rdma several lines, since starting a program is slow in the guest.
func batch(t *testing.T, program, lines string) {
	t.Helper()
	words := strings.Fields(program + " -b -")
	cmd := exec.Command(words[0], words[1:]...)
	cmd.Stdin = strings.NewReader(lines + "\n")
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%s %s: %v\n%s", program, lines, err, out)
	}
}

func since(start time.Time) time.Duration { return time.Since(start).Round(10 * time.Millisecond) }

// far is the Config of a program whose peer is on another host, and so has no shm.
func far() conn.Config {
	return conn.Config{Transports: []conn.Transport{conn.RDMA, conn.TCP}, RDMANets: []netip.Prefix{netip.MustParsePrefix("198.18.0.0/16")}}
}

func listen(t *testing.T, network, address string, cfg conn.Config) *conn.Listener {
	t.Helper()
	l, err := (&conn.ListenConfig{Config: cfg}).Listen(t.Context(), network, address)
	must(t, err)
	t.Cleanup(func() { _ = l.Close() })
	// Listen does not wait for a slow survey of the devices, and the guest has many.
	ln := l.(*conn.Listener)
	testenv.Eventually(t, func() error {
		if s := ln.Stats(); !slices.Contains(s.Transports, conn.RDMA) {
			return fmt.Errorf("the listener has no RDMA: %v", s.Fallbacks)
		}
		return nil
	})
	return ln
}

func at(host string, l net.Listener) string {
	return net.JoinHostPort(host, fmt.Sprint(l.Addr().(*net.TCPAddr).Port))
}

func adopt(t *testing.T) func(net.Conn, error) *conn.Conn {
	return func(c net.Conn, err error) *conn.Conn {
		t.Helper()
		must(t, err)
		t.Cleanup(func() { _, _ = c.(*conn.Conn).SetLinger(0), c.Close() })
		return c.(*conn.Conn)
	}
}

func dial(network, address string, cfg conn.Config) (net.Conn, error) {
	return (&conn.Dialer{Config: cfg}).Dial(network, address)
}

// joinedPair fails the test unless the connection is on RDMA at both ends.
func joinedPair(t *testing.T, l *conn.Listener, network, host string, cfg conn.Config) (dialer, acceptor *conn.Conn) {
	t.Helper()
	dialer = adopt(t)(dial(network, at(host, l), cfg))
	must(t, awaitPath(dialer, "rdma"))
	acceptor = adopt(t)(l.Accept())
	must(t, awaitPath(acceptor, "rdma"))
	return dialer, acceptor
}

// awaitPath outwaits the bound on a question, which a busy guest can miss.
func awaitPath(c *conn.Conn, want string) error {
	for start := time.Now(); c.Info().Path.String() != want; time.Sleep(10 * time.Millisecond) {
		if time.Since(start) > testenv.Patience/2 {
			return fmt.Errorf("want %s, and have %+v after %v", want, c.Info(), c.Fallbacks())
		}
	}
	return nil
}
