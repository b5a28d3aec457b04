package engine_test

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A seed fixes a schedule's settings, operations and fault. The timing between
// goroutines is the machine's, so a replay may need -count.
var (
	firstSeed = flag.Uint64("seed", 1, "the first seed of the schedules")
	seeds     = flag.Uint64("seeds", 0, "how many seeds the schedules run; zero means a few")
)

// content is what every stream carries, from its start.
var content = sync.OnceValue(func() []byte {
	b := make([]byte, 3<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
})

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

// A duplex is what a conn.Conn and an engine.Conn have in common.
type duplex interface {
	io.ReadWriteCloser
	WriteBuffers([][]byte) (int64, error)
	CloseWrite() error
	SetReadDeadline(time.Time) error
	SetWriteDeadline(time.Time) error
}

// An end is one side of a schedule, and what happened to it.
type end struct {
	duplex
	// conn is the duplex, unless the schedule is a tied one.
	conn   *conn.Conn
	device *faulty.Provider
	// toWrite is how much it tries to write.
	toWrite, written, read int
	writeErr, readErr      error
}

func newEnd(t *testing.T, r *rand.Rand) (*end, conn.Config) {
	e := &end{toWrite: r.IntN(pick(r, 100, 20<<10, 300<<10, len(content())))}
	profile := faulty.Devices[pick(r, "", "", "", "mlx5", "irdma", "bnxt_re", "erdma", "cxgb4")]
	profile.CQDepthLimit, profile.JitterSeed = pick(r, 0, 0, 4, 9), pick(r, 0, r.Uint64())
	// An iWARP dialer waits for an answer that only an iWARP listener gives at once.
	if edit := profile.EditLimits; edit != nil {
		profile.EditLimits = func(l *verbs.Limits) {
			iwarp := l.IWARP
			edit(l)
			l.IWARP = iwarp
		}
	}
	e.device = faulty.Wrap(testenv.Current().Provider(t), profile)
	// Pings are off, because they would hide a lost wake-up.
	cfg := conn.Config{
		LivenessTimeout: -1, CloseTimeout: testenv.Patience,
		RecvDepth: pick(r, 0, 3, 4, 64), SendDepth: pick(r, 0, 1, 2, 64), WindowSize: pick(r, 0, 0, 4<<10, 100<<10),
	}
	if testenv.InVM() {
		e.toWrite /= 16
	}
	pool := testenv.NewPool(t, pick[int64](r, 0, 0, 200<<10, 512<<10))
	backend.Inject(&cfg, backend.Set{RDMA: e.device, SHM: e.device, Pool: pool})
	return e, cfg
}

func dawdle(r *rand.Rand) {
	if r.IntN(200) == 0 {
		time.Sleep(time.Duration(r.IntN(6000)) * time.Microsecond) // long enough for a tick
	}
}

// hurry sometimes makes the next call time out, or nearly.
func hurry(r *rand.Rand, set func(time.Time) error) {
	var deadline time.Time
	if r.IntN(20) == 0 {
		deadline = time.Now().Add(time.Duration(r.IntN(300)-50) * time.Microsecond)
	}
	_ = set(deadline) // after Close, the call itself fails too
}

// writeAll ends with finish, unless a write fails.
func (e *end) writeAll(r *rand.Rand, finish func() error) {
	for largest := pick(r, 64, 3000, 200<<10); e.written < e.toWrite; dawdle(r) {
		hurry(r, e.SetWriteDeadline)
		p := content()[e.written:min(e.toWrite, e.written+r.IntN(max(largest, e.toWrite/500)))]
		var n int64
		if cut := r.IntN(len(p) + 1); r.IntN(4) == 0 {
			n, e.writeErr = e.WriteBuffers([][]byte{p[:cut/2], p[cut/2 : cut], p[cut:]})
		} else {
			written, err := e.Write(p)
			n, e.writeErr = int64(written), err
		}
		if e.written += int(n); e.writeErr != nil && !errors.Is(e.writeErr, os.ErrDeadlineExceeded) {
			return
		}
	}
	e.writeErr = finish()
}

var errWrongBytes = errors.New("the bytes read are not those that were written")

func (e *end) readAll(r *rand.Rand) {
	buf := make([]byte, pick(r, 2000, 32<<10, 256<<10))
	for e.readErr == nil || errors.Is(e.readErr, os.ErrDeadlineExceeded) {
		dawdle(r)
		hurry(r, e.SetReadDeadline)
		var n int
		n, e.readErr = e.Read(buf[:1+r.IntN(len(buf))])
		if !bytes.HasPrefix(content()[e.read:], buf[:n]) {
			e.readErr = errWrongBytes
		}
		e.read += n
	}
}

// A fault strikes one end at some moment.
type fault struct {
	name    string
	orderly bool
	strike  func(*end, *rand.Rand)
}

var faults = []fault{
	{"none", true, nil},
	{"none", true, nil},
	{"two Closes", true, func(e *end, _ *rand.Rand) {
		var wg sync.WaitGroup
		for range 2 {
			wg.Go(func() { _ = e.Close() })
		}
		wg.Wait()
	}},
	{"reset", false, func(e *end, _ *rand.Rand) {
		_ = e.conn.SetLinger(0)
		_ = e.Close()
	}},
	{"events", false, func(e *end, r *rand.Rand) {
		strikeInAnyOrder(e, r, nil)
	}},
	// The Close may come first, and end the stream in order.
	{"events and Close", false, func(e *end, r *rand.Rand) {
		strikeInAnyOrder(e, r, func() { _ = e.Close() })
	}},
	{"error completion", false, func(e *end, r *rand.Rand) {
		e.device.Endpoints()[0].Break(pick(r, verbs.RetryExceeded, verbs.Flushed, verbs.LocalQPError))
	}},
	{"removal", false, func(e *end, _ *rand.Rand) { e.device.Remove() }},
}

func strikeInAnyOrder(e *end, r *rand.Rand, also func()) {
	ep := e.device.Endpoints()[0]
	blows := []func(){func() { ep.Break(verbs.RetryExceeded) }}
	for _, kind := range []verbs.EventKind{verbs.Disconnected, verbs.Unreachable, verbs.Rejected, verbs.Fatal, verbs.Established} {
		blows = append(blows, func() { ep.Inject(verbs.Event{Kind: kind, Err: fmt.Errorf("event %d", kind)}) })
	}
	if also != nil {
		blows = append(blows, also)
	}
	var wg sync.WaitGroup
	for _, i := range r.Perm(len(blows)) {
		if r.IntN(2) == 0 {
			blows[i]()
		} else {
			wg.Go(blows[i])
		}
	}
	wg.Wait()
}

func TestSchedules(t *testing.T) { runSeeds(t, 150, runSchedule) }

func runSeeds(t *testing.T, few uint64, run func(t *testing.T, seed uint64)) {
	count := *seeds
	if count == 0 {
		count = few
		if testenv.InVM() {
			count /= 10
		}
	}
	for seed := *firstSeed; seed < *firstSeed+count; seed++ {
		if !t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) { run(t, seed) }) {
			t.Fatalf("replay with: go test ./internal/engine -run %s -seed %d -seeds 1 -count 100", t.Name(), seed)
		}
	}
}

func runSchedule(t *testing.T, seed uint64) {
	r := rand.New(rand.NewPCG(seed, 0))
	fork := func() *rand.Rand { return rand.New(rand.NewPCG(r.Uint64(), 0)) }
	a, b := connectEnds(t, r)
	f, victim, delay := pick(r, faults...), pick(r, a, b), time.Duration(r.IntN(3000))*time.Microsecond

	var wg sync.WaitGroup
	for _, e := range []*end{a, b} {
		writing, reading := fork(), fork()
		wg.Go(func() { e.writeAll(writing, e.CloseWrite) })
		wg.Go(func() { e.readAll(reading) })
	}
	if f.strike != nil {
		time.Sleep(delay)
		f.strike(victim, r)
	}
	if !endsInTime(&wg) {
		t.Fatalf("fault %s: a call hangs, with %+v and %+v", f.name, a.conn.Stats(), b.conn.Stats())
	}
	for _, pair := range [][2]*end{{a, b}, {b, a}} {
		if err := judge(pair[0], pair[1], f, victim); err != nil {
			t.Errorf("fault %s: %v", f.name, err)
		}
	}
}

func endsInTime(wg *sync.WaitGroup) bool {
	done := make(chan struct{})
	go func() {
		wg.Wait()
		close(done)
	}()
	select {
	case <-done:
		return true
	case <-time.After(testenv.Patience):
		return false
	}
}

func connectEnds(t *testing.T, r *rand.Rand) (a, b *end) {
	fabric := testenv.Current()
	a, dialConfig := newEnd(t, r)
	b, listenConfig := newEnd(t, r)
	l, err := (&conn.ListenConfig{Config: listenConfig}).Listen(t.Context(), fabric.Network, fabric.AnyPort())
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	keep := func(c net.Conn, err error) *conn.Conn {
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = c.Close() })
		return c.(*conn.Conn)
	}
	a.conn = keep((&conn.Dialer{Config: dialConfig}).DialContext(t.Context(), fabric.Network, l.Addr().String()))
	a.duplex = a.conn
	// These bytes may reach the listener before it hears that the connection stands.
	if a.written, err = a.Write(content()[:min(a.toWrite, 500)]); err != nil {
		t.Fatal(err)
	}
	b.conn = keep(l.Accept())
	b.duplex = b.conn
	return a, b
}

// judge holds one direction against the model.
func judge(from, to *end, f fault, victim *end) error {
	if err := from.device.Violations(); err != nil {
		return err
	}
	state := fmt.Sprintf("wrote %d of %d (%v), read %d (%v)", from.written, from.toWrite, from.writeErr, to.read, to.readErr)
	struck := f.strike != nil
	closedInOrder := from.writeErr == nil || struck && victim == from && (f.orderly || f.name == "events and Close")
	switch {
	case to.read > from.written:
		return errors.New("more was read than written: " + state)
	case !struck && (from.writeErr != nil || to.readErr != io.EOF):
		return errors.New("a healthy stream failed: " + state)
	case to.readErr == io.EOF && !closedInOrder:
		return errors.New("io.EOF without an orderly close: " + state)
	case (to.readErr == io.EOF || f.orderly && victim == from) && to.read != from.written:
		return errors.New("an orderly close lost bytes: " + state)
	case to.readErr != io.EOF && !errors.Is(to.readErr, syscall.ECONNRESET) && !errors.Is(to.readErr, net.ErrClosed):
		return errors.New("a wrong error: " + state)
	}
	_ = to.SetReadDeadline(time.Time{})
	if _, again := to.Read(make([]byte, 1)); !errors.Is(again, net.ErrClosed) && fmt.Sprint(again) != to.readErr.Error() {
		return fmt.Errorf("the error changed to %v: %s", again, state) //nolint:errorlint // it may be nil
	}
	return nil
}
