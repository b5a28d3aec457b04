package conn

import (
	"net"
	"runtime"
	"slices"

	"github.com/sluice-rdma/sluice/internal/hostaddr"
)

// Info describes a connection's paths at one moment.
type Info struct {
	// Path is the fast path that the connection has now, or TCP. It differs from
	// [Conn.Transport] while a connection that has lost its fast path goes on over TCP.
	Path Transport
	// Device names the RDMA device while Path is RDMA.
	Device string
	// Tied says that a fast path has joined the TCP connection, now or earlier.
	Tied bool
	// Switches counts the changes of Path since then, and LastSwitch is the latest.
	Switches   uint64
	LastSwitch Switch
}

// A Switch is one change of path.
type Switch struct {
	Cause SwitchCause
	// Detail says more about a failure. Its wording may change.
	Detail string
}

// A SwitchCause is the kind of a [Switch]. Later versions may add more.
type SwitchCause string

const (
	// PathFailed means that this end's device reported the failure of the path.
	PathFailed SwitchCause = "path-failed"
	// PathSilent means that the peer's device acknowledged nothing for three seconds.
	PathSilent SwitchCause = "path-silent"
	// PeerLeft means that the peer gave up the path first.
	PeerLeft SwitchCause = "peer-left"
	// PathGivenUp means that this process gave it up, after [Suspend] or for want of descriptors.
	PathGivenUp SwitchCause = "path-given-up"
	// PathRestored means that the connection has a fast path again.
	PathRestored SwitchCause = "path-restored"
)

// Transport returns the fast path that the connection has joined, or TCP.
//
// A connection starts on TCP, and joins once its traffic pays for that. The first call of
// Transport, Fallbacks, Info, PeerUID or TCPConn has it join now, and waits up to five seconds for
// that. The accepting end can do so only for a dialer on the same host, and otherwise answers at once.
func (c *Conn) Transport() Transport {
	t, _, _ := c.ask()
	return t
}

// Fallbacks says why each better transport that could have reached the peer was
// not used. For a connection on TCP, there is at least one. It joins as [Conn.Transport] does.
func (c *Conn) Fallbacks() []Fallback {
	_, status, _ := c.ask()
	return status.Fallbacks
}

// Info returns the connection's paths. It joins as [Conn.Transport] does, and works after Close too.
func (c *Conn) Info() Info {
	_, status, _ := c.ask()
	return status.Info
}

// PeerUID returns the user that the peer runs as, if the connection is on shared memory, where
// the kernel says so. It joins as [Conn.Transport] does.
func (c *Conn) PeerUID() (uid int, ok bool) {
	_, _, uid = c.ask()
	return uid, uid >= 0
}

func (c *Conn) ask() (_ Transport, _ Status, uid int) {
	defer runtime.KeepAlive(c)
	c.c.settle()
	c.c.mu.Lock()
	t, uid := c.c.transport, c.c.peerUID
	c.c.mu.Unlock()
	return t, c.c.status(), uid
}

// TCPConn returns the socket, for code that needs a [syscall.Conn], and keeps the connection on
// plain TCP from then on. It first joins as [Conn.Transport] does, and returns nil if the socket
// then carries more than the program's bytes: beside a fast path, or between two ends on the network
// "sluice". What is read and written there is not counted, and closing either closes both.
func (c *Conn) TCPConn() *net.TCPConn {
	if c.Transport() != TCP || !c.c.stream.Pin() {
		return nil
	}
	return c.c.stream.Socket().TCP
}

// A Status describes an open connection at one moment.
type Status struct {
	Network               string
	LocalAddr, RemoteAddr net.Addr
	Info                  Info
	Stats                 Stats
	Fallbacks             []Fallback
}

// Connections lists the process's open connections, in no order. Unlike the methods of a [Conn],
// it makes none join a fast path.
func Connections() (all []Status) {
	for _, c := range openConnections() {
		all = append(all, c.status())
	}
	return all
}

func (c *connection) status() Status {
	c.mu.Lock()
	s, t := Status{c.network, c.local, c.remote, c.info, c.stats(), slices.Clone(c.fallbacks)}, c.transport
	c.mu.Unlock()
	if t == TCP && len(s.Fallbacks) == 0 {
		s.Fallbacks = []Fallback{c.whyTCP()}
	}
	return s
}

// whyTCP explains a connection that has had no try at a fast path.
func (c *connection) whyTCP() Fallback {
	best := RDMA
	if hostaddr.IsLocal(addrPortOf(c.remote).Addr()) && (c.allowed.has(SHM) || !c.allowed.has(RDMA)) {
		best = SHM
	}
	switch {
	case !c.allowed.has(best):
		return fallbackFor(best, c.disabled(best))
	case c.listener == nil:
		return Fallback{best, Quiet, "the connection has not been busy, or its first try is under way"}
	}
	if err := c.listener.lacks(best); err != nil {
		return fallbackFor(best, err)
	}
	return Fallback{best, PeerChoice, "the client is plain TCP, or has not joined yet; if it uses conn.Dial, its own Fallbacks say more"}
}
