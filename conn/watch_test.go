//go:build linux

package conn_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/stream"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

// These helpers look at connections and listeners. Only wantFallback makes one join.

func wantFallback(t *testing.T, c net.Conn, passed conn.Transport, reason conn.Reason, remedy string) {
	t.Helper()
	got := c.(*conn.Conn).Fallbacks()
	if !slices.ContainsFunc(got, func(f conn.Fallback) bool {
		return f.Transport == passed && f.Reason == reason && strings.Contains(f.Detail, remedy)
	}) {
		t.Errorf("the fallbacks are %v, want %v %s with %q", got, passed, reason, remedy)
	}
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

func (b *logBuffer) logger(level slog.Level) *slog.Logger {
	return slog.New(slog.NewTextHandler(b, &slog.HandlerOptions{Level: level}))
}

func (b *logBuffer) text() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.String()
}

// onPath says which of the ends does not have that path.
func onPath(path conn.Transport, ends ...net.Conn) error {
	for _, c := range ends {
		if s := conn.StatusOf(c); s.Info.Path != path {
			return fmt.Errorf("%+v, want %v: %v", s.Info, path, s.Fallbacks)
		}
	}
	return nil
}

func awaitPath(t *testing.T, path conn.Transport, ends ...net.Conn) {
	t.Helper()
	testenv.Eventually(t, func() error { return onPath(path, ends...) })
}

// chat makes enough round trips for a connection to count as busy.
func chat(t *testing.T, a, b net.Conn) {
	t.Helper()
	noError(t, errors.Join(a.SetDeadline(patience()), b.SetDeadline(patience())))
	for range 40 {
		wantWorking(t, a, b)
	}
}

// chatUntilOn keeps a connection busy until it has that path, and then uses the path.
func chatUntilOn(t *testing.T, path conn.Transport, a, b net.Conn) {
	t.Helper()
	testenv.Eventually(t, func() error {
		chat(t, a, b)
		return onPath(path, a, b)
	})
	chat(t, a, b)
}

func socketOf(t *testing.T, c net.Conn) syscall.RawConn {
	t.Helper()
	tcp, plain := c.(*net.TCPConn)
	if !plain {
		tcp = stream.Of(c.(*conn.Conn)).Socket().TCP
	}
	raw, err := tcp.SyscallConn()
	noError(t, err)
	return raw
}

func socketOption(t *testing.T, raw syscall.RawConn, level, option int) (value int) {
	t.Helper()
	var err error
	noError(t, raw.Control(func(fd uintptr) { value, err = unix.GetsockoptInt(int(fd), level, option) }))
	noError(t, err)
	return value
}

// sentOnTCP returns how many bytes have left the connection's socket.
func sentOnTCP(t *testing.T, c net.Conn) int {
	t.Helper()
	var info *unix.TCPInfo
	var err error
	noError(t, socketOf(t, c).Control(func(fd uintptr) { info, err = unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO) }))
	noError(t, err)
	return int(info.Bytes_sent)
}

// wantFastPathInUse checks that bytes pass TCP by, in both directions.
func wantFastPathInUse(t *testing.T, a, b net.Conn) {
	t.Helper()
	testenv.Eventually(t, func() error {
		before, data := sentOnTCP(t, a)+sentOnTCP(t, b), noise(0, 1000)
		noError(t, errors.Join(put(a, data), get(b, data), put(b, data), get(a, data)))
		if n := sentOnTCP(t, a) + sentOnTCP(t, b) - before; n >= len(data) {
			return fmt.Errorf("TCP carried %d bytes", n)
		}
		return nil
	})
}

func statsOf(l net.Listener) conn.ListenerStats { return l.(*conn.Listener).Stats() }

func awaitTransports(t *testing.T, l net.Listener, want ...conn.Transport) {
	t.Helper()
	testenv.Eventually(t, func() error {
		if stats := l.(*conn.Listener).Stats(); !slices.Equal(stats.Transports, want) {
			return fmt.Errorf("the listener says %+v, want %v", stats, want)
		}
		return nil
	})
}

func awaitHung(t *testing.T, s *faultyStack) {
	t.Helper()
	testenv.Eventually(t, func() error {
		if s.Hung() == 0 {
			return errors.New("no call hangs")
		}
		return nil
	})
}

// wantOnlyTheseBytes checks that nothing is added in either direction, where the server speaks first.
func wantOnlyTheseBytes(t *testing.T, client, server duplex) {
	t.Helper()
	noError(t, errors.Join(putLast(server, []byte("banner")), getLast(client, []byte("banner"))))
	noError(t, errors.Join(putLast(client, []byte("request")), getLast(server, []byte("request"))))
}

func addrOf(a net.Addr) netip.AddrPort { return netip.MustParseAddrPort(a.String()) }

func patient(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	t.Cleanup(cancel)
	return ctx
}

// echoAll serves l until it closes.
func echoAll(l net.Listener) {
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
}

// converse is a whole connection to echoAll.
func converse(c net.Conn, err error) error {
	if err != nil {
		return err
	}
	defer c.Close()
	_ = c.SetDeadline(patience())
	if err := put(c, []byte("hello")); err != nil {
		return err
	}
	return get(c, []byte("hello"))
}

// serveTCP runs a plain server until t ends.
func serveTCP(t *testing.T, serve func(*net.TCPConn)) (address string) {
	l := plainTCP().listen(t)
	go func() {
		for c, err := l.Accept(); err == nil; c, err = l.Accept() {
			go func() {
				defer c.Close()
				serve(c.(*net.TCPConn))
			}()
		}
	}()
	return l.Addr().String()
}
