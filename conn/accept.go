package conn

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"time"

	"github.com/sluice-rdma/sluice/internal/engine"
	"github.com/sluice-rdma/sluice/internal/hostaddr"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/socket"
)

// longAgo is a deadline that ends a blocked call.
var longAgo = time.Unix(1, 0)

// acceptSockets moves TCP connections from the kernel's backlog to the listener's.
func (l *listener) acceptSockets() {
	for l.awaitDemand() {
		tcp, err := l.tcp.AcceptTCP()
		switch {
		case err == nil:
			l.socketArrived(tcp)
		case errors.Is(err, os.ErrDeadlineExceeded):
			l.backlog.update(l.answerSearches)
		default:
			l.backlog.fill(l.backlog.takePlace(netip.Addr{}), nil, err, false)
			l.backlog.update(func() { l.failing = true })
		}
	}
}

// awaitDemand reports false once the listener has closed. A connection stays in the kernel's
// backlog unless Accept is in use and has none to return, or a dialer waits for this end to find it.
func (l *listener) awaitDemand() bool {
	b := &l.backlog
	b.mu.Lock()
	defer b.mu.Unlock()
	for b.state == listening {
		l.failing = l.failing && b.plain > 0
		switch {
		case l.use == standingBy:
		case l.upgrades && b.room > 0 && !l.failing:
			return true
		case !l.upgrades && (l.use == accepting && b.plain == 0 || len(l.announced) > 0 && b.plain < b.size && !l.failing):
			return true
		}
		l.endSearches(true)
		b.changed.Wait()
	}
	l.endSearches(true)
	return false
}

// closeSocket also ends acceptSockets. The kernel resets what is queued on a socket that
// closes, although another with SO_REUSEPORT could serve it, so that is taken first.
func (l *listener) closeSocket() {
	if l.plain() {
		_ = l.tcp.Close()
		return
	}
	_ = l.tcp.SetDeadline(longAgo)
	l.running.Wait()
	var queued []*net.TCPConn
	_ = l.tcp.SetDeadline(time.Now().Add(holdLimit)) // in case that dials keep coming
	for l.reusesPort.Load() && socket.Pending(l.tcp) {
		tcp, err := l.tcp.AcceptTCP()
		if err != nil {
			break
		}
		queued = append(queued, tcp)
	}
	_ = l.tcp.Close()
	for _, tcp := range queued {
		l.socketArrived(tcp)
	}
}

func (l *listener) isClosing() bool {
	l.backlog.mu.Lock()
	defer l.backlog.mu.Unlock()
	return l.backlog.state != listening
}

// search has acceptSockets look up from its work, and reports whether it has then seen
// every connection that it is going to for now.
func (l *listener) search() (seenAll bool) {
	answer := make(chan bool, 1)
	l.backlog.update(func() {
		l.searches = append(l.searches, answer)
		if l.backlog.state != listening {
			l.endSearches(true)
			return
		}
		_ = l.tcp.SetDeadline(longAgo) // which fails only after Close
	})
	return <-answer
}

// answerSearches and endSearches need the backlog's lock.
func (l *listener) answerSearches() {
	_ = l.tcp.SetDeadline(time.Time{})
	l.endSearches(!socket.Pending(l.tcp))
}

func (l *listener) endSearches(seenAll bool) {
	for _, answer := range l.searches {
		answer <- seenAll
	}
	l.searches = nil
}

func (l *listener) socketArrived(tcp *net.TCPConn) {
	if l.upgrades {
		l.startUpgrade(tcp)
		return
	}
	from := remoteOf(tcp)
	p := l.backlog.takePlace(from.Addr())
	if a := l.claimAnnouncement(tcp, from); a != nil {
		go l.hold(a, tcp, p)
		return
	}
	l.backlog.fill(p, l.plainConn(tcp), nil, false)
}

func remoteOf(tcp *net.TCPConn) netip.AddrPort { return socketAddr(tcp.RemoteAddr()) }
func localOf(tcp *net.TCPConn) netip.AddrPort  { return socketAddr(tcp.LocalAddr()) }

// socketAddr is not valid for a socket that has lost its address.
func socketAddr(addr net.Addr) netip.AddrPort {
	if a, ok := addr.(*net.TCPAddr); ok {
		return addrPortOf(a)
	}
	return netip.AddrPort{}
}

func (l *listener) plainConn(tcp *net.TCPConn) *Conn {
	c := newTCPConn(l.network, tcp)
	c.fallbacks = l.whyTCP(remoteOf(tcp).Addr())
	return c
}

// whyTCP explains why a TCP client did not get the best transport for its address.
func (l *listener) whyTCP(client netip.Addr) []Fallback {
	best := RDMA
	if hostaddr.IsLocal(client) {
		best = SHM
	}
	for _, fast := range l.fastTransports() {
		if fast.transport != best {
			continue
		}
		if f, missing := fast.fallback(); missing {
			return []Fallback{f}
		}
	}
	if l.upgrades {
		return []Fallback{{best, PeerChoice, "the client chose TCP; its own Fallbacks say why"}}
	}
	return []Fallback{{best, PeerChoice, "the client dialled TCP; have it use conn.Dial, whose Fallbacks then say more"}}
}

// An acceptor takes the requests of one fast transport.
type acceptor struct {
	*listener
	transport Transport
}

func (a *acceptor) Admit(r setup.Request) (setup.Admission, error) {
	wantsTie := r.Bond.Kind == setup.Tie || r.Bond.Kind == setup.TieOnly
	ties := wantsTie && a.tcp != nil && !a.upgrades
	switch {
	case r.Bond.Kind == setup.Join:
		return a.admitJoin(r)
	case a.upgrades, r.Stranger != nil && !ties:
		return setup.Admission{}, errors.Join(setup.ErrUntied, r.Stranger)
	case r.Bond.Kind == setup.TieOnly && !ties, wantsTie && !ties && a.besideAnother(r.Local):
		return setup.Admission{}, setup.ErrNoTie
	case !a.backlog.takeRoom():
		return setup.Admission{}, setup.ErrBacklog
	case ties:
		return a.announce(r), nil
	}
	p := a.backlog.takePlace(r.Remote.Addr())
	return setup.Admission{
		Established: func(path *setup.Path) { a.fillUntied(p, path) },
		Failed: func() {
			a.backlog.dropPlace(p)
			a.backlog.freeRoom()
		},
	}, nil
}

// besideAnother reports whether a "tcp" dial to addr belongs to another server of this host.
// On RDMA, the dialer's list of networks decides that.
func (a *acceptor) besideAnother(addr netip.AddrPort) bool {
	_, taken := socket.ListenerUID(addr)
	return taken && a.transport == SHM
}

func (a *acceptor) fillUntied(p *place, path *setup.Path) {
	a.backlog.fill(p, newStreamConn(a.network, a.transport, path, a.settings, engine.Tie{}), nil, true)
}

// Refused may be called on the goroutine that all connections share, which must not wait for a log.
func (a *acceptor) Refused(peer netip.AddrPort, err error) {
	a.refused.Inc()
	record(func() { ledger.refused++ })
	if a.log.Enabled(context.Background(), slog.LevelWarn) {
		go a.log.Warn("sluice: request refused", "remote", peer, "error", err, "transport", a.transport.String())
	}
}
