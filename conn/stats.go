package conn

import (
	"maps"
	"sync"
	"sync/atomic"

	"github.com/sluice-rdma/sluice/internal/rcqp"
	"github.com/sluice-rdma/sluice/internal/stream"
)

// Stats counts the work of a connection, or of several. On TCP, only the bytes
// read and written are counted.
type Stats struct {
	BytesRead, BytesWritten uint64
	// CreditStalls counts the times that sending waited for the peer's library, and
	// WindowStalls the Writes that waited for the peer's application.
	CreditStalls, WindowStalls uint64
	// MessagesSent and MessagesReceived count SENDs, with those that carry no bytes.
	MessagesSent, MessagesReceived uint64
	// RegisteredBytes is the pool's memory that is held now. On RDMA it is pinned.
	RegisteredBytes int64
}

func (s *Stats) add(t Stats) {
	s.BytesRead += t.BytesRead
	s.BytesWritten += t.BytesWritten
	s.CreditStalls += t.CreditStalls
	s.WindowStalls += t.WindowStalls
	s.MessagesSent += t.MessagesSent
	s.MessagesReceived += t.MessagesReceived
	s.RegisteredBytes += t.RegisteredBytes
}

// Stats returns the connection's counters. It works after Close too.
func (c *Conn) Stats() Stats { return c.meter.read() }

// TransportTotals sums up the connections of one transport.
type TransportTotals struct {
	// Opened counts every connection, and Open those that have not been closed.
	Opened, Open uint64
	// Lost counts those that ended other than by a Close on either end. It stays
	// zero for TCP.
	Lost uint64
	Stats
}

// Totals sums up all connections that the process has had. mempool.ReadStats has
// the pool's counters.
type Totals struct {
	Transports map[Transport]TransportTotals
	// Fallbacks counts, for dials, the transports that were passed over.
	Fallbacks map[Reason]uint64
	// Refused counts the requests on RDMA and shared memory that listeners turned away.
	Refused uint64
	// CompletionErrors counts failed work requests by status, such as "retry
	// exceeded". Only the first of each connection counts.
	CompletionErrors map[string]uint64
}

// ReadTotals returns the process's counters. It visits every open connection.
func ReadTotals() Totals {
	totals := Totals{Transports: map[Transport]TransportTotals{}, CompletionErrors: rcqp.CompletionErrors()}
	ledger.mu.Lock()
	defer ledger.mu.Unlock()
	sums := ledger.closed
	for m := range ledger.open {
		sums[m.transport].Open++
		sums[m.transport].add(m.read())
	}
	for t := TCP; t <= RDMA; t++ {
		totals.Transports[t] = sums[t]
	}
	totals.Fallbacks, totals.Refused = maps.Clone(ledger.fallbacks), ledger.refused
	return totals
}

// ledger adds up lazily, so that connections share no counter while they work.
var ledger = struct {
	// mu guards the fields below.
	mu        sync.Mutex
	open      map[*meter]struct{}
	closed    [RDMA + 1]TransportTotals
	fallbacks map[Reason]uint64
	refused   uint64
}{open: map[*meter]struct{}{}, fallbacks: map[Reason]uint64{}}

func record(f func()) {
	ledger.mu.Lock()
	defer ledger.mu.Unlock()
	f()
}

// A meter is a connection's counters. It does not refer to the Conn, which can
// therefore be collected.
type meter struct {
	transport Transport
	stream    *stream.Stream
	// These are for TCP.
	in, out atomic.Uint64
}

func newMeter(t Transport, s *stream.Stream) *meter {
	m := &meter{transport: t, stream: s}
	record(func() {
		ledger.open[m] = struct{}{}
		ledger.closed[t].Opened++
	})
	return m
}

func (m *meter) read() Stats {
	if m.stream == nil {
		return Stats{BytesRead: m.in.Load(), BytesWritten: m.out.Load()}
	}
	c := m.stream.Counters()
	return Stats{c.BytesRead, c.BytesWritten, c.CreditStalls, c.WindowStalls, c.FramesSent, c.FramesReceived, c.RegisteredBytes}
}

func (m *meter) retire() {
	record(func() {
		if _, open := ledger.open[m]; open {
			delete(ledger.open, m)
			final := m.read()
			final.RegisteredBytes = 0
			ledger.closed[m.transport].add(final)
		}
	})
}

// abandoned closes a connection that the program has lost track of, as package
// net does a socket.
func (m *meter) abandoned() {
	go func() {
		if m.stream != nil {
			_ = m.stream.Close()
		}
		m.retire()
	}()
}
