package sluiceprom

import (
	"io"
	"maps"
	"net"
	"os"
	"runtime"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/mempool"
)

// scrape returns each series as "name" or "name/label value", and of a histogram its count. Its registry also
// checks that what is collected was described.
func scrape(t *testing.T, c prometheus.Collector) map[string]float64 {
	t.Helper()
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(c)
	families, err := registry.Gather()
	if err != nil {
		t.Fatal(err)
	}
	values := map[string]float64{}
	for _, family := range families {
		for _, m := range family.GetMetric() {
			series := family.GetName()
			for _, label := range m.GetLabel() {
				series += "/" + label.GetValue()
			}
			values[series] = m.GetCounter().GetValue() + m.GetGauge().GetValue() + float64(m.GetHistogram().GetSampleCount())
		}
	}
	return values
}

// Every field has a value of its own, so that two which are swapped show.
func TestEveryFieldHasItsMetric(t *testing.T) {
	c := collector{
		readTotals: func() conn.Totals {
			return conn.Totals{
				Transports: map[conn.Transport]conn.TransportTotals{conn.RDMA: {
					Opened: 1, Open: 2, Lost: 3, OnTCP: 21,
					Stats: conn.Stats{
						BytesRead: 4, BytesWritten: 5, CreditStalls: 6, WindowStalls: 7,
						MessagesSent: 8, MessagesReceived: 9, RegisteredBytes: 10,
					},
				}},
				Fallbacks:        map[conn.Reason]uint64{conn.Silent: 11, "added-later": 12},
				Switches:         map[conn.SwitchCause]uint64{conn.PathFailed: 22, "added-later": 23},
				Refused:          13,
				CompletionErrors: map[string]uint64{"retry exceeded": 14},
			}
		},
		readPool: func() mempool.Stats {
			return mempool.Stats{PinnedBytes: 15, PinnedLimit: 16, UnpinnedBytes: 17, UnpinnedLimit: 18, Buffers: 19, Refusals: 20, RingBytes: 99}
		},
	}
	want := map[string]float64{
		"sluice_connections_opened_total/rdma":          1,
		"sluice_connections_open/rdma":                  2,
		"sluice_connections_lost_total/rdma":            3,
		"sluice_read_bytes_total/rdma":                  4,
		"sluice_written_bytes_total/rdma":               5,
		"sluice_credit_stalls_total/rdma":               6,
		"sluice_window_stalls_total/rdma":               7,
		"sluice_messages_sent_total/rdma":               8,
		"sluice_messages_received_total/rdma":           9,
		"sluice_registered_bytes/rdma":                  10,
		"sluice_fallbacks_total/silent":                 11,
		"sluice_fallbacks_total/added-later":            12,
		"sluice_fallbacks_total/disabled":               0,
		"sluice_fallbacks_total/unlisted":               0,
		"sluice_fallbacks_total/unavailable":            0,
		"sluice_fallbacks_total/no-memory":              0,
		"sluice_fallbacks_total/other-user":             0,
		"sluice_fallbacks_total/refused":                0,
		"sluice_fallbacks_total/unproven":               0,
		"sluice_connections_on_tcp":                     21,
		"sluice_path_switches_total/path-failed":        22,
		"sluice_path_switches_total/added-later":        23,
		"sluice_path_switches_total/path-silent":        0,
		"sluice_path_switches_total/path-given-up":      0,
		"sluice_path_switches_total/peer-left":          0,
		"sluice_path_switches_total/path-restored":      0,
		"sluice_connections_refused_total":              13,
		"sluice_completion_errors_total/retry exceeded": 14,
		"sluice_pool_pinned_bytes":                      15,
		"sluice_pool_pinned_limit_bytes":                16,
		"sluice_pool_unpinned_bytes":                    17,
		"sluice_pool_unpinned_limit_bytes":              18,
		"sluice_ring_bytes":                             99,
		"sluice_pool_buffers":                           19,
		"sluice_pool_refusals_total":                    20,
	}
	if got := scrape(t, c); !maps.Equal(got, want) {
		t.Errorf("got  %v\nwant %v", got, want)
	}
	if problems, err := testutil.CollectAndLint(c); err != nil || len(problems) > 0 {
		t.Errorf("Prometheus's naming rules: %v, error %v", problems, err)
	}
}

func TestLostPathsOfBothTransportsCount(t *testing.T) {
	totals := conn.Totals{Transports: map[conn.Transport]conn.TransportTotals{conn.RDMA: {OnTCP: 1}, conn.SHM: {OnTCP: 2}}}
	if got := scrape(t, collector{func() conn.Totals { return totals }, mempool.ReadStats})["sluice_connections_on_tcp"]; got != 3 {
		t.Errorf("got %v, want 3", got)
	}
}

func TestTrafficShows(t *testing.T) {
	t.Setenv("SLUICE_TRANSPORTS", "")
	transport, host, poolBytes := "tcp", "127.0.0.1", ""
	if addr := os.Getenv("RDMA_ADDR"); addr != "" {
		transport, host, poolBytes = "rdma", addr, "sluice_pool_pinned_bytes"
	} else if runtime.GOOS == "linux" {
		transport, poolBytes = "shm", "sluice_ring_bytes"
	}
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	c := NewCollector()
	before := scrape(t, c)

	l, err := conn.Listen(transport, net.JoinHostPort(host, "0"))
	check(err)
	defer l.Close()
	client, err := conn.Dial(transport, l.Addr().String())
	check(err)
	defer client.Close()
	server, err := l.Accept()
	check(err)
	defer server.Close()
	check(server.SetDeadline(time.Now().Add(time.Minute)))
	_, err = client.Write(make([]byte, 1000))
	check(err)
	_, err = io.ReadFull(server, make([]byte, 1000))
	check(err)

	expect := func(when string, open float64) {
		t.Helper()
		now := scrape(t, c)
		for name, want := range map[string]float64{
			"sluice_connections_opened_total": 2,
			"sluice_connections_open":         open,
			"sluice_written_bytes_total":      1000,
			"sluice_read_bytes_total":         1000,
		} {
			series := name + "/" + transport
			if got := now[series] - before[series]; got != want {
				t.Errorf("%s, %s rose by %v, want %v", when, series, got, want)
			}
		}
	}
	expect("while open", 2)
	if poolBytes != "" && scrape(t, c)[poolBytes] <= 0 {
		t.Errorf("%s shows no memory for two open connections", poolBytes)
	}
	check(client.Close())
	check(server.Close())
	expect("after Close", 0)
}
