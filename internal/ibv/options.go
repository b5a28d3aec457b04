//go:build linux && (cgo || (sluice_purego && (amd64 || arm64)))

package ibv

import (
	"encoding/binary"
	"fmt"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

const relaxedOrderingVariable = "SLUICE_RDMA_RELAXED_ORDERING"

// relaxedOrdering reports whether a card may reorder its writes to memory, which
// is safe because Sluice reads a buffer only after its completion.
func relaxedOrdering() (bool, error) {
	value := os.Getenv(relaxedOrderingVariable)
	switch strings.ToLower(strings.TrimSpace(value)) {
	case "", "on":
		return true, nil
	case "off":
		return false, nil
	}
	return false, fmt.Errorf("invalid %s %q: use on or off", relaxedOrderingVariable, value)
}

func (p provider) allow(device string) error {
	if !p.options.Devices.Allows(device) {
		return fmt.Errorf("%w: %s is %w", syscall.ENODEV, device, verbs.ErrExcluded)
	}
	return nil
}

// setTrafficClass must come before the route is resolved. On RoCE and InfiniBand the
// request carries the class to the listener, whose own counts only on iWARP.
func (p provider) setTrafficClass(c *cmID) error {
	if p.options.TrafficClass == 0 {
		return nil
	}
	return c.setByte(_RDMA_OPTION_ID_TOS, p.options.TrafficClass)
}

// withTrafficClass returns the source for a dial to dst. For IPv6 on InfiniBand, the kernel takes the
// class from the source's flow information, and ignores the option.
func (p provider) withTrafficClass(src, dst *sockaddr_storage) *sockaddr_storage {
	if p.options.TrafficClass == 0 || dst.ss_family != syscall.AF_INET6 {
		return src
	}
	if src == nil { // as the kernel would make it
		src = &sockaddr_storage{ss_family: syscall.AF_INET6}
		src.inet6().Scope_id = dst.inet6().Scope_id
	}
	if src.ss_family == syscall.AF_INET6 {
		src.inet6().Flowinfo = binary.NativeEndian.Uint32(binary.BigEndian.AppendUint32(nil, uint32(p.options.TrafficClass)<<20))
	}
	return src
}

// setAckTimeout ignores a failure, which means a kernel before 5.1. iWARP leaves
// retransmission to TCP.
func (e *endpoint) setAckTimeout() {
	_ = e.setByte(_RDMA_OPTION_ID_ACK_TIMEOUT, ackExponent(e.ackTimeout, e.dev.limits))
}

// ackExponent returns the least n for which 4.096 µs × 2^n is no shorter than timeout.
func ackExponent(timeout time.Duration, l verbs.Limits) uint8 {
	const (
		unit = 4096 * time.Nanosecond
		// Eight tries of 134 ms notice a dead path in about a second.
		cardDefault = 15
		// A software device answers only when its host has a processor to spare. Seven tries of
		// 268 ms still let a connection go on over TCP within 3 s.
		softwareDefault = 16
		longest         = 31
	)
	switch {
	case timeout == 0 && l.KernelDriven:
		return softwareDefault
	case timeout == 0:
		return cardDefault
	}
	n := uint8(1) // 0 would mean for ever
	for n < longest && unit<<n < timeout {
		n++
	}
	return n
}

// retryCount is the most that there is, except on Soft-RoCE, where 7 means for ever.
func retryCount(l verbs.Limits) uint8 {
	if l.KernelDriven {
		return 6
	}
	return 7
}

func (c *cmID) setByte(option int32, value uint8) error {
	return lib("rdma_set_option").do(c.id, _RDMA_OPTION_ID, option, &value, 1)
}
