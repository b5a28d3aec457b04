package conn

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
)

// errLoopback keeps a private listener private: rdma_cm takes 127.0.0.1 to mean
// every device.
var errLoopback = errors.New("RDMA has no loopback address; use the address of an interface with an RDMA device, or the network \"shm\"")

// lookup resolves address as package net does. An empty host gives one address
// that is not valid, and a host name its IPv4 addresses first.
func (s *settings) lookup(ctx context.Context, address string) ([]netip.AddrPort, error) {
	if address == "" {
		address = ":0"
	}
	host, service, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	port, err := net.DefaultResolver.LookupPort(ctx, "tcp", service)
	if err != nil {
		return nil, err
	}
	var ips []netip.Addr
	if ip, err := netip.ParseAddr(host); err == nil || host == "" {
		ips = append(ips, ip)
	} else if ips, err = net.DefaultResolver.LookupNetIP(ctx, s.ipNetwork, host); err != nil {
		return nil, err
	}
	var addrs []netip.AddrPort
	for _, ip := range ips {
		if ip = ip.Unmap(); s.ipNetwork == "ip4" && ip.Is6() || s.ipNetwork == "ip6" && ip.Is4() {
			continue
		}
		addrs = append(addrs, netip.AddrPortFrom(ip, uint16(port)))
	}
	if len(addrs) == 0 {
		return nil, &net.AddrError{Err: "no suitable address found", Addr: host}
	}
	slices.SortStableFunc(addrs, func(a, b netip.AddrPort) int { return a.Addr().BitLen() - b.Addr().BitLen() })
	return addrs, nil
}

// dialTarget replaces an empty or unspecified host with the local system.
func (s *settings) dialTarget(addr netip.AddrPort) netip.AddrPort {
	switch ip := addr.Addr(); {
	case ip.IsValid() && !ip.IsUnspecified():
		return addr
	case ip.Is6() || s.ipNetwork == "ip6":
		return netip.AddrPortFrom(netip.IPv6Loopback(), addr.Port())
	}
	return netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), addr.Port())
}

// listenTarget replaces an empty or unspecified host with the wildcard. As in
// package net, that covers both families unless the network names one.
func (s *settings) listenTarget(addr netip.AddrPort) netip.AddrPort {
	switch ip := addr.Addr(); {
	case ip.IsValid() && !ip.IsUnspecified():
		return addr
	case s.ipNetwork == "ip4":
		return netip.AddrPortFrom(netip.IPv4Unspecified(), addr.Port())
	}
	return netip.AddrPortFrom(netip.IPv6Unspecified(), addr.Port())
}

func addrPortOf(addr *net.TCPAddr) netip.AddrPort {
	ap := addr.AddrPort()
	return netip.AddrPortFrom(ap.Addr().Unmap(), ap.Port())
}
