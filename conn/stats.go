package conn

import (
	"maps"
	"slices"
	"sync"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/engine"
	"github.com/sluice-rdma/sluice/internal/link"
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
	// OnTCP counts the open ones that have lost their RDMA path, and go on over TCP.
	OnTCP uint64
	Stats
}

// Totals sums up all connections that the process has had. mempool.ReadStats has
// the pool's counters.
type Totals struct {
	Transports map[Transport]TransportTotals
	// Fallbacks counts, for dials, the transports that were passed over.
	Fallbacks map[Reason]uint64
	// Switches counts the changes of path.
	Switches map[SwitchCause]uint64
	// Refused counts the handshakes that listeners turned away, on a fast transport or on
	// the network "sluice".
	Refused uint64
	// CompletionErrors counts failed work requests by status, such as "retry
	// exceeded". Only the first of each connection counts.
	CompletionErrors map[string]uint64
}

// ReadTotals returns the process's counters. It visits every open connection.
func ReadTotals() Totals {
	totals := Totals{Transports: map[Transport]TransportTotals{}, CompletionErrors: link.CompletionErrors()}
	ledger.mu.Lock()
	sums, open := ledger.closed, slices.Collect(maps.Keys(ledger.open))
	totals.Fallbacks, totals.Switches, totals.Refused = maps.Clone(ledger.fallbacks), maps.Clone(ledger.switches), ledger.refused
	ledger.mu.Unlock()
	for _, m := range open {
		sums[m.transport].Open++
		sums[m.transport].add(m.contribution())
		if m.stream != nil && m.stream.Paths().OnTCP {
			sums[m.transport].OnTCP++
		}
	}
	for t := TCP; t <= RDMA; t++ {
		totals.Transports[t] = sums[t]
	}
	return totals
}

// ledger lists the open connections and sums up the closed ones. Open ones are
// added only by ReadTotals, so that they share no counter while they work.
var ledger = struct {
	// mu guards the fields below. Every dial, accept and close takes it, so it must
	// not be held while a meter or a connection is locked.
	mu        sync.Mutex
	open      map[*meter]struct{}
	closed    [RDMA + 1]TransportTotals
	fallbacks map[Reason]uint64
	switches  map[SwitchCause]uint64
	refused   uint64
}{open: map[*meter]struct{}{}, fallbacks: map[Reason]uint64{}, switches: map[SwitchCause]uint64{}}

func record(f func()) {
	ledger.mu.Lock()
	defer ledger.mu.Unlock()
	f()
}

// A meter is a connection's counters. It does not refer to the Conn, which can
// therefore be collected.
type meter struct {
	// in and out count the bytes of a TCP connection. They come first for alignment.
	in, out atomic.Uint64

	transport Transport
	stream    meteredStream // nil on TCP

	// mu guards the fields below. It is taken before the stream's lock and the ledger's.
	mu      sync.Mutex
	retired bool
	final   Stats
}

// A meteredStream is what a meter needs of a *engine.Conn.
type meteredStream interface {
	Counters() engine.Counters
	Paths() engine.Paths
	Close() error
}

func newMeter(t Transport, s meteredStream) *meter {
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

// contribution returns what m adds to the totals. It is fixed once m has retired,
// so that no total ever falls.
func (m *meter) contribution() Stats {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.retired {
		return m.final
	}
	return m.read()
}

// retire moves m's counters to the ledger's sums for closed connections, once.
func (m *meter) retire() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.retired {
		return
	}
	m.retired, m.final = true, m.read()
	m.final.RegisteredBytes = 0
	record(func() {
		delete(ledger.open, m)
		ledger.closed[m.transport].add(m.final)
	})
}

// abandoned closes a connection that became unreachable without Close, as package
// net does a socket.
func (m *meter) abandoned() {
	go func() {
		if m.stream != nil {
			_ = m.stream.Close()
		}
		m.retire()
	}()
}
