package conn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"

	"github.com/sluice-rdma/sluice/internal/hostaddr"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/tie"
)

var errNoOffer = dialTimeout{fmt.Errorf(
	"the server did not answer within %v; it is stalled, its backlog is full, or it does not listen on the network \"sluice\"", greetingLimit)}

// upgrade is the dialer's side of the handshake on the network "sluice".
func (c *choice) upgrade(ctx context.Context) (*Conn, error) {
	tcp, err := c.connect(ctx)
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { _ = tcp.Close() })
	p, to, epoch, err := c.agree(ctx, tcp)
	if !stop() {
		err = ctx.Err()
	}
	if err != nil {
		if p != nil {
			go p.Abort()
		}
		_ = tcp.Close()
		return nil, err
	}
	_ = tcp.SetDeadline(time.Time{})
	if p == nil {
		return newTCPConn(c.network, tcp), nil
	}
	return c.tied(p, tcp, to, epoch), nil
}

// agree returns the fast path that both ends will use, if any, with its address and epoch.
func (c *choice) agree(ctx context.Context, tcp *net.TCPConn) (p *fastPath, to netip.AddrPort, epoch uint32, err error) {
	_ = tcp.SetDeadline(time.Now().Add(greetingLimit))
	writeErr := tie.WriteGreeting(tcp)
	offer, err := tie.ReadOffer(tcp)
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
		return nil, to, 0, errNoOffer
	case err != nil || writeErr != nil:
		return nil, to, 0, cmp.Or(err, writeErr)
	}
	p, to, epoch = c.joinBest(ctx, &offer, remoteOf(tcp).Addr())
	if p == nil && !c.allowed.has(TCP) {
		return nil, to, 0, c.ruledOut(nil)
	}

	_ = tcp.SetDeadline(time.Now().Add(choiceLimit))
	writeErr = tie.WriteChoice(tcp, tie.Dialer, epoch)
	confirmed, err := tie.ReadChoice(tcp, tie.Listener)
	switch {
	case err != nil || writeErr != nil:
		return p, to, 0, fmt.Errorf("%w: the listener did not confirm the choice of a path; it has closed or stalled, or its Transports rule out TCP: %v", syscall.ECONNREFUSED, c.fallbacks)
	case confirmed != epoch:
		return p, to, 0, fmt.Errorf("%w: the listener lost the path that was chosen", syscall.ECONNRESET)
	}
	return p, to, epoch, nil
}

// joinBest records a Fallback for each transport that it passes over. The epoch is zero
// if that is all of them.
func (c *choice) joinBest(ctx context.Context, offer *tie.Offer, host netip.Addr) (_ *fastPath, to netip.AddrPort, epoch uint32) {
	limit := joinLimit
	if deadline, bounded := ctx.Deadline(); bounded && c.allowed.has(TCP) {
		limit = min(limit, time.Until(deadline)/2) // the rest is TCP's
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	for _, t := range [...]Transport{SHM, RDMA} {
		addrs := offer.SHM
		if t == RDMA {
			addrs = c.likeliestFirst(offer.RDMA, host)
		}
		why := Fallback{t, Refused, "the listener offers none; its own Stats say why"}
		switch {
		case !c.allowed.has(t):
			why, addrs = c.disabled(t), nil
		case t == SHM && len(addrs) > 0 && addrs[0].Addr() != hostaddr.OwnLoopback():
			// Whoever has that name here could only be relaying.
			why.Detail, addrs = "the listener is on another host, or in another network namespace", nil
		}
		for i, addr := range addrs {
			epoch++
			path, failure := c.joinOffered(ctx, t, c.sourceFor(addr, host), addr, offer.Secret, epoch, limit/time.Duration(len(addrs)))
			if path != nil {
				return &fastPath{path, t, offer.Secret}, addr, epoch
			}
			if i == 0 {
				why = failure
			}
		}
		c.fallbacks = append(c.fallbacks, why)
	}
	return nil, to, 0
}

// joinOffered gives one address as long as a "tcp" dial would, and shares its memory of failures.
// With no TCP to fall back on, the address gets all of its share of the time.
func (c *choice) joinOffered(ctx context.Context, t Transport, from, to netip.AddrPort, secret tie.Secret, epoch uint32, share time.Duration) (*setup.Path, Fallback) {
	if t == SHM {
		from = netip.AddrPort{}
	}
	if !c.allowed.has(TCP) || ctx.Err() != nil {
		ctx, cancel := context.WithTimeout(ctx, share)
		defer cancel()
		path, err := c.join(ctx, c.setupConfig(t), from, to, secret, epoch)
		if errors.Is(err, context.DeadlineExceeded) {
			err = fmt.Errorf("%s did not answer in its %v of the dial; check that %v reaches it: %w", to, share.Round(time.Millisecond), t, err)
		}
		if err != nil {
			return nil, fallbackFor(t, err)
		}
		return path, Fallback{}
	}
	offered := &choice{attempt: c.attempt, target: to}
	if f, skip := c.env.cache.lookup(offered.route(), c.env.now()); skip && t == RDMA {
		return nil, f
	}
	fast := offered.startFast(ctx, t, func(ctx context.Context, cfg setup.Config) (*fastPath, error) {
		path, err := c.join(ctx, cfg, from, to, secret, epoch)
		return &fastPath{Path: path, transport: t}, err
	})
	o, overdue := fast.await(ctx)
	switch {
	case overdue != nil:
		fast.abandon(c.env.lateAnswer)
		return nil, *overdue
	case o.err != nil:
		return nil, fallbackFor(t, o.err)
	}
	return o.path.Path, Fallback{}
}
