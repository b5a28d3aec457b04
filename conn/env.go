package conn

import (
	"fmt"
	"net/netip"
	"os"
	"strings"
)

const (
	envTransports = "SLUICE_TRANSPORTS"
	envRDMANets   = "SLUICE_RDMA_NETS"
)

// envList splits a variable at commas and spaces.
func envList(name string) []string {
	return strings.Fields(strings.ReplaceAll(os.Getenv(name), ",", " "))
}

func envSaysOff() bool { return strings.EqualFold(strings.TrimSpace(os.Getenv(envTransports)), "off") }

func envTransportSet() (set transports, err error) {
	if envSaysOff() { // a listener on "sluice" must still take greetings
		return only(TCP), nil
	}
	for _, word := range envList(envTransports) {
		t := TCP
		for t <= RDMA && !strings.EqualFold(word, t.String()) {
			t++
		}
		if t > RDMA {
			return 0, fmt.Errorf("invalid %s: %q is not rdma, shm or tcp; give a list such as rdma,tcp, or off alone", envTransports, word)
		}
		set |= only(t)
	}
	return set, nil
}

func envNets() (nets []netip.Prefix, auto bool, err error) {
	for _, word := range envList(envRDMANets) {
		if strings.EqualFold(word, "auto") {
			auto = true
			continue
		}
		prefix, err := netip.ParsePrefix(word)
		if addr, addrErr := netip.ParseAddr(word); addrErr == nil {
			prefix, err = netip.PrefixFrom(addr, addr.BitLen()), nil
		}
		if err != nil {
			return nil, false, fmt.Errorf("invalid %s: %q is not a network or an address; give auto, or a list such as 10.1.0.0/16,fd00::/64", envRDMANets, word)
		}
		nets = append(nets, prefix)
	}
	return nets, auto, nil
}

// covers reports whether addr, which is not in its IPv4-mapped form, is in nets.
func covers(nets []netip.Prefix, addr netip.Addr) bool {
	for _, n := range nets {
		if n.Addr().Is4In6() && n.Bits() >= 96 {
			n = netip.PrefixFrom(n.Addr().Unmap(), n.Bits()-96)
		}
		if n.Contains(addr.WithZone("")) {
			return true
		}
	}
	return false
}
