package conn

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/sluice-rdma/sluice/internal/tie"
)

const (
	// greetingLimit is how long either end waits for the other's first bytes.
	greetingLimit = 5 * time.Second
	// joinLimit is how long a dialer tries the listener's offers, and choiceLimit how long
	// the listener waits for the result.
	joinLimit   = 5 * time.Second
	choiceLimit = 3 * joinLimit
)

// An upgrade is the listener's side of one handshake on the network "sluice".
type upgrade struct {
	// mu guards the fields below. path is the last that has joined, with its epoch.
	mu     sync.Mutex
	path   *fastPath
	epoch  uint32
	chosen bool
}

// offer takes a path and answers its probe, unless the dialer has chosen already.
func (u *upgrade) offer(p *fastPath, epoch uint32) bool {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.chosen || epoch < u.epoch {
		return false
	}
	if u.path != nil {
		go u.path.Abort()
	}
	u.path, u.epoch = p, epoch
	p.Probe()
	return true
}

// choose returns the path of that epoch, or nil, and ends any other.
func (u *upgrade) choose(epoch uint32) *fastPath {
	u.mu.Lock()
	defer u.mu.Unlock()
	p := u.path
	u.path, u.chosen = nil, true
	if p != nil && epoch != u.epoch {
		go p.Abort()
		return nil
	}
	return p
}

// startUpgrade goes beyond the backlog's room only for a listener that is closing.
func (l *listener) startUpgrade(tcp *net.TCPConn) {
	b := &l.backlog
	b.update(func() { b.room, b.arriving = b.room-1, b.arriving+1 })
	go func() {
		defer b.update(func() { b.arriving-- })
		if err := l.upgrade(tcp); err != nil {
			b.freeRoom()
			(&acceptor{l, TCP}).Refused(remoteOf(tcp), err)
			_ = tcp.Close()
		}
	}()
}

// upgrade takes the socket and the room if it succeeds.
func (l *listener) upgrade(tcp *net.TCPConn) error {
	stop := context.AfterFunc(l.life, func() { _ = tcp.Close() })
	defer stop()
	_ = tcp.SetDeadline(time.Now().Add(greetingLimit))
	if err := tie.ReadGreeting(tcp); err != nil {
		_, _ = fmt.Fprintf(tcp, "This port speaks Sluice: dial it with package conn and the network \"sluice\".\r\n")
		return err
	}

	u := new(upgrade)
	s := l.openSession(tie.NewSecret(), u)
	fast, epoch, err := l.agree(tcp, s)
	if err == nil && fast == nil && !l.allowed.has(TCP) {
		err = fmt.Errorf("the dialer found no fast path, and %s rules out TCP", l.limitedBy)
	}
	if err != nil {
		s.end()
		return err
	}

	p := l.backlog.takePlace(remoteOf(tcp).Addr())
	_ = tie.WriteChoice(tcp, tie.Listener, epoch) // a failure is the program's to find
	if !stop() {
		s.end()
		l.backlog.dropPlace(p)
		if fast != nil {
			fast.Abort()
		}
		return net.ErrClosed
	}
	_ = tcp.SetDeadline(time.Time{})
	if fast == nil {
		s.end()
		l.backlog.fill(p, l.plainConn(tcp), nil, true)
	} else {
		l.backlog.fill(p, s.start(fast.transport, fast.Path, tcp), nil, true)
	}
	return nil
}

// agree makes the offer, and returns the path that the dialer chose, or nil and zero for none.
func (l *listener) agree(tcp *net.TCPConn, s *session) (*fastPath, uint32, error) {
	offer := tie.Offer{Secret: s.secret, SHM: l.addrsOn(SHM), RDMA: l.addrsOn(RDMA)}
	_ = tcp.SetDeadline(time.Now().Add(choiceLimit))
	_, writeErr := tcp.Write(offer.Append(nil))
	epoch, err := tie.ReadChoice(tcp, tie.Dialer)
	if err := cmp.Or(writeErr, err); err != nil {
		s.upgrade.choose(0)
		return nil, 0, err
	}
	if fast := s.upgrade.choose(epoch); fast != nil {
		return fast, epoch, nil
	}
	return nil, 0, nil
}
