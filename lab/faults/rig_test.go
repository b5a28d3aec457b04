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
	"strings"
	"syscall"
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

// damageCable applies netem's settings to both directions, until t ends or mend is called.
func damageCable(t *testing.T, settings string) (mend func()) {
	shell(t, "for d in veth0 veth1; do tc qdisc add dev $d root netem "+settings+"; done")
	mended := false
	mend = func() {
		if !mended {
			mended = true
			shell(t, "for d in veth0 veth1; do tc qdisc del dev $d root; done")
		}
	}
	t.Cleanup(mend)
	return mend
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
	defer l.Close()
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

func readForever(c net.Conn) error {
	for buf := make([]byte, 64<<10); ; {
		if _, err := c.Read(buf); err != nil {
			return err
		}
	}
}

func writeForever(c net.Conn) error {
	for buf := make([]byte, 64<<10); ; {
		if _, err := c.Write(buf); err != nil {
			return err
		}
	}
}

// wantLost checks that a call ends with a reset that names a cause. The guest's
// clock is too uneven to hold it to the liveness timeout itself, so the bound is
// one that the default timeout would miss.
func wantLost(t *testing.T, what string, call <-chan error, since time.Time) {
	t.Helper()
	err := <-call
	took := time.Since(since)
	t.Logf("%s ended after %v: %v", what, took.Round(time.Millisecond), err)
	named := false
	for _, cause := range []string{"liveness timeout", "retry exceeded", "disconnected", "the link was lost"} {
		named = named || strings.Contains(fmt.Sprint(err), cause)
	}
	if !errors.Is(err, syscall.ECONNRESET) || !named || took > 20*time.Second {
		t.Errorf("%s: want a timely reset with its cause", what)
	}
}
