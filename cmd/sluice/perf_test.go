package main

import (
	"encoding/binary"
	"encoding/json"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/internal/testenv"
)

func TestPerf(t *testing.T) {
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
	}
	if table := perfTable(report.Results); !strings.Contains(table, "nothing about an RDMA card") {
		t.Error(table)
	}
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
