package device_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sluice-rdma/sluice/device"
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/softqp"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// fakeCard returns softqp, with faults, to stand in for the RDMA provider.
func fakeCard(t *testing.T, profile faulty.Profile) verbs.Provider {
	p := faulty.Wrap(softqp.New(), profile)
	t.Cleanup(p.Release)
	return p
}

func TestListOfThisHost(t *testing.T) {
	list, err := device.List(t.Context())
	if !testenv.InVM() {
		wantKernelDevices(t, list, err)
		return
	}
	if err != nil || len(list) != 2 || list[0].Name != "rdma0" || list[1].Name != "rdma1" {
		t.Fatalf("got %+v, %v", list, err)
	}
	for _, d := range list {
		if d.Err != nil || min(d.MaxQueueDepth, d.MaxCQDepth, d.MaxReadDepth) < 1 ||
			d.ConfinesReads != (testenv.Current().Name == "rxe") || len(d.Ports) != 1 {
			t.Fatalf("got %+v", d)
		}
		if want := (device.Port{Number: 1, State: "ACTIVE", LinkLayer: "Ethernet", MTU: 4096}); d.Ports[0] != want {
			t.Errorf("%s has %+v, want %+v", d.Name, d.Ports[0], want)
		}
	}
}

// wantKernelDevices compares List's result with sysfs, or expects ErrUnsupported
// if the libraries do not load.
func wantKernelDevices(t *testing.T, list []device.Info, err error) {
	t.Helper()
	if _, openErr := new(backend.Set).OpenRDMA(verbs.Options{}); openErr != nil {
		if list != nil || !errors.Is(err, errors.ErrUnsupported) || !strings.Contains(err.Error(), openErr.Error()) {
			t.Fatalf("got %+v, %v; want ErrUnsupported with %q", list, err, openErr)
		}
		return
	}
	var got, want []string
	for _, d := range list {
		got = append(got, d.Name)
	}
	nodes, _ := filepath.Glob("/dev/infiniband/uverbs*")
	for _, node := range nodes {
		name, err := os.ReadFile("/sys/class/infiniband_verbs/" + filepath.Base(node) + "/ibdev")
		if err != nil {
			t.Fatal(err)
		}
		want = append(want, strings.TrimSpace(string(name)))
	}
	slices.Sort(want)
	if err != nil || !slices.Equal(got, want) {
		t.Fatalf("got %q, %v; the kernel has %q", got, err, want)
	}
}

func TestListReportsWhatTheDeviceSays(t *testing.T) {
	for _, iwarp := range []bool{false, true} {
		list, err := device.ListFrom(t.Context(), fakeCard(t, faulty.Profile{
			EditLimits: func(l *verbs.Limits) { l.MaxQueueDepth, l.MaxCQDepth, l.MaxReadDepth, l.IWARP = 11, 22, 33, iwarp },
			EditPort:   func(p *verbs.PortInfo) { p.Number, p.MTU, p.InfiniBand = 2, 1024, false },
		}))
		if err != nil || len(list) != 1 {
			t.Fatalf("got %+v, %v", list, err)
		}
		want := device.Info{
			Name: softqp.DeviceName, Firmware: list[0].Firmware, MaxQueueDepth: 11, MaxCQDepth: 22, MaxReadDepth: 33, ConfinesReads: !iwarp,
			Ports: []device.Port{{Number: 2, State: "ACTIVE", LinkLayer: "Ethernet", MTU: 1024}},
		}
		if !reflect.DeepEqual(list[0], want) {
			t.Errorf("got %+v, want %+v", list[0], want)
		}
	}
}

func TestSickDevicesHideNoOther(t *testing.T) {
	// The first deadline comes before List's own, and the second after it.
	for deadline, want := range map[time.Duration]time.Duration{time.Second: 900 * time.Millisecond, time.Hour: 5 * time.Second} {
		synctest.Test(t, func(t *testing.T) {
			sick := []faulty.SickDevice{{Name: "z_hung", Hangs: true}, {Name: "a_busy"}}
			ctx, cancel := context.WithTimeout(t.Context(), deadline)
			defer cancel()
			start := time.Now()
			list, err := device.ListFrom(ctx, fakeCard(t, faulty.Profile{SickDevices: sick}))
			if err != nil || len(list) != 3 || time.Since(start) != want {
				t.Fatalf("got %+v, %v after %v", list, err, time.Since(start))
			}
			if err := list[0].Err; !errors.Is(err, syscall.EBUSY) || !strings.Contains(err.Error(), "a_busy") {
				t.Errorf("the busy device has %v", err)
			}
			if d := list[1]; d.Err != nil || !d.ConfinesReads || len(d.Ports) != 1 || d.Ports[0].Problem != nil {
				t.Errorf("the sound device is %+v", d)
			}
			if err := list[2].Err; !errors.Is(err, context.DeadlineExceeded) || !strings.Contains(err.Error(), "z_hung") {
				t.Errorf("the hung device has %v", err)
			}
		})
	}
}

func TestHungListingHoldsOneGoroutine(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := fakeCard(t, faulty.Profile{ListingHangs: true})
		for range 50 {
			if list, err := device.ListFrom(t.Context(), p); !errors.Is(err, context.DeadlineExceeded) {
				t.Fatalf("got %+v, %v", list, err)
			}
		}
		synctest.Wait()
		// Any wider count could include a goroutine of another test, as it exits.
		stacks := make([]byte, 1<<20)
		stacks = stacks[:runtime.Stack(stacks, true)]
		if n := strings.Count(string(stacks), "faulty.(*Provider).Devices("); n != 1 {
			t.Errorf("%d goroutines are left:\n%s", n, stacks)
		}
	})
}

func TestPortProblems(t *testing.T) {
	for _, tc := range []struct {
		state      verbs.PortState
		mtu        int
		name, want string
	}{
		{verbs.PortInit, 4096, "INIT", "subnet manager"},
		{verbs.PortArmed, 4096, "ARMED", "subnet manager"},
		{verbs.PortActive, 0, "ACTIVE", "invalid MTU"},
		{verbs.PortDown, 4096, "DOWN", "cable"},
	} {
		list, err := device.ListFrom(t.Context(), fakeCard(t, faulty.Profile{EditPort: func(p *verbs.PortInfo) {
			p.State, p.MTU, p.InfiniBand = tc.state, tc.mtu, true
		}}))
		if err != nil {
			t.Fatal(err)
		}
		p := list[0].Ports[0]
		if p.State != tc.name || p.MTU != tc.mtu || p.LinkLayer != "InfiniBand" || p.Problem == nil || !strings.Contains(p.Problem.Error(), tc.want) {
			t.Errorf("got %+v, want %s and %q", p, tc.name, tc.want)
		}
	}
}
