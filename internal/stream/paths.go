package stream

import (
	"errors"
	"net"

	"github.com/sluice-rdma/sluice/internal/path"
	"github.com/sluice-rdma/sluice/internal/poller"
)

// ErrHasPath says that the connection has a path, or still has bytes of its last one to read.
var ErrHasPath = errors.New("the connection still holds its last fast path")

// CanInstall says why Install would fail now, or returns nil.
func (c *Conn) CanInstall() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.canInstall()
}

func (c *Conn) canInstall() error {
	switch {
	case c.closed:
		return net.ErrClosed
	case c.path != nil:
		return ErrHasPath
	}
	return nil
}

// Install gives a connection that has been introduced a path, which it takes even if it fails.
// With beat, TCP is kept from looking idle while the path is in use.
func (c *Conn) Install(p path.Path, beat bool) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.canInstall(); err != nil {
		p.StopWriting()
		p.StopReading()
		return err
	}
	c.path, c.holders, c.ended, c.chores.beat = p, 2, false, beat
	if c.in.waiter == nil {
		c.in.waiter, c.out.waiter = poller.Default().NewWaiter(), poller.Default().NewWaiter()
	}
	c.bell.Store(p.Bell())
	// Start lets the peer use the path, so the news of it come first.
	for _, s := range c.sides() {
		s.behind = true
		s.news.Or(newsPath)
	}
	p.Start(func() { go c.pathChanged(p) })
	return nil
}

func (c *Conn) sides() [2]*side { return [...]*side{&c.in.side, &c.out.side} }

// Path returns the connection's path, or nil if it has none that works.
func (c *Conn) Path() path.Path {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.path == nil || c.path.Err() != nil {
		return nil
	}
	return c.path
}

// pathChanged has both sides look at a path that has ended, whether or not the program calls.
func (c *Conn) pathChanged(p path.Path) {
	c.mu.Lock()
	if c.path != p {
		c.mu.Unlock()
		return
	}
	c.kick(&c.in.side, newsPath)
	c.kick(&c.out.side, newsPath)
	c.noteEnd()
	c.mu.Unlock()
	c.out.tend(newsPath, func() { c.tendOutput(false) })
	c.in.tend(newsPath, c.tendInput)
}

// noteEnd needs mu, and a path that has ended.
func (c *Conn) noteEnd() {
	if !c.ended && !c.closed {
		c.ended = true
		go c.observer.PathEnded(c.path.Err())
	}
}

// takeUp has a side start on the new path, if there is one.
func (c *Conn) takeUp(s *side) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if s.behind {
		s.path, s.traits, s.behind = c.path, c.path.Traits(), false
	}
}

// letGo follows a side's stop of its path.
func (c *Conn) letGo(s *side) {
	c.mu.Lock()
	defer c.mu.Unlock()
	s.path = nil
	c.holders--
	if c.holders == 0 {
		c.noteEnd()
		c.past, c.path = c.pathCounters(), nil
	}
}

func (c *Conn) load(s *side, bulk bool) poller.Load {
	return poller.Load{Mode: c.cfg.Poll, Bulk: bulk, Software: s.traits.Software}
}

// GiveWay is for a reader that polls, and has made work for other goroutines.
func GiveWay() { poller.Default().GiveWay() }

// bulkSize is the size from which a call's bytes take longer to copy than a spin would last.
const bulkSize = 8 << 10

// A watchReason is why the socket's events are wanted although nobody may be reading it.
type watchReason uint8

const (
	// forRecords: the reader waits on the path, and must learn if the bytes go on over TCP.
	forRecords watchReason = 1 << iota
	// forDialer: a dialer may wait for an offer, although the program does not read.
	forDialer
	// forEnd: OnInputEnd has been called.
	forEnd
)

func (c *Conn) watchFor(reason watchReason, on bool) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.setWatch(reason, on)
}

func (c *Conn) setWatch(reason watchReason, on bool) error {
	watched := c.watched &^ reason
	if on && !c.closed {
		watched |= reason
	}
	if watched == c.watched {
		return nil
	}
	err := c.watch.Set(&c.sock, watched&^forEnd != 0, watched != 0, c.socketEvent)
	if err == nil {
		c.watched = watched
	}
	return err
}

// socketEvent runs on the goroutine that connections share.
func (c *Conn) socketEvent(hangup bool) {
	c.tell(&c.in.side, newsInput)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.watched&forDialer != 0 {
		go c.in.tend(newsInput, c.readAhead)
	}
	if hangup {
		c.inputEnded()
	}
}

// OnInputEnd has f called once, on a goroutine of its own, when the peer has ended its output or
// the connection has ended. Bytes may still be unread then.
func (c *Conn) OnInputEnd(f func()) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.onEnd = f
	if c.closed {
		c.inputEnded()
	}
	return c.setWatch(forEnd, true)
}

func (c *Conn) inputEnded() {
	if f := c.onEnd; f != nil {
		c.onEnd = nil
		go f()
	}
}
