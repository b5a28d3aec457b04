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
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/cloudwego/netpoll"
	"golang.org/x/net/nettest"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/engine"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/netpollconn"
)

func must[T any](t *testing.T) func(T, error) T {
	return func(v T, err error) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return v
	}
}

func scaled(n int) int {
	if testenv.InVM() {
		return n / 8
	}
	return n
}

type stack struct {
	name, network string
	config        conn.Config
	backend       backend.Set
}

// card is the fabric as a device that moves messages into registered memory.
func card(t *testing.T) stack {
	f := testenv.Current()
	p := faulty.Wrap(f.Provider(t), faulty.Profile{CopiesViews: true, InlineLimit: 64})
	return stack{name: "a card", network: f.Network, backend: backend.Set{RDMA: p, SHM: p, Pool: testenv.NewPool(t, 0)}}
}

func stacks(t *testing.T) []stack {
	if testenv.InVM() {
		return []stack{card(t)}
	}
	smallest := card(t)
	smallest.name, smallest.config = "the smallest queues", conn.Config{RecvDepth: 3, SendDepth: 1, WindowSize: 8 << 10}
	return []stack{
		card(t), smallest, {name: "shm", network: "shm"},
		{name: "tcp", network: "tcp", config: conn.Config{Transports: []conn.Transport{conn.TCP}}},
	}
}

func onStacks(t *testing.T, test func(*testing.T, stack)) {
	for _, s := range stacks(t) {
		t.Run(s.name, func(t *testing.T) { test(t, s) })
	}
}

// injected returns the stack's settings with its providers and pool.
func (s stack) injected() conn.Config {
	testenv.Inject(&s.config, s.backend)
	return s.config
}

func (s stack) listen(t *testing.T) net.Listener {
	return must[net.Listener](t)((&conn.ListenConfig{Config: s.injected()}).Listen(t.Context(), s.network, testenv.Current().AnyPort()))
}

func (s stack) dial(t *testing.T, l net.Listener) *conn.Conn {
	c := must[net.Conn](t)((&conn.Dialer{Config: s.injected()}).DialContext(t.Context(), s.network, l.Addr().String()))
	t.Cleanup(func() { _ = c.Close() })
	return c.(*conn.Conn)
}

func (s stack) pair(t *testing.T) (netpoll.Connection, net.Conn) {
	l := s.listen(t)
	defer l.Close()
	peer := s.dial(t, l)
	c := netpollconn.Wrap(must[net.Conn](t)(l.Accept()))
	t.Cleanup(func() { _ = c.Close() })
	return c, peer
}

func TestIsANetConn(t *testing.T) {
	if testenv.InVM() {
		t.Skip("the stream under it passes this there")
	}
	nettest.TestConn(t, func() (a, b net.Conn, stop func(), err error) {
		c, peer := stack{network: "shm"}.pair(t)
		return c, peer, func() { _, _ = c.Close(), peer.Close() }, nil
	})
}

func TestLargeMessagesAreNotCopied(t *testing.T) {
	s := card(t)
	reader, peer := s.pair(t)
	writer := netpollconn.Wrap(peer)
	defer writer.Close()
	counters := func(c netpoll.Connection) engine.Counters {
		return engine.Of(c.(interface{ Unwrap() net.Conn }).Unwrap().(*conn.Conn)).Counters()
	}
	payload := random(rand.New(rand.NewPCG(1, 0)), 32<<10)
	// Large buffers are borrowed only once the traffic calls for them.
	testenv.Eventually(t, func() error {
		copy(must[[]byte](t)(writer.Writer().Malloc(len(payload))), payload)
		flushed := make(chan error)
		go func() { flushed <- writer.Writer().Flush() }()
		if !bytes.Equal(must[[]byte](t)(reader.Reader().Next(len(payload))), payload) {
			t.Fatal("the message differs")
		}
		if err := errors.Join(<-flushed, reader.Reader().Release()); err != nil {
			t.Fatal(err)
		}
		if sent, lent := counters(writer).SentInPlace, counters(reader).Detached; sent == 0 || lent == 0 {
			return fmt.Errorf("%d messages were sent in place, and %d lent", sent, lent)
		}
		return nil
	})
}

func TestHeldBytesDoNotStallTheConnection(t *testing.T) {
	s := card(t)
	s.config.WindowSize = 256 << 10
	data := random(rand.New(rand.NewPCG(2, 0)), scaled(16<<20))
	c, peer := s.pair(t)
	go func() { _, _ = peer.Write(data) }()
	var held [][]byte
	for range len(data) / 4096 {
		held = append(held, must[[]byte](t)(c.Reader().Next(4096)))
	}
	if !bytes.Equal(slices.Concat(held...), data) {
		t.Error("bytes changed while they were held")
	}
	_ = c.Reader().Release()
}

func TestFlushGoesOnAfterATimeout(t *testing.T) {
	onStacks(t, func(t *testing.T, s stack) {
		s.config.WindowSize = 100 << 10
		c, peer := s.pair(t)
		_ = c.SetWriteTimeout(10 * time.Millisecond)
		r := rand.New(rand.NewPCG(3, 0))
		var sent []byte
		var err error
		for err == nil {
			for range 3 {
				p := must[[]byte](t)(c.Writer().Malloc(40 << 10))
				sent = append(sent, p[:copy(p, random(r, len(p)))]...)
			}
			err = c.Writer().Flush()
		}
		if !errors.Is(err, netpoll.ErrWriteTimeout) || !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Fatal(err)
		}
		_ = c.SetWriteTimeout(0)
		flushed := make(chan error)
		go func() { flushed <- errors.Join(c.Writer().Flush(), c.Close()) }()
		if got, err := io.ReadAll(peer); errors.Join(err, <-flushed) != nil || !bytes.Equal(got, sent) {
			t.Errorf("got %d of %d bytes, %v", len(got), len(sent), err)
		}
	})
}

func TestResetIsNotEOF(t *testing.T) {
	onStacks(t, func(t *testing.T, s stack) {
		c, peer := s.pair(t)
		_, _ = peer.(*conn.Conn).SetLinger(0), peer.Close()
		testenv.Eventually(t, func() error {
			if c.IsActive() {
				return errors.New("the connection is still active")
			}
			return nil
		})
		_, err := c.Reader().Next(1)
		if errors.Is(err, netpoll.ErrEOF) || !errors.Is(err, netpoll.ErrConnClosed) || !errors.Is(err, syscall.ECONNRESET) {
			t.Error(err)
		}
	})
}

func TestMisuseIsAnError(t *testing.T) {
	c, _ := card(t).pair(t)
	out := c.Writer()
	must[[]byte](t)(out.Malloc(10))
	for _, err := range []error{out.MallocAck(-1), out.MallocAck(11), out.WriteDirect([]byte("x"), 11), out.Append(out)} {
		if err == nil || out.MallocLen() != 10 {
			t.Errorf("%v, with %d bytes", err, out.MallocLen())
		}
	}
}

type journal struct {
	mu      sync.Mutex
	entries []string
}

func (j *journal) add(entry string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.entries = append(j.entries, entry)
}

// lifeOf returns the callbacks of a connection that makes one request and closes.
func lifeOf(t *testing.T, s stack) []string {
	type key struct{}
	var j journal
	closed := make(chan struct{})
	l := s.listen(t)
	loop := netpollconn.NewEventLoop(func(ctx context.Context, c netpoll.Connection) error {
		line, err := c.Reader().Until('\n')
		j.add(fmt.Sprintf("request %q %v %v", line, err, ctx.Value(key{})))
		_, _ = c.Writer().WriteBinary(line)
		return errors.Join(c.Writer().Flush(), c.Reader().Release())
	}, &netpollconn.Config{
		OnPrepare: func(c netpoll.Connection) context.Context {
			j.add("prepare")
			_ = c.AddCloseCallback(func(netpoll.Connection) error { j.add("close 1"); close(closed); return nil })
			_ = c.AddCloseCallback(func(netpoll.Connection) error { j.add("close 2"); return nil })
			return context.WithValue(context.Background(), key{}, "prepared")
		},
		OnConnect: func(ctx context.Context, _ netpoll.Connection) context.Context {
			j.add(fmt.Sprint("connect ", ctx.Value(key{})))
			return context.WithValue(ctx, key{}, "connected")
		},
		OnDisconnect: func(ctx context.Context, c netpoll.Connection) {
			j.add(fmt.Sprint("disconnect ", ctx.Value(key{}), c.IsActive()))
		},
	})
	served := make(chan error)
	go func() { served <- loop.Serve(l) }()
	c := s.dial(t, l)
	must[int](t)(io.WriteString(c, "one\ntwo\n"))
	must[int](t)(io.ReadFull(c, make([]byte, 8)))
	_ = c.Close()
	<-closed
	if err := errors.Join(loop.Shutdown(t.Context()), <-served); err != nil {
		t.Error(err)
	}
	return j.entries
}

func TestEventLoopCallsBackInOrder(t *testing.T) {
	want := []string{
		"prepare", "connect prepared", `request "one\n" <nil> connected`, `request "two\n" <nil> connected`,
		"disconnect connectedfalse", "close 2", "close 1",
	}
	onStacks(t, func(t *testing.T, s stack) {
		if got := lifeOf(t, s); !slices.Equal(got, want) {
			t.Errorf("got %q\nwant %q", got, want)
		}
	})
}

func TestShutdownWaitsForRequests(t *testing.T) {
	onStacks(t, func(t *testing.T, s stack) {
		entered, proceed := make(chan struct{}), make(chan struct{})
		loop := netpollconn.NewEventLoop(func(_ context.Context, c netpoll.Connection) error {
			if b, _ := c.Reader().ReadByte(); b == 'p' {
				panic("a test's panic")
			}
			entered <- struct{}{}
			<-proceed
			_, err := c.Write([]byte("done"))
			return err
		}, nil)
		l := s.listen(t)
		served := make(chan error)
		go func() { served <- loop.Serve(l) }()
		idle, panicking, busy := s.dial(t, l), s.dial(t, l), s.dial(t, l)
		must[int](t)(panicking.Write([]byte("p")))
		must[[]byte](t)(io.ReadAll(panicking))
		must[int](t)(busy.Write([]byte("b")))
		<-entered

		expired, cancel := context.WithCancel(t.Context())
		cancel()
		if err := loop.Shutdown(expired); !errors.Is(err, context.Canceled) {
			t.Errorf("Shutdown under a request: %v", err)
		}
		must[[]byte](t)(io.ReadAll(idle))
		close(proceed)
		if got := must[[]byte](t)(io.ReadAll(busy)); string(got) != "done" {
			t.Errorf("got %q", got)
		}
		if err := errors.Join(loop.Shutdown(t.Context()), <-served); err != nil {
			t.Error(err)
		}
	})
}

// Kitex's client asserts netpoll.Connection on the result of DialTimeout, and its
// ttstream server asserts SetOnDisconnect.
func TestDialerSuitsKitex(t *testing.T) {
	f := testenv.Current()
	s := stack{network: f.Network}
	l := s.listen(t)
	d := netpollconn.NewDialer(&conn.Dialer{Config: s.injected()})
	c := must[net.Conn](t)(d.DialTimeout(f.Network, l.Addr().String(), testenv.Patience))
	defer c.Close()
	gone := make(chan struct{})
	_ = c.(interface {
		netpoll.Connection
		SetOnDisconnect(netpoll.OnDisconnect) error
	}).SetOnDisconnect(func(context.Context, netpoll.Connection) { close(gone) })
	_ = must[net.Conn](t)(l.Accept()).Close()
	<-gone

	if c, err := d.DialTimeout(f.Network, l.Addr().String(), time.Nanosecond); c != nil || !errors.Is(err, netpoll.ErrDialTimeout) {
		t.Errorf("with no time: %v, %v", c, err)
	}
	_ = l.Close()
	if c, err := d.DialTimeout(f.Network, l.Addr().String(), 0); c != nil || !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("with no listener: %v, %v", c, err)
	}
}

// Thrift's decoders find the end of a message this way.
func TestGrowingPeekTakesLittleMemory(t *testing.T) {
	c, peer := card(t).pair(t)
	data := random(rand.New(rand.NewPCG(4, 0)), 64<<10)
	must[int](t)(peer.Write(data))
	slice := must[netpoll.Reader](t)(c.Reader().Slice(len(data)))
	defer func() { _, _ = slice.Skip(slice.Len()), slice.Release() }()
	places := map[*byte]bool{}
	for n := 8; n <= len(data); n += 8 {
		p := must[[]byte](t)(slice.Peek(n))
		places[&p[0]] = true
		if !bytes.Equal(p[n-8:], data[n-8:n]) {
			t.Fatalf("a Peek of %d bytes differs", n)
		}
	}
	if len(places) > 8 {
		t.Errorf("the bytes were copied %d times", len(places))
	}
}

func TestShutdownDuringOnConnect(t *testing.T) {
	s := card(t)
	entered, proceed := make(chan struct{}), make(chan struct{})
	loop := netpollconn.NewEventLoop(nil, &netpollconn.Config{OnConnect: func(ctx context.Context, c netpoll.Connection) context.Context {
		_, _ = c.Reader().Peek(1)
		close(entered)
		<-proceed
		return ctx
	}})
	l := s.listen(t)
	served := make(chan error)
	go func() {
		served <- loop.Serve(struct {
			net.Listener
			incomparable func()
		}{Listener: l})
	}()
	must[int](t)(s.dial(t, l).Write([]byte("unread")))
	<-entered
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	defer cancel()
	time.AfterFunc(20*time.Millisecond, func() { close(proceed) })
	if err := errors.Join(loop.Shutdown(ctx), <-served); err != nil {
		t.Error(err)
	}
}
