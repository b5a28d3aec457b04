package sluiceprom

import (
	"sync"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/sluice-rdma/sluice/rpc"
)

type statsSource = interface{ Stats() rpc.Stats }

// rpcTotals collects the sum of the Stats of several servers or clients.
type rpcTotals struct {
	calls, errors, sent, received, saved, readFallbacks metric
	readOff, connections, memory                        metric

	// mu guards the fields below. It is held while they are summed, so that no counter falls.
	mu      sync.Mutex
	sources map[*statsSource]struct{}
	retired rpc.Stats // the counters of the sources that are gone
}

func newRPCTotals(side prometheus.Labels) *rpcTotals {
	describe := func(kind prometheus.ValueType, name, help string, labels ...string) metric {
		return metric{prometheus.NewDesc("sluice_rpc_"+name, help, labels, side), kind}
	}
	const count, level = prometheus.CounterValue, prometheus.GaugeValue
	return &rpcTotals{
		calls:         describe(count, "calls_total", "Calls and streams begun, with those that a server refused."),
		errors:        describe(count, "errors_total", "Calls and streams that failed, with those that a server refused."),
		sent:          describe(count, "sent_bytes_total", "Bytes of bodies sent, before compression.", "via"),
		received:      describe(count, "received_bytes_total", "Bytes of bodies received, before compression.", "via"),
		saved:         describe(count, "compression_saved_bytes_total", "Bytes that compression kept from being sent."),
		readFallbacks: describe(count, "read_fallbacks_total", "Pieces of bodies that were streamed because their memory could not be registered."),
		readOff:       describe(level, "read_off", "Servers or clients whose latest connection cannot use READ."),
		connections:   describe(level, "connections", "Connections that are open."),
		memory:        describe(level, "memory_bytes", "How much of MaxMemory is in use. Zero for clients."),
		sources:       map[*statsSource]struct{}{},
	}
}

func (t *rpcTotals) track(source statsSource) (untrack func()) {
	if source == nil {
		return func() {}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.sources[&source] = struct{}{}
	return sync.OnceFunc(func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		delete(t.sources, &source)
		addCounters(&t.retired, source.Stats())
	})
}

func addCounters(sum *rpc.Stats, s rpc.Stats) {
	sum.Calls += s.Calls
	sum.Errors += s.Errors
	sum.SentByRead += s.SentByRead
	sum.SentByStream += s.SentByStream
	sum.ReceivedByRead += s.ReceivedByRead
	sum.ReceivedByStream += s.ReceivedByStream
	sum.SavedByCompression += s.SavedByCompression
	sum.ReadFallbacks += s.ReadFallbacks
}

func (t *rpcTotals) sum() (sum rpc.Stats, readOff int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	sum = t.retired
	for source := range t.sources {
		s := (*source).Stats()
		addCounters(&sum, s)
		sum.Connections += s.Connections
		sum.Memory += s.Memory
		if s.ReadOff != "" {
			readOff++
		}
	}
	return sum, readOff
}

func (t *rpcTotals) Describe(ch chan<- *prometheus.Desc) { prometheus.DescribeByCollect(t, ch) }

func (t *rpcTotals) Collect(ch chan<- prometheus.Metric) {
	send := func(m metric, value float64, labels ...string) {
		ch <- prometheus.MustNewConstMetric(m.desc, m.kind, value, labels...)
	}
	sum, readOff := t.sum()
	send(t.calls, float64(sum.Calls))
	send(t.errors, float64(sum.Errors))
	send(t.sent, float64(sum.SentByRead), "read")
	send(t.sent, float64(sum.SentByStream), "stream")
	send(t.received, float64(sum.ReceivedByRead), "read")
	send(t.received, float64(sum.ReceivedByStream), "stream")
	send(t.saved, float64(sum.SavedByCompression))
	send(t.readFallbacks, float64(sum.ReadFallbacks))
	send(t.readOff, float64(readOff))
	send(t.connections, float64(sum.Connections))
	send(t.memory, float64(sum.Memory))
}
