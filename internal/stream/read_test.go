package stream_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"net"
	"strings"
	"syscall"
	"testing"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/stream"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// pair connects two streams through p, and closes them with the test.
func pair(t *testing.T, p verbs.Provider) (dialer, acceptor *stream.Stream) {
	t.Helper()
	fabric := testenv.Current()
	ctx := backend.With(context.Background(), backend.Override{RDMA: p, SHM: p})
	l, err := new(conn.ListenConfig).Listen(ctx, fabric.Network, fabric.AnyPort())
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	keep := func(c net.Conn, err error) *stream.Stream {
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = c.Close() })
		return stream.Of(c.(*conn.Conn))
	}
	return keep(conn.DialContext(ctx, fabric.Network, l.Addr().String())), keep(l.Accept())
}

func pin(t *testing.T, s *stream.Stream, mem []byte, access verbs.Access) *verbs.Region {
	t.Helper()
	dev := s.QP().Endpoint().Device()
	r, err := pool.Default().Pin(dev, mem, access)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := pool.Default().Unpin(dev, r); err != nil {
			t.Error(err)
		}
	})
	return r
}

func pull(t *testing.T, from, to *stream.Stream, src []byte) ([]byte, error) {
	dst := make([]byte, len(src))
	source, target := pin(t, from, src, verbs.RemoteRead), pin(t, to, dst, verbs.LocalWrite|verbs.RemoteWrite)
	q := to.QP()
	q.Lock()
	defer q.Unlock()
	return dst, q.Read(dst, target, verbs.Address(src), source.RKey)
}

func TestREADInBothDirectionsAtDepthOne(t *testing.T) {
	a, b := pair(t, faulty.Wrap(testenv.Current().Provider(t), faulty.Profile{ReadDepthLimit: 1}))
	src := make([]byte, 1<<20+1)
	_, _ = rand.Read(src)
	for _, ends := range [][2]*stream.Stream{{a, b}, {b, a}} {
		if got, err := pull(t, ends[0], ends[1], src); err != nil || !bytes.Equal(got, src) {
			t.Fatalf("the bytes differ, or: %v", err)
		}
	}
}

func TestFailedREADNamesStatusPeerAndCause(t *testing.T) {
	p := faulty.Wrap(testenv.Current().Provider(t), faulty.Profile{})
	a, b := pair(t, p)
	for _, ep := range p.Endpoints() {
		ep.FailReads()
	}
	_, err := pull(t, a, b, make([]byte, 4096))
	if !errors.Is(err, syscall.ECONNRESET) {
		t.Fatalf("got %v, want a reset", err)
	}
	for _, want := range []string{"READ", "retry exceeded", b.QP().Endpoint().RemoteAddr().String(), "serves fewer READs"} {
		if !strings.Contains(err.Error(), want) {
			t.Errorf("%q does not mention %q", err, want)
		}
	}
	if _, again := b.Write([]byte{1}); again == nil || again.Error() != err.Error() {
		t.Errorf("a later Write gave %v", again)
	}
}
