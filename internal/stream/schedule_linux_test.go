package stream

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"net"
	"os"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/link"
	"github.com/sluice-rdma/sluice/internal/poller"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A seed fixes the calls and the faults. The timing of the goroutines is the machine's, so a replay
// may need -count. The model is TCP: each end reads exactly the bytes that the other's writes have
// counted and then io.EOF, and no call fails but by a deadline, whatever becomes of the paths.
var (
	firstSeed = flag.Uint64("seed", 1, "the first seed of the schedules")
	seeds     = flag.Uint64("seeds", 0, "how many seeds the schedules run; zero means a few")
)

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

func upTo(r *rand.Rand, d time.Duration) time.Duration { return time.Duration(r.Int64N(int64(d))) }

func TestSchedules(t *testing.T) {
	count := *seeds
	if count == 0 && testenv.InVM() {
		count = 12
	} else if count == 0 {
		count = 60
	}
	for seed := *firstSeed; seed < *firstSeed+count; seed++ {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			t.Cleanup(func() {
				if t.Failed() {
					t.Logf("replay with: go test ./internal/stream -run Schedules -seed %d -seeds 1 -count 100", seed)
				}
			})
			runSchedule(t, seed)
		})
	}
}

// A party is one end of a schedule.
type party struct {
	*end
	peer *party
	// total is how much it writes, in calls of at most 1<<sizeBits bytes.
	total, sizeBits int
	// stalls is how many of a thousand reads come after a pause that outlasts a writer's patience.
	stalls int
}

func runSchedule(t *testing.T, seed uint64) {
	r := rand.New(rand.NewPCG(seed, 0))
	fork := func() *rand.Rand { return rand.New(rand.NewPCG(r.Uint64(), 0)) }
	var profile faulty.Profile
	if !testenv.InVM() && r.IntN(2) == 0 {
		profile = faulty.Devices[pick(r, slices.Sorted(maps.Keys(faulty.Devices))...)]
		profile.Costs = nil
	}
	profile.JitterSeed = pick(r, 0, seed, seed)
	joinRC := rcJoiner(t, testenv.RDMA(), profile, pick(r, link.MinRecvDepth, 5, link.DefaultDepth, link.MaxDepth), pick[int64](r, 3<<20, 32<<20))
	joiners := pick(r, []joiner{joinRing}, []joiner{joinRC}, []joiner{joinRC}, []joiner{joinRing, joinRC})

	x, y := plainPair(t, pick(r, poller.Auto, poller.Never))
	a, b := &party{end: x}, &party{end: y}
	a.peer, b.peer = b, a
	for _, p := range []*party{a, b} {
		p.sizeBits, p.stalls = pick(r, 6, 12, 17, 20), pick(r, 0, 3, 30)
		p.total = r.IntN(min(3<<20, 400<<p.sizeBits))
		if r.IntN(3) == 0 {
			must(t, p.sock.TCP.SetWriteBuffer(64<<10))
		}
	}
	greets := r.IntN(2) == 0
	if greets {
		greet(x, y)
	} else if r.IntN(2) == 0 {
		y.ExpectGreeting()
	}

	var running atomic.Int32
	var wg sync.WaitGroup
	for _, p := range []*party{a, b} {
		// An end that knows how much is to come can close with no CloseWrite, if the other does not.
		closes := p == a && r.IntN(2) == 0
		writing, reading := fork(), fork()
		running.Add(1)
		wg.Go(func() {
			defer running.Add(-1)
			read := inBackground(func() error { return p.readAll(reading, closes) })
			err := p.writeAll(writing)
			if err == nil && !closes {
				err = p.CloseWrite()
			}
			if err != nil {
				p.Abort()
			}
			if err = errors.Join(err, read(), p.Close()); err != nil {
				t.Errorf("after writing %d of %d bytes, and reading %d of %d: %v", p.sent, p.total, p.got, p.peer.total, err)
			}
		})
	}
	defer wg.Wait()

	time.Sleep(upTo(r, time.Millisecond))
	if !greets && errors.Join(y.Introduce(secret), x.Introduce(secret)) != nil {
		return // one has closed already
	}
	pace := pick(r, time.Millisecond, 10*time.Millisecond, 100*time.Millisecond)
	for start := time.Now(); running.Load() > 0; time.Sleep(100 * time.Microsecond) {
		if time.Since(start) > testenv.Patience/2 {
			stacks := make([]byte, 1<<20)
			t.Errorf("a call hangs, with %+v and %+v:\n%s", x.Counters(), y.Counters(), stacks[:runtime.Stack(stacks, true)])
			x.Abort()
			y.Abort()
			return
		}
		if x.CanInstall() != nil || y.CanInstall() != nil {
			continue
		}
		if pick(r, joiners...)(x, y); errors.Is(y.CanInstall(), net.ErrClosed) {
			continue
		}
		for end := time.Now().Add(upTo(r, pace)); running.Load() > 0 && time.Now().Before(end); time.Sleep(200 * time.Microsecond) {
			if r.IntN(8) == 0 {
				pick(r, x, y).Pump()
			}
		}
		if victim := pick(r, a, b); running.Load() > 0 {
			strike(r, victim.end, victim.peer.end)
		}
	}
}

// strike ends a path.
func strike(r *rand.Rand, victim, peer *end) {
	switch how := r.IntN(4); {
	case how == 0 || victim.ep == nil:
		victim.fast.Fail(errGivenUp)
	case how == 1:
		victim.ep.BreakAndDisconnect(verbs.RetryExceeded)
	case how == 2:
		victim.ep.Inject(verbs.Event{Kind: verbs.Fatal, Err: errGivenUp})
	default:
		// Each end finds out by itself, as its device or its watchdog would after a time.
		victim.ep.Cut()
		peer.ep.Cut()
		for _, e := range []*end{victim, peer} {
			time.Sleep(upTo(r, 8*time.Millisecond))
			e.fast.Fail(errGivenUp)
		}
	}
}

func (p *party) size(r *rand.Rand) int { return 1 + r.IntN(1<<r.IntN(p.sizeBits+1)) }

// deadline sets one for the next call, and reports whether that may come to pass.
func deadline(r *rand.Rand, set func(time.Time) error) (near bool) {
	var at time.Time
	if near = r.IntN(8) == 0; near {
		at = time.Now().Add(upTo(r, time.Millisecond) - 100*time.Microsecond)
	}
	_ = set(at) // the call itself meets a failure
	return near
}

func (p *party) writeAll(r *rand.Rand) error {
	for p.sent < p.total {
		b := stretch(p.sent, min(p.size(r), p.total-p.sent))
		near, cut := deadline(r, p.SetWriteDeadline), r.IntN(len(b)+1)
		var n int
		var err error
		switch how := r.IntN(16); how {
		case 0:
			n = p.TryWrite(b[:cut], b[cut:])
			b = b[:n]
		case 1:
			n, err = p.writeInFrame(b)
		case 2, 3, 4:
			n, err = p.WriteBuffers(nil, b[:cut], nil, b[cut:], nil)
		case 5:
			time.Sleep(upTo(r, 300*time.Microsecond))
			fallthrough
		default:
			n, err = p.Write(b)
		}
		if p.sent += n; err == nil && n != len(b) {
			return fmt.Errorf("a write of %d bytes took %d", len(b), n)
		}
		if err != nil && (!near || !errors.Is(err, os.ErrDeadlineExceeded)) {
			return fmt.Errorf("write: %w", err)
		}
	}
	return nil
}

func (p *party) writeInFrame(b []byte) (int, error) {
	f, lent := p.NewFrame()
	if !lent {
		return p.Write(b)
	}
	if len(b) > len(f.Bytes()) {
		f.Release()
		return p.Write(b)
	}
	n, err := p.WriteFrame(f, copy(f.Bytes(), b))
	if err != nil {
		f.Release()
	}
	return n, err
}

// readAll reads to the end, or with known only as far as the peer's last byte.
func (p *party) readAll(r *rand.Rand, known bool) error {
	buf := make([]byte, max(link.LargeSize, 1<<p.peer.sizeBits))
	for !known || p.got < p.peer.total {
		if r.IntN(1000) < p.stalls {
			time.Sleep(upTo(r, 15*time.Millisecond))
		}
		b, near, before := buf[:p.peer.size(r)], deadline(r, p.SetReadDeadline), p.got
		var err error
		switch r.IntN(16) {
		case 0:
			err = p.receive(p.TryRead, b)
		case 1:
			err = p.receive(p.ReadPolling, b)
		case 2:
			err = p.receive(p.readFromFrame, buf)
		case 3:
			if err = p.AwaitInput(); err == nil {
				err = p.receive(p.TryRead, b)
			}
			if err == nil && p.got == before {
				err = errors.New("AwaitInput returned with no input")
			}
		case 4:
			p.Pump()
		case 5:
			err = p.receive(func(b []byte) (int, error) { return p.ReadBuffers(slices.Collect(slices.Chunk(b, 1+len(b)/3))) }, b)
		default:
			if err = p.receive(p.Read, b); err == nil && p.got == before {
				err = io.ErrNoProgress
			}
		}
		if err == io.EOF && p.got == p.peer.total {
			return nil
		}
		if err != nil && (!near || !errors.Is(err, os.ErrDeadlineExceeded)) {
			p.Abort()
			return fmt.Errorf("read: %w", err)
		}
	}
	return nil
}

func (p *party) readFromFrame(b []byte) (int, error) {
	frame, buf := p.ReadBuffer()
	if len(frame) > 0 {
		defer buf.Release()
	}
	return copy(b, frame), nil
}
