// Package stream is one connection: a TCP connection that owns its life, and at most one fast
// path that carries its bytes.
//
// Every byte has an offset, and either may carry it. A connection starts as plain TCP. Once its
// ends have been introduced, each direction of TCP can change from raw bytes to records, which say
// where the next bytes are. The writer alone chooses that, and the reader follows.
//
// A closed socket answers a further byte with a reset, and then drops what it has not sent. So a
// record goes out only with the program's own bytes, or where the peer has asked for it.
//
// To follow a byte, start at Write in write.go and Read in read.go.
package stream

import (
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sluice-rdma/sluice/internal/path"
	"github.com/sluice-rdma/sluice/internal/poller"
	"github.com/sluice-rdma/sluice/internal/rc"
	"github.com/sluice-rdma/sluice/internal/release"
	"github.com/sluice-rdma/sluice/internal/socket"
	"github.com/sluice-rdma/sluice/internal/wire"
)

// Config holds the settings that connections share.
type Config struct {
	Poll poller.Mode
	// CloseTimeout bounds the wait for the kernel to take what a fast path did not deliver.
	CloseTimeout time.Duration
}

// An Observer is told what a connection needs decided. It may be called with either direction's
// lock held, so it must not block.
type Observer interface {
	// Busy says that there is enough traffic to pay for a fast path.
	Busy()
	// Greeted says that the client is a dialer of the network "sluice". An error refuses it.
	Greeted(wire.Greeting) error
	// Asked says that the dialer waits for an offer, and Offered that the listener has made one.
	Asked()
	Offered(wire.Offer)
	// PathEnded is called once for each path.
	PathEnded(cause error)
	// Lost says that a connection which has had a path has ended, and not in order.
	Lost(error)
}

// A Conn is one end of a connection. It is safe for concurrent use. Its errors have no
// *net.OpError around them.
type Conn struct {
	in reader
	// sock lies between the sides, to keep them out of each other's cache lines.
	sock socket.Socket
	out  writer

	cfg      *Config
	observer Observer
	// bell is that of the latest path, and unsure says that the client may yet greet.
	bell     atomic.Pointer[poller.Bell]
	unsure   atomic.Bool
	forgives bool

	// mu guards the fields below, and those of a side that say so. It is taken after a side's lock.
	mu     sync.Mutex
	closed bool
	// managed says that TCP may come to carry records, and pinned that it never will.
	managed, pinned bool
	introduced      bool
	// path is set while a side holds it, and holders counts those. ended says that the observer has been
	// told of its end.
	holders int8
	ended   bool
	watched watchReason
	secret  wire.Secret
	chores  chores
	path    path.Path
	past    path.Counters
	linger  time.Duration

	watch socket.Watch
	onEnd func()
}

// A side is what reading and writing have in common.
type side struct {
	// mu is held by the call that uses the side, also while it waits, and guards all but the
	// atomics and the fields that say otherwise.
	mu release.Mutex
	// news is all that a call has to check before it may use the fast path.
	news atomic.Uint32
	// moved says that the next bytes go by the path.
	moved bool
	// offset is that of the next byte to take from, or give to, a path or TCP.
	offset uint64
	// count is the number of bytes that the program has read or written.
	count atomic.Uint64

	path   path.Path
	traits path.Traits
	// waiter comes with the first path.
	waiter  *poller.Waiter
	traffic traffic

	// The Conn's mu guards these. behind says that the side has yet to take up the Conn's path, and
	// kicked that the socket's deadline is not the program's.
	behind, kicked bool
	deadline       time.Time
	timer          *time.Timer
}

func (s *side) add(n int) { release.Store64(&s.count, s.count.Load()+uint64(n)) }

// The bits of a side's news. The first three stay set.
const (
	newsClosed = 1 << iota
	newsExpired
	// newsShut says that CloseRead or CloseWrite has been called.
	newsShut
	// newsPath says that a path has come, or has ended.
	newsPath
	// newsInput says that TCP has input, or has ended.
	newsInput
	newsChores
	newsBeat
	newsTrim
	// newsImpatient says that the writer has waited long enough for the path.
	newsImpatient
)

// Init makes c a plain connection, which owns tcp.
func (c *Conn) Init(tcp *net.TCPConn, cfg *Config, observer Observer) {
	c.sock.Init(tcp)
	c.cfg, c.observer, c.linger = cfg, observer, cfg.CloseTimeout
}

// Socket returns the socket, for its options and addresses.
func (c *Conn) Socket() *socket.Socket { return &c.sock }

// tell gives a side news, and wakes it if it waits for the path.
func (c *Conn) tell(s *side, news uint32) {
	s.news.Or(news)
	if bell := c.bell.Load(); bell != nil {
		bell.Ring()
	}
}

// pause sleeps between two looks at something that raises no event, longer each time.
func pause(last time.Duration) time.Duration {
	d := min(max(2*last, 50*time.Microsecond), 20*time.Millisecond)
	time.Sleep(d)
	return d
}

// tend sees to it that news are acted on, by the call that has the side or else by f. It returns
// when they have been.
func (s *side) tend(news uint32, f func()) {
	for d := time.Duration(0); s.news.Load()&news != 0 && s.news.Load()&newsClosed == 0; d = pause(d) {
		if s.mu.TryLock() {
			f()
			s.mu.Unlock()
			return
		}
	}
}

// Counters count what a connection has done.
type Counters struct {
	path.Counters
	BytesRead, BytesWritten uint64
	// Stalls counts the waits for room on a fast path, and Overflows those that ended on TCP.
	Stalls, Overflows uint64
}

// Counters returns the counts so far.
func (c *Conn) Counters() Counters {
	c.mu.Lock()
	defer c.mu.Unlock()
	return Counters{c.pathCounters(), c.in.count.Load(), c.out.count.Load(), c.out.stalls.Load(), c.out.overflows.Load()}
}

func (c *Conn) pathCounters() (sum path.Counters) {
	if c.path != nil {
		sum = c.path.Counters()
	}
	sum.FramesSent += c.past.FramesSent
	sum.FramesReceived += c.past.FramesReceived
	return sum
}

// A connection is busy when one direction makes busyCalls calls in busyTime, which is about when a
// ring has saved what it cost to set up. Each busyBytes count as a call too.
const (
	busyCalls = 32
	busyTime  = time.Second
	busyBytes = 16 << 10
)

type traffic struct {
	calls int
	since time.Duration
}

// noteTCP counts n bytes that have gone by TCP.
func (c *Conn) noteTCP(s *side, n int) {
	t := &s.traffic
	if t.calls == 0 {
		t.since = poller.Now()
	}
	t.calls += 1 + n/busyBytes
	if t.calls >= busyCalls {
		t.calls = 0
		if poller.Now()-t.since < busyTime {
			if p, ok := s.path.(*rc.Path); ok {
				p.Check()
			}
			c.observer.Busy()
		}
	}
}

// A Handle lets a public type carry a Conn for other packages of this module without
// a public method: the type embeds it under an unexported alias.
type Handle struct{ c *Conn }

func (h *Handle) handle() *Handle { return h }

type carrier interface{ handle() *Handle }

// Attach makes a value that embeds a Handle carry c.
func Attach(to carrier, c *Conn) { to.handle().c = c }

// Of returns the Conn of a value that embeds a Handle.
func Of(from carrier) *Conn { return from.handle().c }
