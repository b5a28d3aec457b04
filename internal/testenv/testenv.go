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
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A Fabric is something that Sluice's own transports can run on.
type Fabric struct {
	Name    string // shm, rxe or siw
	Network string // shm or rdma
	Host    string // a local IPv4 address on it
	Host6   string // a local IPv6 address on it
}

// Current returns the software RDMA device inside lab/rdma-vm, and shm elsewhere.
func Current() Fabric {
	if name := os.Getenv("VM_FABRIC"); name != "" && os.Getenv("RDMA_ADDR") != "" {
		return Fabric{name, "rdma", os.Getenv("RDMA_ADDR"), os.Getenv("RDMA_ADDR6")}
	}
	return Fabric{"shm", "shm", "127.0.0.1", "::1"}
}

// InVM reports whether the test runs in the emulated guest, which is slow.
func InVM() bool { return Current().Network == "rdma" }

// model is the card of faulty.Devices that SLUICE_TEST_DEVICE names. It wraps
// shm for every Config that has been through Inject.
var model = func() *faulty.Provider {
	name := os.Getenv("SLUICE_TEST_DEVICE")
	if name == "" {
		return nil
	}
	profile, known := faulty.Devices[name]
	shm, err := backend.Set{}.OpenSHM()
	if !known || err != nil {
		log.Fatalf("SLUICE_TEST_DEVICE=%s is not in faulty.Devices, or there is no shm (%v)", name, err)
	}
	return faulty.Wrap(shm, profile)
}()

// Backend returns the set that tests use by default. Its shm provider is the card
// model if SLUICE_TEST_DEVICE names one.
func Backend() backend.Set {
	if model == nil {
		return backend.Set{}
	}
	return backend.Set{SHM: model}
}

// Inject makes cfg use set, with its nil providers taken from Backend.
func Inject(cfg backend.Config, set backend.Set) { backend.Inject(cfg, set.Or(Backend())) }

// Modelled reports whether shm has the limits and faults of a card.
func Modelled() bool { return model != nil }

// ConfinesKeys reports whether the device can tie a key to one connection.
func ConfinesKeys() bool {
	if model != nil {
		info, _ := model.Query("shm")
		return info.Limits.Windows != verbs.NoWindows
	}
	return Current().Name != "siw"
}

// AnyPort returns an address to listen on.
func (f Fabric) AnyPort() string { return net.JoinHostPort(f.Host, "0") }

// Provider returns the fabric's provider. A missing one fails the test.
func (f Fabric) Provider(t testing.TB) verbs.Provider {
	t.Helper()
	open := Backend().OpenSHM
	if f.Network == "rdma" {
		open = func() (verbs.Provider, error) { return Backend().OpenRDMA(verbs.Options{}) }
	}
	p, err := open()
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
