package conn

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/sluice-rdma/sluice/internal/hostaddr"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/socket"
	"github.com/sluice-rdma/sluice/internal/tie"
)

// The listener's side of a tie; docs/protocol.md has the steps. One goroutine owns the fast
// path, in runTie, and another the socket, in hold.
const (
	// holdLimit is the longest that a false announcement can keep a plain client from Accept.
	holdLimit = 2 * time.Second
	// announcementLimit is how long the dialer has to connect.
	announcementLimit = 15 * time.Second
	// socketGrace is how far the last packet of TCP's handshake may be behind the fast path.
	socketGrace = 50 * time.Millisecond
)

var (
	errNoSocket = errors.New("the TCP connection that the dialer announced went to another server")
	errNoSecret = errors.New("the dialer did not show the secret of its tie")
)

// An announcement says that a TCP connection is coming for a fast path.
type announcement struct {
	setup.Request
	// ctx ends when either goroutine gives up, or the listener closes.
	ctx    context.Context
	cancel context.CancelFunc
	// found is closed when from and to, the socket's addresses, are set.
	found    chan struct{}
	from, to netip.AddrPort
	// shown passes the socket from hold to runTie.
	shown chan shownSocket

	// The backlog's lock guards these. peeking is the socket while hold looks at it, and
	// promised says that the dialer may have been told so.
	peeking  *net.TCPConn
	promised bool
}

type shownSocket struct {
	tcp    *net.TCPConn
	secret tie.Secret
	place  *place
}

// announce has room in the backlog.
func (a *acceptor) announce(r setup.Request) setup.Admission {
	an := &announcement{Request: r, found: make(chan struct{}), shown: make(chan shownSocket)}
	an.ctx, an.cancel = context.WithTimeout(a.life, announcementLimit)
	a.backlog.update(func() { a.announced[r.Bond.Port] = append(a.announced[r.Bond.Port], an) })
	failed := func() {
		a.withdraw(an)
		a.backlog.freeRoom()
	}
	return setup.Admission{
		Bond:   setup.Bond{Kind: setup.Tie},
		Failed: failed,
		Established: func(path *setup.Path) {
			if err := a.runTie(an, path); err != nil {
				failed()
				path.Abort()
				a.log.Debug("sluice: no tie", "remote", r.Remote, "transport", a.transport.String(), "error", err)
			}
		},
	}
}

// withdraw ends an announcement. Its socket is a plain client's at once, unless the secret
// may be on its way.
func (l *listener) withdraw(an *announcement) {
	an.cancel()
	l.backlog.update(func() {
		l.unlist(an)
		if an.peeking != nil && !an.promised {
			_ = an.peeking.SetReadDeadline(longAgo)
		}
	})
}

func (l *listener) unlist(an *announcement) {
	port := an.Bond.Port
	l.announced[port] = slices.DeleteFunc(l.announced[port], func(other *announcement) bool { return other == an })
	if len(l.announced[port]) == 0 {
		delete(l.announced, port)
	}
}

// claimAnnouncement returns the oldest announcement of a socket, or nil.
func (l *listener) claimAnnouncement(tcp *net.TCPConn, from netip.AddrPort) *announcement {
	l.backlog.mu.Lock()
	defer l.backlog.mu.Unlock()
	for _, an := range l.announced[from.Port()] {
		// Within one host, the kernel and shm may choose different source addresses.
		host := an.Remote.Addr()
		if host.WithZone("") == from.Addr().WithZone("") || hostaddr.IsLocal(host) && hostaddr.IsLocal(from.Addr()) {
			l.unlist(an)
			_ = tcp.SetReadDeadline(time.Now().Add(holdLimit))
			an.peeking, an.from, an.to = tcp, from, localOf(tcp)
			close(an.found)
			return an
		}
	}
	return nil
}

// hold only peeks until it has seen the secret, so that anything else goes to Accept whole.
func (l *listener) hold(an *announcement, tcp *net.TCPConn, p *place) {
	var secret tie.Secret
	stop := context.AfterFunc(l.life, func() { _ = tcp.SetReadDeadline(longAgo) })
	n, _ := socket.Peek(tcp, secret[:]) // a failure is the program's to find
	stop()
	l.backlog.update(func() { an.peeking = nil })
	_ = tcp.SetReadDeadline(time.Time{})
	if n < len(secret) || !secret.Hash().Equal(an.Bond.Digest) {
		an.cancel()
		l.backlog.fill(p, l.plainConn(tcp), nil, false)
		return
	}
	_, _ = io.ReadFull(tcp, secret[:]) // which has arrived
	select {
	case an.shown <- shownSocket{tcp, secret, p}:
	case <-an.ctx.Done(): // the dialer dials again
		l.backlog.dropPlace(p)
		_ = tcp.Close()
	}
}

// runTie takes the path and the room if it succeeds.
func (a *acceptor) runTie(an *announcement, path *setup.Path) error {
	note, err := path.Receive(an.ctx)
	switch {
	case err != nil:
		return err
	case bytes.Equal(note, tie.Untied()) && an.Stranger == nil && !a.isClosing():
		a.withdraw(an)
		p := a.backlog.takePlace(an.Remote.Addr())
		path.Send(tie.Untied())
		a.fillUntied(p, path)
		return nil
	case !bytes.Equal(note, tie.Connected()):
		return setup.ErrUntied
	case !a.awaitSocket(an):
		return errNoSocket
	}

	var holding bool
	a.backlog.update(func() { holding, an.promised = an.peeking != nil, true })
	if !holding {
		return errNoSecret
	}
	path.Send(tie.Held(an.from, an.to))
	select {
	case s := <-an.shown:
		defer an.cancel()
		return a.prove(an, path, s)
	case <-an.ctx.Done():
		return errNoSecret
	}
}

func (a *acceptor) prove(an *announcement, path *setup.Path, s shownSocket) error {
	path.Send(tie.Proved(s.secret.Proof(tie.Listener, 0, an.Remote, an.Local)))
	if err := path.AwaitSent(an.ctx); err != nil { // the dialer dials again
		a.backlog.dropPlace(s.place)
		_ = s.tcp.Close()
		return err
	}
	a.backlog.fill(s.place, a.openSession(s.secret, nil).start(a.transport, path, s.tcp), nil, true)
	return nil
}

// awaitSocket reports whether the socket has come, which the dialer says has connected.
func (l *listener) awaitSocket(an *announcement) bool {
	for seenAll := false; ; {
		select {
		case <-an.found:
			return true
		default:
		}
		if seenAll {
			return false
		}
		select {
		case <-an.found:
		case <-an.ctx.Done():
			return false
		case <-time.After(socketGrace):
			seenAll = l.search()
		}
	}
}
