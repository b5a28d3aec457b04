package conn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"github.com/sluice-rdma/sluice/internal/fifo"
	"github.com/sluice-rdma/sluice/internal/hostaddr"
	"github.com/sluice-rdma/sluice/internal/limits"
	"github.com/sluice-rdma/sluice/internal/socket"
	"github.com/sluice-rdma/sluice/internal/wire"
)

// As a rule Accept takes a connection straight from the kernel, as package net does. The listener
// takes some ahead of it only to answer dialers that want a fast path at once.

const (
	// tendDelay is how long the program has to call Accept, or to read a new connection, before the
	// listener does that for it. A short connection is over by then, and so never pays for it.
	tendDelay = 5 * time.Millisecond
	// socketGrace is how far the last packet of TCP's handshake may be behind a dialer's request.
	socketGrace = 50 * time.Millisecond
)

// An intake is the part of a listener that takes connections. The listener's mu guards it.
type intake struct {
	// queue has those that were taken ahead of Accept, and holding counts those that are held back.
	queue   fifo.Queue[*connection]
	holding int
	// finished says that the queue has been reset, for good.
	finished bool
	// inKernel says that a goroutine accepts from the socket, and drainers counts those that wait to.
	inKernel bool
	drainers int
	// deadline is the program's. borrowed says that the socket has another.
	deadline time.Time
	borrowed bool

	// young has the connections that may yet greet, since the last tend.
	young   []*connection
	tending bool
	// unwatch, if not nil, ends the watch that stands in for Accept.
	unwatch func()
}

func (l *listener) waiting() int { return l.queue.Len() + l.holding }

func (l *listener) next() (*connection, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	defer l.scheduleTend()
	if l.standing {
		go l.rebind()
	}
	l.accepts, l.standing = true, false
	l.stopWatching()
	for {
		switch expired := !l.deadline.IsZero() && time.Until(l.deadline) <= 0; {
		case l.queue.Len() > 0 && !l.finished && (!expired || l.closed) && (!l.closed || l.shared):
			c := l.queue.Pop()
			c.counted = cmp.Or(c.joinedBy, TCP)
			l.accepted[c.counted]++
			return c, nil
		case l.closed:
			return nil, net.ErrClosed
		case expired:
			return nil, os.ErrDeadlineExceeded
		case l.inKernel || l.drainers > 0:
			l.changed.Wait()
		case l.waiting() >= l.backlog:
			l.awaitRoom()
		default:
			if err := l.takeOne(); err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
				return nil, err
			}
		}
	}
}

// awaitRoom waits for a connection that is held back to join or to end, or for a while.
func (l *listener) awaitRoom() {
	defer time.AfterFunc(socketGrace, l.changed.Broadcast).Stop()
	l.changed.Wait()
}

// takeOne accepts from the kernel, and drops mu meanwhile.
func (l *listener) takeOne() error {
	l.inKernel = true
	l.mu.Unlock()
	tcp, err := withRoom(l.tcp.AcceptTCP)
	l.mu.Lock()
	l.inKernel = false
	l.changed.Broadcast()
	if l.borrowed {
		l.borrowed = false
		_ = l.tcp.SetDeadline(l.deadline) // which fails only after Close
	}
	if err != nil {
		return socket.Cause(err)
	}
	if len(l.expected) > 0 {
		if caller := endOf(tcp.RemoteAddr()); l.expected[caller] != nil {
			go l.takeCall(tcp, l.expected[caller])
			delete(l.expected, caller)
			return nil
		}
	}
	l.enqueue(l.adopt(tcp))
	return nil
}

// adopt needs mu.
func (l *listener) adopt(tcp *net.TCPConn) *connection {
	c := newConnection(tcp, l.settings, l)
	l.conns[c.ends()] = c
	if l.greets || l.demands() {
		c.stream.ExpectGreeting()
		l.young = append(l.young, c)
		l.scheduleTend()
	}
	if l.demands() {
		l.hold(c)
	}
	if descriptors.Load() > 0 {
		go makeRoom(c.stream.Socket().FD())
	}
	return c
}

// enqueue leaves out a connection that is held back. It needs mu.
func (l *listener) enqueue(c *connection) {
	switch {
	case l.finished:
		go c.reset()
	case c.held == nil:
		l.queue.Push(c)
		l.interrupt()
		l.changed.Broadcast()
	}
}

// interrupt gets a goroutine out of the kernel's accept. It needs mu.
func (l *listener) interrupt() {
	if l.inKernel {
		l.borrowed = true
		_ = l.tcp.SetDeadline(socket.LongAgo) // which fails only after Close
	}
}

// drain takes what the kernel has, as far as the backlog has room. When it returns, the listener
// also knows what an Accept had just taken.
func (l *listener) drain() { l.drainUntil(func() bool { return false }) }

// drainUntil is drain, which stops once enough says so. That is called with mu held.
func (l *listener) drainUntil(enough func() bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.drainers++
	defer l.changed.Broadcast()
	defer func() { l.drainers-- }()
	for {
		for l.inKernel {
			l.interrupt()
			l.changed.Wait()
		}
		// An announced call must get through, though its connection has taken the last place.
		if l.closed || l.gaveFile && !l.accepts || !socket.Pending(l.tcp) || l.waiting() >= l.room()+len(l.expected) || enough() {
			return
		}
		l.borrowed = true
		_ = l.tcp.SetDeadline(time.Now().Add(socketGrace)) // another process may be quicker
		if err := l.takeOne(); err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			return // the program's Accept meets it too
		}
	}
}

// room returns how many connections may be taken ahead of Accept. The program may be leaving them
// to the kernel so as to save its descriptors.
func (l *listener) room() int {
	switch limit := limits.Descriptors(); {
	case l.demands():
		return l.backlog
	case descriptorsInUse(0) > limit/4*3:
		return 0
	default:
		return min(l.backlog, limit/8)
	}
}

// find returns the connection with these addresses, which may be in the kernel's backlog, or nil.
func (l *listener) find(e ends) *connection {
	known := func() *connection {
		l.mu.Lock()
		defer l.mu.Unlock()
		return l.conns[e]
	}
	// What waits on a shared socket is left to the worker that is next to call Accept.
	taken := func() bool { return l.shared && socket.Accepted(e.listener, e.dialer) }
	if known() == nil {
		l.drainUntil(taken)
	}
	// Within one host, the listener has the connection before connect returns.
	if known() == nil && !hostaddr.IsLocal(e.dialer.Addr()) {
		time.Sleep(socketGrace)
		l.drainUntil(taken)
	}
	return known()
}

func (l *listener) findNamed(id wire.ID) *connection {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.names[id]
}

// name lets paths find c by its secret. A dialer that uses one twice takes the place of its own
// connection, and no other's.
func (l *listener) name(c *connection, secret wire.Secret) {
	id := secret.ID()
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.conns[c.ends()] == c {
		c.id, c.named, l.names[id] = id, true, c
	}
}

func (l *listener) forget(c *connection) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.conns[c.ends()] == c {
		delete(l.conns, c.ends())
	}
	if c.named && l.names[c.id] == c {
		delete(l.names, c.id)
	}
	l.release(c)
	l.closeDeskIfUnused()
}

// hold keeps c from Accept until it has a path. It needs mu.
func (l *listener) hold(c *connection) {
	l.holding++
	start := time.Now()
	c.held = time.AfterFunc(tendDelay, func() {
		ctx, cancel := context.WithDeadline(context.Background(), start.Add(demandLimit))
		defer cancel()
		c.nudge(ctx)
		err := c.stream.Await(ctx, func() bool {
			l.mu.Lock()
			defer l.mu.Unlock()
			return c.held == nil
		})
		l.mu.Lock()
		late := l.release(c)
		l.mu.Unlock()
		if !late {
			return
		}
		if errors.Is(err, context.DeadlineExceeded) { // and not a probe that only connects
			l.noteRefused(addrPortOf(c.remote), TCP, fmt.Errorf("the client joined no fast path within %v, and %s rules out TCP", demandLimit, l.limitedBy))
		}
		c.reset()
	})
}

// release reports whether c was held back. It needs mu.
func (l *listener) release(c *connection) bool {
	if c.held == nil {
		return false
	}
	c.held.Stop()
	c.held = nil
	l.holding--
	l.changed.Broadcast()
	return true
}

// joined follows each new path of c. It needs mu.
func (l *listener) joined(c *connection, t Transport) {
	if c.joinedBy != 0 {
		return
	}
	c.joinedBy = t
	if c.counted != 0 {
		l.accepted[TCP]--
		l.accepted[t]++
	}
	if l.release(c) {
		l.enqueue(c)
	}
}

func (l *listener) resetWaiting() {
	l.mu.Lock()
	l.finished, l.queue = true, fifo.Queue[*connection]{}
	var waiting []*connection
	for _, c := range l.conns {
		if c.counted == 0 {
			waiting = append(waiting, c)
		}
	}
	l.mu.Unlock()
	for _, c := range waiting {
		c.reset()
	}
}

// scheduleTend is for a listener that takes greetings, which come in band. It needs mu.
func (l *listener) scheduleTend() {
	if (l.greets || l.demands()) && !l.tending {
		l.tending = true
		time.AfterFunc(tendDelay, l.tend)
	}
}

// tend has greetings and questions answered although the program neither accepts nor reads.
func (l *listener) tend() {
	l.mu.Lock()
	young := l.young
	l.young, l.tending = nil, false
	if !l.closed && !l.inKernel && l.unwatch == nil && l.allowed != only(TCP) {
		l.unwatch, _ = socket.WatchListener(l.tcp, func() { go l.drainUnclaimed() }) // or else they wait for Accept
	}
	l.mu.Unlock()
	for _, c := range young {
		c.stream.WatchForDialer()
	}
}

// drainUnclaimed first leaves time to another process with the same socket, which may be ready for
// connections while this one is not.
func (l *listener) drainUnclaimed() {
	l.mu.Lock()
	shared := l.shared
	l.mu.Unlock()
	for start := time.Now(); shared && time.Since(start) < socketGrace; {
		if !socket.Pending(l.tcp) {
			return
		}
		time.Sleep(time.Millisecond)
	}
	l.drain()
}

// stopWatching needs mu.
func (l *listener) stopWatching() {
	if l.unwatch != nil {
		l.unwatch()
		l.unwatch = nil
	}
}
