package stream

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/link"
	"github.com/sluice-rdma/sluice/internal/linktest"
	"github.com/sluice-rdma/sluice/internal/path"
	"github.com/sluice-rdma/sluice/internal/poller"
	"github.com/sluice-rdma/sluice/internal/rc"
	"github.com/sluice-rdma/sluice/internal/ring"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/wire"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	testenv.Eventually(t, func() error {
		if !holds() {
			return fmt.Errorf("never true: %s", what)
		}
		return nil
	})
}

var (
	secret     = wire.Secret{1, 2, 3}
	errGivenUp = errors.New("the test gave the path up")
)

// period is that of content, which every stream carries. No size in the library divides it.
const period = 4<<20 + 1

var content = sync.OnceValue(func() []byte {
	b := make([]byte, period)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return append(b, b...)
})

func stretch(offset, size int) []byte { return content()[offset%period:][:size] }

// An end is a Conn, its Observer, and how far the test has come in each direction.
type end struct {
	Conn
	t          *testing.T
	sent, got  int
	fast       path.Path
	ep         *faulty.Endpoint
	busy, asks atomic.Int32
	ends       atomic.Int32
	lost       atomic.Int32
	offer      atomic.Pointer[wire.Offer]
	refusal    error
}

func (e *end) Busy()                       { e.busy.Add(1) }
func (e *end) Greeted(wire.Greeting) error { return e.refusal }
func (e *end) Asked()                      { e.asks.Add(1) }
func (e *end) Offered(o wire.Offer)        { e.offer.Store(&o) }
func (e *end) PathEnded(error)             { e.ends.Add(1) }
func (e *end) Lost(error)                  { e.lost.Add(1) }

func newEnd(t *testing.T, tcp *net.TCPConn, mode poller.Mode) *end {
	e := &end{t: t}
	e.Init(tcp, &Config{Poll: mode, CloseTimeout: testenv.Patience}, e)
	return e
}

func tcpPair(t *testing.T) (dialer, listener *net.TCPConn) {
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	must(t, err)
	defer l.Close()
	dialer, err = net.DialTCP("tcp", nil, l.Addr().(*net.TCPAddr))
	must(t, err)
	listener, err = l.AcceptTCP()
	must(t, err)
	return dialer, listener
}

// plainPair returns a dialer and a listener whose calls fail rather than hang.
func plainPair(t *testing.T, mode poller.Mode) (a, b *end) {
	x, y := tcpPair(t)
	a, b = newEnd(t, x, mode), newEnd(t, y, mode)
	for _, e := range []*end{a, b} {
		t.Cleanup(e.Abort)
		must(t, errors.Join(e.SetReadDeadline(patient()), e.SetWriteDeadline(patient())))
	}
	return a, b
}

func patient() time.Time { return time.Now().Add(testenv.Patience) }

func greet(a, b *end) {
	b.ExpectGreeting()
	must(a.t, a.Greet(wire.Greeting{Secret: secret}))
	must(a.t, b.Await(a.t.Context(), func() bool { return !b.Unsure() }))
}

func introduce(a, b *end) { must(a.t, errors.Join(a.Introduce(secret), b.Introduce(secret))) }

// A joiner gives two ends that have been introduced a new path.
type joiner func(a, b *end)

func joinRing(a, b *end) {
	segment, err := ring.NewSegment()
	must(a.t, err)
	defer unix.Close(segment)
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	must(a.t, err)
	for i, e := range []*end{b, a} {
		r, err := ring.New(fds[i], segment, e == a)
		must(e.t, err)
		e.fast, e.ep = r, nil
		e.install(false)
	}
}

func (e *end) install(beat bool) {
	if err := e.Install(e.fast, beat); !errors.Is(err, net.ErrClosed) {
		must(e.t, err)
	}
}

// rcJoiner makes queue pairs on a fabric. Call it before the ends are made, so that it outlasts them.
func rcJoiner(t *testing.T, fabric testenv.Fabric, profile faulty.Profile, depth int, poolLimit int64) joiner {
	card := faulty.Wrap(fabric.Provider(t), profile)
	t.Cleanup(func() { must(t, card.Violations()) })
	source := linktest.NewSource(t, card, fabric.Host, link.Config{RecvDepth: depth, SendDepth: depth, Pool: testenv.NewPool(t, poolLimit)})
	return func(a, b *end) {
		source.Connect(func(from *setup.Path) {
			e := b
			if from.Dialer {
				e = a
			}
			e.fast, e.ep = rc.New(from, 1, e.cfg.Poll), from.Link.Endpoint().(*faulty.Endpoint)
			e.install(false)
		})
	}
}

func softJoiner(t *testing.T) joiner {
	return rcJoiner(t, testenv.Soft(), faulty.Profile{}, link.DefaultDepth, 32<<20)
}

// joined returns two ends that have each moved to the path, and never poll.
func joined(t *testing.T, join joiner) (a, b *end) {
	a, b = plainPair(t, poller.Never)
	introduce(a, b)
	join(a, b)
	moveOver(a, b)
	moveOver(b, a)
	return a, b
}

// onEachPath runs f with two joined ends, and what joins them again.
func onEachPath(t *testing.T, f func(t *testing.T, a, b *end, join joiner)) {
	for _, name := range []string{"ring", "rc"} {
		t.Run(name, func(t *testing.T) {
			join := joiner(joinRing)
			if name == "rc" {
				join = softJoiner(t)
			}
			a, b := joined(t, join)
			f(t, a, b, join)
		})
	}
}

func moveOver(from, to *end) {
	from.t.Helper()
	eventually(from.t, "the writer has moved to the path", func() bool {
		from.send(1)
		to.expect(1)
		return from.writesOnPath()
	})
}

func (e *end) writesOnPath() bool {
	e.out.mu.Lock()
	defer e.out.mu.Unlock()
	return e.out.moved
}

func (e *end) send(size int) {
	e.t.Helper()
	n, err := e.Write(stretch(e.sent, size))
	e.sent += n
	must(e.t, err)
}

// receive is one read, whose bytes must be the next of the content.
func (e *end) receive(read func([]byte) (int, error), p []byte) error {
	n, err := read(p)
	if !bytes.Equal(p[:n], stretch(e.got, n)) {
		return fmt.Errorf("the %d bytes at offset %d are wrong", n, e.got)
	}
	e.got += n
	return err
}

// readUpTo reads until it has total bytes, or an error.
func (e *end) readUpTo(total int) (err error) {
	for p := make([]byte, min(64<<10, total)); err == nil && e.got < total; {
		err = e.receive(e.Read, p[:min(len(p), total-e.got)])
	}
	return err
}

func (e *end) expect(size int) {
	e.t.Helper()
	must(e.t, e.readUpTo(e.got+size))
}

// expectEnd reads the rest, which is all that peer has sent.
func (e *end) expectEnd(peer *end) {
	e.t.Helper()
	if err := e.readUpTo(peer.sent + 1); err != io.EOF || e.got != peer.sent {
		e.t.Fatalf("%d of %d bytes came, and then %v", e.got, peer.sent, err)
	}
}

// inBackground returns a function that waits for f's result.
func inBackground(f func() error) (wait func() error) {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return func() error { return <-done }
}

// awaitCall returns once a call has the side.
func awaitCall(t *testing.T, s *side) {
	t.Helper()
	eventually(t, "a call is under way", func() bool {
		if !s.mu.TryLock() {
			return true
		}
		s.mu.Unlock()
		return false
	})
}

func awaitNoPath(ends ...*end) {
	ends[0].t.Helper()
	for _, e := range ends {
		eventually(e.t, "the path has been let go", func() bool { return e.CanInstall() == nil })
	}
}

// exit does to an end what the end of its process would.
func (e *end) exit() {
	e.out.mu.Lock()
	e.in.mu.Lock()
	e.mu.Lock()
	e.closed = true
	_ = e.setWatch(e.watched, false)
	e.mu.Unlock()
	e.in.news.Or(newsClosed)
	e.out.news.Or(newsClosed)
	_ = e.sock.TCP.Close()
	e.dropPaths()
	e.in.mu.Unlock()
	e.out.mu.Unlock()
}

// fillKernel writes until TCP takes no more, since the peer is not reading.
func (e *end) fillKernel() {
	e.t.Helper()
	must(e.t, e.sock.TCP.SetWriteBuffer(64<<10))
	eventually(e.t, "TCP is full", func() bool {
		must(e.t, e.SetWriteDeadline(time.Now().Add(20*time.Millisecond)))
		n, _ := e.Write(stretch(e.sent, 1<<20))
		e.sent += n
		return n == 0 && !e.sock.Drained()
	})
	must(e.t, e.SetWriteDeadline(patient()))
}
