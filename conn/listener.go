package conn

import (
	"net"
	"net/netip"
	"os"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/cm"
	"github.com/sluice-rdma/sluice/internal/fifo"
)

// A listener joins the listeners of several transports on one port.
type listener struct {
	*settings
	network string
	addr    net.Addr
	tcp     *net.TCPListener
	others  []*cm.Listener
	// working counts the others that have not failed.
	working atomic.Int32
	running sync.WaitGroup

	// mu guards the fields below, and changed tells of any change to them.
	mu      sync.Mutex
	changed sync.Cond
	ready   fifo.Queue[accepted]
	// room is what is left of the backlog, after handshakes and waiting connections.
	room int
	// tcpQueued says that ready has a TCP connection. The others stay in the
	// kernel's backlog meanwhile.
	tcpQueued bool
	// err is returned by every Accept once ready is empty.
	err      error
	closed   bool
	deadline time.Time
	timer    *time.Timer
}

type accepted struct {
	c   *Conn
	err error // from the TCP listener
}

func newListener(network string, s *settings, backlog int) *listener {
	l := &listener{settings: s, network: network, room: backlog}
	l.changed.L = &l.mu
	return l
}

// plain reports whether there is nothing to join.
func (l *listener) plain() bool { return len(l.others) == 0 }

func (l *listener) start() {
	if l.tcp != nil && !l.plain() {
		l.running.Go(l.queueTCP)
	}
}

func (l *listener) acceptTCP() accepted {
	tcp, err := l.tcp.AcceptTCP()
	if err != nil {
		return accepted{err: err}
	}
	return accepted{c: newTCPConn(l.network, tcp)}
}

func (l *listener) queueTCP() {
	for open := true; open; {
		a := l.acceptTCP()
		l.mu.Lock()
		l.ready.Push(a)
		l.tcpQueued = true
		l.changed.Broadcast()
		for l.tcpQueued && !l.closed {
			l.changed.Wait()
		}
		open = !l.closed
		l.mu.Unlock()
	}
}

func (l *listener) Addr() net.Addr { return l.addr }

func (l *listener) opError(op string, err error) error {
	return &net.OpError{Op: op, Net: l.network, Addr: l.addr, Err: err}
}

func (l *listener) Accept() (net.Conn, error) {
	var a accepted
	if l.plain() {
		a = l.acceptTCP()
	} else {
		a = l.next()
	}
	if a.err != nil {
		return nil, a.err
	}
	return a.c, nil
}

func (l *listener) next() accepted {
	l.mu.Lock()
	defer l.mu.Unlock()
	for ; ; l.changed.Wait() {
		switch {
		case l.closed:
			return accepted{err: l.opError("accept", net.ErrClosed)}
		case !l.deadline.IsZero() && time.Until(l.deadline) <= 0:
			return accepted{err: l.opError("accept", os.ErrDeadlineExceeded)}
		case l.ready.Len() > 0:
			a := l.ready.Pop()
			if a.c != nil && a.c.tcp == nil {
				l.room++
			} else {
				l.tcpQueued = false
				l.changed.Broadcast()
			}
			return a
		case l.err != nil:
			return accepted{err: l.opError("accept", l.err)}
		}
	}
}

// update changes the guarded fields.
func (l *listener) update(f func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	f()
	l.changed.Broadcast()
}

// SetDeadline is as in net.TCPListener.
func (l *listener) SetDeadline(t time.Time) (err error) {
	if l.plain() {
		return l.tcp.SetDeadline(t)
	}
	l.update(func() {
		if l.timer != nil {
			l.timer.Stop()
		}
		if l.deadline = t; l.closed {
			err = l.opError("set", net.ErrClosed)
		} else if !t.IsZero() {
			l.timer = time.AfterFunc(time.Until(t), func() { l.update(func() {}) })
		}
	})
	return err
}

// Close resets the connections that have not been accepted, as TCP does.
func (l *listener) Close() error {
	var again bool
	l.update(func() {
		if again, l.closed = l.closed, true; l.timer != nil {
			l.timer.Stop()
		}
	})
	if again {
		return l.opError("close", net.ErrClosed)
	}
	if l.tcp != nil {
		_ = l.tcp.Close()
	}
	for _, other := range l.others {
		other.Close()
	}
	l.running.Wait()

	// Nothing adds to ready any more, and Accept does not look at it.
	var resets sync.WaitGroup
	for l.ready.Len() > 0 {
		if c := l.ready.Pop().c; c != nil {
			_ = c.SetLinger(0)
			resets.Go(func() { _ = c.Close() })
		}
	}
	resets.Wait()
	return nil
}

// An acceptor takes the connections of one transport.
type acceptor struct {
	l         *listener
	transport Transport
}

func (a *acceptor) Admit() bool {
	a.l.mu.Lock()
	defer a.l.mu.Unlock()
	if a.l.room == 0 {
		return false
	}
	a.l.room--
	return true
}

func (a *acceptor) Established(link *cm.Link) {
	c := newStreamConn(a.l.network, a.transport, link, a.l.stream)
	a.l.update(func() { a.l.ready.Push(accepted{c: c}) })
}

func (a *acceptor) Refused(_ netip.AddrPort, admitted bool, _ error) {
	if admitted {
		a.l.update(func() { a.l.room++ })
	}
}

func (a *acceptor) Failed(err error) {
	if a.l.working.Dec() == 0 && a.l.tcp == nil {
		a.l.update(func() { a.l.err = err })
	}
}
