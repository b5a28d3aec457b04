package sluiceprom

import (
	"context"
	"sync"
	"time"
	"unicode/utf8"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/sluice-rdma/sluice/rpc"
)

// A server's interceptors see only the methods that it handles, but a client may pass on names
// that came from outside, and a peer may answer with any code. What is past these bounds
// is counted under the label other.
const (
	maxMethods    = 256
	maxMethodSize = 128
	lastCode      = rpc.Unauthenticated
	other         = "other"
)

// An RPCCollector exports the work of any number of rpc servers, or of clients, under names that
// start with "sluice_rpc_". [RPCCollector.Intercept] feeds the metrics of each method, and
// [RPCCollector.Track] the totals. It is safe for concurrent use.
//
// A registry takes one for servers and one for clients. For more, give each a label with
// [prometheus.WrapRegistererWith].
type RPCCollector struct {
	finished *prometheus.CounterVec
	inFlight *prometheus.GaugeVec
	duration *prometheus.HistogramVec
	totals   *rpcTotals

	mu      sync.RWMutex // guards methods
	methods map[methodKey]*methodSeries
}

type methodKey struct{ name, kind string }

// methodSeries spares a call that succeeds the look-ups by label.
type methodSeries struct {
	methodKey
	succeeded prometheus.Counter
	inFlight  prometheus.Gauge
	duration  prometheus.Observer
}

// NewServerCollector returns a collector whose metrics have the label side="server".
func NewServerCollector() *RPCCollector { return newRPCCollector("server") }

// NewClientCollector returns a collector whose metrics have the label side="client".
func NewClientCollector() *RPCCollector { return newRPCCollector("client") }

func newRPCCollector(side string) *RPCCollector {
	labels := prometheus.Labels{"side": side}
	return &RPCCollector{
		finished: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "sluice_rpc_finished_total", Help: "Calls and streams that have ended, by their code.", ConstLabels: labels,
		}, []string{"method", "kind", "code"}),
		inFlight: prometheus.NewGaugeVec(prometheus.GaugeOpts{
			Name: "sluice_rpc_in_flight", Help: "Calls and streams that have not ended.", ConstLabels: labels,
		}, []string{"method", "kind"}),
		duration: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "sluice_rpc_duration_seconds", Help: "How long calls and streams lasted.", ConstLabels: labels,
			// Prometheus's own buckets start at 5 ms, which is a thousand round trips.
			Buckets: prometheus.ExponentialBuckets(4e-6, 4, 13),
		}, []string{"method", "kind"}),
		totals:  newRPCTotals(labels),
		methods: map[methodKey]*methodSeries{},
	}
}

// Intercept is an [rpc.Interceptor]. Put it first in [rpc.Config.Interceptors], so that it
// sees the errors and the time of the others.
func (c *RPCCollector) Intercept(ctx context.Context, method string, next func(context.Context) error) error {
	key := methodKey{method, "call"}
	if rpc.InfoOf(ctx).Stream {
		key.kind = "stream"
	}
	series := c.seriesOf(key)
	series.inFlight.Inc()
	start, code := time.Now(), rpc.Internal // which stays if next panics
	defer func() {
		series.duration.Observe(time.Since(start).Seconds())
		series.inFlight.Dec()
		switch {
		case code == rpc.OK:
			series.succeeded.Inc()
		case code <= lastCode:
			c.finished.WithLabelValues(series.name, series.kind, code.String()).Inc()
		default:
			c.finished.WithLabelValues(series.name, series.kind, other).Inc()
		}
	}()
	err := next(ctx)
	code = rpc.CodeOf(err)
	return err
}

func (c *RPCCollector) seriesOf(key methodKey) *methodSeries {
	c.mu.RLock()
	series := c.methods[key]
	c.mu.RUnlock()
	if series != nil {
		return series
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	// Prometheus panics at a label that is not UTF-8.
	if c.methods[key] == nil && (len(c.methods) >= maxMethods || len(key.name) > maxMethodSize || !utf8.ValidString(key.name)) {
		key.name = other
	}
	if c.methods[key] == nil {
		c.methods[key] = &methodSeries{
			methodKey: key,
			succeeded: c.finished.WithLabelValues(key.name, key.kind, rpc.OK.String()),
			inFlight:  c.inFlight.WithLabelValues(key.name, key.kind),
			duration:  c.duration.WithLabelValues(key.name, key.kind),
		}
	}
	return c.methods[key]
}

// Track adds the [rpc.Stats] of an [rpc.Server] or an [rpc.Client] to the totals. Call it once for
// each. After closing that, call untrack, which lets go of it and keeps what it has counted.
func (c *RPCCollector) Track(source interface{ Stats() rpc.Stats }) (untrack func()) {
	return c.totals.track(source)
}

// Describe implements [prometheus.Collector].
func (c *RPCCollector) Describe(ch chan<- *prometheus.Desc) {
	c.finished.Describe(ch)
	c.inFlight.Describe(ch)
	c.duration.Describe(ch)
	c.totals.Describe(ch)
}

// Collect implements [prometheus.Collector].
func (c *RPCCollector) Collect(ch chan<- prometheus.Metric) {
	c.finished.Collect(ch)
	c.inFlight.Collect(ch)
	c.duration.Collect(ch)
	c.totals.Collect(ch)
}
