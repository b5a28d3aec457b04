//go:build linux && cgo

package ibv

// #include "shim.h"
import "C"

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A driver reports its vendor by IEEE number or by PCI number.
const (
	vendorMellanox    = 0x02c9
	vendorMellanoxPCI = 0x15b3
	vendorAmazon      = 0x1d0f
	vendorSoftRoCE    = 0xffffff
	vendorSoftIWARP   = 0x626d74
)

var errNoGUID = fmt.Errorf("%w: its node GUID is 0, so librdmacm cannot use it; for a virtual function, have its host assign a MAC address "+
	"(ip link set PF vf N mac ADDRESS) or on InfiniBand a GUID (ip link set PF vf N node_guid GUID), and bind its driver again", syscall.ENODEV)

func describe(d *C.struct_sl_ibv_device) (verbs.DeviceInfo, error) {
	ctx, err := C.sl_ibv_open_device(d)
	if ctx == nil {
		return verbs.DeviceInfo{}, orShortage(callError("ibv_open_device", err))
	}
	defer C.sl_ibv_close_device(ctx)
	var attr C.struct_sl_ibv_device_attr
	if err := codeError("ibv_query_device", C.sl_ibv_query_device(ctx, &attr)); err != nil {
		return verbs.DeviceInfo{}, err
	}
	pd, err := C.sl_ibv_alloc_pd(ctx)
	if pd == nil {
		return verbs.DeviceInfo{}, callError("ibv_alloc_pd", err)
	}
	defer C.sl_ibv_dealloc_pd(pd)

	sysfs := C.GoString(&d.ibdev_path[0])
	info := verbs.DeviceInfo{
		Firmware: C.GoString(&attr.fw_ver[0]),
		Driver:   driverOf(sysfs, uint32(attr.vendor_id)),
		VendorID: uint32(attr.vendor_id),
		NodeGUID: binary.BigEndian.Uint64(binary.NativeEndian.AppendUint64(nil, uint64(attr.node_guid))),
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
	case d.transport_type != C.SL_IBV_TRANSPORT_IB && d.transport_type != C.SL_IBV_TRANSPORT_IWARP:
		info.Unusable = unsupportedTransport(info.VendorID, d.transport_type)
	case info.NodeGUID == 0:
		info.Unusable = errNoGUID
	case !info.Limits.IWARP:
		info.Unusable = checkNamespace(sysfs)
	}
	return info, nil
}

func unsupportedTransport(vendor uint32, transport C.int) error {
	name := fmt.Sprintf("its transport (type %d)", transport)
	if vendor == vendorAmazon {
		name = "EFA"
	}
	return fmt.Errorf("%w: %s has neither reliable connections nor a connection manager; Sluice needs InfiniBand, RoCE or iWARP, so use TCP here",
		errors.ErrUnsupported, name)
}

func limitsOf(pd *C.struct_sl_ibv_pd, attr *C.struct_sl_ibv_device_attr) verbs.Limits {
	l := verbs.Limits{
		MaxQueueDepth: int(attr.max_qp_wr),
		MaxCQDepth:    int(attr.max_cqe),
		MaxReadDepth:  int(min(attr.max_qp_rd_atom, attr.max_qp_init_rd_atom, 255)),
		InlineSize:    maxInlineSize,
		IWARP:         pd.context.device.transport_type == C.SL_IBV_TRANSPORT_IWARP,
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
func hasWindows(pd *C.struct_sl_ibv_pd, attr *C.struct_sl_ibv_device_attr) bool {
	binds := attr.vendor_id == vendorMellanox || attr.vendor_id == vendorMellanoxPCI || attr.vendor_id == vendorSoftRoCE
	if !binds || attr.device_cap_flags&C.SL_IBV_DEVICE_MEM_WINDOW_TYPE_2B == 0 {
		return false
	}
	mw, err := C.sl_alloc_mw(pd)
	if mw == nil {
		// A shortage passes, and this answer lasts.
		return errors.Is(err, syscall.ENOMEM) || errors.Is(err, syscall.EAGAIN)
	}
	return C.sl_dealloc_mw(mw) == 0
}

func queryPort(ctx *C.struct_sl_ibv_context, n int) (verbs.PortInfo, error) {
	var attr C.struct_sl_ibv_port_attr
	if err := codeError("ibv_query_port", C.sl_ibv_query_port(ctx, C.uint8_t(n), &attr)); err != nil {
		return verbs.PortInfo{}, err
	}
	port := verbs.PortInfo{
		Device:     deviceName(ctx.device),
		Number:     n,
		State:      verbs.PortState(attr.state),
		InfiniBand: attr.link_layer != C.SL_IBV_LINK_LAYER_ETHERNET && ctx.device.transport_type == C.SL_IBV_TRANSPORT_IB,
		IWARP:      ctx.device.transport_type == C.SL_IBV_TRANSPORT_IWARP,
	}
	if attr.active_mtu >= C.SL_IBV_MTU_256 && attr.active_mtu <= C.SL_IBV_MTU_4096 {
		port.MTU = 128 << attr.active_mtu
	}
	return port, nil
}
