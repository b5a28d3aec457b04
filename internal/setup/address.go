package setup

import (
	"errors"
	"fmt"
	"net/netip"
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

// checkZone gives the error of a socket for a link-local address that names no interface.
func checkZone(ip netip.Addr) error {
	if hostaddr.Scoped(ip) && hostaddr.Zone(ip) == nil {
		return fmt.Errorf("%w: the link-local address %s needs a zone that is an interface of this host, as in %s%%eth0", syscall.EINVAL, ip, ip.WithZone(""))
	}
	return nil
}
