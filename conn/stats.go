package conn

import (
	"maps"
	"slices"
	"sync"

	"github.com/sluice-rdma/sluice/internal/link"
)

// Stats counts the work of a connection, or of several.
type Stats struct {
	BytesRead, BytesWritten uint64
	// CreditStalls counts the times that a Write waited for room on the fast path. WindowStalls
	// counts those of them after which it went on over TCP, because the peer did not read.
	CreditStalls, WindowStalls uint64
	// MessagesSent and MessagesReceived count SENDs on RDMA, with those that carry no bytes.
	MessagesSent, MessagesReceived uint64
	// RegisteredBytes is the pinned memory that is held now.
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
func (c *Conn) Stats() Stats { return c.c.stats() }

func (c *connection) stats() Stats {
	n := c.stream.Counters()
	return Stats{n.BytesRead, n.BytesWritten, n.Stalls, n.Overflows, n.FramesSent, n.FramesReceived, n.RegisteredBytes}
}

// since returns what has been counted after t.
func (s Stats) since(t *Stats) Stats {
	if t == nil {
		return s
	}
	return Stats{
		s.BytesRead - t.BytesRead, s.BytesWritten - t.BytesWritten, s.CreditStalls - t.CreditStalls, s.WindowStalls - t.WindowStalls,
		s.MessagesSent - t.MessagesSent, s.MessagesReceived - t.MessagesReceived, s.RegisteredBytes,
	}
}

// TransportTotals sums up the connections of one transport. Each counts under TCP until it joins a
// fast path, and from then on under that.
type TransportTotals struct {
	// Opened counts those that have come under it, and Open those that are under it now.
	Opened, Open uint64
	// Lost counts those that ended other than by a Close on either end. It stays
	// zero for TCP.
	Lost uint64
	// OnTCP counts the open ones that have lost their fast path, and go on over TCP.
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
	// Refused counts the handshakes that listeners turned away.
	Refused uint64
	// CompletionErrors counts failed work requests by status, such as "retry
	// exceeded". Only the first of each path counts.
	CompletionErrors map[string]uint64
}

// ReadTotals returns the process's counters. It visits every open connection.
func ReadTotals() Totals {
	totals := Totals{Transports: map[Transport]TransportTotals{}, CompletionErrors: link.CompletionErrors()}
	ledger.banking.Lock()
	defer ledger.banking.Unlock()
	ledger.mu.Lock()
	sums, open := ledger.closed, slices.Collect(maps.Keys(ledger.open))
	totals.Fallbacks, totals.Switches, totals.Refused = maps.Clone(ledger.fallbacks), maps.Clone(ledger.switches), ledger.refused
	ledger.mu.Unlock()
	for _, c := range open {
		sum := &sums[c.transport]
		sum.Open++
		sum.add(c.stats().since(c.banked))
		if c.transport != TCP && c.onTCP.Load() {
			sum.OnTCP++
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
	// banking is held for reading to move counts from a connection's account to closed, and for
	// writing to add up both. So no total ever falls.
	banking sync.RWMutex
	// mu guards the fields below. Every dial, accept and close takes it, so no other lock is
	// taken under it.
	mu        sync.Mutex
	open      map[*connection]struct{}
	closed    [RDMA + 1]TransportTotals
	fallbacks map[Reason]uint64
	switches  map[SwitchCause]uint64
	refused   uint64
}{open: map[*connection]struct{}{}, fallbacks: map[Reason]uint64{}, switches: map[SwitchCause]uint64{}}

func record(f func()) {
	ledger.mu.Lock()
	defer ledger.mu.Unlock()
	f()
}

func openConnections() (open []*connection) {
	record(func() { open = slices.Collect(maps.Keys(ledger.open)) })
	return open
}

// An account says under which transport a connection counts, and what of it the ledger has.
// Changing it takes the connection's lock, and banking.
type account struct {
	transport Transport
	retired   bool
	// banked is nil until there is some, as it stays for most.
	banked *Stats
}

func (c *connection) enrol() {
	record(func() {
		ledger.open[c] = struct{}{}
		ledger.closed[TCP].Opened++
	})
}

// bank has the connection count under next from now on, or with zero nowhere. It needs mu.
func (c *connection) bank(next Transport) {
	a := &c.account
	if next == a.transport || a.retired {
		return
	}
	ledger.banking.RLock()
	defer ledger.banking.RUnlock()
	now := c.stats()
	now.RegisteredBytes = 0
	record(func() {
		ledger.closed[a.transport].add(now.since(a.banked))
		a.retired = next == 0
		if a.retired {
			delete(ledger.open, c)
		} else {
			a.transport, a.banked = next, new(now)
			ledger.closed[next].Opened++
		}
	})
}

func (c *connection) retire() {
	c.mu.Lock()
	defer c.mu.Unlock()
	descriptors.Sub(c.holding)
	c.holding = 0
	c.bank(0)
}
