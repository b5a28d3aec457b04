//go:build linux

package quirks

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

var (
	// The addresses of rdma0 and rdma1.
	near, far = os.Getenv("RDMA_ADDR"), os.Getenv("RDMA_PEER_ADDR")
	// folder is shared with the shim. It is set only in a test's own process.
	folder = os.Getenv("QUIRKS")
)

// under runs t again in a new process that has the quirks, and reports whether this is that process.
func under(t *testing.T, quirks ...string) bool { return inside(t, nil, quirks...) }

// inside is like under, and starts the process through a wrapper such as unshare.
func inside(t *testing.T, wrapper []string, quirks ...string) bool {
	if folder != "" {
		return true
	}
	if testenv.Current().Name != "rxe" {
		t.Skip("needs Soft-RoCE in lab/rdma-vm")
	}
	shim := os.Getenv("QUIRKS_SHIM")
	if shim == "" {
		t.Fatal("QUIRKS_SHIM is not set; run this through make test-rdma, which builds the shim")
	}
	dir, err := os.MkdirTemp("/dev/shm", "quirks")
	must(t, err)
	defer os.RemoveAll(dir)
	for _, quirk := range quirks {
		must(t, os.WriteFile(filepath.Join(dir, quirk), nil, 0o600))
	}
	only := "^" + strings.ReplaceAll(t.Name(), "/", "$/^") + "$"
	args := slices.Concat(wrapper, []string{"env", "LD_PRELOAD=" + shim, "QUIRKS=" + dir, os.Args[0], "-test.v", "-test.timeout=100s", "-test.run", only})
	out, err := exec.Command(args[0], args[1:]...).CombinedOutput()
	if err != nil || !bytes.Contains(out, []byte("--- PASS: "+t.Name()+" ")) {
		t.Errorf("%v\n%s", err, out)
	}
	return false
}

func begin(t *testing.T, quirk string) {
	must(t, os.WriteFile(filepath.Join(folder, quirk), nil, 0o600))
}
func end(t *testing.T, quirk string) { must(t, os.Remove(filepath.Join(folder, quirk))) }

// calls returns the lines of the shim's record that start with one of the prefixes.
func calls(t *testing.T, prefixes ...string) []string {
	text, err := os.ReadFile(filepath.Join(folder, "calls"))
	must(t, err)
	return slices.DeleteFunc(strings.Split(string(text), "\n"), func(line string) bool {
		return !slices.ContainsFunc(prefixes, func(p string) bool { return strings.HasPrefix(line, p) })
	})
}

func awaitCalls(t *testing.T, n int, prefix string) {
	t.Helper()
	testenv.Eventually(t, func() error {
		if got := len(calls(t, prefix)); got < n {
			return fmt.Errorf("%d calls of %q, want %d", got, prefix, n)
		}
		return nil
	})
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantWords(t *testing.T, err error, words ...string) {
	t.Helper()
	for _, w := range words {
		if err == nil || !strings.Contains(err.Error(), w) {
			t.Errorf("got %v, want an error with %q", err, w)
		}
	}
}

func shell(t *testing.T, script string) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), testenv.Patience)
	defer cancel()
	cmd := exec.CommandContext(ctx, "sh", "-ec", script)
	cmd.Env, cmd.WaitDelay = []string{"PATH=" + os.Getenv("PATH")}, time.Second
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", script, err, out)
	}
	return string(out)
}

// remote is how a peer on another host connects on the network tcp.
var remote = conn.Config{Transports: []conn.Transport{conn.RDMA, conn.TCP}, RDMANets: []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24")}}

func listen(network, host string, cfg conn.Config) (net.Listener, error) {
	return (&conn.ListenConfig{Config: cfg}).Listen(context.Background(), network, net.JoinHostPort(host, "0"))
}

// serve starts an echo server that lasts as long as the process, and returns its port.
func serve(t *testing.T, network, host string, cfg conn.Config) string {
	t.Helper()
	l, err := listen(network, host, cfg)
	must(t, err)
	go func() {
		for {
			c, err := l.Accept()
			if err != nil {
				return
			}
			go func() {
				defer c.Close()
				_, _ = io.Copy(c, c)
			}()
		}
	}()
	return fmt.Sprint(":", l.Addr().(*net.TCPAddr).Port)
}

// dial leaves the source to the routing table if from is empty.
func dial(network, from, address string, cfg conn.Config) (*conn.Conn, error) {
	d := conn.Dialer{Config: cfg}
	if from != "" {
		d.LocalAddr = &net.TCPAddr{IP: net.ParseIP(from)}
	}
	c, err := d.Dial(network, address)
	if err != nil {
		return nil, err
	}
	return c.(*conn.Conn), c.SetDeadline(time.Now().Add(testenv.Patience))
}

// connect dials, has the connection join, and checks that small and large writes come back.
func connect(t *testing.T, network, from, address string, cfg conn.Config) *conn.Conn {
	t.Helper()
	c, err := dial(network, from, address, cfg)
	must(t, err)
	c.Transport()
	must(t, errors.Join(echo(c, 1), echo(c, 20<<10)))
	wantNoSwitch(t, c)
	return c
}

// wantNoSwitch is needed because TCP would hide the failure of a path.
func wantNoSwitch(t *testing.T, c *conn.Conn) {
	t.Helper()
	if info := c.Info(); info.Switches > 0 {
		t.Fatalf("the path has failed: %+v", info)
	}
}

func noise(size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}

func echo(c net.Conn, size int) error {
	sent, got := noise(size), make([]byte, size)
	if _, err := c.Write(sent); err != nil {
		return err
	}
	if _, err := io.ReadFull(c, got); err != nil {
		return err
	}
	if !bytes.Equal(sent, got) {
		return errors.New("the bytes differ")
	}
	return nil
}
