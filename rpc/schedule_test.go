package rpc

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A seed fixes a schedule's settings, calls and fault. The timing between
// goroutines is the machine's, so a replay may need -count.
var (
	firstSeed = flag.Uint64("seed", 1, "the first seed of TestSchedules")
	seeds     = flag.Uint64("seeds", 0, "how many seeds TestSchedules runs; zero means a few")
)

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

func TestSchedules(t *testing.T) {
	t.Parallel()
	count := *seeds
	if count == 0 {
		count = 30
		if testenv.InVM() {
			count = 3
		}
	}
	for seed := *firstSeed; seed < *firstSeed+count; seed++ {
		passed := t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) { runSchedule(t, rand.New(rand.NewPCG(seed, 0))) })
		if !passed {
			t.Fatalf("replay with: go test ./rpc -run Schedules -seed %d -seeds 1 -count 100", seed)
		}
	}
}

// onDevice returns a carrier with a device and a pool of its own.
func onDevice(t *testing.T, r *rand.Rand, model string) (carrier, *faulty.Provider) {
	profile := faulty.Devices[model]
	profile.JitterSeed = r.Uint64()
	device := faulty.Wrap(testenv.RDMA().Provider(t), profile)
	t.Cleanup(func() { must(t, device.Violations()) })
	set := backend.Set{RDMA: device, Pool: testenv.NewPool(t, pick[int64](r, 0, 0, 2*mib))}
	cfg := conn.Config{RecvDepth: pick(r, 0, 3), SendDepth: pick(r, 0, 1)}
	return carrierOn(testenv.RDMA(), cfg, set), device
}

func runSchedule(t *testing.T, r *rand.Rand) {
	model := pick(r, "", "mlx5", "mlx5", "irdma", "bnxt_re", "erdma", "cxgb4")
	near, nearDevice := onDevice(t, r, model)
	far, farDevice := onDevice(t, r, model)
	cfg := Config{TrustPeers: r.IntN(4) > 0, ReadThreshold: 1, Checksum: r.IntN(2) == 0, StallTimeout: 2 * testenv.Patience}
	s := far.serve(t, &ServerConfig{Config: cfg})
	c := s.client(t, &ClientConfig{Config: cfg, Dial: near.dial})
	victim := pick(r, nearDevice, farDevice)
	strike := pick(r, nil, nil,
		func() { _ = c.Close() },
		func() { _ = s.Close() },
		func() { victim.Endpoints()[0].Break(verbs.RetryExceeded) },
		victim.Remove,
	)

	var wg sync.WaitGroup
	// Every buffer is filled with a pattern when its call returns, and must keep it.
	var returned [4][][]byte
	for i := range returned {
		r := rand.New(rand.NewPCG(r.Uint64(), 0))
		wg.Go(func() {
			for range 8 {
				buffers, err := scheduledCall(t, r, c)
				returned[i] = append(returned[i], buffers...)
				if err != nil && (strike == nil || CodeOf(err) != Unavailable) {
					t.Error(err)
				}
			}
		})
	}
	if strike != nil {
		time.Sleep(time.Duration(r.IntN(20000)) * time.Microsecond)
		wg.Go(strike)
		wg.Go(strike)
	}
	must(t, await(t, start(func() error { wg.Wait(); return nil })))
	must(t, errors.Join(c.Close(), s.Close(), s.Shutdown(patient(t))))
	for _, buffers := range returned {
		for _, b := range buffers {
			if bytes.Count(b, []byte{0xa5}) != len(b) {
				t.Fatal("a buffer was written after its call had returned")
			}
		}
	}
}

// scheduledCall makes one call, which it may cancel, and returns the buffers that it used.
func scheduledCall(t *testing.T, r *rand.Rand, c *Client) (buffers [][]byte, err error) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	if r.IntN(3) == 0 {
		defer time.AfterFunc(time.Duration(r.IntN(4000))*time.Microsecond, cancel).Stop()
	}
	req := noise(byte(r.Uint32()), r.IntN(pick(r, 100, 100, 70*kib, 300*kib, 1200*kib)))
	method, reply := pick(r, "echo", "echo-buffers"), make([]byte, len(req))
	if r.IntN(2) == 0 {
		reply, err = c.Call(ctx, method, req)
	} else {
		_, err = c.CallBuffers(ctx, method, Message{Body: [][]byte{req}}, [][]byte{reply})
	}
	if err == nil && !bytes.Equal(reply, req) {
		err = errChanged
	} else if ctx.Err() != nil && CodeOf(err) == Canceled {
		err = nil
	}
	buffers = [][]byte{req, reply}
	for _, b := range buffers {
		copy(b, bytes.Repeat([]byte{0xa5}, len(b)))
	}
	return buffers, err
}
