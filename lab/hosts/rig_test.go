//go:build linux

package hosts

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

const roleVariable = "SLUICE_TEST_ROLE"

// cleanUp removes the devices and links that the tests add.
const cleanUp = `for d in /sys/class/infiniband/extra*; do [ ! -e $d ] || rdma link del ${d##*/}; done
for d in /sys/class/net/extra*; do [ ! -e $d ] || ip link del ${d##*/}; done`

// The tests run in a child, because a device cannot be deleted while a process has it open.
func TestMain(m *testing.M) {
	if os.Getenv(roleVariable) != "" || !testenv.InVM() {
		os.Exit(m.Run())
	}
	tests := self("tests", os.Args[1:]...)
	tests.Stdout, tests.Stderr = os.Stdout, os.Stderr
	if err := errors.Join(tests.Run(), exec.Command("sh", "-ec", cleanUp).Run()); err != nil {
		fmt.Fprintln(os.Stderr, "FAIL:", err)
		os.Exit(1)
	}
}

func self(role string, args ...string) *exec.Cmd {
	cmd := exec.Command(os.Args[0], args...)
	cmd.Env = append(os.Environ(), roleVariable+"="+role)
	return cmd
}

func onFabric(t *testing.T, name string) {
	if testenv.Current().Name != name {
		t.Skip("needs lab/rdma-vm with VM_FABRIC=" + name)
	}
}

var own, peer = os.Getenv("RDMA_ADDR"), os.Getenv("RDMA_PEER_ADDR")

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func run(t *testing.T, input, name string, args ...string) {
	t.Helper()
	cmd := exec.Command(name, args...)
	cmd.Stdin = strings.NewReader(input)
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v %s: %v\n%s", cmd, input, err, out)
	}
}

func ip(t *testing.T, commands ...string) {
	t.Helper()
	run(t, strings.Join(commands, "\n")+"\n", "ip", "-batch", "-")
}

// addLink makes an interface with an address and no RDMA device. Its name starts with "extra".
func addLink(t *testing.T, name, addr string) {
	ip(t, "link add "+name+" type veth peer name far"+name, "link set far"+name+" up", "link set "+name+" up", "addr add "+addr+"/24 dev "+name)
}

func addRoCE(t *testing.T, link string) {
	run(t, "", "rdma", "link", "add", link, "type", "rxe", "netdev", link)
}

// far is how a client on another host sees things: it has no shm.
var far = conn.Config{
	Transports: []conn.Transport{conn.RDMA, conn.TCP},
	RDMANets:   []netip.Prefix{netip.MustParsePrefix("192.0.2.0/24"), netip.MustParsePrefix("198.18.0.0/15")},
}

// serve echoes on address until t ends.
func serve(t *testing.T, network, address string, cfg conn.Config) *conn.Listener {
	t.Helper()
	l, err := (&conn.ListenConfig{Config: cfg}).Listen(t.Context(), network, address)
	must(t, err)
	t.Cleanup(func() { _ = l.Close() })
	go func() {
		for c, err := l.Accept(); err == nil; c, err = l.Accept() {
			go func() {
				defer c.Close()
				_, _ = io.Copy(c, c)
			}()
		}
	}()
	return l.(*conn.Listener)
}

func at(host string, l interface{ Addr() net.Addr }) string {
	return net.JoinHostPort(host, strconv.Itoa(l.Addr().(*net.TCPAddr).Port))
}

// farDialer dials from the address from, if that is not empty.
func farDialer(from string) *conn.Dialer {
	d := &conn.Dialer{Config: far}
	if from != "" {
		d.LocalAddr = &net.TCPAddr{IP: net.ParseIP(from)}
	}
	return d
}

// visit dials, wants the transport and a fallback with the words, and echoes several packets.
func visit(d *conn.Dialer, network, address string, want conn.Transport, words string) error {
	dialled, err := d.Dial(network, address)
	if err != nil {
		return err
	}
	c := dialled.(*conn.Conn)
	defer c.Close()
	if c.Transport() != want || !strings.Contains(fmt.Sprint(c.Fallbacks()), words) {
		return fmt.Errorf("%s gave %v with %v, want %v with %q", address, c.Transport(), c.Fallbacks(), want, words)
	}
	_ = c.SetDeadline(time.Now().Add(testenv.Patience))
	sent := bytes.Repeat([]byte("sluice"), 2000)
	got := make([]byte, len(sent))
	_, err = c.Write(sent)
	if err == nil {
		_, err = io.ReadFull(c, got)
	}
	if err == nil && !bytes.Equal(got, sent) {
		return errors.New("the bytes differ")
	}
	return err
}

// awaitRDMA waits until l says that it is on RDMA, or for a fallback that has the words.
func awaitRDMA(t *testing.T, l *conn.Listener, unless string) {
	t.Helper()
	testenv.Eventually(t, func() error {
		s := l.Stats()
		if slices.Contains(s.Transports, conn.RDMA) != (unless == "") || !strings.Contains(fmt.Sprint(s.Fallbacks), unless) {
			return fmt.Errorf("the listener says %+v", s)
		}
		return nil
	})
}

func awaitVisit(t *testing.T, address string) {
	t.Helper()
	testenv.Eventually(t, func() error { return visit(farDialer(""), "rdma", address, conn.RDMA, "") })
}
