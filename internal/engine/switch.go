package engine

import (
	"errors"
	"net"
	"net/netip"

	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/tie"
)

// A Tie is a TCP connection that has been shown to have the fast path's peer.
type Tie struct {
	// Conn belongs to the connection from now on.
	Conn *net.TCPConn
	// Switched, if set, lets the stream go on over Conn when the fast path fails. Both ends
	// set it or neither. It is told of each switch, on a goroutine of its own.
	Switched func(Switch)
	// Left, if set, is called in the same way as soon as this end gives up a fast path. The
	// switch is complete only when the peer follows on TCP, which an outage can put off for long.
	Left func()
	// Ended, if set, is called in the same way when the connection has no more use for a fast path.
	Ended func()
}

// A Switch is one change of path.
type Switch struct {
	Cause Cause
	// Err has the details, unless Cause is Restored.
	Err error
}

// A Cause is why a connection changed its path.
type Cause uint8

// The causes. All but Restored lead to TCP.
const (
	PathFailed Cause = iota + 1
	PathSilent
	PeerLeft
	Restored
)

var (
	errPeerLeft   = errors.New("the peer gave up the fast path; its own log says why")
	errPathSilent = errors.New("the peer answers on TCP and not on the fast path; check that the network passes RDMA traffic")
)

// Paths describes a connection's paths at one moment.
type Paths struct {
	Tied, OnTCP bool
	// Settled says that it has a fast path or is ending, and Moving that it is about to have one.
	Settled, Moving bool
	// Device is that of the fast path in use, or else of the last.
	Device string
	// Switches counts those that the peer has followed, and Last is the latest.
	Switches uint64
	Last     Switch
	// Offered are the addresses where the listener last said that it takes a new fast path.
	Offered []netip.AddrPort
}

// Paths returns the connection's.
func (c *Conn) Paths() Paths {
	c.mu.Lock()
	defer c.mu.Unlock()
	p := c.paths
	p.Device = c.path.memory.Device.Name()
	p.Moving = c.moving()
	p.Settled = !c.canSwitch() || c.tcp.paths.State() == tie.Fast || c.stream.Closed() || c.stream.PeerClosed()
	return p
}

func (c *Conn) canSwitch() bool { return c.tcp != nil && c.cfg.Tie.Switched != nil }

func (c *Conn) moving() bool { return c.canSwitch() && c.tcp.paths.State() == tie.Moving }

// endMove takes the listener's answer if it has come, and else gives the new path up. An answer
// must not be passed over: the listener may have left its last bytes on that path, and exited.
func (c *Conn) endMove() {
	for c.moving() {
		more := c.readTCP()
		if !more && c.moving() {
			c.takeStep(c.tcp.paths.Lost())
		}
	}
}

// leaveFastPath goes on over TCP. The switch counts once the peer follows, since a path
// also ends when the peer's process does.
func (c *Conn) leaveFastPath(why Switch) {
	c.tcp.leaving = why
	c.takeStep(c.tcp.paths.Lost())
}

// takeStep does what the switch's rules call for.
func (c *Conn) takeStep(step tie.Step) {
	t := c.tcp
	if step.Send != 0 {
		t.queue(tie.Frame{Kind: step.Send, Epoch: t.paths.Epoch()})
	}
	if step.Stop {
		c.queueUndelivered()
		c.stopPath()
		c.paths.OnTCP = true
		if !c.stream.Writable() {
			t.socket.Widen()
		}
		if left := c.cfg.Tie.Left; left != nil {
			go left()
		}
	}
	if step.Drop {
		t.dropOffer()
	}
	if step.Start {
		offered := t.offered
		t.offered, c.paths.OnTCP = nil, false
		c.flushTCP()
		c.switched(Switch{Cause: Restored})
		c.startPath(offered, t.paths.Epoch())
		c.wakeAll() // to wait in the new path's way
		return
	}
	c.flushTCP()
	c.transmit()
}

// queueUndelivered says again on TCP all that the link may not have delivered.
func (c *Conn) queueUndelivered() {
	offset := c.stream.SentOffset()
	for payload := range c.link.Undelivered() {
		offset -= uint64(len(payload))
	}
	f := tie.Frame{Kind: tie.Data, Window: c.stream.Granted(), Offset: offset}
	c.tcp.queue(f) // for the window, if there are no bytes
	for payload := range c.link.Undelivered() {
		f.Offset = c.tcp.queueBytes(f, payload)
	}
	// The peer may have had the buffered bytes in a will. Only on TCP can it tell them for repeats.
	if b := c.stream.Buffered(); len(b) > 0 {
		c.tcp.queueBytes(f, b)
		c.stream.SentBuffered(len(b))
	}
	c.tcp.will.flags = 0 // the peer forgets wills when a path ends
	c.stream.Restate()
}

func (c *Conn) switched(s Switch) {
	c.paths.Switches++
	c.paths.Last = s
	go c.cfg.Tie.Switched(s)
}

func (c *Conn) leftArrived(epoch uint32) {
	t := c.tcp
	if t.paths.State() == tie.Fast && epoch == t.paths.Epoch() {
		t.leaving = Switch{PeerLeft, errPeerLeft}
		c.drainLink()
		c.executeWills()
	}
	if c.failed() {
		return
	}
	if t.leaving.Cause != 0 && epoch == c.path.epoch {
		c.switched(t.leaving)
		t.leaving = Switch{}
	}
	c.takeStep(t.paths.Left(epoch))
}

// Offer hands over a new fast path, which the dialer has probed or the listener has had the
// probe of. It reports whether the connection has a use for it, and takes it either way.
func (c *Conn) Offer(offered *setup.Path, epoch uint32) (ok bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	var step tie.Step
	// A dialer's move needs the peer's process, for which a CloseWrite must not wait.
	if c.canSwitch() && !c.stream.Closed() && (!offered.Dialer || c.closing.waiting == 0) {
		step, ok = c.tcp.paths.Offer(epoch)
	}
	if !ok {
		go offered.Abort()
		return false
	}
	// The probe came from the peer's library. After an outage, TCP may wait as long again
	// before it retransmits.
	c.stream.RestartLiveness()
	c.tcp.dropOffer()
	c.tcp.offered, step.Drop = offered, false
	if !offered.Dialer {
		offered.Probe() // only now, because the dialer answers it with Moved
	}
	c.takeStep(step)
	c.ensureWatched()
	return true
}

// Advertise tells the dialer where the listener takes a new fast path.
func (c *Conn) Advertise(addrs []netip.AddrPort) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.tcp != nil {
		c.tcp.queue(tie.Frame{Kind: tie.Addresses, Payload: tie.AppendAddrs(nil, addrs)})
		c.flushTCP()
	}
}

// checkSilence follows a liveness step, and reports whether it has left a fast path that
// loses frames without an error. A peer that answers on TCP is not frozen.
func (c *Conn) checkSilence() bool {
	t := c.tcp
	switch {
	case t.paths.State() != tie.Fast || c.stream.Unanswered() == 0:
		t.ponged = false
	case t.ponged:
		c.stream.RestartLiveness()
		c.executeWills()
		if !c.failed() {
			c.leaveFastPath(Switch{PathSilent, errPathSilent})
		}
		return true
	default:
		t.queue(tie.Frame{Kind: tie.Ping})
		c.flushTCP()
	}
	return false
}
