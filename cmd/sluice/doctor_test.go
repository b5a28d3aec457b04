package main

import (
	"bytes"
	"context"
	"encoding/json"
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
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/faulty"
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
	for _, c := range d.Checks {
		if strings.HasSuffix(c.Name, name) && c.Status == s && strings.Contains(c.Detail, detail) {
			return
		}
	}
	t.Errorf("no check %q that is %s with %q in\n%s", name, s, detail, d.text())
}

func TestDoctorOnMadeUpHosts(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("the made-up device is built on shm")
	}
	shm := must[verbs.Provider](t)(backend.SHM(t.Context()))
	name := must[[]string](t)(shm.Devices())[0]
	h := host{t.TempDir(), func() []link {
		return []link{{name: "ib0", addrs: []netip.Prefix{netip.MustParsePrefix("10.1.2.3/16")}}}
	}, func() (int64, bool) { return 64 << 10, true }}
	with := func(p faulty.Profile) diagnosis {
		provider := faulty.Wrap(shm, p)
		defer provider.Release()
		ctx, cancel := context.WithTimeout(backend.With(t.Context(), backend.Override{RDMA: provider}), 2*time.Second)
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
	if d = with(faulty.Profile{}); !d.OK || !strings.Contains(d.text(), "\nSLUICE_RDMA_NETS=10.1.0.0/16\n") {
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

func TestSelfTest(t *testing.T) {
	f := testenv.Current()
	if !testenv.InVM() {
		for _, confines := range []bool{true, false} {
			detail, err := selfTest(t.Context(), f.Network, usablePort{"shm", netip.MustParseAddr(f.Host), confines})
			if err != nil || strings.Contains(detail, "TrustPeers") == confines {
				t.Errorf("confines = %v: %q, %v", confines, detail, err)
			}
		}
		return
	}
	d := diagnose(t.Context(), t, thisHost(), "--self-test")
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
