package cm_test

import (
	"context"
	"errors"
	"net"
	"strings"
	"testing"

	"github.com/sluice-rdma/sluice/cm"
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/rcqp"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var fabric = testenv.Current()

func patient(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), testenv.Patience)
	t.Cleanup(cancel)
	return ctx
}

func injected(cfg cm.Config) *cm.Config {
	testenv.Inject(&cfg, backend.Set{})
	return &cfg
}

func listen(t *testing.T, cfg cm.Config) *cm.Listener {
	t.Helper()
	l, err := cm.Listen(patient(t), fabric.Network, fabric.AnyPort(), injected(cfg))
	noError(t, err)
	t.Cleanup(func() { l.Close() })
	return l
}

func tryDial(t *testing.T, addr net.Addr, cfg cm.Config) (*rcqp.QP, error) {
	q, err := cm.Dial(patient(t), fabric.Network, addr.String(), injected(cfg))
	if err == nil {
		t.Cleanup(func() { q.Close() })
	}
	return q, err
}

func dial(t *testing.T, l *cm.Listener, cfg cm.Config) *rcqp.QP {
	t.Helper()
	q, err := tryDial(t, l.Addr(), cfg)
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
