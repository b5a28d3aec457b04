package main

import (
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/softqp"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// softProvider is what made-up devices are built on. They need no kernel device, so the
// slow guest leaves them out.
func softProvider(t *testing.T) verbs.Provider {
	if runtime.GOOS != "linux" || testenv.InVM() {
		t.Skip("the device is made up")
	}
	return softqp.New()
}

// hostOn is this host, with p for its devices.
func hostOn(p verbs.Provider) host {
	h := thisHost()
	h.openRDMA = func() (verbs.Provider, error) { return p, nil }
	h.backend = backend.Set{RDMA: p, Loopback: true}
	return h
}

func (h host) write(t *testing.T, name, text string) {
	t.Helper()
	if err := errors.Join(os.MkdirAll(filepath.Dir(h.path(name)), 0o700), os.WriteFile(h.path(name), []byte(text), 0o600)); err != nil {
		t.Fatal(err)
	}
}

// healthyHost has one device, whose interface is ib0.
func healthyHost(t *testing.T, p verbs.Provider) host {
	h := hostOn(p)
	h.root = t.TempDir()
	h.lockLimit = func() (int64, bool) { return 8 << 20, true }
	h.links = func() []netInterface {
		return []netInterface{{name: "ib0", addrs: []netip.Prefix{netip.MustParsePrefix("10.1.2.3/16")}}}
	}
	for _, file := range []string{"sys/class/misc/rdma_cm", "dev/infiniband/uverbs0", "dev/infiniband/rdma_cm", "sys/class/infiniband/" + softqp.DeviceName + "/device/net/ib0/dev_port"} {
		h.write(t, file, "0")
	}
	h.write(t, "sys/class/infiniband_verbs/uverbs0/ibdev", softqp.DeviceName)
	return h
}

type unusable struct {
	verbs.Provider
	cause error
}

func (p unusable) Query(name string) (verbs.DeviceInfo, error) {
	info, err := p.Provider.Query(name)
	info.Unusable = p.cause
	return info, err
}

func TestDoctorGivesOnlyTheCauseOfAnUnusableDevice(t *testing.T) {
	efa := faulty.Wrap(softProvider(t), faulty.Profile{EditPort: func(p *verbs.PortInfo) { p.InfiniBand = true }})
	h := healthyHost(t, unusable{efa, errors.New("it is an EFA")})
	h.links = func() []netInterface { return nil }
	d := diagnose(t.Context(), t, h)
	d.expect(t, softqp.DeviceName, warning, "not used: it is an EFA")
	if d.OK || strings.Contains(d.text(), "ib_ipoib") {
		t.Error(d.text())
	}
}

func TestDoctorSaysWhyADeviceIsNotListed(t *testing.T) {
	h := healthyHost(t, softProvider(t))
	for _, name := range []string{"a", "b", "c"} {
		h.write(t, "sys/class/infiniband/card_"+name+"/node_guid", "1")
	}
	h.write(t, "sys/class/infiniband_verbs/uverbs1/ibdev", "card_a")
	h.write(t, "sys/class/infiniband_verbs/uverbs2/ibdev", "card_b")
	h.write(t, "dev/infiniband/uverbs2", "")
	t.Setenv("SLUICE_RDMA_DEVICES", " ^CARD_C, card_z")
	d := diagnose(t.Context(), t, h)
	d.expect(t, "card_a", warning, "/dev/infiniband/uverbs1 is missing")
	d.expect(t, "card_b", warning, "no provider")
	d.expect(t, "card_c", good, "left alone")
	d.expect(t, "settings", warning, "names card_z")
	if !d.OK {
		t.Error(d.text())
	}

	t.Setenv("SLUICE_RDMA_DEVICES", "card_z")
	if err := os.RemoveAll(h.path("dev")); err != nil {
		t.Fatal(err)
	}
	d = diagnose(t.Context(), t, h)
	d.expect(t, "devices", failed, "leaves every device alone")
	d.expect(t, "permissions", failed, "the kernel has RDMA devices")
}

func TestDoctorFollowsABond(t *testing.T) {
	h := healthyHost(t, softProvider(t))
	h.links = func() []netInterface {
		return []netInterface{{name: "ib0"}, {name: "bond0", addrs: []netip.Prefix{netip.MustParsePrefix("10.7.0.1/24")}}}
	}
	h.write(t, "sys/class/net/ib0/mtu", "2044")
	if err := os.Symlink("../bond0", h.path("sys/class/net/ib0/master")); err != nil {
		t.Fatal(err)
	}
	if d := diagnose(t.Context(), t, h); !d.OK || d.RDMANets != "10.7.0.0/24" {
		t.Error(d.text())
	}
}

func TestDoctorOnTheSettingsOfACard(t *testing.T) {
	h := healthyHost(t, faulty.Wrap(softProvider(t), faulty.Devices["mlx5"]))
	d := diagnose(t.Context(), t, h)
	d.expect(t, "memlock", good, "about 105 connections of 68 KiB")
	d.expect(t, "tos", warning, "set SLUICE_RDMA_TOS")
	d.expect(t, "ordering", good, "relaxed")

	h.write(t, "sys/kernel/config/rdma_cm/"+softqp.DeviceName+"/ports/1/default_roce_tos", "96\n")
	d = diagnose(t.Context(), t, h)
	d.expect(t, "tos", good, "DSCP 24")

	t.Setenv("SLUICE_RDMA_TOS", "104")
	t.Setenv("SLUICE_RDMA_RELAXED_ORDERING", " Off")
	d = diagnose(t.Context(), t, h)
	d.expect(t, "tos", good, "DSCP 26")
	d.expect(t, "ordering", good, "strict, because")
	d.expect(t, "settings", good, `SLUICE_RDMA_TOS="104"`)
}

func TestDoctorNamesEveryInvalidSetting(t *testing.T) {
	h := healthyHost(t, softProvider(t))
	for _, v := range variables {
		t.Setenv(v.name, "*")
	}
	t.Setenv("SLUICE_RDMA_TSO", "hidden")
	d := diagnose(t.Context(), t, h)
	for _, v := range variables {
		d.expect(t, "", failed, "invalid "+v.name)
	}
	d.expect(t, "settings", warning, "does not read SLUICE_RDMA_TSO")
	if text := d.facts() + d.text(); strings.Contains(text, "hidden") {
		t.Error(text)
	}
}
