package conn

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"time"

	"github.com/sluice-rdma/sluice/internal/desk"
	"github.com/sluice-rdma/sluice/internal/hostaddr"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/socket"
	"github.com/sluice-rdma/sluice/internal/wire"
)

// findWait is how long a desk has to show that it has the connection, if the kernel says otherwise.
const findWait = 200 * time.Millisecond

var errElsewhere = fmt.Errorf("%w: the listener is on another host, or in another network namespace, and shared memory %w", syscall.ENETUNREACH, errNoWay)

// joinSHM finds the listener's desk by the connection's addresses. Where NAT or a proxy has changed
// those, only an offer can name it.
func (c *connection) joinSHM(ctx context.Context, why motive, asked *asking) error {
	_, greeted, _ := c.stream.Secret()
	local := hostaddr.IsLocal(addrPortOf(c.remote).Addr())
	if !local && (!greeted || !c.allowed.has(SHM)) {
		return errElsewhere
	}
	err := c.admits(SHM)
	if err != nil {
		return err
	}
	err = errElsewhere
	if local {
		err = route{transport: SHM, to: c.ends().listener}.try(why, func() error { return c.joinDirectly(ctx, why) })
	}
	if err == nil || !greeted || errors.Is(err, syscall.ETIMEDOUT) || errors.Is(err, setup.ErrRefusedBySluice) && !errors.Is(err, setup.Unknown) && !errors.Is(err, setup.OtherUser) {
		return err
	}

	offer, err := c.offerFor(ctx, why, asked)
	switch {
	case err != nil:
		return err
	case offer.Host != hostaddr.Namespace(): // whoever has that name here could only be relaying
		return errElsewhere
	case offer.Port == 0:
		return errNotOffered
	}
	call, err := desk.Dial(wire.Listener, offer.Port, int(offer.Slot), int(offer.Slot))
	if err != nil {
		return err
	}
	defer call.Close()
	ctx, cancel := stepContext(ctx, why)
	defer cancel()
	return c.shareMemory(ctx, call, desk.Request{Verb: desk.Join}, call.UID)
}

var errNotOffered = fmt.Errorf("%w %w: the listener offers none; its own Stats say why", syscall.ECONNREFUSED, setup.ErrRefusedBySluice)

func refusedBy(r setup.Refusal) error {
	return fmt.Errorf("%w %w: %w", syscall.ECONNREFUSED, setup.ErrRefusedBySluice, r)
}

// joinDirectly offers a ring at the desk that has the connection, if its user has the other socket.
func (c *connection) joinDirectly(ctx context.Context, why motive) error {
	ctx, cancel := stepContext(ctx, why)
	defer cancel()
	call, err := c.callPeer(ctx, wire.Listener)
	if err != nil {
		return err
	}
	defer call.Close()
	e := c.ends()
	uid, err := ownerIs(call.UID, e.listener, e.dialer)
	if err != nil {
		return err
	}
	request := desk.Request{Verb: desk.Introduce, Dialer: e.dialer, Listener: e.listener}
	if _, greeted, _ := c.stream.Secret(); greeted {
		request.Verb = desk.Join
	}
	return c.shareMemory(ctx, call, request, uid)
}

// callPeer calls the desk that has the other end. It asks all for the port at once, so that a process
// which has stalled holds up only its own connections.
func (c *connection) callPeer(ctx context.Context, peer wire.Role) (*desk.Call, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	type answer struct {
		slot int
		err  error
	}
	port, answers, asked := c.ends().listener.Port(), make(chan answer, desk.Slots), 0
	call, failure := desk.Dial(peer, port, 0, desk.Slots-1)
	for failure == nil {
		asked++
		go func(call *desk.Call) { answers <- answer{call.Slot, c.findAt(ctx, call)} }(call)
		call, failure = desk.Dial(peer, port, call.Slot+1, desk.Slots-1)
	}
	for range asked {
		a := <-answers
		if a.err == nil {
			return desk.Dial(peer, port, a.slot, a.slot)
		}
		if errors.Is(failure, desk.ErrNobody) || errors.Is(failure, setup.Unknown) { // any other says more
			failure = a.err
		}
	}
	return nil, failure
}

// findAt returns nil if the desk has the other end, and its user that socket. It closes the call. The user
// is checked last: until a listener has accepted, that is the one who made the listening socket.
func (c *connection) findAt(ctx context.Context, call *desk.Call) error {
	defer call.Close()
	e, theirs, ours := c.ends(), endOf(c.remote), endOf(c.local)
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer time.AfterFunc(findWait, func() {
		if _, err := ownerIs(call.UID, theirs, ours); err != nil || !socket.MayHold(call.PID, theirs, ours) {
			cancel(setup.Unknown)
		}
	}).Stop()
	answer, err := call.Ask(ctx, desk.Request{Verb: desk.Find, Dialer: e.dialer, Listener: e.listener})
	// A nudge is harmless, so a dialer need not be told from others.
	if _, err := ownerIs(call.UID, theirs, ours); err != nil && (c.listener == nil || call.UID >= 0) {
		return err
	}
	if answer.Refusal != 0 || errors.Is(context.Cause(ctx), setup.Unknown) && err != nil {
		return refusedBy(setup.Unknown)
	}
	return err
}

// ownerIs returns the user who has the TCP socket with these addresses, and fails unless that is
// caller. Root may speak for anybody, as it does for a process that has dropped its privileges.
func ownerIs(caller int, local, remote netip.AddrPort) (int, error) {
	owner, err := socket.Owner(local, remote)
	owner = desk.Mapped(owner)
	switch {
	case err != nil:
		return 0, fmt.Errorf("%w (%w)", refusedBy(setup.Unknown), err)
	case caller < 0 || owner < 0:
		return 0, fmt.Errorf(`%w: the peer's user has no mapping in this user namespace, so it cannot be told from others; use the network "sluice"`, syscall.EACCES)
	case caller != owner && caller != 0:
		return 0, fmt.Errorf("%w: the peer on shm runs as uid %d, and the one on TCP as uid %d", syscall.EACCES, caller, owner)
	}
	return owner, nil
}

// shareMemory offers a ring at a desk that is known to be the listener's, or can prove that.
func (c *connection) shareMemory(ctx context.Context, call *desk.Call, request desk.Request, uid int) error {
	secret := c.secret()
	request.Messages, request.ID, request.Proof = c.backend.Messages, secret.ID(), shmProof(secret, wire.Dialer)
	if request.Verb == desk.Introduce {
		request.Secret = secret
	}
	answer, err := call.Ask(ctx, request)
	switch {
	case err != nil:
		return err
	case answer.Refusal != 0:
		return refusedBy(setup.Refusal(answer.Refusal))
	case !answer.Proof.Equal(shmProof(secret, wire.Listener)):
		return errNoProof
	}
	if err := c.stream.Introduce(secret); err != nil {
		return err
	}
	ring, err := call.Ring(true)
	if err != nil {
		return err
	}
	return c.install(SHM, ring, uid, request.Dialer.IsValid())
}

var errNoProof error = reasoned{Unproven, errors.New("the listener there did not prove that it has this TCP connection")}

func shmProof(secret wire.Secret, by wire.Role) wire.Digest {
	return secret.Proof(by, 0, netip.AddrPort{}, netip.AddrPort{})
}

// secret returns the connection's, or the one that it is going to be introduced with.
func (c *connection) secret() wire.Secret {
	if secret, _, ok := c.stream.Secret(); ok {
		return secret
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.proposed == nil {
		c.proposed = new(wire.NewSecret())
	}
	return *c.proposed
}
