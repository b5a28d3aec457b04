package engine_test

import (
	"errors"
	"io"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/engine"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

// misinformed dials a listener, and starts a stream that believes what lie makes
// of the listener's handshake.
func misinformed(t *testing.T, lie func(*setup.Offer)) (s *engine.Conn, honest *conn.Conn) {
	fabric := testenv.Current()
	var card conn.ListenConfig // whose receives have a size
	testenv.Inject(&card.Config, both(faulty.Wrap(fabric.Provider(t), faulty.Profile{CopiesViews: true})))
	l, err := card.Listen(t.Context(), fabric.Network, fabric.AnyPort())
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	cfg, err := engine.Settings{WindowSize: 1 << 20, LivenessTimeout: testenv.Patience, CloseTimeout: testenv.Patience}.Config(pool.Default())
	check(t, err)
	path, err := setup.Dial(t.Context(), netip.AddrPort{}, netip.MustParseAddrPort(l.Addr().String()), cfg.Setup(device(t, faulty.Profile{InlineLimit: 48})))
	check(t, err)
	lie(&path.Peer)
	path.Link.Start(path.Peer.Link, true)
	s = engine.New(path, cfg)
	c, err := l.Accept()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = s.Close(), c.Close() })
	_ = s.SetDeadline(time.Now().Add(testenv.Patience))
	return s, c.(*conn.Conn)
}

func TestWrongHandshakeCostsOnlyTheConnection(t *testing.T) {
	for name, lie := range map[string]func(*setup.Offer){
		"receives larger than any buffer": func(l *setup.Offer) { l.Link.SmallSize, l.Link.LargeSize = 1<<20, 1<<20 },
		"a window that is taken back":     func(l *setup.Offer) { l.Window = 64 << 20 },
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
		for _, s := range []*engine.Conn{a, b} {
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

func TestWholeWindowOpensWithNobodyReading(t *testing.T) {
	for window := 129 << 10; window < 300<<10; window += 14 << 10 {
		l := listen(t, conn.ListenConfig{Config: conn.Config{WindowSize: window, LivenessTimeout: -1}})
		c, err := (&conn.Dialer{Config: conn.Config{LivenessTimeout: -1}}).Dial(testenv.Current().Network, l.Addr().String())
		check(t, err)
		check(t, errors.Join(c.SetDeadline(time.Now().Add(testenv.Patience)), errorOf(c.Write(make([]byte, window))), c.Close()))
	}
}
