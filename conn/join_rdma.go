package conn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"time"

	"github.com/sluice-rdma/sluice/internal/coarse"
	"github.com/sluice-rdma/sluice/internal/hostaddr"
	"github.com/sluice-rdma/sluice/internal/poller"
	"github.com/sluice-rdma/sluice/internal/rc"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/verbs"
	"github.com/sluice-rdma/sluice/internal/wire"
)

// joinRDMA first needs an offer, and a secret that the listener knows. A dialer that has greeted
// gets that in band, and any other by a call on the side: see introduce.go.
func (c *connection) joinRDMA(ctx context.Context, why motive, asked *asking) error {
	host := addrPortOf(c.remote).Addr()
	_, greeted, _ := c.stream.Secret()
	switch {
	case !greeted && !c.rdmaReaches(host):
		return fmt.Errorf("%w: RDMA %w (%w)", syscall.ENETUNREACH, errNoWay, setup.ErrLoopback)
	case c.allowed.has(RDMA) && !greeted && !c.lists(host):
		return reasoned{Unlisted, fmt.Errorf("%s is not in %s or Config.RDMANets; add its network, or auto if it is in a subnet of this host's", host, envRDMANets)}
	}
	if err := c.admits(RDMA); err != nil {
		return err
	}
	// This host's lack of a device is remembered once, and not for each peer.
	if err := c.routeTo(netip.Addr{}, netip.AddrPort{}).try(why, func() error { return c.checkHost(ctx, why) }); err != nil {
		return err
	}

	var offer wire.Offer
	var err error
	if !greeted {
		offer, err = c.introduced(ctx, why)
		// iWARP shares TCP's ports, so no listener is found beside one. A dial that demands RDMA
		// has no use for a plain server, and can ask in band.
		greeted = errors.Is(err, setup.ErrIWARP) && why == byDemand
		if greeted {
			err = c.stream.Greet(wire.Greeting{Messages: c.backend.Messages, Secret: c.secret()})
		}
	}
	if greeted && err == nil {
		offer, err = c.offerFor(ctx, why, asked)
	}
	if err != nil {
		return err
	}

	var failure error
	for _, p := range c.pairsFor(offer.RDMA) {
		err := c.routeTo(p.from, p.to).try(why, func() error { return c.joinAt(ctx, why, p.from, p.to) })
		if err == nil || ctx.Err() != nil || errors.Is(err, errCrowded) { // the other addresses lead to the same listener
			return err
		}
		failure = cmp.Or(failure, err)
	}
	return cmp.Or(failure, errNotOffered)
}

// checkHost ends a little before a dial that demands RDMA would, so that it can name a hung device.
func (c *connection) checkHost(ctx context.Context, why motive) error {
	if why == byDemand {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, c.demandBy-poller.Now())
		defer cancel()
	}
	return setup.CheckHost(ctx, c.setupConfig())
}

// lists reports whether a dial that has not greeted may try RDMA for an address. Under auto,
// resolving the address shows whether its subnet is an RDMA port's.
func (s *settings) lists(ip netip.Addr) bool {
	return covers(s.rdmaNets, ip) || s.autoNets && hostaddr.OnLink(ip) || s.demands() && len(s.rdmaNets) == 0
}

func (c *connection) routeTo(from netip.Addr, to netip.AddrPort) route {
	return route{transport: RDMA, provider: c.backend.RDMA, options: c.fabric, from: from, to: to}
}

func source(ip netip.Addr) netip.AddrPort {
	if !ip.IsValid() {
		return netip.AddrPort{}
	}
	return netip.AddrPortFrom(ip, 0)
}

// joinAt makes a path to the listener that knows the secret, and probes it.
func (c *connection) joinAt(ctx context.Context, why motive, from netip.Addr, to netip.AddrPort) error {
	ctx, cancel := stepContext(ctx, why)
	defer cancel()
	secret, cfg := c.secret(), c.setupConfig()
	var epoch uint32
	cfg.Claim = func(local, remote netip.AddrPort) setup.Claim {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.epoch++
		epoch = c.epoch
		return setup.Claim{ID: secret.ID(), Epoch: epoch, Proof: secret.Proof(wire.Dialer, epoch, local, remote)}
	}
	p, err := setup.Dial(ctx, source(from), to, cfg)
	if err != nil {
		return explainSilence(err, to)
	}
	ep := p.Link.Endpoint()
	if !p.Peer.Claim.Proof.Equal(secret.Proof(wire.Listener, epoch, ep.LocalAddr(), ep.RemoteAddr())) {
		err = errNoProof
	} else if cause := p.AwaitProbe(ctx); cause != nil {
		err = c.explainProbe(ctx, cause, to)
	}
	if err != nil {
		go p.Abort()
		return err
	}
	return c.install(RDMA, rc.New(p, epoch, c.settings.stream.Poll), -1, false)
}

// explainProbe does not blame the fabric for a listener that has gone. The device may say so
// in any way, and a little before TCP does.
func (c *connection) explainProbe(ctx context.Context, cause error, to netip.AddrPort) error {
	ctx, cancel := context.WithTimeout(ctx, rdmaGrace)
	defer cancel()
	if errors.Is(cause, verbs.ErrDisconnected) || c.stream.Await(ctx, c.stream.Socket().HungUp) == nil {
		return fmt.Errorf("%w: the listener gave up the new path (%w); it may be closing", syscall.ECONNREFUSED, cause)
	}
	return fmt.Errorf("the path to %s connected, and did not carry a frame of full size (%w); check that both ends and the switches agree on the MTU", to, cause)
}

func explainSilence(err error, to netip.AddrPort) error {
	if !errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	return fmt.Errorf("%s did not answer within %v; check that it has an RDMA device, and that the network passes RDMA traffic (UDP port 4791 for RoCE): %w", to.Addr(), stepLimit, err)
}

// A server has one or two periods of lookClock to send its first byte, before it is asked whether it
// waits for a join. A timer for each dial would wake a thread each time.
var lookClock = coarse.New(250 * time.Millisecond)

// scheduleLook is for a listener that demands RDMA. It holds the connection back until that has
// joined. It says so only to a dialer that has greeted, whose program may not be reading.
func (c *connection) scheduleLook() {
	host := addrPortOf(c.remote).Addr()
	if !c.greets && (!c.allowed.has(RDMA) || !c.rdmaReaches(host) || !c.lists(host)) {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	due := false
	c.lookTimer = &coarse.Timer{Func: func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		switch {
		case c.closed.Load() || c.stats().BytesRead > 0:
		case due:
			go c.look()
		default:
			due = true
			c.lookTimer.Start(lookClock)
		}
	}}
	c.lookTimer.Start(lookClock)
}

func (c *connection) look() {
	c.mu.Lock()
	joining := c.join != nil || c.info.Tied
	c.mu.Unlock()
	switch {
	case joining:
	case c.greets:
		c.stream.Pump()
	case c.stream.Socket().Idle() && c.isHeldBack():
		c.startJoin(byQuestion)
	}
}
