package testenv

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// Main is for TestMain. It runs the tests, fails the run if they leave anything
// behind, and exits.
func Main(m *testing.M) {
	before, err := takeBaseline()
	if err != nil {
		fmt.Fprintln(os.Stderr, "FAIL:", err)
		os.Exit(1)
	}
	code := m.Run()
	// A test that failed half-way is expected to leak.
	if code == 0 {
		if err := poll(before.check); err != nil {
			fmt.Fprintln(os.Stderr, "FAIL: the tests leaked:", err)
			code = 1
		}
	}
	if model != nil && model.Violations() != nil {
		fmt.Fprintln(os.Stderr, "FAIL: the device was misused:", model.Violations())
		code = 1
	}
	os.Exit(code)
}

// CheckLeaks fails t if it ends with anything that the process does not hold
// now. Call it before whatever else adds a Cleanup, and not in a parallel test.
func CheckLeaks(t testing.TB) {
	t.Helper()
	before, err := takeBaseline()
	if err != nil {
		t.Fatal(err)
	}
	checkInCleanup(t, before.check)
}

// NewPool returns a pool that must be whole again when t ends.
func NewPool(t testing.TB, limit int64) *pool.Pool {
	p := pool.New(limit)
	checkInCleanup(t, func() error { return checkPool(p, pool.Stats{}) })
	return p
}

func checkInCleanup(t testing.TB, check func() error) {
	t.Cleanup(func() {
		if t.Failed() {
			return
		}
		if err := poll(check); err != nil {
			t.Errorf("the test leaked: %v", err)
		}
	})
}

// A census counts things by a description of each.
type census map[string]int

// beyond describes what c has more of than before.
func (c census) beyond(before census) (extra []string) {
	for what, n := range c {
		if n > before[what] {
			extra = append(extra, fmt.Sprintf("%d of %s", n-before[what], what))
		}
	}
	slices.Sort(extra)
	return extra
}

// A baseline is what the process held at one moment.
type baseline struct {
	goroutines        map[string]string
	descriptors, rdma census
	mappings          int
	pool              pool.Stats
}

func takeBaseline() (*baseline, error) {
	if err := openLastingDescriptors(); err != nil {
		return nil, fmt.Errorf("preparing the leak check: %w", err)
	}
	pool.Default().Trim()
	rdma, err := rdmaObjects()
	return &baseline{goroutines(), descriptors(), rdma, shmMappings(), pool.Default().Stats()}, err
}

// openLastingDescriptors makes Go's poller and the RDMA libraries open what they
// keep for the life of the process. It cannot be told from a leak by its name.
var openLastingDescriptors = sync.OnceValue(func() error {
	r, w, err := os.Pipe()
	if err != nil {
		return err
	}
	if err := errors.Join(r.Close(), w.Close()); err != nil || !InVM() {
		return err
	}
	p, err := Backend().OpenRDMA(verbs.Options{})
	if err != nil {
		return err
	}
	running := goroutines()
	for _, host := range []string{Current().Host, os.Getenv("RDMA_PEER_ADDR")} {
		addr, err := netip.ParseAddr(host)
		if err != nil {
			return err
		}
		ep, err := p.Resolve(context.Background(), netip.AddrPort{}, netip.AddrPortFrom(addr, 1))
		if err != nil {
			return err
		}
		if err := ep.Destroy(); err != nil {
			return err
		}
	}
	return poll(func() error { return checkGoroutines(running) })
})

func (b *baseline) check() error {
	err := errors.Join(checkPool(pool.Default(), b.pool), checkGoroutines(b.goroutines), checkDescriptors(b.descriptors))
	if n := shmMappings() - b.mappings; n > 0 {
		err = errors.Join(err, fmt.Errorf("%d shm mappings", n))
	}
	if err != nil {
		return err // asking the kernel about RDMA objects is slow
	}
	rdma, err := rdmaObjects()
	if extra := rdma.beyond(b.rdma); len(extra) > 0 {
		return fmt.Errorf("RDMA objects: %s", strings.Join(extra, ", "))
	}
	return err
}

func checkPool(p *pool.Pool, before pool.Stats) error {
	p.Trim()
	s := p.Stats()
	if s.Buffers > before.Buffers || s.PinnedBytes > before.PinnedBytes || s.UnpinnedBytes > before.UnpinnedBytes {
		return fmt.Errorf("%d pool buffers, %d pinned and %d unpinned bytes",
			s.Buffers-before.Buffers, s.PinnedBytes-before.PinnedBytes, s.UnpinnedBytes-before.UnpinnedBytes)
	}
	return nil
}

var harnessGoroutine = regexp.MustCompile(`\ncreated by (testing\.|os/signal\.|runtime\.)`)

// goroutines returns the stack of each goroutine by its number, leaving out those
// of the runtime and of package testing.
func goroutines() map[string]string {
	buf := make([]byte, 64<<10)
	n := runtime.Stack(buf, true)
	for n == len(buf) {
		buf = make([]byte, 4*len(buf))
		n = runtime.Stack(buf, true)
	}
	stacks := map[string]string{}
	for stack := range strings.SplitSeq(string(buf[:n]), "\n\n") {
		if !harnessGoroutine.MatchString(stack) {
			stacks[strings.Fields(stack)[1]] = stack
		}
	}
	return stacks
}

func checkGoroutines(before map[string]string) error {
	var extra []string
	for id, stack := range goroutines() {
		if before[id] == "" {
			extra = append(extra, stack)
		}
	}
	if len(extra) > 0 {
		return fmt.Errorf("%d goroutines, among them:\n%s", len(extra), strings.Join(extra[:min(len(extra), 8)], "\n\n"))
	}
	return nil
}

// descriptors finds none on a system without /proc.
func descriptors() census {
	open := census{}
	paths, _ := filepath.Glob("/proc/self/fd/*")
	for _, path := range paths {
		if target, err := os.Readlink(path); err == nil {
			open[target]++
		}
	}
	return open
}

func checkDescriptors(before census) error {
	extra := descriptors().beyond(before)
	if len(extra) == 0 {
		return nil
	}
	// Package net keeps the pipes of its splices until they are collected. In any
	// other case, a collection would close a leaked file and so hide it.
	if !slices.ContainsFunc(extra, func(s string) bool { return !strings.Contains(s, "pipe:") }) {
		runtime.GC()
	}
	return fmt.Errorf("descriptors: %s", strings.Join(extra, ", "))
}

func shmMappings() int {
	maps, _ := os.ReadFile("/proc/self/maps")
	return strings.Count(string(maps), "/memfd:sluice")
}

var ownerField = regexp.MustCompile(`\bpid (\d+)`)

// rdmaObjects counts what the kernel holds for this process.
func rdmaObjects() (census, error) {
	held := census{}
	if !InVM() {
		return held, nil
	}
	for _, kind := range []string{"qp", "mr", "cm_id"} {
		out, err := exec.Command("rdma", "resource", "show", kind).CombinedOutput()
		if err != nil {
			return nil, fmt.Errorf("rdma resource show %s: %w: %s", kind, err, out)
		}
		for _, owner := range ownerField.FindAllStringSubmatch(string(out), -1) {
			// The kernel names the thread that made the object.
			if _, err := os.Stat("/proc/self/task/" + owner[1]); err == nil {
				held[kind]++
			}
		}
	}
	return held, nil
}
