package stream_test

import (
	"errors"
	"io"
	"math/rand/v2"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/cm"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/rcqp"
	"github.com/sluice-rdma/sluice/internal/stream"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

// misinformed dials a listener, and starts a stream that believes what lie makes
// of the listener's handshake.
func misinformed(t *testing.T, lie func(*cm.Link)) (s *stream.Stream, honest *conn.Conn) {
	fabric := testenv.Current()
	l, err := conn.Listen(fabric.Network, fabric.AnyPort())
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	link, err := cm.Dial(t.Context(), netip.AddrPort{}, netip.MustParseAddrPort(l.Addr().String()), cm.Config{
		Provider: faulty.Wrap(fabric.Provider(t), faulty.Profile{InlineLimit: 48}), Window: stream.FirstWindow(1 << 20),
		Queues: rcqp.Config{RecvDepth: 16, SendDepth: 16, Pool: pool.Default()},
	})
	if err != nil {
		t.Fatal(err)
	}
	lie(link)
	s = stream.New(link, stream.Config{Window: 1 << 20, Liveness: testenv.Patience, CloseTimeout: testenv.Patience})
	c, err := l.Accept()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = s.Close(), c.Close() })
	_ = s.SetDeadline(time.Now().Add(testenv.Patience))
	return s, c.(*conn.Conn)
}

func TestWrongHandshakeCostsOnlyTheConnection(t *testing.T) {
	for name, lie := range map[string]func(*cm.Link){
		"receives larger than any buffer": func(l *cm.Link) { l.Peer.SmallSize, l.Peer.LargeSize = 1<<20, 1<<20 },
		"a window that is taken back":     func(l *cm.Link) { l.Window = 64 << 20 },
	} {
		t.Run(name, func(t *testing.T) {
			s, _ := misinformed(t, lie)
			var err error
			for block := make([]byte, 1<<20); err == nil; {
				_, err = s.Write(block)
			}
			if !errors.Is(err, syscall.ECONNRESET) {
				t.Errorf("got %v, want a reset", err)
			}
		})
	}
}

// On shm, small messages wrap the ring early, and what follows has room only once
// the peer's library has posted its receives again.
func TestWriteNeedsNoReadAfterSmallMessages(t *testing.T) {
	step := 1
	if testenv.InVM() {
		step = 40
	}
	for messages := 40; messages < 120; messages += step {
		a, b := pair(t, testenv.Current().Provider(t))
		for _, s := range []*stream.Stream{a, b} {
			_ = s.SetKeepAlive(false, 0) // a ping would free it
			_ = s.SetDeadline(time.Now().Add(testenv.Patience))
		}
		buf := make([]byte, 100<<10)
		for range messages {
			if _, err := a.Write(buf[:40]); err != nil {
				t.Fatal(err)
			}
			if _, err := io.ReadFull(b, buf[:40]); err != nil {
				t.Fatal(err)
			}
		}
		for _, size := range []int{40, len(buf)} {
			if n, err := a.Write(buf[:size]); err != nil {
				t.Fatalf("after %d messages, wrote %d bytes: %v", messages, n, err)
			}
		}
	}
}

// The listener's end neither pings nor polls, so a whisper that it had to see
// would hold the exchange up for ever.
func TestWhispersHoldNothingUp(t *testing.T) {
	a, b := pair(t, testenv.Current().Provider(t))
	if !a.QP().Whispers() {
		t.Skip("the device has none")
	}
	for _, s := range []*stream.Stream{a, b} {
		_, _ = s.SetKeepAlive(false, 0), s.SetDeadline(time.Now().Add(testenv.Patience))
	}
	whisper := func(s *stream.Stream) {
		s.QP().Lock()
		defer s.QP().Unlock()
		s.QP().Whisper()
	}
	r, buf := rand.New(rand.NewPCG(1, 0)), make([]byte, 40)
	for range 2000 {
		ends := pick(r, [2]*stream.Stream{a, b}, [2]*stream.Stream{b, a})
		count, written := r.IntN(len(buf)), make(chan error)
		go func() {
			var err error
			for i := 0; i < count && err == nil; i++ {
				_, err = ends[0].Write([]byte{0})
			}
			written <- err
		}()
		for range r.IntN(20) {
			whisper(pick(r, a, b))
		}
		_, err := io.ReadFull(ends[1], buf[:count])
		check(t, errors.Join(err, <-written))
	}
}

func TestWhisperGrantsNoWindow(t *testing.T) {
	a, b := pair(t, testenv.Current().Provider(t))
	for _, s := range []*stream.Stream{a, b} {
		_, _ = s.SetKeepAlive(false, 0), s.SetDeadline(time.Now().Add(testenv.Patience))
	}
	// Each Read frees too little for a frame of its own, and a whisper follows it.
	check(t, b.SetWindow(16<<10))
	written := make(chan error)
	go func() { written <- errorOf(a.Write(make([]byte, 200<<10))) }()
	for range 200 {
		check(t, errorOf(io.ReadFull(b, make([]byte, 1<<10))))
		b.QP().Lock()
		b.QP().Whisper()
		b.QP().Unlock()
	}
	check(t, <-written)
}

func TestWholeWindowOpensWithNobodyReading(t *testing.T) {
	for window := 129 << 10; window < 300<<10; window += 14 << 10 {
		l := listen(t, conn.ListenConfig{Config: conn.Config{WindowSize: window, LivenessTimeout: -1}})
		c, err := (&conn.Dialer{Config: conn.Config{LivenessTimeout: -1}}).Dial(testenv.Current().Network, l.Addr().String())
		check(t, err)
		check(t, errors.Join(c.SetDeadline(time.Now().Add(testenv.Patience)), errorOf(c.Write(make([]byte, window))), c.Close()))
	}
}
