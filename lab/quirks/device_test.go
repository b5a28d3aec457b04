//go:build linux

package quirks

import (
	"errors"
	"net"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/device"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

func TestGUIDOfZero(t *testing.T) {
	t.Parallel()
	if !under(t, "no-guid") {
		return
	}
	const cause, remedy = "GUID is 0", "node_guid"
	list, err := device.List(t.Context())
	must(t, err)
	wantWords(t, list[0].Ports[0].Problem, "rdma0", cause, remedy)
	must(t, list[1].Ports[0].Problem)

	_, err = listen("rdma", near, conn.Config{})
	wantWords(t, err, cause, remedy)
	port := serve(t, "tcp", "", remote)
	for _, from := range []string{"", near} {
		_, err = dial("rdma", from, near+port, conn.Config{})
		wantWords(t, err, cause, remedy)
	}
	// From far, only the listener meets the device.
	for _, from := range []string{"", far} {
		if c := connect(t, "tcp", from, near+port, remote); c.Transport() != conn.TCP {
			t.Errorf("from %q, the transport is %v", from, c.Transport())
		}
	}
	connect(t, "rdma", far, far+port, conn.Config{})
}

func TestInlineFlagIgnored(t *testing.T) {
	t.Parallel()
	if under(t, "mana") {
		connect(t, "rdma", far, near+serve(t, "rdma", near, conn.Config{}), conn.Config{})
	}
}

func TestEFAIsNamed(t *testing.T) {
	t.Parallel()
	if !under(t, "efa") {
		return
	}
	list, err := device.List(t.Context())
	must(t, err)
	port := list[0].Ports[0]
	if wantWords(t, port.Problem, "EFA"); port.LinkLayer == "InfiniBand" || !errors.Is(port.Problem, errors.ErrUnsupported) {
		t.Errorf("got %+v", port)
	}
	_, err = listen("rdma", "", conn.Config{})
	wantWords(t, err, "EFA")
	connect(t, "tcp", "", near+serve(t, "tcp", "", remote), remote)
}

func TestSlowDialHoldsUpNoOtherConnection(t *testing.T) {
	t.Parallel()
	if !inside(t, []string{"env", "SLUICE_POLL=never"}) {
		return
	}
	address := near + serve(t, "rdma", near, conn.Config{})
	old := connect(t, "rdma", far, address, conn.Config{})

	begin(t, "hold-rtr")
	dialed := make(chan error, 1)
	go func() {
		_, err := dial("rdma", far, address, conn.Config{})
		dialed <- err
	}()
	awaitCalls(t, 1, "held")
	must(t, echo(old, 1))
	// A request and its answer need the goroutine that connections share.
	plain, err := net.Listen("tcp", near+":0")
	must(t, err)
	defer plain.Close()
	_, err = dial("rdma", far, plain.Addr().String(), conn.Config{})
	if !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("a dial to a port that only TCP has gave %v", err)
	}
	end(t, "hold-rtr")
	must(t, <-dialed)
}

func TestHungDeviceHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	if !under(t, "hold-rdma1") {
		return
	}
	port := serve(t, "tcp", near, remote)
	if c := connect(t, "tcp", "", near+port, remote); c.Transport() != conn.RDMA {
		t.Errorf("fell back: %v", c.Fallbacks())
	}
	awaitCalls(t, 1, "held rdma1")
}

func TestExcludedDeviceIsLeftAlone(t *testing.T) {
	t.Parallel()
	if !under(t) {
		return
	}
	cfg := conn.Config{Devices: []string{"^rdma1"}}
	port := serve(t, "rdma", "", cfg)
	connect(t, "rdma", "", near+port, cfg)
	if opened := calls(t, "open rdma1"); len(opened) > 0 {
		t.Errorf("the excluded device was opened: %q", calls(t, ""))
	}

	_, listenErr := listen("rdma", far, cfg)
	_, dialErr := dial("rdma", far, near+port, cfg)
	_, noneErr := listen("rdma", "", conn.Config{Devices: []string{"mlx5_0"}})
	for _, err := range []error{listenErr, dialErr, noneErr} {
		if wantWords(t, err, "rdma1"); !errors.Is(err, verbs.ErrExcluded) {
			t.Errorf("got %v, want ErrExcluded", err)
		}
	}
	if _, err := dial("rdma", far, far+port, conn.Config{}); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("a request on the excluded device gave %v", err)
	}
}

func TestInterruptedCallsAreRepeated(t *testing.T) {
	t.Parallel()
	if !under(t, "interrupt") {
		return
	}
	connect(t, "rdma", far, near+serve(t, "rdma", near, conn.Config{}), conn.Config{})
	if got := slices.Compact(slices.Sorted(slices.Values(calls(t, "interrupted")))); len(got) != 7 {
		t.Errorf("got only %q", got)
	}
}

func TestLateUnreachableEndsNothing(t *testing.T) {
	t.Parallel()
	if !under(t, "unreachable") {
		return
	}
	c := connect(t, "rdma", far, near+serve(t, "rdma", near, conn.Config{}), conn.Config{})
	awaitCalls(t, 2, "unreachable")
	must(t, echo(c, 1))
	wantNoSwitch(t, c)
}

func TestRelaxedOrdering(t *testing.T) {
	t.Parallel()
	if !under(t) {
		return
	}
	// A device takes the setting at its first use.
	for _, c := range []struct{ host, value, want string }{{near, "", "reg_mr relaxed"}, {far, " OFF ", "reg_mr strict"}} {
		must(t, os.Setenv("SLUICE_RDMA_RELAXED_ORDERING", c.value))
		before := len(calls(t, c.want))
		connect(t, "rdma", c.host, c.host+serve(t, "rdma", c.host, conn.Config{}), conn.Config{})
		if before > 0 || len(calls(t, c.want)) == 0 {
			t.Errorf("with %q: %q", c.value, calls(t, "reg_mr"))
		}
	}
	must(t, os.Setenv("SLUICE_RDMA_RELAXED_ORDERING", "maybe"))
	_, err := listen("rdma", near, conn.Config{})
	wantWords(t, err, "SLUICE_RDMA_RELAXED_ORDERING", `"maybe"`, "on or off")
}

func TestChosenLibrariesAreTheOnesInUse(t *testing.T) {
	prefix := os.Getenv("RDMA_CORE")
	if prefix == "" {
		t.Skip("is for make test-rdma-core")
	}
	_, err := device.List(t.Context())
	must(t, err)
	maps, err := os.ReadFile("/proc/self/maps")
	must(t, err)
	for _, library := range []string{"/libibverbs.so", "/librdmacm.so", "/librxe-"} {
		if !slices.ContainsFunc(strings.Fields(string(maps)), func(path string) bool {
			return strings.HasPrefix(path, prefix) && strings.Contains(path, library)
		}) {
			t.Errorf("%s is not from %s", library, prefix)
		}
	}
}
