package rcqp_test

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/cm"
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/engine"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/message"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/rcqp"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// scaled is a count of repetitions that the emulated guest can afford too.
func scaled(n int) int {
	if testenv.InVM() {
		return n / 10
	}
	return n
}

// patient returns the context for calls that must succeed.
func patient(t *testing.T) context.Context { return timed(t, testenv.Patience) }

// brief returns the context for a call that can end in no other way.
func brief(t *testing.T) context.Context { return timed(t, 10*time.Millisecond) }

func timed(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), d)
	t.Cleanup(cancel)
	return ctx
}

// pair connects two ends with the same settings, which can use windows on any device.
func pair(t *testing.T, cfg cm.Config) (a, b *rcqp.QP) {
	t.Helper()
	cfg.TrustPeers = !testenv.ConfinesKeys()
	return connect(t, cfg, cfg)
}

func connect(t *testing.T, dialer, listener cm.Config) (a, b *rcqp.QP) {
	t.Helper()
	testenv.Inject(&dialer, backend.Of(&dialer))
	testenv.Inject(&listener, backend.Of(&listener))
	fabric, ctx := testenv.Current(), patient(t)
	l, err := cm.Listen(ctx, fabric.Network, fabric.AnyPort(), &listener)
	noError(t, err)
	defer l.Close()
	a, err = cm.Dial(ctx, fabric.Network, l.Addr().String(), &dialer)
	noError(t, err)
	t.Cleanup(func() { a.Close() })
	b, err = l.Accept(ctx)
	noError(t, err)
	t.Cleanup(func() { b.Close() })
	return a, b
}

// onCard returns settings for a model of that card, unless the run has a device of its own.
func onCard(t *testing.T, name string) (cfg cm.Config) {
	if !onPlainSHM() {
		return cfg
	}
	card := faulty.Wrap(testenv.Current().Provider(t), faulty.Devices[name])
	t.Cleanup(func() { noError(t, card.Violations()) })
	testenv.Inject(&cfg, backend.Set{SHM: card})
	return cfg
}

func onPlainSHM() bool { return !testenv.InVM() && !testenv.Modelled() }

// freeze stops q's library, as if its process were stopped, by keeping its lock.
func freeze(t *testing.T, q, peer *rcqp.QP) (thaw func()) {
	t.Helper()
	ctx, frozen, thawed := patient(t), make(chan struct{}), make(chan struct{})
	send(t, peer, nil)
	held := spawn(func() error {
		_, err := engine.Of(q).Receive(ctx, 1, func(int, message.Buffer) {
			close(frozen)
			<-thawed
		})
		return err
	})
	select {
	case <-frozen:
	case err := <-held:
		t.Fatal(err)
	}
	thaw = sync.OnceFunc(func() {
		close(thawed)
		noError(t, <-held)
	})
	t.Cleanup(thaw)
	return thaw
}

func counters(q *rcqp.QP) engine.Counters { return engine.Of(q).Counters() }

func await(t *testing.T, what string, happened func() bool) {
	t.Helper()
	testenv.Eventually(t, func() error {
		if !happened() {
			return errors.New("still waiting for " + what)
		}
		return nil
	})
}

func spawn(f func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return done
}

// together runs f n times at once, and returns a function that waits for the errors.
func together(n int, f func(i int) error) (wait func() error) {
	var running sync.WaitGroup
	errs := make([]error, n)
	for i := range n {
		running.Go(func() { errs[i] = f(i) })
	}
	return func() error {
		running.Wait()
		return errors.Join(errs...)
	}
}

// pattern returns bytes that depend on their number, and do not repeat.
func pattern(size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(size), byte(size >> 8), byte(size >> 16)}).Read(b) // it cannot fail
	return b
}

func noError(t *testing.T, err error) {
	if err != nil {
		t.Helper()
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got the error %v, want %v", err, want)
	}
}

func wantBytes(t *testing.T, got, want []byte) {
	t.Helper()
	if !bytes.Equal(got, want) {
		t.Fatalf("got %d bytes, %.16x, want %d, %.16x", len(got), got, len(want), want)
	}
}

func send(t *testing.T, q *rcqp.QP, p []byte) {
	t.Helper()
	noError(t, q.Send(patient(t), p))
}

func expect(t *testing.T, q *rcqp.QP, want []byte) {
	t.Helper()
	m, err := q.Recv(patient(t))
	noError(t, err)
	wantBytes(t, m.Bytes(), want)
	noError(t, m.Release())
}

// wantAlive also shows that neither end has a message waiting.
func wantAlive(t *testing.T, a, b *rcqp.QP) {
	t.Helper()
	send(t, a, []byte("there"))
	expect(t, b, []byte("there"))
	send(t, b, []byte("back"))
	expect(t, a, []byte("back"))
}
