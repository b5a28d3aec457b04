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

// findWait is how long a desk of another user has to accept the connection, and so show that it has it.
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
		err = route{transport: SHM, to: c.ends().listener}.try(why, func() error { return c.callDesks(ctx, why) })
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
	for call, err := range desk.Calls(wire.Listener, offer.Port, int(offer.Slot), int(offer.Slot)) {
		if err != nil {
			return err
		}
		return c.shareMemory(ctx, why, call, desk.Request{Verb: desk.Join}, call.UID)
	}
	return desk.ErrNobody
}

var errNotOffered = fmt.Errorf("%w %w: the listener offers none; its own Stats say why", syscall.ECONNREFUSED, setup.ErrRefusedBySluice)

func refusedBy(r setup.Refusal) error {
	return fmt.Errorf("%w %w: %w", syscall.ECONNREFUSED, setup.ErrRefusedBySluice, r)
}

// callDesks tries each desk for the listener's port whose user has the other socket.
func (c *connection) callDesks(ctx context.Context, why motive) error {
	request := desk.Request{Verb: desk.Introduce, Dialer: c.ends().dialer, Listener: c.ends().listener}
	if _, greeted, _ := c.stream.Secret(); greeted {
		request.Verb = desk.Join
	}
	failure := desk.ErrNobody
	for call, err := range desk.Calls(wire.Listener, c.ends().listener.Port(), 0, desk.Slots-1) {
		if err != nil {
			return err
		}
		uid, err := ownerIs(call.UID, c.ends().listener, c.ends().dialer)
		if errors.Is(err, syscall.EACCES) && c.hasAccepted(ctx, call.Slot) {
			uid, err = ownerIs(call.UID, c.ends().listener, c.ends().dialer)
		}
		if err == nil {
			err = c.shareMemory(ctx, why, call, request, uid)
		}
		if !errors.Is(err, setup.Unknown) && !errors.Is(err, syscall.EACCES) {
			return err
		}
		failure = err
	}
	return failure
}

// hasAccepted has a desk accept the connection. Until then that belongs to the user who made the
// listening socket, who may be another, as with socket activation.
func (c *connection) hasAccepted(ctx context.Context, slot int) bool {
	ctx, cancel := context.WithTimeout(ctx, findWait)
	defer cancel()
	for call, err := range desk.Calls(wire.Listener, c.ends().listener.Port(), slot, slot) {
		if err == nil {
			answer, err := call.Ask(ctx, desk.Request{Verb: desk.Find, Dialer: c.ends().dialer, Listener: c.ends().listener})
			return err == nil && answer.Refusal == 0
		}
	}
	return false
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
func (c *connection) shareMemory(ctx context.Context, why motive, call *desk.Call, request desk.Request, uid int) error {
	secret := c.secret()
	request.Messages, request.ID, request.Proof = c.backend.Messages, secret.ID(), shmProof(secret, wire.Dialer)
	if request.Verb == desk.Introduce {
		request.Secret = secret
	}
	ctx, cancel := stepContext(ctx, why)
	defer cancel()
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
