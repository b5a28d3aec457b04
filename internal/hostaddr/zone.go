package hostaddr

import (
	"cmp"
	"net"
	"net/netip"
	"slices"
	"strconv"
)

// Scoped reports whether addr means something only with a zone.
func Scoped(addr netip.Addr) bool { return addr.Is6() && !addr.Is4In6() && addr.IsLinkLocalUnicast() }

// Zone returns the interface that addr's zone names or numbers, or nil.
func Zone(addr netip.Addr) *net.Interface {
	if addr.Zone() == "" {
		return nil
	}
	ifi, err := net.InterfaceByName(addr.Zone())
	if err != nil {
		index, _ := strconv.Atoi(addr.Zone())
		ifi, _ = net.InterfaceByIndex(index)
	}
	return ifi
}

// Canonical returns addr as a socket reports it: IPv4 in its own form, and a zone only on
// a link-local address, and by name.
func Canonical(addr netip.Addr) netip.Addr {
	if !Scoped(addr) {
		return addr.Unmap().WithZone("")
	}
	if ifi := Zone(addr); ifi != nil {
		return addr.WithZone(ifi.Name)
	}
	return addr
}

// AddZones gives the link-local addresses of an accepted connection the zone that they
// share: local's own, else the listener's, else that of an interface that has local.
func AddZones(local, remote netip.AddrPort, listener string) (_, _ netip.AddrPort) {
	if !Scoped(local.Addr()) && !Scoped(remote.Addr()) {
		return local, remote
	}
	zone := cmp.Or(Canonical(local.Addr()).Zone(), listener)
	if zone == "" {
		for _, ifi := range Interfaces(local.Addr()) {
			zone = cmp.Or(zone, ifi.Name)
		}
	}
	in := func(a netip.AddrPort) netip.AddrPort {
		return netip.AddrPortFrom(Canonical(a.Addr().WithZone(zone)), a.Port())
	}
	return in(local), in(remote)
}

// Interfaces returns the interfaces that have addr, whatever its zone. It asks the kernel
// about each interface, so it is not for every dial.
func Interfaces(addr netip.Addr) []net.Interface {
	all, _ := net.Interfaces()
	return slices.DeleteFunc(all, func(ifi net.Interface) bool { return !has(&ifi, addr) })
}

func has(ifi *net.Interface, addr netip.Addr) bool {
	addrs, _ := ifi.Addrs()
	return slices.Contains(convert(addrs), addr.WithZone(""))
}

// WithZones returns the host's addresses as they are now, the link-local ones with their zones.
func WithZones() (addrs []netip.Addr, err error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	for _, ifi := range interfaces {
		own, err := ifi.Addrs()
		if err != nil {
			return nil, err
		}
		for _, addr := range convert(own) {
			if Scoped(addr) {
				addr = addr.WithZone(ifi.Name)
			}
			addrs = append(addrs, addr)
		}
	}
	return addrs, nil
}

// Holder returns the index of the interface that has addr, or zero.
func Holder(addr netip.Addr) int {
	if addr.IsLoopback() {
		return 1 // in every network namespace of Linux
	}
	if ifi := Zone(addr); ifi != nil {
		return ifi.Index
	}
	if all := Interfaces(addr); len(all) > 0 {
		return all[0].Index
	}
	return 0
}
