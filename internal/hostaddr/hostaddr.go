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
	cached, fetched = nil, time.Now()
	for _, a := range addrs {
		if n, ok := a.(*net.IPNet); ok {
			if addr, ok := netip.AddrFromSlice(n.IP); ok {
				cached = append(cached, addr.Unmap())
			}
		}
	}
	return cached
}

// IsLocal reports whether a connection to addr stays on this host.
func IsLocal(addr netip.Addr) bool {
	return addr.IsLoopback() || addr.IsUnspecified() || slices.Contains(All(), addr.WithZone(""))
}
