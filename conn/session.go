package conn

import (
	"context"
	"net"
	"net/netip"
	"time"

	"github.com/sluice-rdma/sluice/internal/engine"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/tie"
)

// probeLimit is how long a new fast path has to carry its probe.
const probeLimit = 3 * time.Second

// A session is a listener's record of a TCP connection that fast paths may join.
type session struct {
	*listener
	secret tie.Secret
	// upgrade gets the paths that join before the connection has started. It is nil on "tcp".
	upgrade *upgrade

	// The backlog's lock guards these. epoch is that of the last request, so that none is
	// taken twice. c is nil until the connection has started.
	epoch uint32
	c     *engine.Conn
}

// openSession is undone by end, or by the end of the connection that start makes.
func (l *listener) openSession(secret tie.Secret, u *upgrade) *session {
	s := &session{listener: l, secret: secret, upgrade: u}
	l.backlog.mu.Lock()
	defer l.backlog.mu.Unlock()
	// A dialer that reuses a secret takes the place of its own connection, and no other's.
	l.sessions[secret.ID()] = s
	return s
}

func (s *session) end() {
	s.backlog.mu.Lock()
	defer s.backlog.mu.Unlock()
	if s.sessions[s.secret.ID()] == s {
		delete(s.sessions, s.secret.ID())
	}
}

func (s *session) start(t Transport, path *setup.Path, tcp *net.TCPConn) *Conn {
	if t != RDMA {
		s.end()
		return newStreamConn(s.network, t, path, s.settings, engine.Tie{Conn: tcp})
	}
	started := make(chan struct{})
	defer close(started)
	switched := func(sw engine.Switch) {
		<-started
		if sw.Cause != engine.Restored {
			s.c.Advertise(s.addrsOn(RDMA))
		}
	}
	c := newStreamConn(s.network, t, path, s.settings, engine.Tie{Conn: tcp, Switched: switched, Ended: s.end})
	s.backlog.update(func() { s.c = engine.Of(c) })
	return c
}

// addrsOn returns where the listener takes fast paths on t now.
func (l *listener) addrsOn(t Transport) []netip.AddrPort {
	for _, f := range l.fastTransports() {
		if f.transport == t && f.keeper != nil {
			return f.keeper.Addrs()
		}
	}
	return nil
}

func (a *acceptor) admitJoin(r setup.Request) (setup.Admission, error) {
	b := &a.backlog
	b.mu.Lock()
	defer b.mu.Unlock()
	s, epoch := a.sessions[r.Bond.ID], r.Bond.Epoch
	switch {
	case s == nil || epoch <= s.epoch || !r.Bond.Digest.Equal(s.secret.Proof(tie.Dialer, epoch, r.Remote, r.Local)):
		return setup.Admission{}, setup.ErrNoSession
	case a.joining == b.size:
		return setup.Admission{}, setup.ErrBacklog
	}
	s.epoch = epoch
	a.joining++
	done := func() { b.update(func() { a.joining-- }) }
	return setup.Admission{
		Bond:   setup.Bond{Kind: setup.Join, ID: r.Bond.ID, Epoch: epoch, Digest: s.secret.Proof(tie.Listener, epoch, r.Remote, r.Local)},
		Failed: done,
		Established: func(path *setup.Path) {
			defer done()
			s.joined(a.transport, path, epoch)
		},
	}, nil
}

// joined takes a path whose handshake has ended. Whoever gets it answers its probe.
func (s *session) joined(t Transport, path *setup.Path, epoch uint32) {
	ctx, cancel := context.WithTimeout(s.life, probeLimit)
	defer cancel()
	note, err := path.Receive(ctx)
	s.backlog.mu.Lock()
	c := s.c
	s.backlog.mu.Unlock()
	switch {
	case err != nil || !note.IsProbe():
		path.Abort()
	case c != nil && t == RDMA:
		c.Offer(path, epoch)
	case s.upgrade == nil || !s.upgrade.offer(&fastPath{Path: path, transport: t}, epoch):
		path.Abort()
	}
}
