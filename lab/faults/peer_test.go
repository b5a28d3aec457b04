//go:build linux

package faults

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

func init() {
	roles["firehose"] = func(args []string) error {
		c, err := dialAcross(args[0], conn.Config{})
		if err == nil {
			_, err = io.CopyN(c, noise(), 1<<30)
		}
		return err
	}
}

func start(t *testing.T, role string, args ...string) *exec.Cmd {
	cmd := exec.Command("/proc/self/exe", args...)
	cmd.Env = append(os.Environ(), roleVariable+"="+role)
	must(t, cmd.Start())
	t.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	return cmd
}

// The pool holds few connections, so a leak of one buffer in each would soon show.
func TestPeerKilledAgainAndAgain(t *testing.T) {
	inVM(t)
	var lc conn.ListenConfig
	testenv.Inject(&lc, backend.Set{Pool: testenv.NewPool(t, 512<<10)})
	l, err := lc.Listen(t.Context(), "rdma", testenv.Current().AnyPort())
	must(t, err)
	defer l.Close()
	for i := range length(6, 200) {
		peer := start(t, "firehose", l.Addr().String())
		must(t, l.(*conn.Listener).SetDeadline(time.Now().Add(testenv.Patience)))
		c := adopt(t)(l.Accept())
		var got bytes.Buffer
		_, err := io.CopyN(&got, c, 1+rand.Int64N(300<<10))
		must(t, errors.Join(err, peer.Process.Kill()))
		_, err = io.Copy(&got, c)
		// The end is TCP's own if the last bytes overflowed to that.
		if err != nil && !errors.Is(err, syscall.ECONNRESET) || !bytes.Equal(got.Bytes(), noiseOf(got.Len())) {
			t.Fatalf("kill %d: %v after %d bytes, or the bytes differ", i, err, got.Len())
		}
		_, _ = c.Close(), peer.Wait()
	}
}

func TestForeignClient(t *testing.T) {
	besideTCP(t)
	l := listen(t, conn.Config{})
	host, port, _ := net.SplitHostPort(l.Addr().String())
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	defer cancel()
	out, err := exec.CommandContext(ctx, "rping", "-c", "-C", "1", "-a", host, "-p", port, "-I", os.Getenv("RDMA_PEER_ADDR")).CombinedOutput()
	if err == nil || !bytes.Contains(out, []byte("REJECTED")) || l.(*conn.Listener).Stats().Refused != 1 {
		t.Errorf("rping: %v\n%s", err, out)
	}
	must(t, exchange(adopt(t)(dialAcross(l.Addr().String(), conn.Config{})), adopt(t)(l.Accept()), 1000))
}

func TestForeignServer(t *testing.T) {
	besideTCP(t)
	host := testenv.Current().Host
	plain, err := net.Listen("tcp", host+":7174")
	must(t, err)
	defer plain.Close()
	server := exec.Command("rping", "-s", "-C", "1", "-a", host, "-p", "7174")
	must(t, server.Start())
	t.Cleanup(func() { _, _ = server.Process.Kill(), server.Wait() })
	testenv.Eventually(t, func() error {
		table, err := exec.Command("rdma", "resource", "show", "cm_id").Output()
		if err == nil && !bytes.Contains(table, []byte(":7174 ")) {
			err = errors.New("rping does not listen")
		}
		return err
	})
	_, err = dialAcross(host+":7174", conn.Config{})
	if !errors.Is(err, syscall.ECONNREFUSED) || !strings.Contains(err.Error(), "not a Sluice peer") {
		t.Errorf("got %v", err)
	}
}

func init() {
	// It connects to itself until it has that many ends or is refused, and then uses them all.
	roles["crowd"] = func(args []string) error {
		want, _ := strconv.Atoi(args[0])
		l, err := conn.Listen("rdma", testenv.Current().AnyPort())
		if err != nil {
			return err
		}
		var ends []net.Conn
		for len(ends) < want {
			c, err := dialAcross(l.Addr().String(), conn.Config{})
			if err != nil {
				fmt.Println("refused:", err)
				break
			}
			peer, err := l.Accept()
			if err != nil {
				return err
			}
			ends = append(ends, c, peer)
		}
		size, _ := strconv.Atoi(args[1])
		var calls []<-chan error
		for i := 0; i < len(ends); i += 2 {
			calls = append(calls, spawn(func() error { return exchange(ends[i], ends[i+1], size) }))
		}
		for _, call := range calls {
			err = errors.Join(err, <-call)
		}
		fmt.Println(len(ends), "ends worked")
		return err
	}
}

// crowd runs that role under the given commands, and returns its output.
func crowd(t *testing.T, ends, size int, wrappers string) string {
	inVM(t)
	program, err := os.ReadFile("/proc/self/exe")
	must(t, errors.Join(err, os.WriteFile("/dev/shm/crowd", program, 0o755))) // where any user can run it
	cmd := exec.CommandContext(t.Context(), "sh", "-c", fmt.Sprint("exec ", wrappers, " /dev/shm/crowd ", ends, " ", size))
	cmd.Dir, cmd.Env = "/", append(os.Environ(), roleVariable+"=crowd")
	out, err := cmd.CombinedOutput()
	t.Logf("%s", out)
	if err != nil {
		t.Error(err)
	}
	return string(out)
}

func unprivileged(memlock int) string {
	return fmt.Sprintf("prlimit --memlock=%d setpriv --reuid 65534 --regid 65534 --clear-groups", memlock)
}

func TestMemlockOf64KiB(t *testing.T) {
	if out := crowd(t, 100, 100<<10, unprivileged(64<<10)); !strings.Contains(out, "RLIMIT_MEMLOCK") {
		t.Error("the refusal does not name the limit")
	}
}

// Both ends of each connection are in the one process, and share its limit.
func TestMemlockOf8MiB(t *testing.T) {
	if out := crowd(t, 100, length(64<<10, 1<<20), unprivileged(8<<20)); !strings.Contains(out, "100 ends worked") {
		t.Error("the limit has no room for 100 ends")
	}
}

func TestThousandConnections(t *testing.T) {
	ends := length(100, 2000)
	if out := crowd(t, ends, 16<<10, "prlimit --nofile=16384"); !strings.Contains(out, fmt.Sprint(ends, " ends worked")) {
		t.Error("some were refused")
	}
}
