package engine

import (
	"bytes"
	"fmt"
	"io"
	"net"

	"github.com/sluice-rdma/sluice/internal/link"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/socket"
	"github.com/sluice-rdma/sluice/internal/stream"
	"github.com/sluice-rdma/sluice/internal/tie"
)

const (
	// maxQueued is far more than an honest peer can make wait for the kernel: one frame, and
	// what one link kept.
	maxQueued = 2 * link.MaxDepth * link.LargeSize
	// maxWills is more frames than the wills of CloseWrite and Close take together.
	maxWills = 8
)

// A tcpPath is the TCP connection of a tie. Its socket never blocks, so it is used under
// the lock. It has a goroutine only while input keeps coming, or the kernel has no room.
type tcpPath struct {
	socket *socket.Socket
	paths  tie.Switch
	// offered is a fast path that waits for a Moved. leaving is why this end left the last
	// one, until the peer has followed.
	offered *setup.Path
	leaving Switch

	// in holds the start of a frame, of partial bytes. It is nil when there is none.
	in      *stream.Scratch
	partial int
	frames  uint64
	ponged  bool

	// out holds frames that the kernel has not taken, from written on.
	out     []byte
	written int
	// will is where the last will ended.
	will struct {
		offset uint64
		flags  link.Flags
	}
	// needed says that the peer cannot do without something that was queued, and deaf that
	// the socket drops its input so as to deliver that.
	needed, deaf          bool
	reading, awaitingRoom bool
}

// tie leaves the connection untied if the socket cannot be watched. The peer sees it end.
func (c *Conn) tie(dialer bool) {
	s, err := socket.Watch(c.cfg.Tie.Conn, c.inBackground((*Conn).tcpInput))
	if err == nil {
		c.tcp, c.paths.Tied = &tcpPath{socket: s, paths: tie.Switch{Dialer: dialer}}, true
	}
}

func (c *Conn) untie() {
	if ended := c.cfg.Tie.Ended; ended != nil {
		c.cfg.Tie.Ended = nil
		go ended()
	}
	t := c.tcp
	if t == nil {
		return
	}
	c.tcp = nil
	t.dropOffer()
	go t.socket.Close(t.deaf) // which waits for AwaitRoom
}

func (t *tcpPath) dropOffer() {
	if t.offered != nil {
		go t.offered.Abort()
		t.offered = nil
	}
}

func (t *tcpPath) queue(f tie.Frame) {
	t.out = f.Append(t.out)
	t.needed = t.needed || f.Kind == tie.Data || f.Kind == tie.Will || f.Kind == tie.Moved
}

// queueBytes queues b in frames like f, and returns the offset after it.
func (t *tcpPath) queueBytes(f tie.Frame, b []byte) uint64 {
	for len(b) > 0 {
		n := min(len(b), tie.MaxPayload)
		f.Payload, b = b[:n], b[n:]
		t.queue(f)
		f.Offset += uint64(n)
	}
	return f.Offset
}

// flushTCP gives the kernel what it will take. It leaves a failure for readTCP to find,
// after the frames that came before it.
//
// It tries even while a goroutine awaits room. Linux reports room only once a third of the
// send buffer is free, and the end of a stream may have to fit into less.
func (c *Conn) flushTCP() {
	t := c.tcp
	for t.written < len(t.out) {
		n, err := t.socket.Write(t.out[t.written:])
		t.written += n
		if err != nil {
			t.written = len(t.out)
		} else if n == 0 {
			if !t.awaitingRoom {
				t.awaitingRoom = true
				go c.awaitTCPRoom(t)
			}
			return
		}
	}
	t.out, t.written = t.out[:0], 0
	if cap(t.out) > stream.FrameSize || t.paths.State() == tie.Fast {
		t.out = nil
	}
}

// awaitTCPRoom runs without the lock.
func (c *Conn) awaitTCPRoom(t *tcpPath) {
	t.socket.AwaitRoom()
	c.mu.Lock()
	c.runAndUnlock(func(c *Conn) {
		if c.tcp == t {
			t.awaitingRoom = false
			c.flushTCP()
			c.transmit()
			c.wakeClosers()
		}
	})
}

// transmitOnTCP is transmit for a connection whose link has stopped.
func (c *Conn) transmitOnTCP() {
	if c.failed() {
		return
	}
	c.sendBuffered()
	c.sendPending()
	if c.stream.OwesFrame() {
		c.sendFrame(0, nil, nil)
	}
	// The kernel needs no help with the rest of a close.
	if c.stream.Closed() && c.handedOver() {
		c.fail(net.ErrClosed)
	}
}

// sendOnTCP is link.Send for TCP.
func (c *Conn) sendOnTCP(s link.Signals, body []byte) (int, bool) {
	t := c.tcp
	if t.paths.State() != tie.Slow || len(t.out) > 0 {
		return 0, false
	}
	n := min(len(body), tie.MaxPayload)
	if n == len(body) {
		s.Flags |= s.IfWhole
	}
	t.queue(tie.Frame{Kind: tie.Data, Flags: s.Flags, Window: s.Window, Offset: c.stream.SentOffset(), Payload: body[:n]})
	c.flushTCP()
	return n, true
}

// queueWill queues the part of the stream's will that the last one did not have.
func (c *Conn) queueWill() {
	t, will := c.tcp, c.stream.Will()
	if will.Flags == t.will.flags {
		return
	}
	offset := max(will.Offset, t.will.offset)
	t.will.offset, t.will.flags = t.queueBytes(tie.Frame{Kind: tie.Will, Offset: offset}, will.Bytes[offset-will.Offset:]), will.Flags
	t.queue(tie.Frame{Kind: tie.Will, Offset: t.will.offset, Flags: will.Flags})
	c.flushTCP()
}

// flushedTCP reports whether the kernel has all that the peer needs, and will deliver it
// whatever becomes of this process.
func (c *Conn) flushedTCP() bool {
	t := c.tcp
	if t == nil || !t.needed {
		return true
	}
	if len(t.out) == 0 && c.stream.Closed() && !t.deaf {
		t.deaf = t.socket.Deafen() == nil // or else the close ends with the peer's CloseAck
	}
	return len(t.out) == 0 && (t.deaf || !c.stream.Closed())
}

// tcpInput may run on the goroutine that connections share, which it leaves if input keeps coming.
func (c *Conn) tcpInput() {
	t := c.tcp
	if t == nil || t.reading {
		return
	}
	for range 2 {
		if !c.readTCP() {
			return
		}
	}
	t.reading = true
	go func() {
		for more := true; more; {
			c.mu.Lock()
			more = c.readTCP()
			t.reading = more
			c.ensureWatched()
			c.mu.Unlock()
		}
	}()
}

// readTCP reads once, and reports whether there may be more.
func (c *Conn) readTCP() bool {
	t := c.tcp
	if t == nil || t.deaf {
		return false
	}
	if t.in == nil {
		t.in = stream.NewScratch()
	}
	n, err := t.socket.Read(t.in[t.partial:])
	rest := c.takeTCPFrames(t, t.in[:t.partial+n])
	t.partial = copy(t.in[:], rest)
	if t.partial == 0 {
		t.in.Release()
		t.in = nil
	}
	if err != nil && c.tcp == t {
		c.tcpEnded(err)
	}
	c.transmit()
	return n > 0
}

// takeTCPFrames returns what follows the last whole frame in b.
func (c *Conn) takeTCPFrames(t *tcpPath, b []byte) []byte {
	for c.tcp == t {
		f, size, err := tie.Parse(b)
		if size == 0 && err == nil {
			return b
		}
		if err == nil {
			b, err = b[size:], c.tcpFrameArrived(&f)
		}
		if err != nil {
			c.fail(err)
		}
	}
	return nil
}

func (c *Conn) tcpFrameArrived(f *tie.Frame) error {
	t := c.tcp
	t.frames++
	switch {
	case !c.canSwitch():
		return link.Violation("it sent a frame on TCP beside a path that never switches")
	case len(t.out) > maxQueued:
		return link.Violation("it asks for answers on TCP and does not read them")
	case f.Kind == tie.Data:
		return c.dataArrivedOnTCP(f)
	}
	if err := c.stream.EmptyArrived(floodClock()); err != nil {
		return err
	}
	switch f.Kind {
	case tie.Will:
		return c.willArrived(f)
	case tie.Left:
		c.leftArrived(f.Epoch)
	case tie.Moved:
		step, err := t.paths.Moved(f.Epoch)
		if err != nil {
			return err
		}
		c.takeStep(step)
	case tie.Addresses:
		c.paths.Offered = tie.ParseAddrs(f.Payload)
	case tie.Ping:
		t.queue(tie.Frame{Kind: tie.Pong})
		c.flushTCP()
	case tie.Pong:
		t.ponged = true
	}
	return nil
}

func (c *Conn) dataArrivedOnTCP(f *tie.Frame) error {
	if c.tcp.paths.State() == tie.Fast {
		return link.Violation("it sent bytes on TCP without leaving the fast path")
	}
	news, joins := tie.News(f.Offset, f.Payload, c.stream.ArrivedOffset())
	if !joins {
		return link.Violation("it left out bytes when it changed its path")
	}
	var err error
	if len(news) == 0 {
		err = c.stream.EmptyArrived(floodClock())
	}
	if err == nil {
		err = c.stream.Arrived(f.Flags, f.Window, len(news))
	}
	if err == nil {
		c.keepArrived(f.Flags, news)
	}
	return err
}

func (c *Conn) willArrived(f *tie.Frame) error {
	if len(c.closing.wills) == maxWills {
		return link.Violation("it left more than it can have buffered")
	}
	c.closing.wills = append(c.closing.wills, stream.Will{Offset: f.Offset, Bytes: bytes.Clone(f.Payload), Flags: f.Flags})
	if c.link.Stopped() {
		c.executeWills()
	}
	return nil
}

// tcpEnded ends a connection that is on TCP. One on a fast path goes on untied, since a
// proxy may drop what it takes for idle. If the peer is dead, a ping finds that out.
func (c *Conn) tcpEnded(err error) {
	if !c.link.Stopped() {
		c.untie()
		c.paths.Tied = c.paths.Tied && (c.stream.Closed() || c.stream.PeerClosed())
		c.stream.Ping()
		c.wakeClosers()
		return
	}
	if err == io.EOF {
		err = io.ErrUnexpectedEOF
	}
	c.fail(link.Reset(fmt.Errorf("the peer's TCP connection ended without an orderly close (%w), so its process may have exited; before that, the fast path ended: %w", err, c.link.Err())))
}
