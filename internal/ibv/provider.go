//go:build linux && cgo

package ibv

/*
#cgo LDFLAGS: -ldl
#include "shim.h"
*/
import "C"

import (
	"errors"
	"fmt"
	"sync"
	"syscall"
	"unsafe"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

type provider struct{}

// Open loads the two libraries, once.
func Open() (verbs.Provider, error) {
	if err := load(); err != nil {
		return nil, err
	}
	return provider{}, nil
}

var load = sync.OnceValue(func() error {
	var why [256]C.char
	if C.sl_load(&why[0], C.size_t(len(why))) != 0 {
		return fmt.Errorf("%w: cannot load the RDMA libraries (%s); install rdma-core (on Debian: libibverbs1, librdmacm1 and ibverbs-providers)",
			errors.ErrUnsupported, C.GoString(&why[0]))
	}
	return nil
})

// withDevices lends f the device list.
func withDevices(f func([]*C.struct_sl_ibv_device)) error {
	var n C.int
	list, err := C.sl_ibv_get_device_list(&n)
	if list == nil {
		if errors.Is(err, syscall.ENOSYS) { // the kernel's ib_uverbs module is not loaded
			return nil
		}
		return callError("ibv_get_device_list", err)
	}
	defer C.sl_ibv_free_device_list(list)
	f(unsafe.Slice(list, n))
	return nil
}

func (provider) Devices() (names []string, err error) {
	err = withDevices(func(list []*C.struct_sl_ibv_device) {
		for _, d := range list {
			names = append(names, deviceName(d))
		}
	})
	return names, err
}

func (provider) Query(name string) (info verbs.DeviceInfo, err error) {
	err = syscall.ENODEV
	listErr := withDevices(func(list []*C.struct_sl_ibv_device) {
		for _, d := range list {
			if deviceName(d) == name {
				info, err = describe(d)
			}
		}
	})
	if listErr != nil {
		return info, listErr
	}
	return info, err
}

func deviceName(d *C.struct_sl_ibv_device) string { return C.GoString(&d.name[0]) }

func describe(d *C.struct_sl_ibv_device) (verbs.DeviceInfo, error) {
	ctx, err := C.sl_ibv_open_device(d)
	if ctx == nil {
		return verbs.DeviceInfo{}, callError("ibv_open_device", err)
	}
	defer C.sl_ibv_close_device(ctx)
	var attr C.struct_sl_ibv_device_attr
	if err := codeError("ibv_query_device", C.sl_ibv_query_device(ctx, &attr)); err != nil {
		return verbs.DeviceInfo{}, err
	}
	info := verbs.DeviceInfo{Firmware: C.GoString(&attr.fw_ver[0]), Limits: limitsOf(ctx, &attr)}
	for n := range int(attr.phys_port_cnt) {
		port, err := queryPort(ctx, n+1)
		if err != nil {
			return info, err
		}
		info.Ports = append(info.Ports, port)
	}
	return info, nil
}

const (
	vendorIntel     = 0x8086
	vendorSoftRoCE  = 0xffffff
	vendorSoftIWARP = 0x626d74
)

func limitsOf(ctx *C.struct_sl_ibv_context, attr *C.struct_sl_ibv_device_attr) verbs.Limits {
	l := verbs.Limits{
		MaxQueueDepth: int(attr.max_qp_wr),
		MaxCQDepth:    int(attr.max_cqe),
		MaxReadDepth:  int(min(attr.max_qp_rd_atom, attr.max_qp_init_rd_atom, 255)),
		InlineSize:    maxInlineSize,
		IWARP:         ctx.device.transport_type == C.SL_IBV_TRANSPORT_IWARP,
		Pins:          true,
		KernelDriven:  attr.vendor_id == vendorSoftRoCE || attr.vendor_id == vendorSoftIWARP,
	}
	switch {
	case attr.device_cap_flags&C.SL_IBV_DEVICE_MEM_WINDOW_TYPE_2B == 0 || C.sl_has_mw(ctx) == 0:
	case attr.vendor_id == vendorIntel: // irdma offers type 2 windows, and binds them as type 1
	case l.KernelDriven:
		l.Windows = verbs.LooseWindows
	default:
		l.Windows = verbs.ExactWindows
	}
	return l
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
		InfiniBand: attr.link_layer != C.SL_IBV_LINK_LAYER_ETHERNET,
		IWARP:      ctx.device.transport_type == C.SL_IBV_TRANSPORT_IWARP,
	}
	if attr.active_mtu >= C.SL_IBV_MTU_256 && attr.active_mtu <= C.SL_IBV_MTU_4096 {
		port.MTU = 128 << attr.active_mtu
	}
	return port, nil
}

// callError is for a call that failed and set errno.
func callError(call string, errno error) error {
	if errno == nil {
		errno = syscall.EIO
	}
	if errors.Is(errno, syscall.EMFILE) {
		return fmt.Errorf("%s: %w; each RDMA connection takes two descriptors, so raise ulimit -n", call, errno)
	}
	return fmt.Errorf("%s: %w", call, errno)
}

// destroyError is codeError for a call that frees something. EIO means that the
// device was removed, and that the kernel has freed it already.
func destroyError(call string, code C.int) error {
	if err := codeError(call, code); !errors.Is(err, syscall.EIO) {
		return err
	}
	return nil
}

// codeError is for a call that returns its errno, with either sign.
func codeError(call string, code C.int) error {
	if code == 0 {
		return nil
	}
	return callError(call, syscall.Errno(max(code, -code)))
}
