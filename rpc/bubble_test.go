package rpc

import (
	"context"
	"log/slog"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/testenv"
)

// This file has the harness for tests on a fake clock, which run on net.Pipe.

// inBubble runs test against a server, in a bubble of package testing/synctest.
func inBubble(t *testing.T, cfg ServerConfig, test func(*testing.T, *service)) {
	t.Helper()
	if testenv.InVM() || testenv.Modelled() {
		t.Skip("it uses no device")
	}
	synctest.Test(t, func(t *testing.T) { test(t, pipe().serve(t, &cfg)) })
}

// elapse moves the fake clock, and lets all that follows from that happen.
func elapse(d time.Duration) {
	<-time.After(d)
	synctest.Wait()
}

// withholding returns a client that drops the frames of one kind that it would send, once
// it has let some pass.
func (s *service) withholding(t *testing.T, kind byte, pass int) *Client {
	return s.client(t, &ClientConfig{Dial: tapped(s.on, func(b []byte) (kept []byte) {
		for k, frame := range frames(b) {
			if k == kind {
				pass--
			}
			if k != kind || pass >= 0 {
				kept = append(kept, frame...)
			}
		}
		return kept
	}, nil)})
}

// A freezer is a connection that reads nothing between freeze and thaw.
type freezer struct {
	net.Conn
	frozen atomic.Bool
	thawed chan struct{}
	thaw   func()
}

func newFreezer(c net.Conn) *freezer {
	f := &freezer{Conn: c, thawed: make(chan struct{})}
	f.thaw = sync.OnceFunc(func() { close(f.thawed) })
	return f
}

func (f *freezer) Read(b []byte) (int, error) {
	n, err := f.Conn.Read(b)
	if f.frozen.Load() {
		<-f.thawed
	}
	return n, err
}

func (f *freezer) Close() error {
	f.thaw()
	return f.Conn.Close()
}

// frozenClient returns a client that makes calls, and takes no reply.
func (s *service) frozenClient(t *testing.T) *Client {
	f := newFreezer(s.on.connect(t, s.address))
	c := NewClient(f, nil)
	t.Cleanup(func() { must(t, c.Close()) })
	mustEcho(t, c, 0)
	f.frozen.Store(true)
	return c
}

// vast returns a body of n MiB that takes only one.
func vast(n int) [][]byte { return slices.Repeat([][]byte{make([]byte, mib)}, n) }

func startBuffers(ctx context.Context, c *Client, method string, body [][]byte) <-chan error {
	return start(func() error {
		_, err := c.CallBuffers(ctx, method, Message{Body: body}, nil)
		return err
	})
}

// A logBook keeps what its logger is told.
type logBook struct {
	mu    sync.Mutex
	lines []string
}

func (b *logBook) Write(line []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.lines = append(b.lines, string(line))
	return len(line), nil
}

func (b *logBook) config() Config { return Config{Logger: slog.New(slog.NewTextHandler(b, nil))} }

// want checks that exactly n lines have all the parts.
func (b *logBook) want(t *testing.T, n int, parts ...string) {
	t.Helper()
	b.mu.Lock()
	defer b.mu.Unlock()
	found := 0
	for _, line := range b.lines {
		if !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(line, part) }) {
			found++
		}
	}
	if found != n {
		t.Errorf("%d lines have %q, want %d, in:\n%s", found, parts, n, strings.Join(b.lines, ""))
	}
}

// A channel or a timer that outlived its bubble would crash the next one, or the code outside.
func TestBubblesShareNothing(t *testing.T) {
	calls := func(t *testing.T, s *service) {
		for _, codec := range []Compression{NoCompression, Snappy, Zstd} {
			c := s.client(t, &ClientConfig{Compression: codec})
			for _, size := range []int{8, 70 * kib} {
				s.markQuick("echo")
				must(t, roundTrip(t.Context(), c, "echo", make([]byte, size)))
			}
		}
	}
	for range 2 {
		inBubble(t, ServerConfig{}, calls)
		calls(t, pipe().serve(t, nil))
	}
}
