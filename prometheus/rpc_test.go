package sluiceprom

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net"
	"os"
	"runtime"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/rpc"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantSeries(t *testing.T, c prometheus.Collector, want map[string]float64) {
	t.Helper()
	got := scrape(t, c)
	for series, value := range want {
		if n, ok := got["sluice_rpc_"+series]; !ok || n != value {
			t.Errorf("%s is %v (present: %v), want %v", series, n, ok, value)
		}
	}
}

// A pair is a server and a client, each with its collector.
type pair struct {
	network          string
	server           *rpc.Server
	client           *rpc.Client
	servers, clients *RPCCollector
}

func newPair(t *testing.T) pair {
	t.Setenv("SLUICE_TRANSPORTS", "")
	p, host := pair{network: "tcp", servers: NewServerCollector(), clients: NewClientCollector()}, "127.0.0.1"
	if addr := os.Getenv("RDMA_ADDR"); addr != "" {
		p.network, host = "rdma", addr
	} else if runtime.GOOS == "linux" {
		p.network = "shm"
	}
	config := func(c *RPCCollector) rpc.Config {
		return rpc.Config{Interceptor: c.Intercept, TrustPeers: true, Logger: slog.New(slog.DiscardHandler)}
	}
	l, err := conn.Listen(p.network, net.JoinHostPort(host, "0"))
	must(t, err)
	p.server = rpc.NewServer(&rpc.ServerConfig{Config: config(p.servers)})
	go func() { _ = p.server.Serve(l) }() // Close ends it
	t.Cleanup(func() { p.server.Close() })
	p.client, err = rpc.Dial(t.Context(), p.network, l.Addr().String(), &rpc.ClientConfig{Config: config(p.clients)})
	must(t, err)
	t.Cleanup(func() { p.client.Close() })
	p.servers.Track(p.server)
	p.clients.Track(p.client)
	return p
}

func TestCallsAndStreamsShow(t *testing.T) {
	p, ctx := newPair(t), t.Context()
	p.server.HandleFunc("sink", func(context.Context, []byte) ([]byte, error) { return nil, nil })
	p.server.HandleFunc("miss", func(context.Context, []byte) ([]byte, error) { return nil, rpc.Errorf(rpc.NotFound, "no") })
	p.server.HandleFunc("odd", func(context.Context, []byte) ([]byte, error) { return nil, rpc.Errorf(1234, "no") })
	p.server.HandleFunc("panic", func(context.Context, []byte) ([]byte, error) { panic("no") })
	p.server.HandleStream("watch", func(_ context.Context, st *rpc.Stream) error {
		if err := st.Send(make([]byte, 7)); err != nil {
			return err
		}
		if _, err := st.Recv(); err != io.EOF {
			return fmt.Errorf("got %w, want the end", err)
		}
		return nil
	})
	for _, size := range []int{100, 1 << 20} {
		_, err := p.client.Call(ctx, "sink", make([]byte, size))
		must(t, err)
	}
	for _, method := range []string{"miss", "odd", "panic"} {
		if _, err := p.client.Call(ctx, method, nil); err == nil {
			t.Fatalf("%s succeeded", method)
		}
	}
	st, err := p.client.OpenStream(ctx, "watch")
	must(t, err)
	_, err = st.Recv()
	must(t, err)
	wantSeries(t, p.servers, map[string]float64{"in_flight/stream/watch/server": 1})
	wantSeries(t, p.clients, map[string]float64{"in_flight/stream/watch/client": 1})
	must(t, st.CloseSend())
	if _, err := st.Recv(); err != io.EOF {
		t.Fatalf("got %v, want the end", err)
	}

	byRead, byStream := 1<<20+0.0, 100.0
	if p.network != "rdma" {
		byRead, byStream = 0, byRead+byStream
	}
	for _, end := range []struct {
		c                       *RPCCollector
		side, requests, replies string
	}{{p.servers, "/server", "received", "sent"}, {p.clients, "/client", "sent", "received"}} {
		finished := func(code fmt.Stringer, rest string) string {
			return "finished_total/" + code.String() + rest + end.side
		}
		wantSeries(t, end.c, map[string]float64{
			finished(rpc.OK, "/call/sink"):                       2,
			finished(rpc.NotFound, "/call/miss"):                 1,
			finished(rpc.Internal, "/call/panic"):                1,
			finished(rpc.OK, "/stream/watch"):                    1,
			"finished_total/other/call/odd" + end.side:           1,
			"duration_seconds/call/sink" + end.side:              2,
			"in_flight/call/panic" + end.side:                    0,
			"in_flight/stream/watch" + end.side:                  0,
			"calls_total" + end.side:                             6,
			"errors_total" + end.side:                            3,
			"connections" + end.side:                             1,
			end.requests + "_bytes_total" + end.side + "/read":   byRead,
			end.requests + "_bytes_total" + end.side + "/stream": byStream,
			end.replies + "_bytes_total" + end.side + "/stream":  7,
		})
		if problems, err := testutil.CollectAndLint(end.c); err != nil || len(problems) > 0 {
			t.Errorf("Prometheus's naming rules: %v, error %v", problems, err)
		}
	}
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(NewCollector(), p.servers, p.clients)
	_, err = registry.Gather()
	must(t, err)
}

func TestMethodLabelsAreBounded(t *testing.T) {
	p := newPair(t)
	before := len(scrape(t, p.servers))
	names := []string{"\xff", strings.Repeat("m", maxMethodSize+1)}
	for i := range maxMethods + 9 {
		names = append(names, fmt.Sprint("m", i))
	}
	for _, name := range append(names, "m0") {
		if _, err := p.client.Call(t.Context(), name, nil); rpc.CodeOf(err) != rpc.Unimplemented {
			t.Fatalf("%q: got %v", name, err)
		}
	}
	st, err := p.client.OpenStream(t.Context(), "unknown")
	must(t, err)
	if _, err := st.Recv(); rpc.CodeOf(err) != rpc.Unimplemented {
		t.Fatalf("a stream: got %v", err)
	}
	if after := len(scrape(t, p.servers)); after != before {
		t.Errorf("unknown methods took the server from %d series to %d", before, after)
	}
	wantSeries(t, p.servers, map[string]float64{"errors_total/server": float64(len(names) + 2)})
	wantSeries(t, p.clients, map[string]float64{
		"duration_seconds/call/m0/client":      2,
		"duration_seconds/call/other/client":   float64(len(names) - (maxMethods - 1)),
		"duration_seconds/stream/other/client": 1,
	})
}

func TestDurationIsInSeconds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c, registry := NewClientCollector(), prometheus.NewRegistry()
		must(t, c.Intercept(t.Context(), "slow", func(context.Context) error {
			time.Sleep(250 * time.Millisecond)
			return nil
		}))
		registry.MustRegister(c.duration)
		families, err := registry.Gather()
		must(t, err)
		if got := families[0].GetMetric()[0].GetHistogram().GetSampleSum(); got != 0.25 {
			t.Errorf("got %v, want 0.25", got)
		}
	})
}

type fixedStats rpc.Stats

func (s fixedStats) Stats() rpc.Stats { return rpc.Stats(s) }

func TestTotalsSumAndOutliveTheirSources(t *testing.T) {
	c := NewServerCollector()
	source := fixedStats{
		Calls: 2, Errors: 3, SentByRead: 4, SentByStream: 5, ReceivedByRead: 6, ReceivedByStream: 7,
		SavedByCompression: 8, ReadFallbacks: 9, Connections: 10, Memory: 11, ReadOff: "it is TCP",
	}
	c.Track(nil)()
	c.Track(source)
	untrack := c.Track(source)
	expect := func(tracked float64) {
		t.Helper()
		want := map[string]float64{
			"sluice_rpc_calls_total/server":                   4,
			"sluice_rpc_errors_total/server":                  6,
			"sluice_rpc_sent_bytes_total/server/read":         8,
			"sluice_rpc_sent_bytes_total/server/stream":       10,
			"sluice_rpc_received_bytes_total/server/read":     12,
			"sluice_rpc_received_bytes_total/server/stream":   14,
			"sluice_rpc_compression_saved_bytes_total/server": 16,
			"sluice_rpc_read_fallbacks_total/server":          18,
			"sluice_rpc_connections/server":                   10 * tracked,
			"sluice_rpc_memory_bytes/server":                  11 * tracked,
			"sluice_rpc_read_off/server":                      tracked,
		}
		if got := scrape(t, c); !maps.Equal(got, want) {
			t.Errorf("got  %v\nwant %v", got, want)
		}
	}
	expect(2)
	untrack()
	untrack()
	expect(1)
}
