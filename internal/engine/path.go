package engine

import (
	"errors"
	"sync"
	"time"

	"github.com/sluice-rdma/sluice/internal/link"
	"github.com/sluice-rdma/sluice/internal/remote"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/stream"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// teardownWait bounds how long a call waits for a device to free a QP.
const teardownWait = 5 * time.Second

// ErrPathChanged says that a READ or an exposure has lost its fast path, and that the
// connection goes on.
var ErrPathChanged = errors.New("the connection has left the fast path of this transfer")

// A path is one fast path: a link, and what lives and dies with its QP.
//
//	in use --(stopPath)--> stopped --(teardown, on a goroutine of its own)--> destroyed
//
// From "stopped" on, only that goroutine touches the provider.
type path struct {
	// These never change.
	link        *link.Link
	memory      remote.Memory
	epoch       uint32
	canTransfer bool
	// hadNotes says that frames of package setup came before those of the stream.
	hadNotes bool

	// The Conn's lock guards these. idleWindows are allocated and not bound.
	exposures   map[*Exposure]struct{}
	idleWindows []*verbs.Window

	// windowCalls counts the driver calls that run without the lock and need the QP.
	// None starts once the link has stopped.
	windowCalls sync.WaitGroup
	// destroyed is closed when the teardown has ended, after stillInUse has been set.
	destroyed  chan struct{}
	stillInUse bool
}

// startPath moves the stream to a fast path.
func (c *Conn) startPath(from *setup.Path, epoch uint32) {
	l := from.Link
	if c.link != nil {
		c.pastCounters = c.pastCounters.Add(c.link.Counters)
	}
	c.link, c.path = l, &path{
		link: l, memory: remote.Memory{Device: l.Endpoint().Device(), Pool: l.Pool()},
		epoch: epoch, canTransfer: l.CanTransfer(), hadNotes: from.Own.Bond.Kind != setup.Untied, destroyed: make(chan struct{}),
	}
	c.watch.load.Software = c.path.memory.Device.Limits().KernelDriven

	// Close must not need the peer's process, so bytes that wait for a credit need another way out.
	switch {
	case c.canSwitch():
		l.Keep()
	case from.Wills():
		own, _ := l.SharedMemory().Wills()
		c.stream.BufferIn(own)
	default:
		c.out.reserves = l.Reserve()
	}
	if !c.stream.Writable() {
		l.Finish(c.stream.Closed())
	}

	c.scheduleProbe()
	if err := from.Forward(pathHandler{c, l}); err != nil {
		l.Lose(err)
	}
	c.transmit()
}

// A pathHandler takes the events of one link, on the goroutine that connections share.
type pathHandler struct {
	c    *Conn
	link *link.Link
}

func (h pathHandler) Completions() { h.c.watch.onEvent() }

func (h pathHandler) Event(ev verbs.Event) {
	if ev.Kind == verbs.Established {
		return
	}
	h.c.inBackground(func(c *Conn) {
		if h.link.Stopped() {
			return
		}
		// A peer also disconnects when it has refused our work, and the completion that says so
		// may be waiting. On shared memory the disconnect must stand, as it vouches for the will.
		if ev.Kind == verbs.Disconnected && h.link.SharedMemory() == nil {
			c.drainLink()
		}
		h.link.Lose(ev.Err)
		c.linkLost()
	})()
}

// linkLost moves the stream to TCP, or else ends the connection.
func (c *Conn) linkLost() {
	c.drainLink()
	if c.link.Stopped() {
		return
	}
	cause, shared := c.link.Err(), c.link.SharedMemory()
	// Before the disconnect, the peer may still be writing its will.
	if shared != nil && errors.Is(cause, verbs.ErrDisconnected) {
		_, area := shared.Wills()
		c.closing.wills = append(c.closing.wills, stream.ParseWill(area))
	}
	c.executeWills()
	if c.failed() || !c.canSwitch() || c.stream.PeerClosed() || errors.Is(cause, verbs.ErrPeerFault) {
		c.fail(link.Reset(cause))
		return
	}
	kind := PathFailed
	if errors.Is(cause, verbs.ErrDisconnected) {
		kind = PeerLeft
	}
	c.leaveFastPath(Switch{kind, cause})
}

// drainLink takes the frames that have arrived, since neither events, send completions nor
// frames on TCP are ordered against them.
func (c *Conn) drainLink() {
	const enough = 4 * link.MaxDepth
	for range enough {
		if c.link.Stopped() || !c.receive() {
			return
		}
	}
}

// stopPath ends the use of the link, and wakes everybody who may be waiting on it.
func (c *Conn) stopPath() {
	if c.link.Stopped() {
		return
	}
	c.copyOut()
	c.wakeAll()
	remains := c.link.Stop()
	c.transfers, c.watch.armed, c.watch.claimed = nil, false, false
	go c.teardown(c.path, remains)
}

func (c *Conn) wakeAll() {
	for _, w := range c.ownWaiters() {
		c.wake(w)
	}
	for _, t := range c.transfers {
		c.wake(&t.waiter)
	}
	for e := range c.path.exposures {
		c.wake(&e.waiter)
	}
}

func (c *Conn) ownWaiters() [4]*waiter {
	return [...]*waiter{&c.in.waiter, &c.out.waiter, &c.closing.waiter, &c.closing.finWaiter}
}

// teardown runs without the lock.
func (c *Conn) teardown(p *path, remains *link.Remains) {
	defer close(p.destroyed)
	remains.Disconnect()
	p.windowCalls.Wait()
	c.mu.Lock()
	exposures, idle := p.exposures, p.idleWindows
	p.exposures, p.idleWindows = nil, nil
	c.mu.Unlock()

	for _, w := range idle {
		_ = p.link.QP().CloseWindow(w)
	}
	for e := range exposures {
		_ = e.closeWindow() // a window that stays cannot be used once its QP is gone
	}
	p.stillInUse = remains.Destroy() != nil
	for e := range exposures {
		if p.stillInUse {
			e.source.Quarantine()
		}
		e.source.Release()
	}
}

// awaitTeardown drops the lock until a stopped path's device is done with all memory, and
// returns remote.ErrStillInUse if it is not in time, or never will be.
func (c *Conn) awaitTeardown(p *path) error {
	c.mu.Unlock()
	defer c.mu.Lock()
	select {
	case <-p.destroyed:
		if !p.stillInUse {
			return nil
		}
	case <-time.After(teardownWait):
	}
	return remote.ErrStillInUse
}
