package engine_test

import (
	"errors"
	"io"
	"runtime"
	"syscall"
	"testing"
	"time"
	"weak"

	"github.com/sluice-rdma/sluice/internal/engine"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/remote"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

func TestHungDriverCallHoldsUpNoConnection(t *testing.T) {
	for _, step := range []string{"Register", "NewWindow", "CloseWindow"} {
		t.Run(step, func(t *testing.T) {
			p := device(t, faulty.Profile{EditLimits: func(l *verbs.Limits) { l.Invalidates = false }})
			a, b := pair(t, p)
			if step != "Register" && a.Memory().Device.Limits().Windows == verbs.NoWindows {
				t.Skip("the device has no windows")
			}
			c, d := pair(t, p)
			p.HangStep(step)
			exposed := make(chan error, 1)
			go func() {
				e, err := expose(t, a, make([]byte, 4096))
				if err == nil {
					err = e.Revoke()
				}
				exposed <- err
			}()
			until(t, "the call hangs", func() bool { return p.Hung() > 0 })
			for range 50 { // not even its own
				check(t, errors.Join(pass(b, a, 10), pass(a, b, 10), pass(c, d, 10), pass(d, c, 10)))
			}
			p.Release()
			check(t, <-exposed)
		})
	}
}

// A stuckSink holds its connection's lock, as a thread that has lost its CPU would.
type stuckSink struct{ entered, release chan struct{} }

func (s stuckSink) Copy([]byte) {
	close(s.entered)
	<-s.release
}
func (stuckSink) MayKeep() bool            { return false }
func (stuckSink) Keep([]byte, pool.Buffer) {}

func TestHeldLockHoldsUpNoSharedGoroutine(t *testing.T) {
	p := device(t, faulty.Profile{})
	a, b := pair(t, p)
	sink, drained := stuckSink{make(chan struct{}), make(chan struct{})}, make(chan error, 1)
	check(t, errorOf(a.Write([]byte{1})))
	go func() { drained <- b.Drain(sink, 1) }()
	<-sink.entered
	// These run the handler on this goroutine, as the event goroutine would on its own.
	for _, ep := range p.Endpoints() {
		ep.Break(verbs.RetryExceeded)
		ep.Inject(verbs.Event{Kind: verbs.Fatal, Err: errors.New("injected")})
	}
	close(sink.release)
	check(t, <-drained)
	if _, err := b.Read(make([]byte, 1)); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("the events were lost: %v", err)
	}
}

func TestMemoryStaysOutAfterAFailedDestroy(t *testing.T) {
	// On a device, the registrations that stay would count as a leak.
	shm, err := testenv.Backend().OpenSHM()
	check(t, err)
	p, cfg := faulty.Wrap(shm, faulty.Profile{}), config(t)
	cfg.Queues.Pool = pool.New(0)
	a, b := pairWith(t, p, cfg)
	check(t, pass(a, b, 1))
	buf, err := cfg.Queues.Pool.Reserve(nil, pool.Alignment)
	check(t, err)
	target, err := b.Memory().Target(buf.Bytes())
	check(t, err)
	defer target.Release()
	held := cfg.Queues.Pool.Stats().Buffers

	p.FailStep("Destroy")
	for _, ep := range p.Endpoints() {
		ep.FailReads()
	}
	if err := b.Fetch(t.Context(), buf.Bytes(), &target, engine.Range{}); !errors.Is(err, remote.ErrStillInUse) {
		t.Errorf("the READ gave %v", err)
	}
	check(t, errors.Join(a.Close(), b.Close()))
	buf.Release()
	if now := cfg.Queues.Pool.Stats().Buffers; now != held {
		t.Errorf("%d of %d buffers went back to the pool", held-now, held)
	}
}

func TestClosedConnectionIsCollected(t *testing.T) {
	cfg := config(t)
	cfg.Liveness = 2 * time.Hour
	near, far := connect(t, testenv.Current().Provider(t), cfg)
	a, b := engine.New(near, cfg), start(t, far, cfg)
	check(t, errors.Join(pass(a, b, 100<<10), a.Close()))
	if _, err := b.Read(make([]byte, 1)); err != io.EOF {
		t.Fatal(err)
	}
	closed := weak.Make(a)
	until(t, "it is collected", func() bool {
		runtime.GC()
		return closed.Value() == nil
	})
}

func TestLargeReceivesAreBorrowedOnlyWhereADeviceFillsThem(t *testing.T) {
	for name, profile := range map[string]faulty.Profile{"as it is": {}, "as a card": {CopiesViews: true}} {
		t.Run(name, func(t *testing.T) {
			a, b := pair(t, device(t, profile))
			idle := b.Counters().RegisteredBytes
			// Each message is cut into only three small frames.
			until(t, "messages of 4 KiB go as one frame", func() bool {
				before := b.Counters().FramesReceived
				check(t, pass(a, b, 4<<10))
				return b.Counters().FramesReceived == before+1
			})
			fills := profile.CopiesViews || testenv.InVM() || testenv.Modelled()
			if borrowed := b.Counters().RegisteredBytes - idle; (borrowed > 0) != fills {
				t.Errorf("%d bytes are borrowed", borrowed)
			}
		})
	}
}
