package rcqp_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/sluice-rdma/sluice/cm"
	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/race"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
	"github.com/sluice-rdma/sluice/rcqp"
)

// streamed returns how many bytes have gone through both ends' libraries.
func streamed(a, b *rcqp.QP) uint64 { return counters(a).BytesWritten + counters(b).BytesWritten }

// movesByDevice reports whether a write and a read of b did.
func (on fabric) movesByDevice(t *testing.T, q *rcqp.QP, r rcqp.Remote, b []byte) bool {
	t.Helper()
	on.watch(nil)
	noError(t, errors.Join(q.Write(patient(t), b, r, 0), read(patient(t), q, r, 0, b)))
	return on.reads.Load() == int64(len(b)) && on.writes.Load() == int64(len(b))
}

func TestDeviceServesAFrozenOwner(t *testing.T) {
	const count, block = 256, 4 << 10
	on, local, window := onRDMA(t), pooled(t, count*block), make([]byte, count*block)
	a, b := on.pair(t, cm.Config{})
	_, r := exposeWritable(t, a, window)
	wantAlive(t, a, b)
	thaw := freeze(t, a, b)
	batch, before := scattered(local, r, block), streamed(a, b)
	copy(local, pattern(len(local)))
	limits := on.device.Endpoints()[0].Device().Limits()
	for _, call := range []func(context.Context, []rcqp.Transfer) error{b.WriteBatch, b.ReadBatch} {
		on.watch(local)
		noError(t, call(patient(t), batch))
		if moved := on.reads.Load() + on.writes.Load(); moved != count*block {
			t.Errorf("the device moved %d bytes of %d", moved, count*block)
		}
		// On iWARP the peer learns the key of a READ's target, which must not be a lasting one.
		if n := on.inPlace.Load(); n != count*block && (on.writes.Load() > 0 || !limits.IWARP) {
			t.Errorf("%d bytes of %d went with no copy", n, count*block)
		}
		if n := on.posts.Load(); n > count/4 && !testenv.Modelled() { // some of which have tiny queues
			t.Errorf("%d blocks took %d posts", count, n)
		}
		if on.writes.Load() > 0 {
			clear(local)
		}
	}
	if n := streamed(a, b) - before; n > 0 {
		t.Errorf("the libraries exchanged %d bytes", n)
	}
	thaw()
	wantBytes(t, local, pattern(len(local)))
	wantSame(t, batch, window)
}

// Soft-RoCE counts the SENDs that it receives, and the bytes of all packets.
func TestSoftRoCECountsNoSendForATransfer(t *testing.T) {
	if testenv.Current().Name != "rxe" {
		t.Skip("it needs Soft-RoCE")
	}
	count := func(name string) (sum int) {
		files, _ := filepath.Glob("/sys/class/infiniband/*/ports/1/hw_counters/" + name) // the pattern is valid
		for _, file := range files {
			text, err := os.ReadFile(file)
			noError(t, err)
			n, err := strconv.Atoi(strings.TrimSpace(string(text)))
			noError(t, err)
			sum += n
		}
		return sum
	}
	const blocks, block = 256, 16 << 10
	a, b := onRDMA(t).bare().pair(t, cm.Config{})
	_, r := exposeWritable(t, a, make([]byte, blocks*block))
	wantAlive(t, a, b)
	batch := scattered(pooled(t, blocks*block), r, block)
	lifespans, _ := filepath.Glob("/sys/class/infiniband/*/ports/1/hw_counters/lifespan") // the pattern is valid
	if len(lifespans) == 0 {
		t.Fatal("the device has no counters")
	}
	for _, call := range []func(context.Context, []rcqp.Transfer) error{b.WriteBatch, b.ReadBatch} {
		packets, sends := count("sent_pkts"), count("rdma_recvs")
		noError(t, call(patient(t), batch))
		await(t, "the packets to be counted", func() bool { return count("sent_pkts")-packets >= blocks*block/4096 })
		if n := count("rdma_recvs") - sends; n > 16 {
			t.Errorf("%d SENDs arrived, for %d packets", n, count("sent_pkts")-packets)
		}
	}
}

func TestUnconfinedKeysNeedTrust(t *testing.T) {
	for name := range faulty.Devices {
		t.Run(name, func(t *testing.T) {
			on, data := onCard(t, name), pattern(100_000)
			for _, trust := range [][2]bool{{false, false}, {false, true}, {true, false}, {true, true}} {
				a, b := on.connect(t, cm.Config{TrustPeers: trust[0]}, cm.Config{TrustPeers: trust[1]})
				w, r := exposeWritable(t, b, make([]byte, len(data)))
				wantAlive(t, a, b)
				want := name == "mlx5" || trust[0] && trust[1]
				if got := on.movesByDevice(t, a, r, data); got != want || !want && on.posts.Load() > 0 {
					t.Errorf("with TrustPeers %v, the device took part in %d posts", trust, on.posts.Load())
				}
				noError(t, w.Close())
				wantError(t, a.Write(patient(t), data, r, 0), rcqp.ErrWindowClosed)
				wantAlive(t, a, b)
			}
		})
	}
}

func TestMemoryThatCannotBePinnedIsServed(t *testing.T) {
	on, data := onRDMA(t), pattern(100_000)
	a, b := on.pair(t, cm.Config{})
	on.device.FailStep("Register")
	_, r := exposeWritable(t, a, make([]byte, len(data)))
	on.device.FailStep("")
	wantAlive(t, a, b)
	if on.movesByDevice(t, b, r, data) {
		t.Error("the device reached memory that is not registered")
	}
}

func TestClosingAWindowThatThePeerNeverLookedAt(t *testing.T) {
	on := onRDMA(t)
	a, b := on.pair(t, cm.Config{})
	path := streamOf(a).Path()
	w, _ := expose(t, a, pattern(10))
	noError(t, errors.Join(w.Close(), path.Err()))
	wantAlive(t, a, b)
}

func TestWindowsOutliveAChangeOfPath(t *testing.T) {
	on := onRDMA(t)
	on.Network = "sluice"
	a, b := on.pair(t, cm.Config{Transports: []conn.Transport{conn.RDMA, conn.TCP}})
	const block, size = 4 << 10, 1 << 20
	ctx, window, local := patient(t), make([]byte, size), pooled(t, size)
	w, r := exposeWritable(t, b, window)
	batch := scattered(local, r, block)
	for i, fail := range []func(*faulty.Endpoint){
		(*faulty.Endpoint).FailReads,
		func(e *faulty.Endpoint) { e.Break(verbs.RetryExceeded) },
	} {
		await(t, "keys on a path", func() bool { return on.movesByDevice(t, a, r, pattern(100+i)) })
		path := streamOf(a).Path()
		for _, e := range on.device.Endpoints() {
			fail(e)
		}
		wantRoundTrip(t, a, b, batch, local, window)
		if path.Err() == nil {
			t.Fatal("the path has not failed")
		}
	}
	await(t, "keys on a path", func() bool { return on.movesByDevice(t, a, r, pattern(100)) })
	noError(t, w.Close())
	wantError(t, a.ReadBatch(ctx, batch), rcqp.ErrWindowClosed)
}

// The peer would otherwise keep the keys, and in the end take their number for an attack.
func TestWindowThatHasOutlivedItsPathIsStillRevoked(t *testing.T) {
	on := onRDMA(t)
	a, b := on.pair(t, cm.Config{})
	w, r := exposeWritable(t, b, make([]byte, 100))
	await(t, "keys on a path", func() bool { return on.movesByDevice(t, a, r, pattern(100)) })
	streamOf(b).Path().Fail(errors.New("a test's failure"))
	before := counters(b).BytesWritten
	noError(t, w.Close())
	awaitWritten(t, b, before)
	wantAlive(t, a, b)
}

func TestDeadlineThatMeetsTheLossOfAPath(t *testing.T) {
	on := onCard(t, "mlx5")
	a, b := on.pair(t, cm.Config{})
	_, r := exposeWritable(t, b, make([]byte, 100))
	await(t, "keys on a path", func() bool { return on.movesByDevice(t, a, r, pattern(100)) })
	for _, e := range on.device.Endpoints() {
		e.FailFullReads()
	}
	if err := a.Read(brief(t), make([]byte, 100), r, 0); err != nil {
		wantError(t, err, context.DeadlineExceeded)
	}
	wantAlive(t, a, b)
}

func TestTransfersGoOnWhilePathsComeAndGo(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		if on.Name == "tcp" {
			t.Skip("it has no path")
		}
		a, b := on.pair(t, cm.Config{})
		const block, size = 16 << 10, 512 << 10
		window, local := make([]byte, size), pooled(t, size)
		_, r := exposeWritable(t, b, window)
		batch := scattered(local, r, block)
		transport := map[string]conn.Transport{"shm": conn.SHM, "rdma": conn.RDMA}[on.Network]
		defer conn.Resume(transport)
		for range 3 {
			suspended := spawn(func() error {
				conn.Suspend(transport)
				return nil
			})
			await(t, "the path's end", func() bool {
				wantRoundTrip(t, a, b, batch, local, window)
				return streamOf(a).Path() == nil
			})
			<-suspended
			conn.Resume(transport)
			await(t, "a new path", func() bool {
				wantRoundTrip(t, a, b, batch, local, window)
				return streamOf(a).Path() != nil
			})
		}
	})
}

// The owner has no way to know that the path has failed, and a WRITE may be on its way to it.
func TestMessageWaitsForTheEndOfALostWrite(t *testing.T) {
	on := onRDMA(t)
	a, b := on.pair(t, cm.Config{})
	_, r := exposeWritable(t, b, make([]byte, 100))
	wantAlive(t, a, b)
	if !on.movesByDevice(t, a, r, pattern(100)) {
		t.Fatal("the window has no keys")
	}
	ends := on.device.Endpoints()
	for _, e := range ends {
		e.Cut()
	}
	wantError(t, a.Write(brief(t), pattern(100), r, 0), context.DeadlineExceeded)
	send(t, a, nil)
	expect(t, b, nil)
	for _, e := range ends {
		if !e.Destroyed() {
			t.Error("a message arrived while a WRITE could still land")
		}
	}
}

func TestOneRegionServesManyClients(t *testing.T) {
	clients := 1000
	if testenv.InVM() || testenv.Modelled() || race.Enabled {
		clients = 20
	}
	on, data := onRDMA(t), pattern(1<<20)
	if !on.confines(t) {
		t.Skip("each window needs a key that ends with it")
	}
	var cfg cm.Config
	pool := testenv.NewPool(t, 0)
	backend.Inject(&cfg, backend.Set{Pool: pool})
	l := on.listen(t, cfg)
	defer l.Close()
	users, owners := make([]*rcqp.QP, clients), make([]*rcqp.QP, clients)
	for i := range clients {
		users[i], owners[i] = on.dial(t, l, cm.Config{})
	}
	pinned, registered := pool.Stats().PinnedBytes, on.device.SlowVerbs()["Register"]
	windows, remotes := make([]*rcqp.Window, clients), make([]rcqp.Remote, clients)
	for i, q := range owners {
		windows[i], remotes[i] = expose(t, q, data)
	}
	more := pool.Stats().PinnedBytes - pinned
	if n := on.device.SlowVerbs()["Register"] - registered; n != 1 || more > int64(len(data)+4096) {
		t.Errorf("%d windows took %d registrations, and %d bytes", clients, n, more)
	}
	on.watch(nil)
	for i, q := range users {
		wantAlive(t, q, owners[i])
		noError(t, errors.Join(read(patient(t), q, remotes[i], i, data[i:][:10]), windows[i].Close()))
	}
	if n := on.reads.Load(); n != int64(10*clients) {
		t.Errorf("the device read %d bytes for %d clients", n, clients)
	}
	if n := pool.Stats().PinnedBytes; n > pinned {
		t.Errorf("%d bytes stay pinned", n-pinned)
	}
}

func TestSteadyLoadMakesNoSlowVerb(t *testing.T) {
	on := onCard(t, "mlx5")
	var cfg cm.Config
	backend.Inject(&cfg, backend.Set{Pool: testenv.NewPool(t, 0)})
	window, data := pooled(t, 1<<20), pattern(1<<20)
	a, b := on.pair(t, cfg)
	testenv.ExpectNoSlowVerbs(t, on.device, func() {
		w, r := exposeWritable(t, a, window)
		send(t, a, data)
		expect(t, b, data)
		if !on.movesByDevice(t, b, r, data) {
			t.Fatal("the window has no keys")
		}
		noError(t, w.Close())
	})
}
