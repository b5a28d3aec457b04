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
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/cloudwego/netpoll"
	"golang.org/x/net/nettest"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/link"
	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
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
	// hidden keeps the connection's type from Wrap.
	hidden bool
}

// card is RDMA on a device that the test can break.
func card(t *testing.T) stack {
	return onDevice(t, faulty.Profile{InlineLimit: 64}, testenv.NewPool(t, 0))
}

func onDevice(t *testing.T, profile faulty.Profile, p *pool.Pool) stack {
	set := testenv.RDMA().Backend()
	set.RDMA, set.Pool = faulty.Wrap(testenv.RDMA().Provider(t), profile), p
	return stack{name: "a card", network: "rdma", backend: set}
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
		{name: "joining when busy", network: "sluice"}, {name: "any net.Conn", network: "tcp", hidden: true},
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
	accepted := must[net.Conn](t)(l.Accept())
	if s.hidden {
		accepted = struct{ net.Conn }{accepted}
	}
	c := netpollconn.Wrap(accepted)
	t.Cleanup(func() { _ = c.Close() })
	return c, peer
}

func TestIsANetConn(t *testing.T) {
	if testenv.InVM() {
		t.Skip("the stream under it passes this there")
	}
	for _, s := range []stack{{name: "shm", network: "shm"}, {name: "any net.Conn", network: "tcp", hidden: true}} {
		t.Run(s.name, func(t *testing.T) {
			nettest.TestConn(t, func() (a, b net.Conn, stop func(), err error) {
				c, peer := s.pair(t)
				return c, peer, func() { _, _ = c.Close(), peer.Close() }, nil
			})
		})
	}
}

// A spy notes where the last large message that a dialer has posted ends.
type spy struct {
	verbs.Provider
	lastByte atomic.Pointer[byte]
}

type (
	spiedEndpoint struct {
		verbs.Endpoint
		spy *spy
	}
	spiedQP struct {
		verbs.QP
		spy *spy
	}
)

func (s *spy) Resolve(ctx context.Context, local, remote netip.AddrPort) (verbs.Endpoint, error) {
	ep, err := s.Provider.Resolve(ctx, local, remote)
	return spiedEndpoint{ep, s}, err
}

func (e spiedEndpoint) CreateQP(want verbs.Caps, h verbs.Handler) (verbs.QP, verbs.Caps, error) {
	qp, caps, err := e.Endpoint.CreateQP(want, h)
	return spiedQP{qp, e.spy}, caps, err
}

func (q spiedQP) Post(recvs []verbs.RecvWR, sends []verbs.SendWR) error {
	for _, wr := range sends {
		if len(wr.Buf) > link.SmallSize {
			q.spy.lastByte.Store(&wr.Buf[len(wr.Buf)-1])
		}
	}
	return q.QP.Post(recvs, sends)
}

func TestLargeMessagesAreNotCopied(t *testing.T) {
	s := card(t)
	device := &spy{Provider: s.backend.RDMA}
	s.backend.RDMA = device
	reader, peer := s.pair(t)
	writer := netpollconn.Wrap(peer)
	defer writer.Close()
	payload := random(rand.New(rand.NewPCG(1, 0)), 32<<10)
	// Large buffers are borrowed only once the traffic calls for them.
	testenv.Eventually(t, func() error {
		out := must[[]byte](t)(writer.Writer().Malloc(len(payload)))
		copy(out, payload)
		flushed := make(chan error)
		go func() { flushed <- writer.Writer().Flush() }()
		if !bytes.Equal(must[[]byte](t)(reader.Reader().Next(len(payload))), payload) {
			t.Fatal("the message differs")
		}
		lent, _ := netpollconn.Loans(reader)
		if err := errors.Join(<-flushed, reader.Reader().Release()); err != nil {
			t.Fatal(err)
		}
		if inPlace := device.lastByte.Load() == &out[len(out)-1]; !inPlace || lent != 1 {
			return fmt.Errorf("sent in place: %v; buffers lent: %d", inPlace, lent)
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

// awaitLen polls briskly, since each call takes only what small queues hold.
func awaitLen(t *testing.T, c netpoll.Connection, want int) {
	t.Helper()
	for start := time.Now(); c.Reader().Len() != want; time.Sleep(10 * time.Microsecond) {
		if time.Since(start) > testenv.Patience {
			t.Fatalf("Len is %d, want %d", c.Reader().Len(), want)
		}
	}
}

// A handler may return until Len shows a whole message, and so never wait for a byte.
func TestLenGrowsByItself(t *testing.T) {
	onStacks(t, func(t *testing.T, s stack) {
		c, peer := s.pair(t)
		defer c.Reader().Release() //nolint:errcheck // it cannot fail
		data := random(rand.New(rand.NewPCG(5, 0)), scaled(2<<20))
		go func() { _, _ = peer.Write(data) }()
		awaitLen(t, c, len(data))
		if !bytes.Equal(must[[]byte](t)(c.Reader().Next(len(data))), data) {
			t.Error("the message differs")
		}
	})
}

func TestReadDeadlineEndsOnlyAWaitOfTheProgram(t *testing.T) {
	onStacks(t, func(t *testing.T, s stack) {
		c, peer := s.pair(t)
		_ = c.SetReadDeadline(time.Unix(1, 0))
		results := make(chan error)
		_ = c.SetOnRequest(func(_ context.Context, c netpoll.Connection) error {
			for range 2 {
				_, err := c.Reader().ReadByte()
				results <- err
			}
			return nil
		})
		for range 2 {
			must[int](t)(peer.Write([]byte{1}))
			if arrived, missing := <-results, <-results; arrived != nil || !errors.Is(missing, netpoll.ErrReadTimeout) {
				t.Fatalf("a byte that had arrived gave %v, and one that had not %v", arrived, missing)
			}
		}
	})
}

func TestCloseWithUnreadInputIsNoReset(t *testing.T) {
	onStacks(t, func(t *testing.T, s stack) {
		c, peer := s.pair(t)
		must[int](t)(io.WriteString(peer, "too long"))
		must[int](t)(c.Read(make([]byte, 1)))
		must[int](t)(io.WriteString(c, "no"))
		_ = c.Close()
		if got, err := io.ReadAll(peer); string(got) != "no" || err != nil {
			t.Errorf("got %q, %v", got, err)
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
