package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/poller"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

func diagnose(ctx context.Context, t *testing.T, h host, args ...string) (d diagnosis) {
	t.Helper()
	var out bytes.Buffer
	failure := doctor(ctx, append(args, "--json"), console{&out, io.Discard}, h)
	if err := json.Unmarshal(out.Bytes(), &d); err != nil || d.OK != (failure == nil) {
		t.Fatalf("%v, %v\n%s", err, failure, &out)
	}
	return d
}

func (d *diagnosis) expect(t *testing.T, name string, s status, detail string) {
	t.Helper()
	d.Checks.expect(t, name, s, detail)
}

func (f findings) expect(t *testing.T, name string, s status, detail string) {
	t.Helper()
	for _, c := range f {
		if strings.HasSuffix(c.Name, name) && c.Status == s && strings.Contains(c.Detail, detail) {
			return
		}
	}
	t.Errorf("no check %q that is %s with %q in\n%s", name, s, detail, f.text())
}

func TestDoctorOnMadeUpHosts(t *testing.T) {
	soft := softProvider(t)
	name := must[[]string](t)(soft.Devices())[0]
	h := host{root: t.TempDir(), links: func() []netInterface {
		return []netInterface{{name: "ib0", addrs: []netip.Prefix{netip.MustParsePrefix("10.1.2.3/16")}}}
	}, lockLimit: func() (int64, bool) { return 64 << 10, true }, cpus: thisHost().cpus}
	with := func(p faulty.Profile) diagnosis {
		provider := faulty.Wrap(soft, p)
		defer provider.Release()
		h.openRDMA = func() (verbs.Provider, error) { return provider, nil }
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
		defer cancel()
		return diagnose(ctx, t, h)
	}

	d := with(faulty.Profile{})
	d.expect(t, "modules", failed, "modprobe -a ib_uverbs rdma_ucm")
	d.expect(t, "permissions", failed, "/dev/infiniband")
	d.expect(t, "memlock", failed, "ulimit -l")
	d.expect(t, "/1", warning, "an IP address")

	h.lockLimit = func() (int64, bool) { return 8 << 20, true }
	for _, file := range []string{"sys/class/infiniband_verbs", "sys/class/misc/rdma_cm", "dev/infiniband/uverbs0",
		"dev/infiniband/rdma_cm", "sys/class/infiniband/" + name + "/device/net/ib0/dev_port"} {
		if err := os.MkdirAll(filepath.Dir(h.path(file)), 0o700); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(h.path(file), []byte("0\n"), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	d = with(faulty.Profile{})
	if !d.OK || !strings.Contains(d.text(), "\nSLUICE_RDMA_NETS=10.1.0.0/16\n") {
		t.Errorf("a healthy host:\n%s", d.text())
	}

	d = with(faulty.Profile{
		SickDevices: []faulty.SickDevice{{Name: "hung0", Hangs: true}, {Name: "busy0"}},
		EditPort:    func(p *verbs.PortInfo) { p.State, p.InfiniBand = verbs.PortInit, true },
		EditLimits:  func(l *verbs.Limits) { l.Windows = verbs.NoWindows },
	})
	d.expect(t, "hung0", failed, "no answer in time")
	d.expect(t, "busy0", failed, "kernel log")
	d.expect(t, "/1", warning, "subnet manager")
	d.expect(t, "read", warning, "TrustPeers")
	d.expect(t, "devices", failed, "no port is usable")
	if d.OK || d.RDMANets != "" {
		t.Errorf("a sick host:\n%s", d.text())
	}
}

func TestDoctorSaysHowItWaits(t *testing.T) {
	h := thisHost()
	h.root = t.TempDir()
	h.openRDMA = func() (verbs.Provider, error) { return nil, errors.New("no libraries") }
	for _, c := range []struct {
		poll   string
		quota  float64
		status status
		detail string
	}{
		{"", 0, good, "spin, then park"},
		{"", 0.5, good, "park: the CPU quota of 0.5"},
		{"never", 0, good, "set to never"},
		{"always", 0.5, good, "set to always"},
		{"often", 0, failed, `SLUICE_POLL: "often" is not auto, always or never; set it`},
	} {
		t.Setenv("SLUICE_POLL", c.poll)
		h.cpus = func() *poller.Host { return &poller.Host{CPUs: 8, Procs: 8, Quota: c.quota} }
		d := diagnose(t.Context(), t, h)
		d.expect(t, "waiting", c.status, c.detail)
	}
}

func TestSelfTest(t *testing.T) {
	f := testenv.Current()
	if !testenv.InVM() {
		for _, confines := range []bool{true, false} {
			detail, err := selfTest(t.Context(), hostOn(softProvider(t)).backend, usablePort{"soft", netip.MustParseAddr(f.Host), confines})
			if err != nil || strings.Contains(detail, "TrustPeers") == confines {
				t.Errorf("confines = %v: %q, %v", confines, detail, err)
			}
		}
		return
	}
	file := filepath.Join(t.TempDir(), "report.md")
	t.Setenv("SLUICE_RDMA_DEVICES", "rdma0")
	d := diagnose(t.Context(), t, thisHost(), "--report", file, "--time=1ms")
	d.expect(t, "rdma1", good, "left alone")
	d.expect(t, "rdma0/1 key revoked", good, map[string]string{"rxe": "deallocation", "siw": "deregistration"}[f.Name])
	expectInFile(t, file, "nothing about an RDMA card", "register 1 MiB", "device    rdma0: driver ")
	d.expect(t, "rdma0", good, "software RDMA")
	d.expect(t, "rdma0/1", good, f.Host)
	d.expect(t, "rdma0/1 self-test", good, map[string]string{"rxe": "by READ", "siw": "TrustPeers"}[f.Name])
	if !d.OK {
		t.Error(d.text())
	}
}

func TestDoctorDials(t *testing.T) {
	f := testenv.Current()
	l := must[net.Listener](t)(conn.Listen(f.Network, f.AnyPort()))
	defer l.Close()
	if d := diagnose(t.Context(), t, thisHost(), onFabric(l.Addr().String())); !d.OK || d.Transport != f.Network {
		t.Error(d.text())
	}
	plain := listenTCP(t)
	d := diagnose(t.Context(), t, thisHost(), plain.Addr().String())
	d.expect(t, "dial", failed, "gets tcp; ")
	if d.OK || d.Transport != "tcp" {
		t.Error(d.text())
	}
}

// The dial sends nothing, so only the question has it join.
func TestDoctorSaysWhatABusyConnectionGets(t *testing.T) {
	if testenv.InVM() || runtime.GOOS != "linux" {
		t.Skip("it dials shm")
	}
	t.Setenv("SLUICE_RDMA_NETS", " Auto ")
	for _, c := range []struct{ network, scheme string }{{"tcp", ""}, {"sluice", "Sluice://"}, {"sluice", ""}, {"tcp", "shm://"}} {
		l := must[net.Listener](t)(conn.Listen(c.network, "127.0.0.1:0"))
		defer l.Close()
		d := diagnose(t.Context(), t, thisHost(), c.scheme+l.Addr().String())
		d.expect(t, "dial", good, "gets shm")
		d.expect(t, "settings", good, "Auto")
	}
}

func TestCommandsWithSluiceTurnedOff(t *testing.T) {
	t.Setenv("SLUICE_TRANSPORTS", " OFF ")
	address := start(t, "proxy", "127.0.0.1:0", start(t, "perf", "--listen", "127.0.0.1:0"))
	d := diagnose(t.Context(), t, thisHost(), address)
	d.expect(t, "settings", good, "OFF")
	d.expect(t, "transports", warning, "package net's own")
	d.expect(t, "dial", failed, "gets tcp; SLUICE_TRANSPORTS is off")
	if code, out, log := sluice(t.Context(), "perf", "--time=1ms", "--sizes=8", address); code != 1 ||
		!strings.Contains(out, "\ntcp ") || !strings.Contains(log, "SLUICE_TRANSPORTS is off") {
		t.Errorf("exit code %d\n%s%s", code, out, log)
	}
}
