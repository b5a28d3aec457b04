// Package sluiceprom exports Sluice's counters to Prometheus. It is a module of its
// own, so that the library does not depend on the Prometheus client.
//
//	import sluiceprom "github.com/sluice-rdma/sluice/prometheus"
//
//	prometheus.MustRegister(sluiceprom.NewCollector())
//
// Package rpc's calls have a collector of their own, [RPCCollector].
package sluiceprom

import (
	"maps"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/mempool"
)

// NewCollector returns a collector of [conn.ReadTotals] and [mempool.ReadStats],
// whose metrics have names that start with "sluice_". They cover the whole process,
// so a registry takes only one. A scrape visits every open connection, and between
// scrapes the collector costs nothing.
func NewCollector() prometheus.Collector {
	return collector{conn.ReadTotals, mempool.ReadStats}
}

type collector struct {
	readTotals func() conn.Totals
	readPool   func() mempool.Stats
}

type metric struct {
	desc *prometheus.Desc
	kind prometheus.ValueType
}

func counter(name, help string, labels ...string) metric {
	return metric{prometheus.NewDesc("sluice_"+name+"_total", help, labels, nil), prometheus.CounterValue}
}

func gauge(name, help string, labels ...string) metric {
	return metric{prometheus.NewDesc("sluice_"+name, help, labels, nil), prometheus.GaugeValue}
}

var (
	opened           = counter("connections_opened", "Connections that have come under the transport. Each starts under tcp, and moves once it joins a fast path.", "transport")
	open             = gauge("connections_open", "Connections that have not been closed.", "transport")
	lost             = counter("connections_lost", "Connections that ended other than by a Close on either end. Zero for TCP.", "transport")
	bytesRead        = counter("read_bytes", "Bytes read from connections.", "transport")
	bytesWritten     = counter("written_bytes", "Bytes written to connections.", "transport")
	messagesSent     = counter("messages_sent", "SENDs posted, with those that carry no bytes. Only for RDMA.", "transport")
	messagesReceived = counter("messages_received", "SENDs received, with those that carry no bytes. Only for RDMA.", "transport")
	creditStalls     = counter("credit_stalls", "Times that a Write waited for room on the fast path.", "transport")
	windowStalls     = counter("window_stalls", "Waits for room after which the Write went on over TCP.", "transport")
	registered       = gauge("registered_bytes", "Pinned memory that connections hold. Only for RDMA.", "transport")

	fallbacks        = counter("fallbacks", "Transports that dialers passed over when they tried to join one.", "reason")
	onTCP            = gauge("connections_on_tcp", "Open connections that have lost their fast path, and go on over TCP. Other metrics count them under that path.")
	switches         = counter("path_switches", "Changes of a connection's path, from a fast path to TCP or back.", "cause")
	refused          = counter("connections_refused", "Handshakes that listeners turned away.")
	completionErrors = counter("completion_errors", "Failed work requests. Only the first of each path counts.", "status")

	pinned        = gauge("pool_pinned_bytes", "Memory registered with RDMA devices.")
	pinnedLimit   = gauge("pool_pinned_limit_bytes", "The limit on memory registered with RDMA devices.")
	unpinned      = gauge("pool_unpinned_bytes", "Memory held for mempool.Get.")
	rings         = gauge("ring_bytes", "Resident memory of the shared-memory rings that this process writes.")
	unpinnedLimit = gauge("pool_unpinned_limit_bytes", "The limit on memory held for mempool.Get.")
	buffers       = gauge("pool_buffers", "Buffers on loan, with those of connections.")
	poolRefusals  = counter("pool_refusals", "Requests for memory that could not be met.")
)

// dialReasons are exported from zero, because rate() misses the first rise of a
// series that starts at one. A reason that is not listed appears when it occurs.
var dialReasons = []conn.Reason{
	conn.Disabled, conn.Unlisted, conn.Unavailable, conn.NoMemory, conn.OtherUser, conn.Refused, conn.Silent, conn.Unproven,
}

// switchCauses are exported from zero as well.
var switchCauses = []conn.SwitchCause{conn.PathFailed, conn.PathSilent, conn.PeerLeft, conn.PathGivenUp, conn.PathRestored}

// withZeros returns counts with an entry for each of keys.
func withZeros[K comparable](counts map[K]uint64, keys []K) map[K]uint64 {
	all := map[K]uint64{}
	for _, key := range keys {
		all[key] = 0
	}
	maps.Copy(all, counts)
	return all
}

func (collector) Describe(ch chan<- *prometheus.Desc) {
	for _, m := range []metric{
		opened, open, lost, bytesRead, bytesWritten, messagesSent, messagesReceived, creditStalls, windowStalls, registered,
		fallbacks, onTCP, switches, refused, completionErrors,
		pinned, pinnedLimit, unpinned, unpinnedLimit, rings, buffers, poolRefusals,
	} {
		ch <- m.desc
	}
}

func (c collector) Collect(ch chan<- prometheus.Metric) {
	send := func(m metric, value float64, labels ...string) {
		ch <- prometheus.MustNewConstMetric(m.desc, m.kind, value, labels...)
	}

	totals := c.readTotals()
	for transport, sum := range totals.Transports {
		name := transport.String()
		send(opened, float64(sum.Opened), name)
		send(open, float64(sum.Open), name)
		send(lost, float64(sum.Lost), name)
		send(bytesRead, float64(sum.BytesRead), name)
		send(bytesWritten, float64(sum.BytesWritten), name)
		send(messagesSent, float64(sum.MessagesSent), name)
		send(messagesReceived, float64(sum.MessagesReceived), name)
		send(creditStalls, float64(sum.CreditStalls), name)
		send(windowStalls, float64(sum.WindowStalls), name)
		send(registered, float64(sum.RegisteredBytes), name)
	}
	for reason, n := range withZeros(totals.Fallbacks, dialReasons) {
		send(fallbacks, float64(n), string(reason))
	}
	send(onTCP, float64(totals.Transports[conn.RDMA].OnTCP+totals.Transports[conn.SHM].OnTCP))
	for cause, n := range withZeros(totals.Switches, switchCauses) {
		send(switches, float64(n), string(cause))
	}
	send(refused, float64(totals.Refused))
	for status, n := range totals.CompletionErrors {
		send(completionErrors, float64(n), status)
	}

	pool := c.readPool()
	send(pinned, float64(pool.PinnedBytes))
	send(pinnedLimit, float64(pool.PinnedLimit))
	send(unpinned, float64(pool.UnpinnedBytes))
	send(unpinnedLimit, float64(pool.UnpinnedLimit))
	send(rings, float64(pool.RingBytes))
	send(buffers, float64(pool.Buffers))
	send(poolRefusals, float64(pool.Refusals))
}
