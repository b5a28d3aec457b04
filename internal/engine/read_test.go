package engine_test

import (
	"bytes"
	"crypto/rand"
	"errors"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/engine"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/remote"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

func expose(t *testing.T, c *engine.Conn, b []byte) (*engine.Exposure, error) {
	source, err := c.Memory().Source(b, false)
	if err != nil {
		return nil, err
	}
	return c.Expose(t.Context(), source)
}

func pull(t *testing.T, from, to *engine.Conn, src []byte) ([]byte, error) {
	e, err := expose(t, from, src)
	check(t, err)
	defer func() { check(t, e.Revoke()) }()
	dst := make([]byte, len(src))
	target, err := to.Memory().Target(dst)
	check(t, err)
	defer target.Release()
	return dst, to.Fetch(t.Context(), dst, &target, e.Range)
}

func TestREADInBothDirectionsAtDepthOne(t *testing.T) {
	a, b := pair(t, faulty.Wrap(testenv.Current().Provider(t), faulty.Profile{ReadDepthLimit: 1}))
	src := make([]byte, remote.MaxStandIn-1)
	_, _ = rand.Read(src)
	for _, ends := range [][2]*engine.Conn{{a, b}, {b, a}} {
		if got, err := pull(t, ends[0], ends[1], src); err != nil || !bytes.Equal(got, src) {
			t.Fatalf("the bytes differ, or: %v", err)
		}
	}
}

func TestFailedREADNamesStatusPeerAndCause(t *testing.T) {
	p := faulty.Wrap(testenv.Current().Provider(t), faulty.Profile{})
	a, b := pair(t, p)
	for _, ep := range p.Endpoints() {
		ep.FailReads()
	}
	_, err := pull(t, a, b, make([]byte, 4096))
	if !errors.Is(err, syscall.ECONNRESET) {
		t.Fatalf("got %v, want a reset", err)
	}
	_, peer := b.Addrs()
	for _, want := range []string{"READ", "retry exceeded", peer.String(), "serves fewer READs"} {
		if !strings.Contains(err.Error(), want) {
			t.Errorf("%q does not mention %q", err, want)
		}
	}
	if _, again := b.Write([]byte{1}); again == nil || again.Error() != err.Error() {
		t.Errorf("a later Write gave %v", again)
	}
}

func TestCardKeepsMoreREADsInFlight(t *testing.T) {
	shm, err := backend.Set{}.OpenSHM()
	check(t, err)
	for want, profile := range map[int]faulty.Profile{4: {}, 16: faulty.Devices["mlx5"]} {
		p := faulty.Wrap(shm, profile)
		pair(t, p)
		if got := p.ReadDepths(); !slices.Equal(got, []int{want, want}) {
			t.Errorf("the READ depths are %v, want %d", got, want)
		}
	}
}

func TestInvalidatedKeyIsRefused(t *testing.T) {
	shm, err := backend.Set{}.OpenSHM()
	check(t, err)
	card := faulty.Wrap(shm, faulty.Devices["mlx5"])
	a, b := pair(t, card)
	src, dst := make([]byte, 4096), make([]byte, 4096)
	first, err := expose(t, a, src)
	check(t, errors.Join(err, first.Revoke()))
	second, err := expose(t, a, src)
	check(t, err)
	defer func() { check(t, second.Revoke()) }()
	if n := card.SlowVerbs()["NewWindow"]; n != 1 {
		t.Errorf("two exposures in turn allocated %d windows", n)
	}
	target, err := b.Memory().Target(dst)
	check(t, err)
	defer target.Release()
	check(t, b.Fetch(t.Context(), dst, &target, second.Range))
	if err := b.Fetch(t.Context(), dst, &target, first.Range); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("a READ with the window's old key gave %v", err)
	}
}

func TestCardQueuesCountAgainstTheBudget(t *testing.T) {
	shm, err := backend.Set{}.OpenSHM()
	check(t, err)
	cfg := config(t)
	cfg.Queues.Pool = testenv.NewPool(t, 0)
	a, b := pairWith(t, faulty.Wrap(shm, faulty.Devices["mlx5"]), cfg)
	buffers, queues := a.Counters().RegisteredBytes+b.Counters().RegisteredBytes, int64(2*a.Memory().Device.Limits().QueueBytes)
	if got := cfg.Queues.Pool.Stats().PinnedBytes; got != buffers+queues {
		t.Errorf("%d bytes are counted, want %d of buffers and %d of queues", got, buffers, queues)
	}
}
