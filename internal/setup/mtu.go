package setup

import (
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/sluice-rdma/sluice/internal/hostaddr"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

const (
	// mtuUnit is what the hello counts its MTU in.
	mtuUnit = 256
	// roceHeaders is what the kernel takes off an interface's MTU.
	roceHeaders = 96
)

// mtuOf returns the MTU to say in a hello, or zero. Only RoCE needs one: there both ends
// send packets of the dialer's MTU, so a listener with a smaller one drops them. The subnet
// manager finds an InfiniBand path's MTU, and TCP that of iWARP.
func mtuOf(port verbs.PortInfo) int {
	if port.InfiniBand || port.IWARP {
		return 0
	}
	return port.MTU
}

// An mtuError is a dialer whose packets are too large for the listener.
type mtuError struct{ dialer, listener int }

func (e mtuError) Error() string {
	return fmt.Sprintf("the dialer's RoCE MTU is %d and the listener's only %d, so large packets would be lost; give both interfaces the same MTU (ip link set DEV mtu N)",
		e.dialer, e.listener)
}

func checkMTU(dialer, listener int) error {
	if listener != 0 && dialer > listener {
		return mtuError{dialer, listener}
	}
	return nil
}

// fitsAnyway reports whether packets from local fit the listener, though the port's would
// not. The kernel goes by the interface, and a VLAN can have a smaller MTU than its port.
func (e mtuError) fitsAnyway(local netip.Addr) bool {
	interfaces := hostaddr.Interfaces(local)
	return len(interfaces) > 0 && !slices.ContainsFunc(interfaces, func(ifi net.Interface) bool {
		return ifi.MTU-roceHeaders >= 2*e.listener
	})
}
