package main

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/internal/testenv"
)

const asCommand = "SLUICE_TEST_AS_COMMAND"

func TestMain(m *testing.M) {
	if os.Getenv(asCommand) != "" {
		main()
	}
	m.Run()
}

func isReset(err error) bool { return errors.Is(err, syscall.ECONNRESET) }

func listenTCP(t *testing.T) net.Listener {
	l := must[net.Listener](t)(net.Listen("tcp", "127.0.0.1:0"))
	t.Cleanup(func() { _ = l.Close() })
	return l
}

func farProxy(t *testing.T, target string) string {
	return onFabric(start(t, "proxy", onFabric(testenv.Current().AnyPort()), "tcp://"+target))
}

// connect returns both ends of a connection through the proxies at front.
func connect(t *testing.T, front string, l net.Listener) (ends [2]*net.TCPConn) {
	deadline := time.Now().Add(testenv.Patience)
	_ = l.(*net.TCPListener).SetDeadline(deadline)
	for i, c := range []net.Conn{must[net.Conn](t)(net.Dial("tcp", front)), must[net.Conn](t)(l.Accept())} {
		t.Cleanup(func() { _ = c.Close() })
		_ = c.SetDeadline(deadline)
		ends[i] = c.(*net.TCPConn)
	}
	must[int](t)(ends[1].Write([]byte{1}))
	must[int](t)(ends[0].Read(make([]byte, 1)))
	return ends
}

func TestProxyPassesHalfClosesAndResets(t *testing.T) {
	l := listenTCP(t)
	passesHalfClosesAndResets(t, l, farProxy(t, l.Addr().String()))
}

func TestProxyOnTheNetworkSluice(t *testing.T) {
	l := listenTCP(t)
	passesHalfClosesAndResets(t, l, "sluice://"+start(t, "proxy", "sluice://"+testenv.Current().AnyPort(), "tcp://"+l.Addr().String()))
}

func passesHalfClosesAndResets(t *testing.T, l net.Listener, far string) {
	front := start(t, "proxy", "tcp://127.0.0.1:0", far)
	text := strings.Repeat("0123456789", 30000)
	for first := range 2 {
		ends := connect(t, front, l)
		for _, i := range []int{first, 1 - first} {
			sender := ends[i]
			go func() {
				_, _ = io.WriteString(sender, text)
				_ = sender.CloseWrite()
			}()
			if got, err := io.ReadAll(ends[1-i]); err != nil || string(got) != text {
				t.Fatalf("from end %d: %d bytes, %v", i, len(got), err)
			}
		}
		ends = connect(t, front, l)
		_ = ends[first].SetLinger(0)
		_ = ends[first].Close()
		if _, err := io.ReadAll(ends[1-first]); !isReset(err) {
			t.Errorf("after a reset by end %d: %v", first, err)
		}
	}
}

func TestProxyClosesInOrderOnSignal(t *testing.T) {
	l := listenTCP(t)
	far := farProxy(t, l.Addr().String())
	for _, sig := range []os.Signal{os.Interrupt, syscall.SIGTERM} {
		log := new(sharedLog)
		cmd := exec.CommandContext(t.Context(), must[string](t)(os.Executable()), "proxy", "tcp://127.0.0.1:0", far)
		cmd.Env, cmd.Stderr = append(os.Environ(), asCommand+"=1"), log
		if err := cmd.Start(); err != nil {
			t.Fatal(err)
		}
		ends := connect(t, log.await(t, `listening on (\S+) `)[1], l)
		if err := cmd.Process.Signal(sig); err != nil {
			t.Fatal(err)
		}
		for i, c := range ends {
			if _, err := io.ReadAll(c); err != nil {
				t.Errorf("%v, end %d: %v", sig, i, err)
			}
			_ = c.Close()
		}
		if err := cmd.Wait(); err != nil {
			t.Errorf("%v: %v", sig, err)
		}
	}
}

func TestProxyCarriesRedis(t *testing.T) {
	if testenv.InVM() {
		t.Skip("Redis is tested on the host; the other proxy tests cover RDMA")
	}
	for _, program := range []string{"redis-server", "redis-benchmark", "redis-cli"} {
		if _, err := exec.LookPath(program); err != nil && os.Getenv("CI") == "" {
			t.Skipf("%v; install redis-server and redis-tools", err)
		}
	}
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	defer cancel()
	free := listenTCP(t)
	_ = free.Close()
	_, port, _ := net.SplitHostPort(free.Addr().String())
	log := new(sharedLog)
	server := exec.CommandContext(ctx, "redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", t.TempDir())
	server.Stdout = log
	if err := server.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = server.Wait() })
	log.await(t, "Ready to accept")

	_, front, _ := net.SplitHostPort(start(t, "proxy", "tcp://127.0.0.1:0", farProxy(t, free.Addr().String())))
	redis := func(program, args string) string {
		out, err := exec.CommandContext(ctx, program, strings.Fields("-h 127.0.0.1 -p "+front+" "+args)...).CombinedOutput()
		if err != nil {
			t.Fatalf("%s %s: %v\n%s", program, args, err, out)
		}
		return strings.TrimSpace(string(out))
	}
	redis("redis-benchmark", "-q -c 8 -n 2000 -t incr")
	redis("redis-benchmark", "-q -c 4 -n 64 -P 4 -d 200000 -t set,get")
	for query, want := range map[string]string{"get counter:__rand_int__": "2000", "strlen key:__rand_int__": "200000"} {
		if got := redis("redis-cli", query); got != want {
			t.Errorf("%s: got %s, want %s", query, got, want)
		}
	}
}
