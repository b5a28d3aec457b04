package conn

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"slices"
	"time"

	"github.com/sluice-rdma/sluice/internal/desk"
	"github.com/sluice-rdma/sluice/internal/hostaddr"
	"github.com/sluice-rdma/sluice/internal/path"
	"github.com/sluice-rdma/sluice/internal/rc"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/wire"
)

// This file is the listener's side of a join. A path is only ever given to a TCP connection that
// the listener has, so no dialer gets in where TCP would not.

// An admitter is the listener's part of a connection.
type admitter struct {
	// answering says that a goroutine answers an Ask. The connection's mu guards it.
	answering bool

	// The listener's mu guards the rest. counted is the transport under which Accept has counted it, or
	// zero before that. joinedBy is that of its first path.
	counted, joinedBy Transport
	// id is valid if named.
	named bool
	id    wire.ID
	// held, if not nil, ends a connection that is kept from Accept until it has a path.
	held *time.Timer
}

// refusal says why the connection can have no path of t now, or returns zero.
func (c *connection) refusal(t Transport) setup.Refusal {
	err := c.admits(t)
	switch {
	case setup.IsShortage(err):
		return setup.Short
	case err != nil || c.stream.Pinned():
		return setup.Unwilling
	}
	return 0
}

// vacate ends the path of a connection whose dialer has proved itself and wants a new one. That
// has given up the old one, though this end may not have heard of it.
func (c *connection) vacate() setup.Refusal {
	c.giveUp(0, path.ErrPeerLeft)
	ctx, cancel := context.WithTimeout(context.Background(), findWait)
	defer cancel()
	if c.stream.Await(ctx, func() bool { return c.stream.CanInstall() == nil }) != nil {
		return setup.Busy
	}
	return 0
}

// serveDesk answers a dialer on this host.
func (l *listener) serveDesk(call *desk.Call, r desk.Request) {
	var c *connection
	if r.Dialer.Port() != 0 {
		c = l.find(ends{r.Dialer, r.Listener})
	} else {
		c = l.findNamed(r.ID)
	}
	var answer desk.Answer
	refusal := setup.Unknown
	switch {
	case c == nil:
	case r.Verb == desk.Find:
		refusal = 0
	default:
		answer.Proof, refusal = c.takeRing(call, r)
		if refusal != 0 {
			l.noteRefused(addrPortOf(c.remote), SHM, refusal)
		}
	}
	answer.Refusal = uint8(refusal)
	call.Reply(answer)
}

func (c *connection) takeRing(call *desk.Call, r desk.Request) (proof wire.Digest, _ setup.Refusal) {
	uid, direct := call.UID, r.Dialer.Port() != 0
	if refusal := c.refusal(SHM); refusal != 0 {
		return proof, refusal
	}
	if r.Messages != c.backend.Messages {
		return proof, setup.OtherKind
	}
	if direct {
		var err error
		uid, err = ownerIs(call.UID, r.Dialer, r.Listener)
		if err != nil {
			return proof, setup.OtherUser
		}
	}
	if r.Verb == desk.Introduce && (!direct || c.stream.Introduce(r.Secret) != nil) {
		return proof, setup.Unwilling
	}
	if r.Verb == desk.Join && c.stream.Unsure() { // the greeting is on its way
		ctx, cancel := context.WithTimeout(context.Background(), holdLimit)
		defer cancel()
		_ = c.stream.Await(ctx, func() bool { return !c.stream.Unsure() }) // or else there is no secret
	}
	secret, _, ok := c.stream.Secret()
	if !ok {
		return proof, setup.NoGreetings
	}
	if !r.Proof.Equal(shmProof(secret, wire.Dialer)) || !direct && r.Verb != desk.Join {
		return proof, setup.Unknown
	}
	if refusal := c.vacate(); refusal != 0 {
		return proof, refusal
	}
	ring, err := call.Ring(false)
	if err != nil {
		return proof, setup.Short
	}
	if c.install(SHM, ring, uid, direct) != nil {
		return proof, setup.Busy
	}
	return shmProof(secret, wire.Listener), 0
}

// An acceptor is the listener as package setup sees it.
type acceptor listener

func (a *acceptor) Admit(r setup.Request) (setup.Admission, error) {
	l := (*listener)(a)
	if r.Claim.Port != 0 {
		return setup.Admission{}, l.announced(r)
	}
	c, epoch := l.findNamed(r.Claim.ID), r.Claim.Epoch
	if c == nil {
		return setup.Admission{}, setup.Unknown
	}
	secret, _, _ := c.stream.Secret()
	c.mu.Lock()
	proven := epoch > c.epoch && r.Claim.Proof.Equal(secret.Proof(wire.Dialer, epoch, r.Remote, r.Local))
	if proven {
		c.epoch = epoch
	}
	c.mu.Unlock()
	if !proven {
		return setup.Admission{}, setup.Unknown
	}
	if refusal := c.refusal(RDMA); refusal != 0 {
		return setup.Admission{}, refusal
	}
	if refusal := c.vacate(); refusal != 0 {
		return setup.Admission{}, refusal
	}
	return setup.Admission{
		Claim: setup.Claim{Proof: secret.Proof(wire.Listener, epoch, r.Remote, r.Local)},
		Established: func(p *setup.Path) {
			ctx, cancel := context.WithTimeout(context.Background(), demandLimit)
			defer cancel()
			if p.AwaitProbe(ctx) != nil {
				p.Abort()
				return
			}
			_ = c.install(RDMA, rc.New(p, epoch, c.settings.stream.Poll), -1, false) // or else the dialer sees the path end
		},
	}, nil
}

func (a *acceptor) Refused(peer netip.AddrPort, err error) {
	if !errors.Is(err, setup.Unwilling) { // which is the program's choice, or only an answer
		(*listener)(a).noteRefused(peer, RDMA, err)
	}
}

// noteRefused may be called on the goroutine that all connections share, which must not wait for a log.
func (l *listener) noteRefused(peer netip.AddrPort, t Transport, err error) {
	l.refused.Inc()
	record(func() { ledger.refused++ })
	if l.log.Enabled(context.Background(), slog.LevelWarn) {
		go l.log.Warn("sluice: request refused", "remote", peer, "error", err, "transport", t.String())
	}
}

func (o *observer) Greeted(g wire.Greeting) error {
	c := (*connection)(o)
	if g.Messages != c.backend.Messages {
		c.listener.noteRefused(addrPortOf(c.remote), TCP, wire.ErrOtherKind)
		return wire.ErrOtherKind
	}
	c.listener.name(c, g.Secret)
	if c.demands() { // the program will not write before the dialer has joined
		o.Asked()
	} else {
		c.sendOffer(c.listener.offer(false))
	}
	return nil
}

func (o *observer) Asked() {
	c := (*connection)(o)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.listener == nil || c.answering {
		return
	}
	c.answering = true
	go func() {
		ctx, cancel := context.WithTimeout(context.Background(), stepLimit)
		defer cancel()
		c.sendOffer(c.listener.offer(true))
		c.mu.Lock()
		c.answering = false
		c.mu.Unlock()
		c.stream.Answer(ctx)
	}()
}

// sendOffer has an offer go with the program's next Write, if it tells the dialer anything new. One
// that did not might stay unread, and so make a reset of the dialer's exit.
func (c *connection) sendOffer(offer wire.Offer) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if last := c.offer; last == nil || offer.Closed != last.Closed || !slices.Equal(offer.RDMA, last.RDMA) || offer.Final() && !last.Final() {
		c.offer = &offer
		c.stream.Offer(c.offer)
	}
}

// refreshOffer tells the dialer of a busy connection on TCP if its last offer is out of date.
func (c *connection) refreshOffer() {
	c.mu.Lock()
	offered := c.offer != nil
	c.mu.Unlock()
	if offered {
		c.sendOffer(c.listener.offer(false))
	}
}

func (l *listener) offer(wait bool) wire.Offer {
	l.mu.Lock()
	offer, keeper := wire.Offer{Closed: l.closed, Demands: l.demands(), Host: hostaddr.Namespace()}, cmp.Or(l.anywhere.keeper, l.beside.keeper)
	if l.desk != nil {
		offer.Port, offer.Slot = addrPortOf(l.addr).Port(), l.desk.Slot
	}
	l.mu.Unlock()
	if keeper != nil && !offer.Closed && keeper.Err() == nil {
		offer.RDMA, offer.Early = keeper.Addrs(wait), !wait
		// The address that TCP has reached may be one that only the dialer can name, as with a zone.
		if addr := keeper.Addr(); !l.greets || l.backend.Loopback {
			offer.RDMA = slices.Insert(offer.RDMA, 0, netip.AddrPortFrom(netip.IPv6Unspecified(), addr.Port()))
		}
	}
	return offer
}
