package engine_test

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/engine"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// The ways for a tied schedule to end.
const (
	// Each end calls CloseWrite, reads to the end, and calls Close.
	bothFinish = iota
	// One end writes and calls Close, perhaps after CloseWrite. The other only reads.
	oneCloses
	// Both call Close at some moment, in the middle of their streams.
	bothClose
)

// Paths fail and come back at any moment, and the programs must not notice.
func TestTiedSchedules(t *testing.T) { runSeeds(t, 60, runTiedSchedule) }

func runTiedSchedule(t *testing.T, seed uint64) {
	r := rand.New(rand.NewPCG(seed, 1))
	fork := func() *rand.Rand { return rand.New(rand.NewPCG(r.Uint64(), 0)) }
	rig, ends := tieEnds(t, r)
	ending, closer := pick(r, bothFinish, bothFinish, oneCloses, oneCloses, bothClose), r.IntN(2)
	// The path may be made to fail just as an end has written its last byte.
	first, failsAtTheEnd := rig.newest, r.IntN(3) == 0

	var wg sync.WaitGroup
	for side, e := range ends {
		writing, reading, striking := fork(), fork(), fork()
		finish := func(calls ...func() error) func() error {
			return func() (err error) {
				if failsAtTheEnd {
					wg.Go(func() { failPath(first, striking) })
				}
				for _, call := range calls {
					err = errors.Join(err, call())
				}
				return err
			}
		}
		switch {
		case ending != oneCloses:
			wg.Go(func() {
				var both sync.WaitGroup
				both.Go(func() { e.readAll(reading) })
				e.writeAll(writing, finish(e.CloseWrite))
				both.Wait()
				_ = e.Close()
			})
		case side == closer:
			last := pick(r, finish(e.Close), finish(e.CloseWrite, e.Close))
			wg.Go(func() { e.writeAll(writing, last) })
		default:
			wg.Go(func() { e.readAll(reading) })
		}
	}
	if ending == bothClose {
		pause := time.Duration(r.IntN(5000)) * time.Microsecond
		for _, e := range ends {
			wg.Go(func() {
				time.Sleep(pause)
				_ = e.Close()
			})
		}
	}
	rig.harass(r)
	if !endsInTime(&wg) {
		t.Fatalf("ending %d: a call hangs, with %+v and %+v", ending, rig.ends[0].Paths(), rig.ends[1].Paths())
	}

	for side, from := range ends {
		to := ends[1-side]
		state := fmt.Sprintf("ending %d: side %d wrote %d of %d (%v), read %d (%v)", ending, side, from.written, from.toWrite, from.writeErr, to.read, to.readErr)
		check(t, from.device.Violations())
		whole := ending == bothFinish || ending == oneCloses && side == closer
		if errors.Is(to.readErr, errWrongBytes) || to.read > from.written || whole && (from.writeErr != nil || to.readErr != io.EOF || to.read != from.toWrite) {
			t.Error(state)
		}
	}
}

func tieEnds(t *testing.T, r *rand.Rand) (*tieRig, [2]*end) {
	var (
		ends    [2]*end
		devices [2]*faulty.Provider
		configs [2]engine.Config
	)
	for side := range ends {
		e, cfg := newEnd(t, r)
		settings := engine.Settings{LivenessTimeout: -1, CloseTimeout: testenv.Patience, WindowSize: cfg.WindowSize, RecvDepth: cfg.RecvDepth, SendDepth: cfg.SendDepth}
		config, err := settings.Config(backend.Of(&cfg).MemoryPool())
		check(t, err)
		ends[side], devices[side], configs[side] = e, e.device, config
	}
	rig := newTieRig(t, devices, configs)
	for side, e := range ends {
		if r.IntN(2) == 0 { // so that frames wait for the kernel
			check(t, rig.sockets[side].SetWriteBuffer(16<<10))
		}
		e.duplex = rig.start(side)
	}
	return rig, ends
}

// harass fails the newest path and offers another, a few times over. Some of the offers reach
// only the listener, and some fail before or during the move.
func (r *tieRig) harass(random *rand.Rand) {
	pause := func() { time.Sleep(time.Duration(random.IntN(pick(random, 1, 300, 3000))) * time.Microsecond) }
	for range random.IntN(6) {
		pause()
		failPath(r.newest, random)
		pause()
		if random.IntN(5) == 0 {
			continue
		}
		r.offer(func() bool {
			if random.IntN(5) == 0 {
				r.newest[random.IntN(2)].Break(verbs.RetryExceeded)
			}
			return random.IntN(6) > 0
		})
	}
}

// failPath fails one end of a path or both, perhaps after they have lost frames for a while.
func failPath(path [2]*faulty.Endpoint, r *rand.Rand) {
	victims := pick(r, path[:1], path[1:], path[:])
	if r.IntN(2) == 0 {
		for _, ep := range victims {
			ep.Break(pick(r, verbs.RetryExceeded, verbs.Flushed, verbs.LocalQPError))
		}
	} else {
		for _, ep := range victims {
			ep.Silence()
		}
		time.Sleep(time.Duration(r.IntN(1000)) * time.Microsecond)
	}
	// An endpoint that was silent already reports no failed completion.
	for _, ep := range victims {
		kill(ep)
	}
}
