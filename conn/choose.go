package conn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/sluice-rdma/sluice/internal/hostaddr"
)

const (
	defaultFallbackDelay = 300 * time.Millisecond
	// shmFallbackDelay is long, because a process that is silent on shm is stalled,
	// and would not serve TCP either.
	shmFallbackDelay = 2 * time.Second
	// lateAnswer is how long a dial that TCP has overtaken goes on, to learn
	// whether the peer was only slow.
	lateAnswer = 5 * time.Second

	// How long RDMA is not tried again: for a host that did not answer, and for a
	// port that refused, which costs milliseconds and may be a server restarting.
	silenceMemory = time.Minute
	refusalMemory = 2 * time.Second
)

// choose tries the allowed transports, best first.
func (a *attempt) choose(ctx context.Context, targets []netip.AddrPort) (*Conn, error) {
	if a.demanded != 0 {
		return a.dialEach(ctx, a.demanded, targets)
	}
	var failure error
	for _, t := range [...]Transport{SHM, RDMA} {
		eligible := a.eligible(t, targets)
		if len(eligible) == 0 {
			continue
		}
		dial := a.dialEach
		if a.allowed.has(TCP) {
			dial = a.race
		}
		c, err := dial(ctx, t, eligible)
		if err == nil || ctx.Err() != nil || a.triedTCP {
			return c, err
		}
		failure = err
		a.fallbacks = append(a.fallbacks, fallbackFor(t, err))
	}
	if a.allowed.has(TCP) {
		return a.dialTCP(ctx)
	}
	if failure == nil {
		failure = fmt.Errorf("%w: no allowed transport leads there", syscall.ENETUNREACH)
		for _, f := range a.fallbacks {
			failure = fmt.Errorf("%w; %v", failure, f)
		}
	}
	return nil, fmt.Errorf("%w (%s rules out TCP)", failure, a.limitedBy)
}

// eligible returns the targets that t may be tried for, and notes why if there is
// none. A transport that could never reach them is no fallback.
func (a *attempt) eligible(t Transport, targets []netip.AddrPort) []netip.AddrPort {
	targets = slices.DeleteFunc(slices.Clone(targets), func(target netip.AddrPort) bool {
		return t == SHM && !hostaddr.IsLocal(target.Addr()) || t == RDMA && target.Addr().IsLoopback()
	})
	if len(targets) == 0 {
		return nil
	}
	if !a.allowed.has(t) {
		a.fallbacks = append(a.fallbacks, a.disabled(t))
		return nil
	}
	// Any user of a host can hold the RDMA port beside a plain server's TCP port.
	if t == SHM || len(a.rdmaNets) == 0 && !a.allowed.has(TCP) {
		return targets
	}
	first := targets[0].Addr()
	targets = slices.DeleteFunc(targets, func(target netip.AddrPort) bool { return !covers(a.rdmaNets, target.Addr()) })
	if len(targets) == 0 {
		a.fallbacks = append(a.fallbacks, Fallback{RDMA, Unlisted,
			fmt.Sprintf("%s is not in %s or Config.RDMANets; add its network if you trust its hosts' users", first, envRDMANets)})
		return nil
	}
	if f, ok := recall(a.routeTo(targets[0])); ok && a.allowed.has(TCP) {
		a.fallbacks = append(a.fallbacks, f)
		return nil
	}
	return targets
}

type outcome struct {
	c   *Conn
	err error
}

// race dials t, and TCP as well once t has been silent for a while. If t fails
// before that, TCP is left to the caller.
func (a *attempt) race(ctx context.Context, t Transport, targets []netip.AddrPort) (*Conn, error) {
	route, delay := a.routeTo(targets[0]), shmFallbackDelay
	if t == RDMA {
		delay = cmp.Or(a.fallbackDelay, defaultFallbackDelay)
	}
	fastCtx, stopFast := context.WithCancel(context.WithoutCancel(ctx))
	fast := make(chan outcome, 1)
	go func() {
		defer stopFast()
		c, err := a.dialEach(fastCtx, t, targets)
		fast <- outcome{c, err}
	}()
	learn := func(o outcome) outcome {
		if t == RDMA && !errors.Is(o.err, context.Canceled) {
			learnFrom(route, o.err)
		}
		return o
	}
	abandon := func(after time.Duration) {
		stop := time.AfterFunc(after, stopFast)
		go func() {
			defer stop.Stop()
			learn(<-fast).discard()
		}()
	}

	timer := time.NewTimer(delay)
	defer timer.Stop()
	select {
	case o := <-fast:
		return learn(o).c, o.err
	case <-ctx.Done():
		abandon(0)
		return nil, ctx.Err()
	case <-timer.C:
	}

	silent := Fallback{t, Silent, fmt.Sprintf("the peer did not answer within %v; its process may be stalled", delay)}
	if t == RDMA {
		silent.Detail = fmt.Sprintf("%s did not answer within %v; check that it has an RDMA device and that the network passes RDMA traffic (UDP port 4791 for RoCE), or take it out of %s",
			targets[0].Addr(), delay, envRDMANets)
		remember(route.host(), silent, silenceMemory)
	}
	a.triedTCP = true
	tcpCtx, stopTCP := context.WithCancel(ctx)
	defer stopTCP()
	tcp := make(chan outcome, 1)
	go func() {
		c, err := a.dialTCP(tcpCtx)
		tcp <- outcome{c, err}
	}()
	var slow outcome
	select {
	case o := <-fast:
		if learn(o).err == nil {
			go func() { (<-tcp).discard() }()
			return o.c, nil
		}
		silent, slow = fallbackFor(t, o.err), <-tcp
	case slow = <-tcp:
		if slow.err == nil {
			abandon(lateAnswer)
			break
		}
		// The server may have no TCP port at all.
		select {
		case o := <-fast:
			if learn(o).err == nil {
				return o.c, nil
			}
		case <-ctx.Done():
			abandon(0)
		case <-time.After(lateAnswer):
			abandon(0)
		}
	}
	a.fallbacks = append(a.fallbacks, silent)
	return slow.c, slow.err
}

// discard closes a connection that lost the race. The server sees it end in order.
func (o outcome) discard() {
	if o.err == nil {
		_ = o.c.Close()
	}
}

// A route is what an RDMA dial's outcome is remembered by.
type route struct {
	from netip.Addr
	to   netip.AddrPort
}

func (a *attempt) routeTo(target netip.AddrPort) route { return route{a.local.Addr(), target} }

// host stands for every port.
func (r route) host() route { return route{r.from, netip.AddrPortFrom(r.to.Addr(), 0)} }

type memory struct {
	Fallback
	until time.Time
}

const maxMemories = 4096

var (
	// memoriesMu guards memories.
	memoriesMu sync.Mutex
	memories   = map[route]memory{}
)

func learnFrom(r route, err error) {
	switch {
	case errors.Is(err, syscall.ETIMEDOUT), errors.Is(err, syscall.EHOSTUNREACH):
		remember(r.host(), fallbackFor(RDMA, err), silenceMemory)
		return
	case errors.Is(err, syscall.ECONNREFUSED):
		remember(r, fallbackFor(RDMA, err), refusalMemory)
	case err != nil:
		return
	}
	memoriesMu.Lock()
	defer memoriesMu.Unlock()
	delete(memories, r.host())
}

func remember(r route, f Fallback, d time.Duration) {
	memoriesMu.Lock()
	defer memoriesMu.Unlock()
	for old := range memories {
		if len(memories) < maxMemories {
			break
		}
		delete(memories, old)
	}
	memories[r] = memory{f, time.Now().Add(d)}
}

// recall returns why RDMA is not worth trying. When a silence is old, one dial
// tries again, and the others go on without it meanwhile.
func recall(r route) (Fallback, bool) {
	memoriesMu.Lock()
	defer memoriesMu.Unlock()
	now := time.Now()
	if m, ok := memories[r]; ok && now.Before(m.until) {
		return m.Fallback, true
	}
	delete(memories, r)
	m, ok := memories[r.host()]
	if ok && !now.Before(m.until) {
		memories[r.host()] = memory{m.Fallback, now.Add(lateAnswer)}
		return Fallback{}, false
	}
	return m.Fallback, ok
}

func (a *attempt) dialTCP(ctx context.Context) (*Conn, error) {
	d := net.Dialer{LocalAddr: a.localAddr}
	c, err := d.DialContext(ctx, a.tcpNetwork, a.address)
	if err != nil {
		return nil, err
	}
	return newTCPConn(a.network, c.(*net.TCPConn)), nil
}
