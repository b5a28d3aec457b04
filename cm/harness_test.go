package cm_test

import (
	"context"
	"errors"
	"net"
	"strings"
	"testing"

	"github.com/sluice-rdma/sluice/cm"
	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/rcqp"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// A fabric is a way to connect.
type fabric struct{ testenv.Fabric }

// everywhere runs f on shm, TCP and the software queue pair, or on the device that the run has.
func everywhere(t *testing.T, f func(t *testing.T, on fabric)) {
	if !testenv.InVM() && !testenv.Modelled() {
		shm, tcp, best := testenv.Current(), testenv.Current(), testenv.Current()
		tcp.Name, tcp.Network = "tcp", "sluice"
		best.Name, best.Network = "sluice", "sluice"
		for _, on := range []testenv.Fabric{shm, tcp, best} {
			t.Run(on.Name, func(t *testing.T) { f(t, fabric{on}) })
		}
	}
	t.Run("rdma", func(t *testing.T) { f(t, fabric{testenv.RDMA()}) })
}

func (on fabric) transports() []conn.Transport {
	return map[string][]conn.Transport{"tcp": {conn.TCP}, "offered": {conn.RDMA}}[on.Name]
}

func patient(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), testenv.Patience)
	t.Cleanup(cancel)
	return ctx
}

func (on fabric) injected(cfg cm.Config) *cm.Config {
	backend.Inject(&cfg, on.Backend())
	cfg.Transports = on.transports()
	return &cfg
}

func (on fabric) listen(t *testing.T, cfg cm.Config) *cm.Listener {
	t.Helper()
	l, err := cm.Listen(patient(t), on.Network, on.AnyPort(), on.injected(cfg))
	noError(t, err)
	t.Cleanup(func() { l.Close() })
	return l
}

func (on fabric) tryDial(t *testing.T, addr net.Addr, cfg cm.Config) (*rcqp.QP, error) {
	q, err := cm.Dial(patient(t), on.Network, addr.String(), on.injected(cfg))
	if err == nil {
		t.Cleanup(func() { q.Close() })
	}
	return q, err
}

func (on fabric) dial(t *testing.T, l *cm.Listener, cfg cm.Config) *rcqp.QP {
	t.Helper()
	q, err := on.tryDial(t, l.Addr(), cfg)
	noError(t, err)
	return q
}

func accept(t *testing.T, l *cm.Listener) *rcqp.QP {
	t.Helper()
	q, err := l.Accept(patient(t))
	noError(t, err)
	t.Cleanup(func() { q.Close() })
	return q
}

func noError(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// wantError wants a *net.OpError that has the words, and matches want unless that is nil.
func wantError(t *testing.T, err, want error, words string) {
	t.Helper()
	_, isOpError := errors.AsType[*net.OpError](err)
	if !isOpError || want != nil && !errors.Is(err, want) || !strings.Contains(err.Error(), words) {
		t.Fatalf("got the error %v, want a *net.OpError with %v and %q", err, want, words)
	}
}

func wantConnected(t *testing.T, from, to *rcqp.QP) {
	t.Helper()
	noError(t, from.Send(patient(t), []byte("hello")))
	m, err := to.Recv(patient(t))
	if err != nil || string(m.Bytes()) != "hello" {
		t.Fatalf("received %q: %v", m.Bytes(), err)
	}
}

// A logLines takes the lines of a log, and drops those that it has no room for.
type logLines chan string

func (l logLines) Write(p []byte) (int, error) {
	select {
	case l <- string(p):
	default:
	}
	return len(p), nil
}

func (l logLines) expect(t *testing.T, words string) {
	t.Helper()
	select {
	case line := <-l:
		if !strings.Contains(line, words) {
			t.Errorf("the log has %q, want %q", line, words)
		}
	case <-patient(t).Done():
		t.Errorf("the log is empty, want %q", words)
	}
}
