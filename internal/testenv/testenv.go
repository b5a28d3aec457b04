// Package testenv tells tests which fabric they run on, and checks for leaks.
package testenv

import (
	"log"
	"maps"
	"net"
	"os"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/softqp"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A Fabric is something that Sluice's own transports can run on.
type Fabric struct {
	Name    string // shm, rxe, siw, soft or a key of faulty.Devices
	Network string // shm or rdma
	Host    string // a local IPv4 address on it
	Host6   string // a local IPv6 address on it

	// standIn takes the place of the host's RDMA devices. It is nil for shm, rxe and siw.
	standIn verbs.Provider
}

func onLoopback(name string, standIn verbs.Provider) Fabric {
	return Fabric{Name: name, Network: "rdma", Host: "127.0.0.1", Host6: "::1", standIn: standIn}
}

// Soft returns a new fabric on a bare softqp, whatever the environment says. Only a
// Config that has the fabric's Backend can reach it, and only from this process.
func Soft() Fabric { return onLoopback("soft", softqp.New()) }

// hostRDMA is the process's stand-in for a device. model is its provider, if that is the
// card of faulty.Devices that SLUICE_TEST_DEVICE names.
var hostRDMA, model = func() (Fabric, *faulty.Provider) {
	name := os.Getenv("SLUICE_TEST_DEVICE")
	if name == "" || name == "soft" {
		return Soft(), nil
	}
	profile, known := faulty.Devices[name]
	if !known {
		log.Fatalf("SLUICE_TEST_DEVICE=%s is neither soft nor in faulty.Devices", name)
	}
	card := faulty.Wrap(softqp.New(), profile)
	return onLoopback(name, card), card
}()

// InVM reports whether the test runs in the emulated guest, which is slow.
func InVM() bool { return os.Getenv("VM_FABRIC") != "" && os.Getenv("RDMA_ADDR") != "" }

// Modelled reports whether SLUICE_TEST_DEVICE has made Current a stand-in for a card:
// a model, or the bare softqp. Another process cannot reach it.
func Modelled() bool { return !InVM() && os.Getenv("SLUICE_TEST_DEVICE") != "" }

// RDMA returns a fabric whose network is rdma: the software device inside lab/rdma-vm, and
// elsewhere the process's softqp, behind the model that SLUICE_TEST_DEVICE names, if any.
func RDMA() Fabric {
	if InVM() {
		return Fabric{Name: os.Getenv("VM_FABRIC"), Network: "rdma", Host: os.Getenv("RDMA_ADDR"), Host6: os.Getenv("RDMA_ADDR6")}
	}
	return hostRDMA
}

// Current returns RDMA inside lab/rdma-vm or with SLUICE_TEST_DEVICE, and otherwise shm.
func Current() Fabric {
	if InVM() || Modelled() {
		return RDMA()
	}
	return Fabric{Name: "shm", Network: "shm", Host: "127.0.0.1", Host6: "::1"}
}

// Backend returns the set that tests use by default, which is that of Current.
func Backend() backend.Set { return Current().Backend() }

// Inject makes cfg use set, with the provider of Backend if it has none.
func Inject(cfg backend.Config, set backend.Set) {
	if fallback := Backend(); set.RDMA == nil && fallback.RDMA != nil {
		set.RDMA, set.Loopback = fallback.RDMA, fallback.Loopback
	}
	backend.Inject(cfg, set)
}

// ConfinesKeys reports whether Current can tie a key to one connection.
func ConfinesKeys() bool {
	if Modelled() {
		info, _ := hostRDMA.standIn.Query(softqp.DeviceName)
		return info.Limits.Windows != verbs.NoWindows
	}
	return Current().Name != "siw"
}

// AnyPort returns an address to listen on.
func (f Fabric) AnyPort() string { return net.JoinHostPort(f.Host, "0") }

// Backend returns the set that a Config needs to run on the fabric.
func (f Fabric) Backend() backend.Set {
	return backend.Set{RDMA: f.standIn, Loopback: f.standIn != nil}
}

// Provider returns the fabric's provider, or that of RDMA for shm, which has none.
// A missing one fails the test.
func (f Fabric) Provider(t testing.TB) verbs.Provider {
	t.Helper()
	if f.Network != "rdma" {
		f = RDMA()
	}
	p, err := f.Backend().OpenRDMA(verbs.Options{})
	if err != nil {
		t.Fatal(err)
	}
	return p
}

// Patience is how long a test waits for something that must happen. It is no
// measure of speed.
const Patience = 60 * time.Second

// Eventually fails the test unless check returns nil within Patience.
func Eventually(t testing.TB, check func() error) {
	t.Helper()
	if err := poll(check); err != nil {
		t.Fatal(err)
	}
}

func poll(check func() error) error {
	deadline := time.Now().Add(Patience)
	for pause := 100 * time.Microsecond; ; pause = min(2*pause, 50*time.Millisecond) {
		if err := check(); err == nil || time.Now().After(deadline) {
			return err
		}
		time.Sleep(pause)
	}
}

// Allocs returns how often a call of f allocates in the steady state, counting the whole
// process. It is the median of many calls, however slow the machine is: a new connection's
// lists grow in a dozen or so of them, at moments that depend on timing, and periodic work
// falls into others.
func Allocs(f func()) int {
	// The runtime caches goroutines, waiters and timers for each processor, and allocates them
	// again after a change of GOMAXPROCS. So one processor serves for all of the calls.
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	var counts [101]int
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	for i := range counts {
		before := stats.Mallocs
		f()
		runtime.ReadMemStats(&stats)
		counts[i] = int(stats.Mallocs - before)
	}
	slices.Sort(counts[:])
	return counts[len(counts)/2]
}

// ExpectNoSlowVerbs fails the test unless round, repeated, comes to make no slow verb call.
// The first rounds make some, until the pools have met their peak demand.
func ExpectNoSlowVerbs(t testing.TB, card *faulty.Provider, round func()) {
	t.Helper()
	const quietRounds, rounds = 8, 200
	before, quiet := card.SlowVerbs(), 0
	for range rounds {
		round()
		now := card.SlowVerbs()
		quiet++
		if !maps.Equal(now, before) {
			before, quiet = now, 0
		}
		if quiet == quietRounds {
			return
		}
	}
	t.Errorf("%d rounds made these slow verb calls, and were never %d in a row without one: %v", rounds, quietRounds, before)
}
