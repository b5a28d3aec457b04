package conn

import (
	"errors"
	"log/slog"
	"net"
	"os"

	"github.com/sluice-rdma/sluice/internal/engine"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// Info describes a connection's paths at one moment.
type Info struct {
	// Path is what carries the bytes now. It differs from [Conn.Transport] while a
	// connection that began on RDMA goes on over TCP.
	Path Transport
	// Device names the RDMA device while Path is RDMA.
	Device string
	// Tied says that the connection has a TCP connection beside its fast path. That proves
	// who the peer is, and takes over when an RDMA path fails.
	Tied bool
	// Switches counts the changes of Path, and LastSwitch is the latest.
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
	// PathFailed means that this end's device reported the failure of the RDMA path.
	PathFailed SwitchCause = "path-failed"
	// PathSilent means that the peer answered a ping on TCP, and not on the RDMA path.
	PathSilent SwitchCause = "path-silent"
	// PeerLeft means that the peer gave up the RDMA path first.
	PeerLeft SwitchCause = "peer-left"
	// PathRestored means that the connection is back on RDMA.
	PathRestored SwitchCause = "path-restored"
)

func switchOf(s engine.Switch) (sw Switch) {
	sw.Cause = [...]SwitchCause{engine.PathFailed: PathFailed, engine.PathSilent: PathSilent, engine.PeerLeft: PeerLeft, engine.Restored: PathRestored}[s.Cause]
	if s.Err != nil {
		sw.Detail = s.Err.Error()
	}
	return sw
}

// Info returns the connection's paths. It works after Close too.
func (c *Conn) Info() Info {
	if c.tcp != nil {
		return Info{Path: TCP}
	}
	p := engine.Of(c).Paths()
	info := Info{Path: c.transport, Tied: p.Tied, Switches: p.Switches, LastSwitch: switchOf(p.Last)}
	if p.OnTCP {
		info.Path = TCP
	} else if c.transport == RDMA {
		info.Device = p.Device
	}
	return info
}

// PeerUID returns the user that the peer runs as, if the connection is on shared memory, where
// the kernel says so.
func (c *Conn) PeerUID() (uid int, ok bool) { return c.peerUID, c.transport == SHM && c.peerUID >= 0 }

// peerUID returns -1 where the kernel cannot tell the user from others.
func peerUID(ep verbs.Endpoint) int {
	stranger := ep.Stranger()
	if other, ok := errors.AsType[verbs.OtherUser](stranger); ok {
		return other.Peer
	}
	if stranger != nil {
		return -1
	}
	return os.Geteuid()
}

// TCPConn returns the socket of a connection whose Transport is TCP, for code that needs a
// [syscall.Conn], and otherwise nil. What is read and written there is not counted, and
// closing either closes both.
func (c *Conn) TCPConn() *net.TCPConn { return c.tcp }

func reportSwitch(log *slog.Logger, local, remote net.Addr, s Switch) {
	record(func() { ledger.switches[s.Cause]++ })
	if s.Cause == PathRestored {
		log.Info("sluice: connection is back on RDMA", "local", local, "remote", remote, "cause", string(s.Cause))
		return
	}
	log.Warn("sluice: connection goes on over TCP", "local", local, "remote", remote, "cause", string(s.Cause), "detail", s.Detail)
}
