package main

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"net"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

func TestPerf(t *testing.T) {
	t.Setenv("SLUICE_POLL", "never")
	const never = "park: polling is set to never"
	f := testenv.Current()
	args, device := []string{"perf", "--json", "--time=20ms", "--sizes=1,300K"}, ""
	if testenv.InVM() { // iWARP cannot share a port with TCP
		device = "software"
		args = append(args, onFabric(start(t, "perf", "--listen", onFabric(f.AnyPort()))),
			"tcp://"+start(t, "perf", "--listen", "tcp://127.0.0.1:0"))
	} else {
		args = append(args, start(t, "perf", "--listen", f.AnyPort()))
	}
	code, out, log := sluice(t.Context(), args...)
	var report struct{ Results []perfResult }
	if err := json.Unmarshal([]byte(out), &report); err != nil || code != 0 || len(report.Results) != 4 || !strings.Contains(log, "MB/s") {
		t.Fatalf("exit code %d, %v\n%s%s", code, err, out, log)
	}
	for i, r := range report.Results {
		if r.Transport != []string{f.Network, "tcp"}[i%2] || r.Device != []string{device, ""}[i%2] ||
			r.P50 <= 0 || r.P99 < r.P50 || r.P999 < r.P99 || r.BytesPerSecond <= 0 {
			t.Errorf("result %d: %+v", i, r)
		}
		if want := []string{never, ""}[i%2]; r.ClientWaiting != want || r.ServerWaiting != want {
			t.Errorf("result %d: %+v, want both ends to say %q", i, r, want)
		}
	}
	if table := perfTable(report.Results); !strings.Contains(table, "nothing about an RDMA card") ||
		strings.Count(table, "client: "+never) != 1 || strings.Count(table, "server: "+never) != 1 {
		t.Error(table)
	}
}

func TestPerfSaysWhenTCPCarriedSomeBytes(t *testing.T) {
	expectIn(t, perfTable([]perfResult{{Transport: "shm", Size: 64, Overflows: 3}}), "At 64 bytes, shm was full 3 times")
}

func TestPerfServerRefusesAndGoesOn(t *testing.T) {
	address := start(t, "perf", "--listen", "tcp://127.0.0.1:0")
	for _, size := range []uint32{0, maxSize + 1} {
		c := must[net.Conn](t)(net.Dial("tcp", address))
		defer c.Close()
		_ = c.SetDeadline(time.Now().Add(testenv.Patience))
		must[int](t)(c.Write(binary.LittleEndian.AppendUint32([]byte(perfMagic+"e"), size)))
		if got, err := io.ReadAll(c); len(got) != 0 || !isReset(err) {
			t.Errorf("size %d: %q, %v", size, got, err)
		}
	}
	if code, out, log := sluice(t.Context(), "perf", "--time=1ms", "--sizes=8", address); code != 1 ||
		!strings.Contains(out, "\ntcp ") || !strings.Contains(log, "only by tcp") {
		t.Errorf("exit code %d\n%s%s", code, out, log)
	}
}

func TestAServersWayOfWaitingIsSafeToPrint(t *testing.T) {
	f := testenv.Current()
	for says, want := range map[string]string{
		"a\x1b[0m\nb":             "a?[0m?b",
		strings.Repeat("x", 1000): strings.Repeat("x", maxWaitingText),
	} {
		l := must[net.Listener](t)(conn.Listen(f.Network, f.AnyPort()))
		defer l.Close()
		client := must[net.Conn](t)(conn.Dial(f.Network, l.Addr().String()))
		defer client.Close()
		server := must[net.Conn](t)(l.Accept())
		defer server.Close()
		must[int](t)(io.WriteString(server, says))
		if err := server.(*conn.Conn).CloseWrite(); err != nil {
			t.Fatal(err)
		}
		var r perfResult
		err := askWaiting(client.(*conn.Conn), "", &r)
		if table := perfTable([]perfResult{r}); err != nil || !strings.Contains(table, "Waiting on the server: "+want+".\n") {
			t.Errorf("%v\n%s", err, table)
		}
	}
}

// The proxy passes bytes as a service address does, so only the handshake in the stream finds the server.
func TestPerfOnTheNetworkSluiceThroughAProxy(t *testing.T) {
	if testenv.InVM() || runtime.GOOS != "linux" {
		t.Skip("it dials shm")
	}
	front := start(t, "proxy", "tcp://127.0.0.1:0", "tcp://"+start(t, "perf", "--listen", "sluice://127.0.0.1:0"))
	code, out, log := sluice(t.Context(), "perf", "--time=1ms", "--sizes=300K", "sluice://"+front)
	if code != 0 || !strings.Contains(out, "\nshm ") || !strings.Contains(out, "\ntcp ") {
		t.Errorf("exit code %d\n%s%s", code, out, log)
	}
}

func TestPerfMeasuresNoFallback(t *testing.T) {
	if testenv.InVM() || runtime.GOOS != "linux" {
		t.Skip("it dials shm")
	}
	paths := must[[]endpoint](t)(findPaths(t.Context(), []endpoint{{address: start(t, "perf", "--listen", "127.0.0.1:0")}}))
	c := must[*conn.Conn](t)(paths[0].dial(t.Context(), perfDialer()))
	defer c.Close()
	if info := c.Info(); info.Path != conn.SHM {
		t.Errorf("%+v", info)
	}
	paths[0].address = listenTCP(t).Addr().String()
	if _, err := paths[0].dial(t.Context(), perfDialer()); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("a fallback would be measured as shm: %v", err)
	}
}
