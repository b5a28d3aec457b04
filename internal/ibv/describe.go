//go:build linux && (cgo || (sluice_purego && (amd64 || arm64)))

package ibv

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A driver reports its vendor by IEEE number or by PCI number.
const (
	vendorMellanox    = 0x02c9
	vendorMellanoxPCI = 0x15b3
	vendorChelsio     = 0x1425
	vendorAmazon      = 0x1d0f
	vendorSoftRoCE    = 0xffffff
	vendorSoftIWARP   = 0x626d74
)

var errNoGUID = fmt.Errorf("%w: its node GUID is 0, so librdmacm cannot use it; for a virtual function, have its host assign a MAC address "+
	"(ip link set PF vf N mac ADDRESS) or on InfiniBand a GUID (ip link set PF vf N node_guid GUID), and bind its driver again", syscall.ENODEV)

func describe(d *ibv_device) (verbs.DeviceInfo, error) {
	ctx, err := create[ibv_context](lib("ibv_open_device"), d)
	if ctx == nil {
		return verbs.DeviceInfo{}, orShortage(err)
	}
	defer lib("ibv_close_device").call(ctx)
	var attr ibv_device_attr
	if err := lib("ibv_query_device").do(ctx, &attr); err != nil {
		return verbs.DeviceInfo{}, err
	}
	pd, err := create[ibv_pd](lib("ibv_alloc_pd"), ctx)
	if pd == nil {
		return verbs.DeviceInfo{}, err
	}
	defer lib("ibv_dealloc_pd").call(pd)

	sysfs := unix.ByteSliceToString(d.ibdev_path[:])
	info := verbs.DeviceInfo{
		Firmware: unix.ByteSliceToString(attr.fw_ver[:]),
		Driver:   driverOf(sysfs, attr.vendor_id),
		VendorID: attr.vendor_id,
		NodeGUID: binary.BigEndian.Uint64(binary.NativeEndian.AppendUint64(nil, attr.node_guid)),
		Limits:   limitsOf(pd, &attr),
	}
	for n := range int(attr.phys_port_cnt) {
		port, err := queryPort(ctx, n+1)
		if err != nil {
			return info, err
		}
		info.Ports = append(info.Ports, port)
	}
	switch {
	case d.transport_type != _IBV_TRANSPORT_IB && d.transport_type != _IBV_TRANSPORT_IWARP:
		info.Unusable = unsupportedTransport(info.VendorID, d.transport_type)
	case info.NodeGUID == 0:
		info.Unusable = errNoGUID
	case !info.Limits.IWARP:
		info.Unusable = checkNamespace(sysfs)
	}
	return info, nil
}

func unsupportedTransport(vendor uint32, transport int32) error {
	name := fmt.Sprintf("its transport (type %d)", transport)
	if vendor == vendorAmazon {
		name = "EFA"
	}
	return fmt.Errorf("%w: %s has neither reliable connections nor a connection manager; Sluice needs InfiniBand, RoCE or iWARP, so use TCP here",
		errors.ErrUnsupported, name)
}

func limitsOf(pd *ibv_pd, attr *ibv_device_attr) verbs.Limits {
	l := verbs.Limits{
		MaxQueueDepth: int(attr.max_qp_wr),
		MaxCQDepth:    int(attr.max_cqe),
		MaxReadDepth:  int(min(attr.max_qp_rd_atom, attr.max_qp_init_rd_atom, 255)),
		InlineSize:    maxInlineSize,
		IWARP:         pd.context.device.transport_type == _IBV_TRANSPORT_IWARP,
		Pins:          true,
		KernelDriven:  attr.vendor_id == vendorSoftRoCE || attr.vendor_id == vendorSoftIWARP,
	}
	switch {
	case !hasWindows(pd, attr):
	case l.KernelDriven:
		l.Windows = verbs.LooseWindows
	default:
		l.Windows, l.Invalidates = verbs.ExactWindows, true
	}
	if !l.KernelDriven {
		l.QueueBytes = max(24<<10, 3*os.Getpagesize()) // mlx5's send queue, receive queue and CQ
	}
	return l
}

// hasWindows believes no claim, since bnxt_re claims windows that it cannot allocate.
// A bind that fails ends its connection, so only drivers that are known to bind
// qualify: irdma has bound type 2 windows as type 1, and mana allocates and then refuses.
func hasWindows(pd *ibv_pd, attr *ibv_device_attr) bool {
	binds := attr.vendor_id == vendorMellanox || attr.vendor_id == vendorMellanoxPCI || attr.vendor_id == vendorSoftRoCE
	if !binds || attr.device_cap_flags&_IBV_DEVICE_MEM_WINDOW_TYPE_2B == 0 {
		return false
	}
	mw, err := allocWindow(pd)
	if mw == nil {
		// A shortage passes, and this answer lasts.
		return errors.Is(err, syscall.ENOMEM) || errors.Is(err, syscall.EAGAIN)
	}
	return deallocWindow(mw).try(mw) == 0
}

func queryPort(ctx *ibv_context, n int) (verbs.PortInfo, error) {
	var attr ibv_port_attr
	if err := lib("ibv_query_port").do(ctx, n, &attr); err != nil {
		return verbs.PortInfo{}, err
	}
	port := verbs.PortInfo{
		Device:     deviceName(ctx.device),
		Number:     n,
		State:      verbs.PortState(attr.state),
		InfiniBand: attr.link_layer != _IBV_LINK_LAYER_ETHERNET && ctx.device.transport_type == _IBV_TRANSPORT_IB,
		IWARP:      ctx.device.transport_type == _IBV_TRANSPORT_IWARP,
	}
	if attr.active_mtu >= _IBV_MTU_256 && attr.active_mtu <= _IBV_MTU_4096 {
		port.MTU = 128 << attr.active_mtu
	}
	return port, nil
}
