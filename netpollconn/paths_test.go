//go:build linux

package netpollconn_test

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
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/cloudwego/netpoll"
	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
	"github.com/sluice-rdma/sluice/netpollconn"
)

func unwrap(c netpoll.Connection) net.Conn { return c.(interface{ Unwrap() net.Conn }).Unwrap() }

// serveOn runs a loop until the test ends.
func serveOn(t *testing.T, l net.Listener, loop netpoll.EventLoop) {
	served := make(chan error, 1)
	go func() { served <- loop.Serve(l) }()
	t.Cleanup(func() {
		if err := errors.Join(loop.Shutdown(context.Background()), <-served); err != nil {
			t.Error(err)
		}
	})
}

func echoMessage(_ context.Context, c netpoll.Connection) error {
	in, err := c.Reader().Next(messageSize)
	if err == nil {
		out, _ := c.Writer().Malloc(len(in))
		copy(out, in)
		err = c.Writer().Flush()
	}
	if err != nil {
		_ = c.Close()
	}
	return c.Reader().Release()
}

func sendMessage(c netpoll.Connection, fill byte) error {
	p, _ := c.Writer().Malloc(messageSize)
	copy(p, message(fill))
	return c.Writer().Flush()
}

func wantMessage(t *testing.T, c netpoll.Connection, fill byte) {
	t.Helper()
	if !bytes.Equal(must[[]byte](t)(c.Reader().Next(messageSize)), message(fill)) {
		t.Fatalf("message %d differs", fill)
	}
}

func roundTrip(t *testing.T, c netpoll.Connection, fill byte) {
	t.Helper()
	if err := sendMessage(c, fill); err != nil {
		t.Fatal(err)
	}
	wantMessage(t, c, fill)
}

func TestEveryNetwork(t *testing.T) {
	if testenv.InVM() {
		t.Skip("these use no device")
	}
	for _, c := range []struct{ network, setting, address, want string }{
		{"sluice", "", "127.0.0.1:0", "shm"},
		{"sluice", "off", "127.0.0.1:0", "tcp"},
		{"tcp", "off", "127.0.0.1:0", "*net.TCPConn"},
		{"unix", "", filepath.Join(t.TempDir(), "socket"), "*net.UnixConn"},
	} {
		t.Run(c.network+" "+c.setting, func(t *testing.T) {
			t.Setenv("SLUICE_TRANSPORTS", c.setting)
			l := must[net.Listener](t)(conn.Listen(c.network, c.address))
			serveOn(t, l, netpollconn.NewEventLoop(echoMessage, &netpollconn.Config{IdleTimeout: time.Minute}))
			client := must[netpoll.Connection](t)(netpollconn.NewDialer(nil).DialConnection(c.network, l.Addr().String(), testenv.Patience))
			defer client.Close()
			roundTrip(t, client, 1)
			got := fmt.Sprintf("%T", unwrap(client))
			if own, ok := unwrap(client).(*conn.Conn); ok {
				got = own.Transport().String()
			}
			if got != c.want {
				t.Errorf("got %s, want %s", got, c.want)
			}
		})
	}
}

func TestConnectionFollowsItsSwitches(t *testing.T) {
	s := card(t)
	s.config.Transports = []conn.Transport{conn.RDMA, conn.TCP}
	device := s.backend.RDMA.(*faulty.Provider)
	l := must[net.Listener](t)((&conn.ListenConfig{Config: s.injected()}).Listen(t.Context(), "sluice", testenv.RDMA().AnyPort()))
	disconnects := make(chan struct{}, 1)
	serveOn(t, l, netpollconn.NewEventLoop(echoMessage, &netpollconn.Config{
		OnDisconnect: func(context.Context, netpoll.Connection) { disconnects <- struct{}{} },
	}))
	dialer := netpollconn.NewDialer(&conn.Dialer{Config: s.injected()})
	c := must[netpoll.Connection](t)(dialer.DialConnection("sluice", l.Addr().String(), 0))
	defer c.Close()
	defer c.Reader().Release() //nolint:errcheck // it cannot fail
	_ = c.SetReadTimeout(testenv.Patience)
	own := unwrap(c).(*conn.Conn)
	awaitPath := func(path conn.Transport, switches uint64) {
		t.Helper()
		testenv.Eventually(t, func() error {
			if info := own.Info(); info.Path != path || info.Switches != switches {
				return fmt.Errorf("%+v, want %v after %d switches; %v", info, path, switches, own.Fallbacks())
			}
			return nil
		})
	}
	// Large buffers are borrowed only once the traffic calls for them.
	borrow := func() (held []byte) {
		t.Helper()
		testenv.Eventually(t, func() error {
			if err := errors.Join(c.Reader().Release(), sendMessage(c, 1)); err != nil {
				t.Fatal(err)
			}
			held = must[[]byte](t)(c.Reader().Next(messageSize))
			if lent, _ := netpollconn.Loans(c); lent == 0 {
				return errors.New("no message was lent")
			}
			return nil
		})
		return held
	}
	awaitPath(conn.RDMA, 0)

	// One message is in flight when the path fails, and a slice of each kind outlives the path.
	held := borrow()
	ends := device.Endpoints()
	ends[len(ends)-1].Silence()
	if err := sendMessage(c, 2); err != nil {
		t.Fatal(err)
	}
	unflushed, _ := c.Writer().Malloc(messageSize)
	device.FailStep("Resolve")
	ends[len(ends)-2].Break(verbs.RetryExceeded)
	wantMessage(t, c, 2)
	awaitPath(conn.TCP, 1)
	copy(unflushed, message(3))
	if err := c.Writer().Flush(); err != nil {
		t.Fatal(err)
	}
	wantMessage(t, c, 3)
	roundTrip(t, c, 4)

	// A buffer that was allocated on TCP goes out on the new path.
	unflushed, _ = c.Writer().Malloc(messageSize)
	device.FailStep("")
	awaitPath(conn.RDMA, 2)
	copy(unflushed, message(5))
	if err := c.Writer().Flush(); err != nil {
		t.Fatal(err)
	}
	wantMessage(t, c, 5)
	if !bytes.Equal(held, message(1)) || !c.IsActive() || len(disconnects) > 0 {
		t.Errorf("the held slice has changed, or the connection seemed to end: active %v, disconnects %d", c.IsActive(), len(disconnects))
	}
	borrow()
	if err := errors.Join(c.Close(), device.Violations()); err != nil {
		t.Error(err)
	}
	<-disconnects
}

const peerVariable = "NETPOLLCONN_TEST_PEER"

func greeting() []byte { return random(rand.New(rand.NewPCG(7, 0)), 10000) }

// TestPeer is the process that another test freezes. It reads a greeting and then EOF.
func TestPeer(t *testing.T) {
	network, address, ok := strings.Cut(os.Getenv(peerVariable), " ")
	if !ok {
		t.Skip("TestClosingNeedsNoPeer runs it")
	}
	c := must[net.Conn](t)(conn.Dial(network, address))
	defer c.Close()
	must[int](t)(c.Write([]byte{1}))
	if got, err := io.ReadAll(c); err != nil || !bytes.Equal(got, greeting()) {
		t.Fatalf("%d bytes, %v", len(got), err)
	}
}

// With a long CloseTimeout, a call that needed the peer would not return.
func TestClosingNeedsNoPeer(t *testing.T) {
	for _, network := range []string{testenv.Current().Network, "sluice"} {
		for _, end := range []string{"Close", "Shutdown"} {
			t.Run(network+" "+end, func(t *testing.T) {
				ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
				defer cancel()
				lc := conn.ListenConfig{Config: conn.Config{CloseTimeout: time.Hour}}
				if testenv.InVM() {
					lc.Transports = []conn.Transport{conn.RDMA, conn.TCP}
				}
				l := must[net.Listener](t)(lc.Listen(ctx, network, testenv.Current().AnyPort()))
				heard := make(chan netpoll.Connection, 1)
				loop := netpollconn.NewEventLoop(func(_ context.Context, c netpoll.Connection) error {
					defer func() { heard <- c }()
					return errors.Join(c.Reader().Skip(1), c.Reader().Release())
				}, nil)
				go loop.Serve(l)         //nolint:errcheck // it ends at Shutdown
				defer loop.Shutdown(ctx) //nolint:errcheck // one case checks it

				var out bytes.Buffer
				peer := exec.CommandContext(ctx, must[string](t)(os.Executable()), "-test.run=^TestPeer$")
				peer.Env = append(os.Environ(), peerVariable+"="+network+" "+l.Addr().String(), "GORACE=atexit_sleep_ms=0")
				peer.Stdout, peer.Stderr = &out, &out
				if err := peer.Start(); err != nil {
					t.Fatal(err)
				}
				c := within(ctx, t, heard)
				if own := unwrap(c).(*conn.Conn); own.Transport().String() != testenv.Current().Network {
					t.Fatal(own.Fallbacks())
				}
				freeze(t, peer.Process)
				ended := make(chan error, 1)
				go func() {
					_, err := c.Write(greeting())
					if end == "Close" {
						ended <- errors.Join(err, c.Close())
					} else {
						ended <- errors.Join(err, loop.Shutdown(ctx))
					}
				}()
				if err := errors.Join(within(ctx, t, ended), peer.Process.Signal(syscall.SIGCONT), peer.Wait()); err != nil {
					t.Errorf("%v\n%s", err, &out)
				}
			})
		}
	}
}

func within[T any](ctx context.Context, t *testing.T, ch <-chan T) (v T) {
	t.Helper()
	select {
	case v = <-ch:
	case <-ctx.Done():
		t.Fatal("still waiting")
	}
	return v
}

func freeze(t *testing.T, p *os.Process) {
	t.Helper()
	err := p.Signal(syscall.SIGSTOP)
	for again := err == nil; again; again = errors.Is(err, unix.EINTR) {
		err = unix.Waitid(unix.P_PID, p.Pid, new(unix.Siginfo), unix.WSTOPPED, nil)
	}
	if err != nil {
		t.Fatal(err)
	}
}
