package engine

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/sluice-rdma/sluice/internal/stream"
	"github.com/sluice-rdma/sluice/internal/tie"
)

// CloseWrite and Close wait only until the stream's last bytes are handed over: to shared
// memory, to the peer's device or to the kernel's TCP socket. The close handshake, whose
// states are in package stream, then goes on in the background. Every connection ends in
// fail, whatever the reason.
type closing struct {
	linger time.Duration
	// finWaiter is CloseWrite's, and waiter is Close's. waiting counts those that wait.
	finWaiter, waiter waiter
	waiting           int
	// timer ends a connection whose close, by either end, takes too long.
	timer *time.Timer
	// wills are what the peer has left for when the link ends.
	wills  []stream.Will
	failed bool
}

const (
	// ackGrace is how long a peer that has closed has to disconnect.
	ackGrace = 2 * time.Second
	// iwarpQuiet is how long a peer must be silent to count as frozen; see outlastIWARP.
	iwarpQuiet = 50 * time.Millisecond
)

var errLinger = errors.New("the peer did not take the last bytes")

func lingerError(d time.Duration) error {
	return fmt.Errorf("%w within %v, so they may be lost; it may be frozen or cut off", errLinger, d)
}

// CloseWrite ends the outgoing stream after the bytes that have been accepted. A Write
// that is under way ends with what it has sent so far.
func (c *Conn) CloseWrite() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.stream.Closed() {
		return net.ErrClosed
	}
	first := c.stream.Writable()
	c.stream.CloseWrite()
	if !first {
		return nil
	}
	defer c.ensureWatched()
	c.finish()
	if !c.awaitClosing(&c.closing.finWaiter, c.cfg.CloseTimeout, func() bool { return c.stream.Closed() || c.handedOver() }) {
		return lingerError(c.cfg.CloseTimeout)
	}
	return nil
}

// SetLinger sets how long a close may take. Zero makes it a reset, and a negative value
// restores the configured time.
func (c *Conn) SetLinger(d time.Duration) error {
	if d < 0 {
		d = c.cfg.CloseTimeout
	}
	return c.update(func() { c.closing.linger = d })
}

// Close returns once the process can exit and lose nothing. It ignores the write deadline.
func (c *Conn) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.stream.Closed() {
		return net.ErrClosed
	}
	err := c.close()
	// The program's memory is its own again when Close returns.
	if len(c.path.exposures)+len(c.transfers) > 0 {
		c.fail(net.ErrClosed)
		_ = c.awaitTeardown(c.path) // the calls that lent the memory report a failure
	}
	c.ensureWatched()
	return err
}

func (c *Conn) close() error {
	c.progress() // to learn of bytes that will stay unread
	if c.messages != nil && c.stream.Writable() {
		c.commitPending()
	}
	tellPeer := c.stream.Close(c.messages == nil)
	c.discardInput()
	c.setDeadline(&c.in.side, time.Time{})
	c.setDeadline(&c.out.side, time.Time{})
	linger := c.closing.linger
	if !tellPeer || linger == 0 {
		c.fail(net.ErrClosed)
		return nil
	}
	c.closing.timer = time.AfterFunc(linger, func() { c.Abort(errLinger) })
	c.finish()
	if c.awaitClosing(&c.closing.waiter, 0, c.handedOver) && errors.Is(c.stream.Err(), errLinger) {
		return lingerError(linger)
	}
	c.outlastIWARP()
	return nil
}

// finish sends the end of the stream, as far as it can.
func (c *Conn) finish() {
	c.wake(&c.out.waiter)
	c.wakeClosers()
	c.link.Finish(c.stream.Closed())
	if c.canSwitch() && (c.tcp.needed || len(c.stream.Buffered()) > 0) {
		c.tcp.socket.Widen()
		c.flushTCP()
	}
	c.endMove()
	c.flushBuffered()
}

// handedOver reports whether the end of the stream would reach the peer without this process.
func (c *Conn) handedOver() bool {
	switch {
	case c.link.Stopped():
		return !c.stream.Ending() && c.flushedTCP()
	case !c.link.Delivered():
		return false
	case !c.stream.Ending() || c.stream.FinSent():
	case c.canSwitch():
		c.queueWill()
	default:
		return c.stream.SealWill()
	}
	return c.flushedTCP()
}

// awaitClosing waits until done or the end of the connection. It reports false if a
// timeout that is not zero comes first.
func (c *Conn) awaitClosing(w *waiter, timeout time.Duration, done func() bool) bool {
	c.closing.waiting++
	defer func() { c.closing.waiting-- }()
	defer w.removeHook()
	defer w.clearContext()
	for !c.failed() && !done() {
		if w.cancelled() != nil {
			return false
		}
		if w.ctx == nil && timeout > 0 {
			ctx, cancel := context.WithTimeout(context.Background(), timeout)
			defer cancel()
			w.setContext(ctx)
		}
		c.wait(w)
	}
	return true
}

func (c *Conn) wakeClosers() {
	c.wake(&c.closing.finWaiter)
	c.wake(&c.closing.waiter)
}

// outlastIWARP waits while the peer's library is heard from. On iWARP a completion may mean
// only that a socket has the bytes, and that socket forgets them if a frame comes after the
// process has gone. A frozen peer sends none.
func (c *Conn) outlastIWARP() {
	for heard := c.path.memory.Device.Limits().IWARP && c.link.Bulk(); heard && !c.link.Stopped(); {
		frames := c.link.Counters.FramesReceived
		heard = c.awaitClosing(&c.closing.waiter, iwarpQuiet, func() bool { return c.link.Counters.FramesReceived != frames })
	}
}

// executeWills takes in what the peer has left, once the link has delivered all that it will.
// A will that does not join on is of no use.
func (c *Conn) executeWills() {
	wills := c.closing.wills
	c.closing.wills = nil
	for _, will := range wills {
		news, joins := tie.News(will.Offset, will.Bytes, c.stream.ArrivedOffset())
		if !joins || c.failed() {
			return
		}
		if err := c.stream.ArrivedLate(will.Flags, len(news)); err != nil {
			c.fail(err)
			return
		}
		c.copyOut()
		c.keepArrived(will.Flags, news)
	}
}

// peerEnded follows a frame with the peer's Fin or Close.
func (c *Conn) peerEnded() {
	if c.stream.PeerClosed() && c.closing.timer == nil {
		c.closing.timer = time.AfterFunc(ackGrace, func() { c.Abort(stream.ErrPeerClosed) })
	}
	c.inputEnded()
	c.wake(&c.in.waiter)
	c.wake(&c.out.waiter)
	c.wakeClosers()
}

// Abort ends the connection at once. Calls then fail with err.
func (c *Conn) Abort(err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.fail(err)
}

func (c *Conn) failed() bool { return c.closing.failed }

// fail ends the connection with err, unless it has ended already.
func (c *Conn) fail(err error) {
	if c.failed() {
		return
	}
	c.closing.failed = true
	c.copyOut()
	c.stream.Fail(err)
	c.stopPath()
	c.untie()
	c.timers.stop()
	if c.closing.timer != nil {
		c.closing.timer.Stop()
	}
	c.inputEnded()
	for _, w := range c.ownWaiters() {
		c.wake(w)
		w.removeHook()
	}
	if c.cfg.Lost != nil && !c.stream.Closed() && !c.stream.PeerClosed() {
		go c.cfg.Lost(err)
	}
}
