package setup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"syscall"

	"github.com/sluice-rdma/sluice/internal/hostaddr"
)

// ErrLoopback keeps a private listener private: rdma_cm takes 127.0.0.1 to mean
// every device.
var ErrLoopback = errors.New("RDMA has no loopback address; use the address of an interface with an RDMA device, or the network \"shm\"")

// A Family is the kinds of address that a network takes, named as package net does.
type Family string

// The families.
const (
	AnyFamily Family = "ip"
	IPv4      Family = "ip4"
	IPv6      Family = "ip6"
)

func (f Family) takes(ip netip.Addr) bool {
	return (f != IPv4 || !ip.Is6()) && (f != IPv6 || !ip.Is4())
}

// DialAddrs returns the addresses that package net would dial from local, in its order.
// local is not valid if any will do, and a nil r is the default resolver.
func (f Family) DialAddrs(ctx context.Context, r *net.Resolver, address string, local netip.Addr) (targets []netip.AddrPort, err error) {
	if address == "" {
		return nil, &net.AddrError{Err: "missing address"}
	}
	ips, port, err := f.lookup(ctx, r, address)
	if err != nil {
		return nil, err
	}
	for _, ip := range ips {
		if isWildcard(ip) {
			ip = f.ownHost(ip, local)
		}
		if ip.Zone() == "" && hostaddr.Scoped(ip) {
			ip = ip.WithZone(local.Zone())
		}
		if f.takes(ip) && (isWildcard(local) || local.Is4() == ip.Is4()) {
			targets = append(targets, netip.AddrPortFrom(ip, port))
		}
	}
	if len(targets) == 0 {
		return nil, &net.AddrError{Err: "no address of LocalAddr's family found", Addr: address}
	}
	return targets, nil
}

// ownHost returns where a dial to a wildcard leads.
func (f Family) ownHost(wildcard, local netip.Addr) netip.Addr {
	switch {
	case isWildcard(local) && (wildcard.Is6() || f == IPv6), !isWildcard(local) && local.Is6():
		return netip.IPv6Loopback()
	case isWildcard(local), wildcard.Is6():
		return netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	return local
}

// ListenAddr returns the address that package net would listen on. As there, a wildcard
// covers both families unless the network names one.
func (f Family) ListenAddr(ctx context.Context, address string) (netip.AddrPort, error) {
	if address == "" {
		address = ":0"
	}
	ips, port, err := f.lookup(ctx, nil, address)
	if err != nil {
		return netip.AddrPort{}, err
	}
	want6 := strings.Contains(address, "[")
	ip := ips[max(0, slices.IndexFunc(ips, func(ip netip.Addr) bool { return ip.Is6() == want6 }))]
	switch {
	case !isWildcard(ip):
	case f == IPv4:
		ip = netip.IPv4Unspecified()
	default:
		ip = netip.IPv6Unspecified()
	}
	return netip.AddrPortFrom(ip, port), nil
}

func isWildcard(ip netip.Addr) bool { return !ip.IsValid() || ip.IsUnspecified() }

// lookup gives an empty host one address that is not valid.
func (f Family) lookup(ctx context.Context, r *net.Resolver, address string) ([]netip.Addr, uint16, error) {
	r = cmp.Or(r, net.DefaultResolver)
	host, service, err := net.SplitHostPort(address)
	if err != nil {
		return nil, 0, err
	}
	port, err := r.LookupPort(ctx, "tcp", service)
	if err != nil {
		return nil, 0, err
	}
	ips, err := f.lookupHost(ctx, r, host)
	if err != nil {
		return nil, 0, err
	}
	for i, ip := range ips {
		ips[i] = hostaddr.Canonical(ip)
	}
	if len(ips) == 1 && ips[0] == netip.IPv6Unspecified() {
		ips = append(ips, netip.IPv4Unspecified())
	}
	ips = slices.DeleteFunc(ips, func(ip netip.Addr) bool { return !f.takes(ip) })
	if len(ips) == 0 {
		return nil, 0, &net.AddrError{Err: "no suitable address found", Addr: host}
	}
	return ips, uint16(port), nil
}

func (f Family) lookupHost(ctx context.Context, r *net.Resolver, host string) (ips []netip.Addr, err error) {
	if ip, err := netip.ParseAddr(host); err == nil || host == "" {
		return []netip.Addr{ip}, nil
	}
	if f == IPv4 {
		return r.LookupNetIP(ctx, string(f), host)
	}
	// Only this call keeps the zones, which a hosts file can give.
	found, err := r.LookupIPAddr(ctx, host)
	for _, a := range found {
		ip, _ := netip.AddrFromSlice(a.IP)
		ips = append(ips, ip.WithZone(a.Zone))
	}
	return ips, err
}

// checkZone gives the error of a socket for a link-local address that names no interface.
func checkZone(ip netip.Addr) error {
	if hostaddr.Scoped(ip) && hostaddr.Zone(ip) == nil {
		return fmt.Errorf("%w: the link-local address %s needs a zone that is an interface of this host, as in %s%%eth0", syscall.EINVAL, ip, ip.WithZone(""))
	}
	return nil
}
