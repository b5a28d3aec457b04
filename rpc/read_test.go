package rpc

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/race"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/vector"
	"github.com/sluice-rdma/sluice/mempool"
)

// moved is what one end has sent and received, by READ and by stream.
type moved struct{ sentByRead, sentByStream, receivedByRead, receivedByStream uint64 }

// watchMoved returns a function that checks what has moved since.
func watchMoved(t *testing.T, end interface{ Stats() Stats }) func(moved) {
	a := end.Stats()
	return func(want moved) {
		t.Helper()
		b := end.Stats()
		got := moved{b.SentByRead - a.SentByRead, b.SentByStream - a.SentByStream, b.ReceivedByRead - a.ReceivedByRead, b.ReceivedByStream - a.ReceivedByStream}
		if got != want {
			t.Errorf("the %T moved %+v, want %+v; %d fallbacks", end, got, want, b.ReadFallbacks)
		}
	}
}

// awaitServer returns when the server has handled all that the client has sent.
func awaitServer(t *testing.T, c *Client) {
	t.Helper()
	mustEcho(t, c, 0)
}

func TestReadCountersAndReasons(t *testing.T) {
	const size = 300 << 10
	on := readConfig()
	with := func(threshold int64) Config { return Config{TrustPeers: on.TrustPeers, ReadThreshold: threshold} }
	byRead, byStream := moved{size, 0, size, 0}, moved{0, size, 0, size}
	type testCase struct {
		name                 string
		client, server       Config
		wrapped              bool
		want                 moved
		clientOff, serverOff string
	}
	cases := []testCase{
		{name: "above the threshold", client: on, server: on, want: byRead},
		{name: "at the threshold", client: with(size), server: with(size), want: byStream},
		{name: "the receiver's threshold counts", client: with(size), server: with(size - 1), want: moved{size, 0, 0, size}},
		{name: "off at the client", client: with(-1), server: on, want: byStream, clientOff: "ReadThreshold", serverOff: "the peer"},
		{name: "off at the server", client: on, server: with(-1), want: byStream, clientOff: "the peer", serverOff: "ReadThreshold"},
		{name: "wrapped", client: on, server: on, wrapped: true, want: byStream, clientOff: "wrapper", serverOff: "the peer"},
	}
	if !testenv.ConfinesKeys() {
		cases = append(cases,
			testCase{name: "unconfined keys by default", want: byStream, clientOff: "TrustPeers", serverOff: "TrustPeers"},
			testCase{name: "unconfined keys with one end trusting", client: on, want: byStream, serverOff: "TrustPeers"})
	}
	for _, tc := range cases {
		t.Run(tc.name, func(t *testing.T) {
			s := card.serve(t, &ServerConfig{Config: tc.server})
			nc := card.connect(t, s.address)
			if tc.wrapped {
				nc = struct{ net.Conn }{nc}
			}
			c := NewClient(nc, &ClientConfig{Config: tc.client})
			defer c.Close()
			checkClient, checkServer := watchMoved(t, c), watchMoved(t, s)
			mustEcho(t, c, size)
			awaitServer(t, c)
			checkClient(tc.want)
			checkServer(moved{tc.want.receivedByRead, tc.want.receivedByStream, tc.want.sentByRead, tc.want.sentByStream})
			for _, off := range [][2]string{{c.Stats().ReadOff, tc.clientOff}, {s.Stats().ReadOff, tc.serverOff}} {
				if got, want := off[0], off[1]; !strings.Contains(got, want) || want == "" && got != "" {
					t.Errorf("ReadOff is %q, want %q in it", got, want)
				}
			}
		})
	}
}

func TestReadOffFollowsAJoinWithNoLargeBody(t *testing.T) {
	if testenv.InVM() || testenv.Modelled() || runtime.GOOS != "linux" {
		t.Skip("it needs shared memory")
	}
	lazy := fabric
	lazy.network = "sluice"
	s := lazy.serve(t, nil)
	nc := lazy.connect(t, s.address)
	c := NewClient(nc, nil)
	defer c.Close()
	awaitServer(t, c)
	for _, want := range []string{"on TCP", "on shared memory"} {
		for _, off := range []string{c.Stats().ReadOff, s.Stats().ReadOff} {
			if !strings.Contains(off, want) {
				t.Errorf("ReadOff is %q, want %q in it", off, want)
			}
		}
		nc.(*conn.Conn).Transport()
	}

	brief := NewClient(lazy.connect(t, s.address), nil)
	awaitServer(t, brief)
	must(t, brief.Close())
	until(t, "one is left", func() bool { return s.Stats().Connections == 1 })
	mustEcho(t, c, 4*mib)
	if off := s.Stats().ReadOff; !strings.Contains(off, "on shared memory") {
		t.Errorf("after a brief connection, ReadOff is %q", off)
	}
}

func heapBuffer(_ *testing.T, size int) []byte { return make([]byte, size) }

func pooledBuffer(t *testing.T, size int) []byte {
	b, err := mempool.Get(size)
	must(t, err)
	t.Cleanup(func() { must(t, b.Release()) })
	return b.Bytes()[:size]
}

func registeredBuffer(t *testing.T, size int) []byte {
	b := make([]byte, size+3)
	region, err := mempool.Register(b)
	must(t, err)
	t.Cleanup(func() { must(t, region.Close()) })
	return b[3:]
}

func TestReadInPlace(t *testing.T) {
	const k = 1 << 10
	shapes := []struct {
		name           string
		client, server []int
	}{
		{"one buffer with a short tail", []int{1024*k + 5}, []int{1024*k + 5}},
		{"more buffers than exposures", slices.Repeat([]int{minInPlace}, 12), []int{12 * minInPlace}},
		{"small blocks", slices.Repeat([]int{4 * k}, 300), slices.Repeat([]int{6 * k}, 200)},
		{"lists that do not line up", []int{100*k + 1, 0, 200 * k, 50*k - 1}, []int{100 * k, 200*k + 9, 0, 50*k - 9}},
	}
	for name, alloc := range map[string]func(*testing.T, int) []byte{"pool": pooledBuffer, "registered": registeredBuffer, "heap": heapBuffer} {
		for _, shape := range shapes {
			t.Run(name+"/"+shape.name, func(t *testing.T) {
				list := func(sizes []int) (l [][]byte) {
					for _, size := range sizes {
						l = append(l, alloc(t, max(size, 1))[:size])
					}
					return l
				}
				request, reply, store := list(shape.client), list(shape.client), list(shape.server)
				ctx, size := patient(t), uint64(vector.Size(request))
				s := card.serve(t, &ServerConfig{Config: readConfig()})
				released := make(chan struct{})
				s.HandleBuffers("swap", func(_ context.Context, req *Request) (Response, error) {
					err := req.Pull(0, store...)
					if !holdsPattern(1, store...) {
						t.Error("the request arrived changed")
					}
					fillPattern(2, store...)
					return Response{Body: store, Release: func() { close(released) }}, err
				})
				c := card.fixedClient(t, s.address, readConfig())
				checkClient, checkServer := watchMoved(t, c), watchMoved(t, s)
				fillPattern(1, request...)
				got, err := c.CallBuffers(ctx, "swap", Message{Body: request}, reply)
				if err != nil || uint64(got.Size) != size || !holdsPattern(2, reply...) {
					t.Fatalf("the reply of %d bytes is wrong: %v", got.Size, err)
				}
				await(t, released)
				checkClient(moved{size, 0, size, 0})
				checkServer(moved{size, 0, size, 0})
			})
		}
	}
}

func TestReadTakesSmallBuffersAlong(t *testing.T) {
	const large, small = 256 << 10, 100
	ctx, cfg := patient(t), readConfig()
	cfg.Checksum = true
	s := card.serve(t, &ServerConfig{Config: cfg})
	c := card.fixedClient(t, s.address, cfg)
	list := func() [][]byte { return [][]byte{make([]byte, large), make([]byte, small), make([]byte, large)} }
	request, reply, check := list(), list(), watchMoved(t, c)
	fillPattern(1, request...)
	if _, err := c.CallBuffers(ctx, "echo", Message{Body: request}, reply); err != nil || !holdsPattern(1, reply...) {
		t.Fatalf("the reply is wrong: %v", err)
	}
	check(moved{2*large + small, 0, 2*large + small, 0})
}

func TestReadBeyond4GiB(t *testing.T) {
	const (
		count = 5000
		unit  = 16 * 65521 // whole periods of pattern, so that the body is the endless text
		total = int64(count) * unit
		size  = 2 * unit
		at    = total - size - 70001
	)
	ctx, cfg := patient(t), readConfig()
	cfg.MaxBodySize = total
	s := card.serve(t, &ServerConfig{Config: cfg})
	s.HandleBuffers("tail", func(_ context.Context, req *Request) (Response, error) {
		b := make([]byte, size)
		if err := req.Pull(total-size+1, b); CodeOf(err) != InvalidArgument {
			t.Errorf("a pull beyond the end gave %v", err)
		}
		err := req.Pull(at, b)
		if req.Size != total || !holdsPattern(at, b) {
			t.Errorf("the body has %d bytes, want %d, or the wrong ones came", req.Size, total)
		}
		return Response{}, err
	})
	c := card.fixedClient(t, s.address, cfg)
	check := watchMoved(t, c)
	_, err := c.CallBuffers(ctx, "tail", Message{Body: slices.Repeat([][]byte{patterned(0, unit)}, count)}, nil)
	must(t, err)
	check(moved{sentByRead: size})
}

// The name makes "make test" run it without the race detector too, at full size.
func TestReadAllocatedGiB(t *testing.T) {
	size := 1 << 30
	on := fabric
	if race.Enabled || testenv.InVM() || testing.Short() {
		size, on = 8<<20, card
	}
	ctx := t.Context() // a busy machine takes minutes to fault in the pages
	s := on.serve(t, &ServerConfig{Config: readConfig()})
	s.HandleBuffers("swap", func(_ context.Context, req *Request) (Response, error) {
		b := make([]byte, req.Size)
		err := req.Pull(0, b)
		if !holdsPattern(1, b) {
			t.Error("the request arrived changed")
		}
		fillPattern(2, b)
		return Response{Body: [][]byte{b}}, err
	})
	c := on.fixedClient(t, s.address, readConfig())
	body, check := [][]byte{patterned(1, size)}, watchMoved(t, c)
	got, err := c.CallBuffers(ctx, "swap", Message{Body: body}, body)
	if err != nil || got.Size != int64(size) || !holdsPattern(2, body...) {
		t.Fatalf("the reply of %d bytes is wrong: %v", got.Size, err)
	}
	if n := uint64(size); on.reads() {
		check(moved{n, 0, n, 0})
	} else {
		check(moved{0, n, 0, n})
	}
}

func TestReadUnderMemlockLimit(t *testing.T) {
	const childEnv, lockLimit = "SLUICE_TEST_MEMLOCK_CHILD", 8 << 20
	if !testenv.InVM() {
		t.Skip("only a real device locks memory")
	}
	if os.Getenv(childEnv) != "" {
		if limit, limited := pool.LockLimit(); os.Geteuid() == 0 || !limited || limit != lockLimit {
			t.Fatalf("the child is user %d, and may lock %d bytes", os.Geteuid(), limit)
		}
		const size = 64 << 20
		s := card.serve(t, &ServerConfig{Config: readConfig()})
		c := card.fixedClient(t, s.address, readConfig())
		mustEcho(t, c, size)
		if stats := c.Stats(); min(stats.SentByRead, stats.ReceivedByRead) <= size/2 {
			t.Fatalf("too little went by READ: %+v", stats)
		}
		t.Logf("%+v", c.Stats())
		return
	}
	// The test binary's own folder is closed to other users.
	self, err := os.Executable()
	must(t, err)
	binary, err := os.ReadFile(self)
	must(t, err)
	dir, err := os.MkdirTemp("", "sluice")
	must(t, err)
	defer os.RemoveAll(dir)
	child := filepath.Join(dir, "rpc.test")
	must(t, errors.Join(os.Chmod(dir, 0o755), os.WriteFile(child, binary, 0o755)))
	cmd := exec.CommandContext(patient(t), "prlimit", fmt.Sprint("--memlock=", lockLimit),
		"setpriv", "--reuid", "65534", "--regid", "65534", "--clear-groups", child, "-test.v", "-test.run", "^"+t.Name()+"$")
	cmd.Dir, cmd.Env = dir, append(os.Environ(), childEnv+"=1")
	out, err := cmd.CombinedOutput()
	t.Logf("%s", out)
	if err != nil || !bytes.Contains(out, []byte("--- PASS: "+t.Name())) {
		t.Fatalf("the child failed: %v", err)
	}
}

// handleCopy serves "copy", which echoes through a pool buffer. The buffer is
// overwritten the moment that it is released.
func handleCopy(t *testing.T, s *service, size int) {
	s.HandleBuffers("copy", func(_ context.Context, req *Request) (Response, error) {
		buf, err := mempool.Get(size)
		if err != nil {
			return Response{}, err
		}
		b := buf.Bytes()[:req.Size]
		err = req.Pull(0, b)
		if err == nil && !holdsPattern(int64(req.Header[0]), b) {
			t.Error("a pull succeeded with the wrong bytes")
		}
		return Response{Body: [][]byte{b}, Release: func() {
			fillPattern(999, b)
			_ = buf.Release()
		}}, err
	})
}

func TestReadCancelledAtAnyMoment(t *testing.T) {
	size, rounds := 1<<20+64<<10, 100
	if testenv.InVM() {
		size, rounds = 384<<10, 16
	}
	for name, cfg := range map[string]Config{"READ": readConfig(), "stream": {ReadThreshold: -1}} {
		t.Run(name, func(t *testing.T) {
			ctx := patient(t)
			s := card.serve(t, &ServerConfig{Config: cfg})
			handleCopy(t, s, size)
			c := card.fixedClient(t, s.address, cfg)
			var cancelled atomic.Int32
			caller := func(seed byte, buffers bool, request, reply []byte) {
				var whole time.Duration
				for round := range rounds {
					// Every fourth call must finish, and tells how long one takes.
					callCtx, cancel := context.WithCancel(ctx)
					if round%4 != 0 {
						time.AfterFunc(rand.N(whole+1), cancel)
					}
					fillPattern(int64(seed), request)
					start, got := time.Now(), reply
					var err error
					if buffers {
						_, err = c.CallBuffers(callCtx, "copy", Message{[]byte{seed}, [][]byte{request}}, [][]byte{reply})
					} else {
						got, err = c.Call(callCtx, "checked", request)
					}
					took := time.Since(start)
					intact := err != nil || len(got) == size && holdsPattern(int64(seed), got)
					fillPattern(500, request, reply)
					cancel()
					if round%4 == 0 {
						whole = took
					}
					if !intact || err != nil && (round%4 == 0 || CodeOf(err) != Canceled) {
						t.Errorf("round %d: intact is %v, and the error %v", round, intact, err)
						return
					} else if err != nil {
						cancelled.Add(1)
					}
					// A round trip gives a late write the time to land.
					if _, err := c.Call(ctx, "echo", nil); err != nil || !holdsPattern(500, request, reply) {
						t.Errorf("round %d: the buffers were written after the call, or another call failed: %v", round, err)
						return
					}
				}
			}
			const plainSeed = 200
			s.HandleFunc("checked", func(_ context.Context, req []byte) ([]byte, error) {
				if !holdsPattern(plainSeed, req) {
					t.Error("a handler got the wrong bytes")
				}
				return req, nil
			})
			var wg sync.WaitGroup
			for _, seed := range []byte{1, 2, plainSeed} {
				request, reply := pooledBuffer(t, size), pooledBuffer(t, size)
				wg.Go(func() { caller(seed, seed != plainSeed, request, reply) })
			}
			wg.Wait()
			if stats := c.Stats(); cancelled.Load() == 0 || (stats.SentByRead > 0) != (name == "READ") {
				t.Errorf("%d calls were cancelled, with %+v", cancelled.Load(), stats)
			}
		})
	}
}

func TestReadBothWaysOnTinyPool(t *testing.T) {
	size, calls := 1<<20+300<<10, int64(12)
	if testenv.InVM() {
		size, calls = 600<<10, 6
	}
	for _, limit := range []int64{512 << 10, 3 << 20} {
		t.Run(fmt.Sprint(limit>>10, " KiB"), func(t *testing.T) {
			// Two nodes, each with a pool that its server and its client share.
			var nodes [2]carrier
			var addresses [2]string
			device := faulty.Wrap(testenv.RDMA().Provider(t), faulty.Devices["mlx5"])
			for i := range nodes {
				nodes[i] = carrierOn(testenv.RDMA(), conn.Config{}, backend.Set{RDMA: device, Pool: testenv.NewPool(t, limit)})
				addresses[i] = nodes[i].serve(t, &ServerConfig{Config: readConfig()}).address
			}
			clients := []*Client{
				nodes[0].fixedClient(t, addresses[1], readConfig()),
				nodes[1].fixedClient(t, addresses[0], readConfig()),
			}
			var wg sync.WaitGroup
			for i := range calls {
				wg.Go(func() {
					c, request, reply := clients[i%2], patterned(i, size), make([]byte, size)
					var err error
					if i%3 == 0 {
						_, err = c.CallBuffers(patient(t), "echo", Message{Body: [][]byte{request}}, [][]byte{reply})
					} else {
						reply, err = c.Call(patient(t), "echo", request)
					}
					if err != nil || !bytes.Equal(reply, request) {
						t.Errorf("call %d got the wrong reply: %v", i, err)
					}
				})
			}
			wg.Wait()
			if stats := clients[0].Stats(); limit < pieceSize && stats.ReadFallbacks == 0 {
				t.Errorf("the pool never ran out: %+v", stats)
			}
		})
	}
}
