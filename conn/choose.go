package conn

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/sluice-rdma/sluice/internal/hostaddr"
	"github.com/sluice-rdma/sluice/internal/setup"
)

// A dialEnv is the state that dials share, with their clock. The process has one,
// and tests make their own.
type dialEnv struct {
	// cache holds the routes on which RDMA failed, filtered those on which only TCP did, and
	// unproven those whose listener on SHM or RDMA could not be tied.
	cache, filtered negativeCache
	unproven        [2]negativeCache
	rejoins         rejoins

	now func() time.Time
	// localDelay is how long this host may take to send its request before TCP is tried as well.
	localDelay time.Duration
	// lateAnswer is how long a dial that TCP has overtaken goes on, to learn
	// whether the peer was only slow.
	lateAnswer time.Duration
	// rdmaReaches reports whether RDMA can be tried for an address.
	rdmaReaches func(netip.Addr) bool
}

var processEnv = dialEnv{
	now:         time.Now,
	localDelay:  2 * time.Second,
	lateAnswer:  5 * time.Second,
	rdmaReaches: func(addr netip.Addr) bool { return !addr.IsLoopback() },
}

func (e *dialEnv) untieable(t Transport) *negativeCache { return &e.unproven[t-SHM] }

func (a *attempt) rdmaReaches(ip netip.Addr) bool { return a.backend.Loopback || a.env.rdmaReaches(ip) }

// A choice is the part of a dial that goes to one address.
type choice struct {
	*attempt
	target    netip.AddrPort
	fallbacks []Fallback
	triedTCP  bool
}

// choose tries the allowed transports, best first.
func (c *choice) choose(ctx context.Context) (*Conn, error) {
	ctx, cancel := context.WithCancel(ctx) // which frees the port that a tie has announced
	defer cancel()
	switch {
	case c.upgrades:
		return c.upgrade(ctx)
	case c.demanded != 0:
		return c.dialUntied(ctx, c.demanded)
	}
	var failure error
	for _, t := range [...]Transport{SHM, RDMA} {
		if !c.eligible(t) {
			continue
		}
		conn, err := c.try(ctx, t)
		if err == nil || ctx.Err() != nil || c.triedTCP {
			return conn, err
		}
		failure = err
		c.fallbacks = append(c.fallbacks, fallbackFor(t, err))
	}
	if c.allowed.has(TCP) {
		return c.dialTCP(ctx)
	}
	return nil, c.ruledOut(failure)
}

// ruledOut is the error of a dial that only TCP could have served. failure may be nil.
func (c *choice) ruledOut(failure error) error {
	if failure == nil {
		failure = fmt.Errorf("%w: no allowed transport leads there", syscall.ENETUNREACH)
		for _, f := range c.fallbacks {
			failure = fmt.Errorf("%w; %v", failure, f)
		}
	}
	return fmt.Errorf("%w (%s rules out TCP)", failure, c.limitedBy)
}

func (c *choice) try(ctx context.Context, t Transport) (*Conn, error) {
	if !c.allowed.has(TCP) || ctx.Err() != nil {
		return c.dialUntied(ctx, t)
	}
	o := c.race(ctx, t)
	if o.err != nil || o.path == nil {
		return o.c, o.err
	}
	c.triedTCP = false // if it was, it lost
	return c.complete(ctx, o.path)
}

// eligible reports whether t may be tried, and records a Fallback if not. It records
// nothing for a transport that could never reach the address.
func (c *choice) eligible(t Transport) bool {
	ip := c.target.Addr()
	var f Fallback
	switch {
	case t == SHM && !hostaddr.IsLocal(ip), t == RDMA && !c.rdmaReaches(ip):
		return false
	case !c.allowed.has(t):
		f = c.disabled(t)
	case t == RDMA && !covers(c.rdmaNets, ip) && !c.unlistedWillDo():
		// Any user of a host can hold the RDMA port beside a plain server's TCP port.
		f = Fallback{RDMA, Unlisted, fmt.Sprintf("%s is not in %s or Config.RDMANets; add its network if you trust its hosts' users, or auto if it is in a subnet of this host's", ip, envRDMANets)}
	case c.allowed.has(TCP):
		f, _ = c.env.untieable(t).lookup(c.route(), c.env.now())
		if f.Reason == "" && t == RDMA {
			f, _ = c.env.cache.lookup(c.route(), c.env.now())
		}
	}
	if f.Reason != "" {
		c.fallbacks = append(c.fallbacks, f)
	}
	return f.Reason == ""
}

// unlistedWillDo reports whether RDMA may be tried for an address that is in no listed network.
// Under auto, resolving the address shows whether its subnet is an RDMA port's.
func (c *choice) unlistedWillDo() bool {
	if !c.allowed.has(TCP) {
		return len(c.rdmaNets) == 0
	}
	return c.autoNets && hostaddr.OnLink(c.target.Addr())
}

func (c *choice) route() route { return route{c.local.Addr(), c.target} }

func (c *choice) dialUntied(ctx context.Context, t Transport) (*Conn, error) {
	p := &fastPath{transport: t}
	if err := c.handshake(ctx, p, c.setupConfig(t)); err != nil {
		return nil, err
	}
	return c.untied(p), nil
}

// handshake sets p's Path.
func (c *choice) handshake(ctx context.Context, p *fastPath, cfg setup.Config) (err error) {
	if err := ctx.Err(); err != nil {
		return err
	}
	if p.transport == RDMA && !c.rdmaReaches(c.target.Addr()) {
		return setup.ErrLoopback
	}
	p.Path, err = setup.Dial(ctx, c.source(), c.target, cfg)
	return err
}

// source returns the local address, which is not valid if any will do.
func (c *choice) source() netip.AddrPort {
	switch ip, port := c.local.Addr(), c.local.Port(); {
	case ip.IsValid() && !ip.IsUnspecified():
		return c.local
	case port == 0:
		return netip.AddrPort{}
	case c.target.Addr().Is4():
		return netip.AddrPortFrom(netip.IPv4Unspecified(), port)
	default:
		return netip.AddrPortFrom(netip.IPv6Unspecified(), port)
	}
}

func (c *choice) dialTCP(ctx context.Context) (*Conn, error) {
	tcp, err := c.connect(ctx)
	if err != nil {
		return nil, err
	}
	return newTCPConn(c.network, tcp), nil
}

func (c *choice) connect(ctx context.Context) (*net.TCPConn, error) {
	d := c.tcpDialer
	if c.upgrades {
		d.SetMultipathTCP(false) // as for any socket that may be tied
	}
	tcp, err := d.DialContext(ctx, c.tcpNetwork, c.target.String())
	if err != nil {
		return nil, err
	}
	return tcp.(*net.TCPConn), nil
}
