package engine

import (
	"github.com/sluice-rdma/sluice/internal/link"
	"github.com/sluice-rdma/sluice/internal/poller"
	"github.com/sluice-rdma/sluice/internal/stream"
)

// floodClock times the frames that carry nothing. Tests slow it down.
var floodClock = poller.Now

// progress is the connection's one loop, which any goroutine that holds the lock may
// turn: poll, take frames in, take frames out, post. It reports whether anything happened.
// On TCP there is nothing to poll, and input comes by itself.
func (c *Conn) progress() bool {
	if c.link.Stopped() {
		return false
	}
	if !c.receive() && c.link.Err() == nil {
		c.link.Repost()
		return false
	}
	c.transmit()
	return true
}

// receive polls once, and takes in the frames and the finished transfers.
func (c *Conn) receive() (busy bool) {
	if !c.link.Poll() {
		return false
	}
	err := c.takeFrames()
	if len(c.transfers) > 0 {
		c.endFinishedTransfers()
	}
	if c.closing.waiting > 0 {
		c.wakeClosers()
	}
	if err != nil {
		c.fail(err)
	}
	return true
}

func (c *Conn) takeFrames() error {
	var f link.Frame
	for {
		ok, err := c.link.Next(&f)
		if !ok {
			return err
		}
		if err := c.frameArrived(&f); err != nil {
			return err
		}
	}
}

func (c *Conn) frameArrived(f *link.Frame) error {
	if f.Flags&link.FlagSetup != 0 && c.path.hadNotes { // a probe that was repeated
		c.link.Hold(nil)
		return c.stream.EmptyArrived(floodClock())
	}
	data := f.Payload
	var err error
	if f.Flags&flagControl != 0 && c.messages != nil {
		data, err = nil, c.controlArrived(f.Payload)
	}
	if len(data) == 0 && err == nil {
		err = c.stream.EmptyArrived(floodClock())
	}
	if err != nil {
		return err
	}
	if err := c.stream.Arrived(f.Flags, f.Window, len(data)); err != nil {
		return err
	}
	if c.stream.Discarding() {
		data = nil
	}
	c.link.Hold(data)
	c.wakeOnArrival(f.Flags, len(data))
	return nil
}

// keepArrived is the end of frameArrived, for bytes that did not come in a receive.
func (c *Conn) keepArrived(flags link.Flags, data []byte) {
	if !c.stream.Discarding() {
		c.stream.CopyOut(data)
	}
	c.wakeOnArrival(flags, len(data))
}

func (c *Conn) wakeOnArrival(flags link.Flags, size int) {
	if size > 0 {
		c.wake(&c.in.waiter)
	}
	if need := c.out.needsRoom; need > 0 && need <= c.stream.Room() {
		c.wake(&c.out.waiter)
	}
	if flags&stream.EndFlags != 0 {
		c.peerEnded()
	}
}

// transmit sends what is due, as far as credits and the window allow, in one post.
func (c *Conn) transmit() {
	if c.link.Stopped() {
		c.transmitOnTCP()
		return
	}
	if c.messages != nil {
		c.sendControls()
	}
	if size := len(c.stream.Buffered()) + c.out.pending.size(); size > 0 && !c.coalescing(size) {
		c.sendBuffered()
		c.sendPending()
	}
	for c.link.OwesFrame() || c.stream.OwesFrame() {
		if _, ok := c.sendFrame(0, nil, nil); !ok {
			break
		}
	}
	c.link.Flush()
	if c.link.Err() != nil {
		c.linkLost()
	}
}

// coalescing reports whether a few bytes should wait for more to join them. That is so
// while the peer is half its queue behind, until it returns the credits or a tick comes.
func (c *Conn) coalescing(size int) bool {
	return size <= stream.MaxBufferedWrite && c.link.PeerBehind() && !c.out.overdue && c.stream.Writable()
}

// sendFrame adds one frame, with the signals that are due, and returns how much of body it took.
func (c *Conn) sendFrame(flags link.Flags, prefix, body []byte) (n int, ok bool) {
	h := c.stream.Header()
	if len(body) != len(c.stream.Buffered()) {
		h.Last = 0
	}
	signals := link.Signals{Flags: flags | h.Flags, IfWhole: h.Last, Window: h.Window}
	if c.link.Stopped() {
		n, ok = c.sendOnTCP(signals, body)
	} else {
		n, ok = c.link.Send(signals, prefix, body)
	}
	if n < len(body) {
		h.Last = 0
	}
	if ok {
		c.stream.HeaderSent(h)
	}
	return n, ok
}

func (c *Conn) sendBuffered() {
	var flags link.Flags
	if c.out.reserves && c.out.pending.size() > 0 { // larger receives would have let that be buffered too
		flags = link.FlagMore
	}
	for b := c.stream.Buffered(); len(b) > 0; b = c.stream.Buffered() {
		n, ok := c.sendFrame(flags, nil, b)
		if !ok {
			return
		}
		if n == len(b) {
			c.link.Flush() // before the buffer is reused
			c.wake(&c.out.waiter)
		}
		c.stream.SentBuffered(n)
	}
}

// sendPending sends from the memory of the write that is under way.
func (c *Conn) sendPending() {
	p := &c.out.pending
	for p.size() > 0 && c.stream.Room() > 0 && len(c.stream.Buffered()) == 0 && c.stream.Writable() {
		n, ok := c.sendPiece(p)
		if !ok {
			return
		}
		c.stream.Sent(len(p.prefix) + n)
		p.prefix, p.body = nil, p.body[n:]
		if len(p.body) == 0 {
			c.wake(&c.out.waiter)
		}
	}
}

func (c *Conn) sendPiece(p *pending) (int, bool) {
	n := len(p.body)
	if p.frame != (Frame{}) && p.frame.link == c.link && n <= c.stream.Room() && c.link.FitsInPlace(n) {
		h := c.stream.Header()
		c.out.tookFrame = c.link.SendInPlace(link.Signals{Flags: h.Flags, Window: h.Window}, p.frame.buf, n)
		if c.out.tookFrame {
			c.stream.HeaderSent(h)
		}
		return n, c.out.tookFrame
	}
	p.frame = Frame{}
	return c.sendFrame(0, p.prefix, p.body[:min(n, c.stream.Room()-len(p.prefix))])
}
