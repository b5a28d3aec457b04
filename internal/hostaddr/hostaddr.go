// Package hostaddr knows which IP addresses belong to this host.
package hostaddr

import (
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"
)

// maxAge bounds how long a new or removed address goes unnoticed. Asking the
// kernel takes about as long as a whole dial.
const maxAge = time.Second

var (
	// mu guards the variables below.
	mu      sync.Mutex
	cached  []netip.Addr
	subnets []netip.Prefix
	fetched time.Time
)

// All returns the addresses of the host's interfaces, without zones. The caller
// must not change the slice.
func All() []netip.Addr {
	mu.Lock()
	defer mu.Unlock()
	if time.Since(fetched) < maxAge {
		return cached
	}
	addrs, err := net.InterfaceAddrs()
	if err != nil { // a sandbox may forbid it; loopback still counts as local
		return cached
	}
	cached, subnets, fetched = convert(addrs), nil, time.Now()
	for _, a := range addrs {
		if subnet, err := netip.ParsePrefix(a.String()); err == nil {
			subnets = append(subnets, subnet)
		}
	}
	return cached
}

// OnLink reports whether addr is in the subnet of one of the host's interfaces.
func OnLink(addr netip.Addr) bool { return len(Neighbours(addr.WithZone(""))) > 0 }

// Neighbours returns the host's addresses whose subnets hold addr. One with a zone has none.
func Neighbours(addr netip.Addr) (own []netip.Addr) {
	All()
	mu.Lock()
	defer mu.Unlock()
	for _, subnet := range subnets {
		if subnet.Contains(addr) {
			own = append(own, subnet.Addr())
		}
	}
	return own
}

func convert(addrs []net.Addr) (ips []netip.Addr) {
	for _, a := range addrs {
		if n, ok := a.(*net.IPNet); ok {
			if ip, ok := netip.AddrFromSlice(n.IP); ok {
				ips = append(ips, ip.Unmap())
			}
		}
	}
	return ips
}

// IsLocal reports whether a connection to addr stays on this host. The host's link-local
// address on one link can be another host's on the next.
func IsLocal(addr netip.Addr) bool {
	listed := addr.IsLoopback() || addr.IsUnspecified() || slices.Contains(All(), addr.WithZone(""))
	if !listed || !Scoped(addr) {
		return listed
	}
	ifi := Zone(addr)
	return ifi != nil && has(ifi, addr)
}
