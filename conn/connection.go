package conn

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/hostaddr"
	"github.com/sluice-rdma/sluice/internal/path"
	"github.com/sluice-rdma/sluice/internal/rc"
	"github.com/sluice-rdma/sluice/internal/stream"
	"github.com/sluice-rdma/sluice/internal/wire"
)

// A connection is a stream, with what decides about its paths. Only a dialer makes one: see
// join.go. A listener answers: see admit.go.
type connection struct {
	stream stream.Conn
	*settings
	local, remote net.Addr
	// listener is nil at the dialer.
	listener *listener
	// onTCP says that it has lost its path, for those who may not take mu.
	closed, onTCP atomic.Bool

	// mu guards the fields below. It is taken after a listener's lock and the stream's sides, and
	// before the stream's own and the ledger's.
	mu sync.Mutex
	// account has the transport of the last path, or TCP, and info the one in use.
	account
	info      Info
	fallbacks []Fallback
	peerUID   int
	// leaving is the end of a path that has not been reported, as it may be the peer's close.
	leaving error
	// holding counts the descriptors of its path.
	holding int64
	// epoch is that of the last request for an RDMA path, so that none is taken twice.
	epoch uint32
	// asked says that the program has had an answer about the transport.
	asked bool
	// offer is the last that the listener has made.
	offer *wire.Offer
	joiner
	admitter
}

// ends are the addresses of a TCP connection, with no zones.
type ends struct{ dialer, listener netip.AddrPort }

func (c *connection) ends() ends {
	local, remote := endOf(c.local), endOf(c.remote)
	if c.listener != nil {
		return ends{remote, local}
	}
	return ends{local, remote}
}

func addrPortOf(addr net.Addr) netip.AddrPort {
	tcp, _ := addr.(*net.TCPAddr) // which is nil for a socket that has lost its address
	ap := tcp.AddrPort()
	return netip.AddrPortFrom(hostaddr.Canonical(ap.Addr()), ap.Port())
}

// endOf is addrPortOf with no zone, which spares it a question to the kernel.
func endOf(addr net.Addr) netip.AddrPort {
	tcp, _ := addr.(*net.TCPAddr)
	return unzoned(tcp.AddrPort())
}

func unzoned(addr netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(addr.Addr().Unmap().WithZone(""), addr.Port())
}

func newConnection(tcp *net.TCPConn, s *settings, l *listener) *connection {
	c := &connection{settings: s, listener: l, local: tcp.LocalAddr(), remote: tcp.RemoteAddr(), account: account{transport: TCP}, info: Info{Path: TCP}, peerUID: -1}
	s.configure(tcp)
	c.stream.Init(tcp, &s.stream, (*observer)(c))
	c.enrol()
	return c
}

func (c *connection) close() error {
	if c.closed.Swap(true) {
		return net.ErrClosed
	}
	err := c.stream.Close()
	if c.listener != nil {
		c.listener.forget(c)
	} else {
		c.stopJoining()
	}
	c.retire()
	return err
}

func (c *connection) reset() {
	_ = c.stream.SetLinger(0) // which fails only after Close
	_ = c.close()
}

// install gives the stream a path, which it takes even if it fails. uid is the peer's, or -1.
func (c *connection) install(t Transport, p path.Path, uid int, direct bool) error {
	// A dial returns as soon as this end's path has started. Neither the dialer's next connection nor
	// the end of this one may reach the listener before it has queued this one.
	if l := c.listener; l != nil {
		l.mu.Lock()
		defer l.mu.Unlock()
	}
	c.mu.Lock()
	c.reportLeaving()
	// Only a connection of the network "sluice" can have a proxy between its ends.
	_, greeted, _ := c.stream.Secret()
	if err := c.stream.Install(p, greeted && !direct); err != nil {
		c.mu.Unlock()
		return err
	}
	descriptors.Add(descriptorsOf(t) - c.holding)
	if c.info.Tied {
		c.switched(Switch{Cause: PathRestored})
	}
	c.bank(t)
	c.info.Path, c.info.Device, c.info.Tied, c.peerUID = t, "", true, uid
	if p, ok := p.(*rc.Path); ok {
		c.info.Device = p.Memory().Device.Name()
	}
	c.holding = descriptorsOf(t)
	c.mu.Unlock()
	if Suspended(t) { // Suspend may have looked already
		p.Fail(errSuspended)
	}
	if c.listener != nil {
		c.listener.joined(c, t)
	}
	return nil
}

// switched needs mu.
func (c *connection) switched(s Switch) {
	c.info.Switches++
	c.info.LastSwitch = s
	c.onTCP.Store(s.Cause != PathRestored)
	record(func() { ledger.switches[s.Cause]++ })
	if s.Cause == PathRestored {
		go c.log.Info("sluice: connection is back on its fast path", "local", c.local, "remote", c.remote, "cause", string(s.Cause))
		return
	}
	c.info.Path, c.info.Device = TCP, ""
	go c.log.Warn("sluice: connection goes on over TCP", "local", c.local, "remote", c.remote, "cause", string(s.Cause), "detail", s.Detail)
}

// reportLeaving needs mu.
func (c *connection) reportLeaving() {
	if c.leaving == nil {
		return
	}
	s := Switch{PathFailed, c.leaving.Error()}
	switch {
	case errors.Is(c.leaving, path.ErrPeerLeft):
		s.Cause = PeerLeft
	case errors.Is(c.leaving, path.ErrSilent):
		s.Cause = PathSilent
	case errors.Is(c.leaving, errSuspended), errors.Is(c.leaving, errDescriptors):
		s.Cause = PathGivenUp
	}
	c.leaving = nil
	c.switched(s)
	if c.listener == nil {
		c.scheduleRejoin()
	}
}

// watchLeaving reports a path that the peer has left once that is seen to be alive. Its close may
// be on the way, behind any input.
func (c *connection) watchLeaving(pause time.Duration) {
	time.AfterFunc(pause, func() {
		sock := c.stream.Socket()
		idle := sock.Idle()
		c.mu.Lock()
		defer c.mu.Unlock()
		switch {
		case c.leaving == nil || c.closed.Load() || sock.HungUp():
		case idle:
			c.reportLeaving()
		default:
			c.watchLeaving(min(2*pause, time.Second))
		}
	})
}

// An observer is the connection as its stream sees it.
type observer connection

func (o *observer) PathEnded(cause error) {
	c := (*connection)(o)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.stream.Path() != nil { // the next has come already
		return
	}
	descriptors.Sub(c.holding)
	c.leaving, c.holding = cause, 0
	if errors.Is(cause, path.ErrPeerLeft) {
		c.watchLeaving(c.leavingGrace())
	} else if !c.closed.Load() {
		c.reportLeaving()
	}
}

// These are how far the end of a process's socket may be behind that of its path.
const (
	rdmaGrace = 200 * time.Millisecond
	shmGrace  = 50 * time.Millisecond
)

func (c *connection) leavingGrace() time.Duration {
	if c.transport == RDMA {
		return rdmaGrace
	}
	return shmGrace
}

func (o *observer) Lost(err error) {
	c := (*connection)(o)
	if c.closed.Load() {
		return
	}
	c.mu.Lock()
	t := c.transport
	c.mu.Unlock()
	record(func() { ledger.closed[t].Lost++ })
	go c.log.Warn("sluice: connection lost", "local", c.local, "remote", c.remote, "transport", t.String(), "error", err)
}

func (o *observer) Busy() {
	if c := (*connection)(o); c.listener == nil {
		c.startJoin(byTraffic)
	} else {
		c.refreshOffer()
	}
}

// questionLimit bounds the wait for an answer about the transport.
const questionLimit = 5 * time.Second

// settle joins a path now, unless the program has asked before.
func (c *connection) settle() {
	c.mu.Lock()
	done := c.asked || c.transport != TCP || c.closed.Load()
	c.mu.Unlock()
	if done {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), questionLimit)
	defer cancel()
	if c.listener == nil {
		_ = c.awaitJoin(ctx, byQuestion) // whose failure is in the fallbacks
	} else {
		c.nudge(ctx)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.asked = true
}
