package rcqp_test

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/cm"
	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/message"
	"github.com/sluice-rdma/sluice/internal/remote"
	"github.com/sluice-rdma/sluice/internal/softqp"
	"github.com/sluice-rdma/sluice/internal/stream"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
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

// A fabric is a way to connect, and the device under it.
type fabric struct {
	testenv.Fabric
	// device is nil unless the network is rdma.
	device *faulty.Provider
	*work
}

// work is what has been posted to a device.
type work struct {
	// posts counts those with a READ or a WRITE in them, and reads and writes the bytes of those.
	posts, reads, writes atomic.Int64
	// inPlace counts the bytes of any work that lay between from and to.
	inPlace, from, to atomic.Uint64
}

// watch starts all counts again, with b as the memory that should be used in place.
func (w *work) watch(b []byte) {
	if w != nil {
		w.from.Store(verbs.Address(b))
		w.to.Store(verbs.Address(b) + uint64(len(b)))
		w.inPlace.Store(0)
		w.posts.Store(0)
		w.reads.Store(0)
		w.writes.Store(0)
	}
}

// everywhere runs f on shm, TCP and the software queue pair, or on the device that the run has.
func everywhere(t *testing.T, f func(t *testing.T, on fabric)) {
	if !testenv.InVM() && !testenv.Modelled() {
		shm, tcp := testenv.Current(), testenv.Current()
		tcp.Name, tcp.Network = "tcp", "sluice"
		t.Run("shm", func(t *testing.T) { f(t, fabric{Fabric: shm}) })
		t.Run("tcp", func(t *testing.T) { f(t, fabric{Fabric: tcp}) })
	}
	t.Run("rdma", func(t *testing.T) { f(t, onRDMA(t)) })
}

// onRDMA returns the run's device, or else the software queue pair.
func onRDMA(t *testing.T) fabric { return watched(t, testenv.RDMA(), faulty.Profile{}) }

// onCard returns a model of that card.
func onCard(t *testing.T, name string) fabric {
	if testenv.InVM() || testenv.Modelled() {
		t.Skip("it brings its own card model")
	}
	return watched(t, testenv.Soft(), faulty.Devices[name])
}

func watched(t *testing.T, f testenv.Fabric, profile faulty.Profile) fabric {
	on := fabric{Fabric: f, work: new(work)}
	confirming := map[string]int64{"siw": 1}[f.Name] // the size of a READ that only confirms frames
	profile.OnPost = func(sends []verbs.SendWR) {
		var moves int64
		for _, wr := range sends {
			if at := verbs.Address(wr.Buf); at < on.to.Load() && at+uint64(len(wr.Buf)) > on.from.Load() {
				on.inPlace.Add(uint64(len(wr.Buf)))
			}
			if size := int64(len(wr.Buf)); wr.Op == verbs.OpRead && size > confirming {
				moves = 1
				on.reads.Add(size)
			} else if wr.Op == verbs.OpWrite {
				moves = 1
				on.writes.Add(size)
			}
		}
		on.posts.Add(moves)
	}
	if profile.Costs == nil {
		profile.Costs = map[string]time.Duration{"Register": 0} // so that it is counted
	}
	on.device = faulty.Wrap(f.Provider(t), profile)
	t.Cleanup(func() { noError(t, on.device.Violations()) })
	return on
}

// bare returns the fabric without the wrapper around its device, which allocates.
func (on fabric) bare() fabric { return fabric{Fabric: on.Fabric} }

// pair connects two ends with the same settings, on which any device does the transfers.
func (on fabric) pair(t *testing.T, cfg cm.Config) (a, b *rcqp.QP) {
	t.Helper()
	cfg.TrustPeers = on.device != nil && !on.confines(t)
	return on.connect(t, cfg, cfg)
}

func (on fabric) confines(t *testing.T) bool {
	if testenv.InVM() {
		return testenv.ConfinesKeys()
	}
	info, err := on.device.Query(softqp.DeviceName)
	noError(t, err)
	return remote.Confines(info.Limits)
}

func (on fabric) connect(t *testing.T, dialer, listener cm.Config) (a, b *rcqp.QP) {
	t.Helper()
	l := on.listen(t, listener)
	t.Cleanup(func() { l.Close() }) // a dialer needs it to join again
	return on.dial(t, l, dialer)
}

func (on fabric) configure(cfg cm.Config) *cm.Config {
	set := on.Backend()
	if set.Pool = backend.Of(&cfg).Pool; on.device != nil {
		set.RDMA = on.device
	}
	backend.Inject(&cfg, set)
	if on.Name == "tcp" {
		cfg.Transports = []conn.Transport{conn.TCP}
	}
	return &cfg
}

func (on fabric) listen(t *testing.T, cfg cm.Config) *cm.Listener {
	t.Helper()
	l, err := cm.Listen(patient(t), on.Network, on.AnyPort(), on.configure(cfg))
	noError(t, err)
	return l
}

func (on fabric) dial(t *testing.T, l *cm.Listener, cfg cm.Config) (a, b *rcqp.QP) {
	t.Helper()
	a, err := cm.Dial(patient(t), on.Network, l.Addr().String(), on.configure(cfg))
	noError(t, err)
	t.Cleanup(func() { a.Close() })
	b, err = l.Accept(patient(t))
	noError(t, err)
	t.Cleanup(func() { b.Close() })
	return a, b
}

// freeze stops q's library, as if its process were stopped, by keeping its lock.
func freeze(t *testing.T, q, peer *rcqp.QP) (thaw func()) {
	t.Helper()
	ctx, frozen, thawed := patient(t), make(chan struct{}), make(chan struct{})
	send(t, peer, nil)
	held := spawn(func() error {
		_, err := message.Of(q).Receive(ctx, 1, func(int, message.Buffer) {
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

func streamOf(q *rcqp.QP) *stream.Conn { return message.Of(q).Stream() }

func counters(q *rcqp.QP) stream.Counters { return streamOf(q).Counters() }

// awaitWritten waits until q has written more than that many bytes.
func awaitWritten(t *testing.T, q *rcqp.QP, bytes uint64) {
	t.Helper()
	await(t, "bytes to be written", func() bool { return counters(q).BytesWritten > bytes })
}

// A message counts prefixSize more than its own, and a sender that lacks room asks in needSize bytes.
const prefixSize, needSize = 4, 5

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
