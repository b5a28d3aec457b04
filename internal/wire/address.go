package wire

import (
	"encoding/binary"
	"net/netip"
)

const (
	// AddrSize is the size of an address on the wire.
	AddrSize = 18
	// MaxAddrs is the most addresses that a listener offers, and that a dialer tries.
	MaxAddrs = 8
)

// AppendAddr adds addr in its IPv6 form, without its zone, which means nothing to another host.
func AppendAddr(b []byte, addr netip.AddrPort) []byte {
	ip := addr.Addr().As16()
	return binary.LittleEndian.AppendUint16(append(b, ip[:]...), addr.Port())
}

// AppendAddrs adds the first MaxAddrs of addrs.
func AppendAddrs(b []byte, addrs []netip.AddrPort) []byte {
	for _, addr := range addrs[:min(len(addrs), MaxAddrs)] {
		b = AppendAddr(b, addr)
	}
	return b
}

// ParseAddrs undoes AppendAddrs, and ignores what follows the last address that it may take.
func ParseAddrs(b []byte) (addrs []netip.AddrPort) {
	for ; len(b) >= AddrSize && len(addrs) < MaxAddrs; b = b[AddrSize:] {
		addrs = append(addrs, netip.AddrPortFrom(netip.AddrFrom16([16]byte(b)).Unmap(), binary.LittleEndian.Uint16(b[16:])))
	}
	return addrs
}
