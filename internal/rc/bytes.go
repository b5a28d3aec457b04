package rc

import (
	"io"
	"time"

	"github.com/sluice-rdma/sluice/internal/fault"
	"github.com/sluice-rdma/sluice/internal/link"
	"github.com/sluice-rdma/sluice/internal/path"
	"github.com/sluice-rdma/sluice/internal/pool"
)

const (
	// An exit destroys the QP, with what it has not sent. That takes the kernel a millisecond or
	// so, in which a card of 10 Gb/s sends several times cardExitable. A software device competes
	// with the exit for a processor.
	cardExitable     = 256 << 10
	softwareExitable = 4 << 10

	// Patience outlasts a reader that has to wait its turn for a processor, and on a software
	// device the kernel's workers too.
	cardPatience     = 5 * time.Millisecond
	softwarePatience = 100 * time.Millisecond
)

// Ready implements path.Path.
func (p *Path) Ready(want path.Want, offset uint64) bool {
	p.mu.Lock()
	defer p.unlock()
	if want == path.Input {
		return p.until(func() bool { return p.frameAt(offset) != nil || p.done() })
	}
	return p.until(func() bool { return p.holds(want) }) && p.holds(want)
}

func (p *Path) holds(want path.Want) bool {
	l := p.link
	frames, bytes := l.Unconfirmed()
	switch {
	case l.Err() != nil:
		return false
	case want == path.Room:
		return l.CanSend()
	case frames > 0 && (want != path.Settled || bytes > p.exitable):
		l.Confirm()
		l.Flush()
		return false
	}
	return want != path.Open || l.PeerOpen() && l.CaughtUp()
}

// frameAt returns the frame that starts at offset, if that is the next. It drops the bytes before
// offset, which have come on TCP too.
func (p *Path) frameAt(offset uint64) *link.Frame {
	for f := p.link.Peek(); f != nil && f.Offset <= offset; f = p.link.Peek() {
		stale := offset - f.Offset
		if stale < uint64(len(f.Payload)) || stale == 0 {
			f.Offset, f.Payload = offset, f.Payload[stale:]
			return f
		}
		p.link.Drop()
		p.link.Flush()
	}
	return nil
}

func (p *Path) done() bool { return p.link.Stopped() && p.link.Peek() == nil }

// Read implements path.Path.
func (p *Path) Read(b []byte, offset uint64) (n int, err error) {
	p.mu.Lock()
	l := p.link
	if l.Held() == 0 && p.cause == nil && !l.Poll() && l.Held() == 0 {
		p.unlock()
		return 0, nil
	}
	// Most often there is one frame, and it is the next.
	if f := l.Peek(); l.Held() == 1 && f.Offset == offset && len(f.Payload) > 0 && len(f.Payload) <= len(b) {
		n = len(f.Payload)
		if fault.Try(b, f.Payload) {
			l.Drop()
			l.Flush()
			p.check()
			p.mu.Unlock()
			return n, nil
		}
	}
	n, err = p.readFrames(b, offset)
	l.Flush()
	p.unlock()
	return n, err
}

func (p *Path) readFrames(b []byte, offset uint64) (n int, err error) {
	p.until(func() bool { return p.frameAt(offset) != nil })
	for f := p.frameAt(offset); f != nil; f = p.frameAt(offset + uint64(n)) {
		if len(f.Payload) == 0 { // which only the last frame is
			err = io.EOF
		} else if !fault.Try(b[n:], f.Payload) {
			err = fault.Err
		}
		if err != nil || n == len(b) {
			break
		}
		copied := min(len(b)-n, len(f.Payload))
		n += copied
		if copied == len(f.Payload) {
			p.link.Drop()
		}
	}
	switch {
	case n > 0:
		return n, nil
	case p.done():
		return 0, path.ErrDone
	}
	return 0, err
}

// ReadBuffer is like Read for one large frame, whose registered buffer the caller must release. It
// returns nothing unless such a frame has arrived.
func (p *Path) ReadBuffer(offset uint64) ([]byte, pool.Buffer) {
	p.mu.Lock()
	defer p.unlock()
	if f := p.frameAt(offset); f != nil && len(f.Payload) > link.SmallSize {
		b := f.Payload
		if buf, ok := p.link.Detach(); ok {
			p.link.Flush()
			return b, buf
		}
	}
	return nil, pool.Buffer{}
}

// Unread implements path.Path.
func (p *Path) Unread() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.link.Unread()
}

// Write implements path.Path.
func (p *Path) Write(bufs [][]byte, offset uint64) (n int, settled bool) {
	p.mu.Lock()
	defer p.unlock()
	p.until(func() (sent bool) {
		if n == 0 {
			n, _ = p.link.Send(0, offset, bufs)
		}
		return n != 0
	})
	return n, p.flush()
}

// Put implements path.Direct.
func (p *Path) Put(b []byte, offset uint64) (sent bool) {
	p.mu.Lock()
	passed, before := false, fault.Arm()
	defer func() {
		fault.Disarm(before)
		if !passed {
			fault.Confirm(recover())
		}
		p.check()
		p.mu.Unlock()
	}()
	_, bytes := p.link.Unconfirmed()
	sent, passed = bytes+len(b) <= p.exitable && p.link.Put(b, offset), true
	return sent
}

// flush reports whether the frames so far are settled.
func (p *Path) flush() bool {
	p.link.Flush()
	_, bytes := p.link.Unconfirmed()
	return bytes <= p.exitable && p.link.Err() == nil
}

// End implements path.Path.
func (p *Path) End(offset uint64) (sent bool) {
	p.mu.Lock()
	defer p.unlock()
	p.until(func() bool {
		if !sent {
			_, sent = p.link.Send(link.FlagEnd, offset, nil)
		}
		return sent
	})
	p.link.Flush()
	return sent
}

// Leave implements path.Path.
func (p *Path) Leave() (again []byte, confirmed bool) {
	p.mu.Lock()
	defer p.unlock()
	p.drain()
	frames, _ := p.link.Unconfirmed()
	again, p.unsent = p.link.PassOn(p.unsent), nil
	return again, frames == 0 && !p.unconfirmed
}

// Trim implements path.Path. The tick does that, since a reader has memory to give back too.
func (*Path) Trim() bool { return false }

// SmallSize is what a small frame holds, with its header.
const SmallSize = link.SmallSize

// FrameSize is the payload that is sure to fit a large frame.
const FrameSize = 64 << 10

// A Frame is registered memory that the caller fills, and that is then sent without
// a copy if it can go whole.
type Frame struct {
	buf pool.Buffer
	// path is the one whose device has registered it.
	path *Path
}

// NewFrame reports false if the pool has no room.
func (p *Path) NewFrame() (Frame, bool) {
	p.mu.Lock()
	defer p.unlock()
	if buf, ok := p.link.Lend(); ok {
		return Frame{buf, p}, true
	}
	return Frame{}, false
}

// Bytes returns the memory to fill, which is a little more than FrameSize.
func (f Frame) Bytes() []byte { return f.buf.Bytes()[link.HeaderSize:] }

// Holds reports whether b lies in the frame's memory, or near it.
func (f Frame) Holds(b []byte) bool { return f.buf.Region().Contains(b) }

// Release gives back a frame that will not be written.
func (f Frame) Release() { f.buf.Release() }

// WriteFrame is like Write for all of the first n bytes of f, or none. It takes f if it sends it.
func (p *Path) WriteFrame(f Frame, n int, offset uint64) (sent, settled bool) {
	p.mu.Lock()
	defer p.unlock()
	p.until(p.link.CanSend)
	sent = f.path == p && p.link.SendInPlace(offset, f.buf, n)
	return sent, p.flush()
}
