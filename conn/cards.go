package conn

import (
	"hash/maphash"
	"net/netip"
	"slices"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/hostaddr"
	"github.com/sluice-rdma/sluice/internal/setup"
)

// A pair is the two addresses of a path, and so its two cards. With no from, the route chooses.
type pair struct {
	from netip.Addr
	to   netip.AddrPort
}

// A layout is what the choice of a pair depends on.
type layout struct {
	// peer is the other end's address on TCP, and pinned this end's if the dial has named it.
	peer, pinned netip.Addr
	// neighbours returns this host's addresses in the subnet of its argument.
	neighbours func(netip.Addr) []netip.Addr
	// fastest returns those of this host's addresses whose ports work, and are not much slower than the best.
	fastest func([]netip.Addr) []netip.Addr
}

// turns counts the joins to each listener, give or take those that share a hash. That also sets
// the first turn, so that clients with one connection each spread too.
var (
	turns    [64]atomic.Uint32
	turnSeed = maphash.MakeSeed()
)

// pairsFor returns the pairs to try, in order.
func (c *connection) pairsFor(offered []netip.AddrPort) []pair {
	remote, cfg := addrPortOf(c.remote), c.setupConfig()
	l := layout{peer: remote.Addr(), neighbours: hostaddr.Neighbours, fastest: func(ips []netip.Addr) []netip.Addr { return setup.Fastest(cfg, ips) }}
	if c.bound {
		l.pinned = addrPortOf(c.local).Addr()
	}
	var addrs []netip.AddrPort
	for _, addr := range offered {
		switch ip := addr.Addr(); {
		case ip == l.peer.WithZone(""), ip.IsUnspecified(): // which stands for that
			addr = netip.AddrPortFrom(l.peer, addr.Port())
		case ip.IsMulticast() || hostaddr.Scoped(ip):
			continue
		}
		if c.rdmaReaches(addr.Addr()) && !slices.Contains(addrs, addr) {
			addrs = append(addrs, addr)
		}
	}
	hash := maphash.Comparable(turnSeed, remote)
	return l.order(addrs, turns[hash%uint64(len(turns))].Add(1)+uint32(hash>>48))
}

// order starts with the pairs that share the load, from the one whose turn it is. The others
// follow for when those fail: to the peer's address on TCP, to this host's subnets, and the rest.
func (l layout) order(addrs []netip.AddrPort, turn uint32) (pairs []pair) {
	rank := func(to netip.AddrPort) int {
		switch {
		case to.Addr() == l.peer:
			return 0
		case len(l.neighbours(to.Addr())) > 0:
			return 1
		}
		return 2
	}
	slices.SortStableFunc(addrs, func(x, y netip.AddrPort) int { return rank(x) - rank(y) })
	if equals := l.equals(addrs); len(equals) > 0 {
		first := turn % uint32(len(equals))
		pairs = slices.Concat(equals[first:], equals[:first])
	}
	for _, to := range addrs {
		// A route outlives its link, so where there is a choice each card is named.
		sources := l.neighbours(to.Addr())
		switch {
		case l.pinned.IsValid() && to.Addr() == l.peer:
			sources = []netip.Addr{l.pinned}
		case slices.Contains(sources, to.Addr()): // whose card the dialer may have been told to leave alone
			sources = []netip.Addr{to.Addr(), {}}
		case len(sources) == 0:
			sources = []netip.Addr{{}}
		}
		for _, from := range sources {
			if p := (pair{from, to}); !slices.Contains(pairs, p) {
				pairs = append(pairs, p)
			}
		}
	}
	return pairs
}

// equals returns the pairs that share the load, so ordered that one after the other differ at both
// ends. Only a common subnet is a reason to think that a pair works.
func (l layout) equals(addrs []netip.AddrPort) (pairs []pair) {
	if l.pinned.IsValid() {
		return nil
	}
	sources := make([][]netip.Addr, len(addrs))
	for i, to := range addrs {
		sources[i] = l.neighbours(to.Addr())
		if to.Addr().Is4() != l.peer.Is4() {
			sources[i] = nil
		} else if slices.Contains(sources[i], to.Addr()) {
			sources[i] = []netip.Addr{to.Addr()}
		}
	}
	all := slices.Concat(sources...)
	if len(all) < 2 {
		return nil
	}
	good := l.fastest(all)
	for round := range all {
		for i, to := range addrs {
			if n := len(sources[i]); round < n && slices.Contains(good, sources[i][(round+i)%n]) {
				pairs = append(pairs, pair{sources[i][(round+i)%n], to})
			}
		}
	}
	return pairs
}
