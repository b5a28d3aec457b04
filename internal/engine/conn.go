// Package engine runs one connection. It owns the connection's lock, its waiters and
// its timers, and drives a link and a stream, which are both passive. Packages conn
// and rcqp are its public faces. A tied connection also has a TCP path, in tcp.go, and
// changes between the two in switch.go.
//
// To follow a byte, start at Write in write.go and Read in read.go. Both end in the
// loop of loop.go, and when they cannot go on, in wait.go.
package engine

import (
	"net"
	"net/netip"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/link"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/stream"
)

// A Conn is one end of a connection. It is safe for concurrent use. Exported methods
// take the lock, and the others need it held unless they say otherwise.
type Conn struct {
	// mu guards the fields down to the next blank line, which are in the order of how
	// often they are used. Nothing that can block in a driver runs under it.
	mu mutex
	// link is that of path. While the stream is on TCP, they are the last that it had.
	link      *link.Link
	watch     watch
	messages  *messages // nil for a byte stream
	transfers map[*link.Transfer]*transfer
	path      *path
	stream    stream.Stream
	in        reader
	out       writer
	timers    timers
	counters  waitCounters
	closing   closing
	tcp       *tcpPath // nil unless the connection is tied
	paths     Paths
	// pastCounters sums up the links before this one.
	pastCounters link.Counters
	cfg          Config

	id            uint32
	local, remote netip.AddrPort
}

var lastID atomic.Uint32

// New starts a connection on a path whose handshake has ended.
func New(path *setup.Path, cfg Config) *Conn {
	ep := path.Link.Endpoint()
	c := &Conn{id: lastID.Inc(), cfg: cfg, stream: stream.New(cfg.Stream, path.Peer.Window), local: ep.LocalAddr(), remote: ep.RemoteAddr()}
	if own := path.Own.Messages; own != nil {
		c.messages = newMessages(own, path.Peer.Messages)
	}
	c.closing.linger = cfg.CloseTimeout
	c.watch.load.Mode, c.watch.onEvent = cfg.Poll, c.inBackground((*Conn).eventFired)

	c.mu.Lock()
	defer c.mu.Unlock()
	if cfg.Tie.Conn != nil {
		c.tie(path.Dialer)
	}
	c.startTimers()
	c.startPath(path, 0)
	c.ensureWatched()
	return c
}

// update runs f under the lock, unless the connection is closed, and sends what that calls for.
func (c *Conn) update(f func()) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.stream.Closed() {
		return net.ErrClosed
	}
	f()
	c.transmit()
	c.ensureWatched()
	return nil
}

// CheckOpen fails after Close.
func (c *Conn) CheckOpen() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.stream.Closed() {
		return net.ErrClosed
	}
	return nil
}

// Addrs returns the addresses of the first fast path.
func (c *Conn) Addrs() (local, remote *net.TCPAddr) {
	return net.TCPAddrFromAddrPort(c.local), net.TCPAddrFromAddrPort(c.remote)
}

type (
	linkCounters   = link.Counters
	streamCounters = stream.Counters
)

// Counters count what a connection has done.
type Counters struct {
	linkCounters
	streamCounters
	waitCounters
	// RegisteredBytes is the pool's memory that the connection holds now.
	RegisteredBytes int64
}

type waitCounters struct {
	// These count waits: those that a spin ended, those that parked, and among these the
	// ones that the event woke directly and the ones that the shared poller served.
	Spins, Parks, DirectWakes, SharedWakes uint64
	Yields                                 uint64
	// WindowStalls counts the writes that waited for the peer's application.
	WindowStalls uint64
}

// Counters returns the counts so far.
func (c *Conn) Counters() Counters {
	c.mu.Lock()
	defer c.mu.Unlock()
	return Counters{c.pastCounters.Add(c.link.Counters), c.stream.Counters(), c.counters, c.link.RegisteredBytes()}
}

// A Handle lets a public type carry a Conn for other packages of this module without
// a public method: the type embeds it under an unexported alias.
type Handle struct{ c *Conn }

func (h *Handle) handle() *Handle { return h }

type carrier interface{ handle() *Handle }

// Attach makes a value that embeds a Handle carry c.
func Attach(to carrier, c *Conn) { to.handle().c = c }

// Of returns the Conn of a value that embeds a Handle. It may be nil.
func Of(from carrier) *Conn { return from.handle().c }
