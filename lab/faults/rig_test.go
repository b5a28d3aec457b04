//go:build linux

package faults

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

var long = flag.Bool("long", false, "run at full length")

func length(short, full int) int {
	if *long {
		return full
	}
	return short
}

// roles are the programs that the test binary can be run as.
var roles = map[string]func(args []string) error{}

const roleVariable = "SLUICE_TEST_ROLE"

func TestMain(m *testing.M) {
	if name := os.Getenv(roleVariable); name != "" {
		if err := roles[name](os.Args[1:]); err != nil {
			fmt.Fprintln(os.Stderr, name+":", err)
			os.Exit(1)
		}
		os.Exit(0)
	}
	testenv.Main(m)
}

func inVM(t *testing.T) {
	if !testenv.InVM() {
		t.Skip("needs the two devices of lab/rdma-vm")
	}
}

// besideTCP is for a test that needs the RDMA port of a TCP port's number, which iWARP does not have.
func besideTCP(t *testing.T) {
	if testenv.Current().Name != "rxe" {
		t.Skip("needs lab/rdma-vm with VM_FABRIC=rxe")
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func shell(t *testing.T, script string) {
	t.Helper()
	if out, err := exec.Command("sh", "-ec", script).CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", script, err, out)
	}
}

// damageCable applies netem's settings to both directions, until t ends.
func damageCable(t *testing.T, settings string) {
	shell(t, "for d in veth0 veth1; do tc qdisc add dev $d root netem "+settings+"; done")
	t.Cleanup(func() { shell(t, "for d in veth0 veth1; do tc qdisc del dev $d root; done") })
}

func listen(t *testing.T, cfg conn.Config) net.Listener {
	l, err := (&conn.ListenConfig{Config: cfg}).Listen(t.Context(), "rdma", testenv.Current().AnyPort())
	must(t, err)
	t.Cleanup(func() { _ = l.Close() })
	must(t, l.(*conn.Listener).SetDeadline(time.Now().Add(testenv.Patience)))
	return l
}

// dialAcross dials from the other device.
func dialAcross(address string, cfg conn.Config) (net.Conn, error) {
	d := conn.Dialer{Config: cfg, LocalAddr: &net.TCPAddr{IP: net.ParseIP(os.Getenv("RDMA_PEER_ADDR"))}}
	return d.Dial("rdma", address)
}

func adopt(t *testing.T) func(net.Conn, error) *conn.Conn {
	return func(c net.Conn, err error) *conn.Conn {
		t.Helper()
		must(t, err)
		t.Cleanup(func() { _, _ = c.(*conn.Conn).SetLinger(0), c.Close() })
		must(t, c.SetDeadline(time.Now().Add(2*testenv.Patience)))
		return c.(*conn.Conn)
	}
}

func pairAcross(t *testing.T, cfg conn.Config) (dialer, acceptor *conn.Conn) {
	l := listen(t, cfg)
	return adopt(t)(dialAcross(l.Addr().String(), cfg)), adopt(t)(l.Accept())
}

func noise() io.Reader { return rand.NewChaCha8([32]byte{}) }

func noiseOf(size int) []byte {
	b := make([]byte, size)
	_, _ = io.ReadFull(noise(), b)
	return b
}

func spawn(f func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return done
}

// exchange sends size bytes each way at once, and checks them.
func exchange(a, b net.Conn, size int) (err error) {
	data := noiseOf(size)
	var calls []<-chan error
	for _, c := range []net.Conn{a, b} {
		calls = append(calls, spawn(func() error {
			_, err := c.Write(data)
			return err
		}), spawn(func() error {
			got := make([]byte, size)
			_, err := io.ReadFull(c, got)
			if err == nil && !bytes.Equal(got, data) {
				err = errors.New("the bytes differ")
			}
			return err
		}))
	}
	for _, call := range calls {
		err = errors.Join(err, <-call)
	}
	return err
}
