// Package device describes the host's RDMA devices, and says what keeps one
// from carrying traffic. A program needs none of it to make connections.
package device

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/probe"
	"github.com/sluice-rdma/sluice/internal/remote"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// Info describes one device.
type Info struct {
	// Name is the kernel's name for the device, such as "mlx5_0".
	Name string
	// Err says why the device could not be queried. If it is set, the fields
	// below are not.
	Err error

	Firmware string
	// MaxQueueDepth and MaxCQDepth are the sizes that the device claims for a work
	// queue and for a completion queue. It may grant less.
	MaxQueueDepth, MaxCQDepth int
	// MaxReadDepth is the number of RDMA READs that one connection can have in
	// flight, in each direction.
	MaxReadDepth int
	// ConfinesReads says that memory can be opened to the RDMA READs of one
	// connection alone.
	ConfinesReads bool
	Ports         []Port
}

// A Port is one port of a device.
type Port struct {
	// Number counts from 1.
	Number int
	// State is the logical state as ibv_devinfo names it: "DOWN", "INIT", "ARMED",
	// "ACTIVE" or "ACTIVE_DEFER". To learn whether the port works, use Problem.
	State string
	// LinkLayer is "InfiniBand" or "Ethernet", which stands for all others.
	LinkLayer string
	// MTU is in bytes. It is zero if the port reports an invalid one.
	MTU int
	// Problem says why the port cannot carry traffic and what to check, or is nil.
	// It wraps [errors.ErrUnsupported] for a kind of device that Sluice cannot use,
	// such as EFA.
	Problem error
}

// List describes every RDMA device, in order of name. It queries them all at
// once, and returns within five seconds, or sooner if ctx requires it. A device
// that fails or has not answered by then is an entry with Err set.
//
// A host without devices gives an empty list. The error wraps
// [errors.ErrUnsupported] if the RDMA libraries are missing, or if the program
// was built for another system than Linux, or with neither cgo nor the tag sluice_purego.
func List(ctx context.Context) ([]Info, error) {
	provider, err := backend.Set{}.OpenRDMA(verbs.Options{})
	if err != nil {
		return nil, fmt.Errorf("device: %w", err)
	}
	return listFrom(ctx, provider)
}

func listFrom(ctx context.Context, provider verbs.Provider) ([]Info, error) {
	devices, err := probe.All(ctx, provider)
	if err != nil {
		return nil, fmt.Errorf("device: %w", err)
	}
	var list []Info
	for _, d := range devices {
		list = append(list, describe(d))
	}
	slices.SortFunc(list, func(a, b Info) int { return cmp.Compare(a.Name, b.Name) })
	return list, nil
}

func describe(d probe.Device) Info {
	if d.Err != nil {
		return Info{Name: d.Name, Err: d.Err}
	}
	info := Info{
		Name:          d.Name,
		Firmware:      d.Firmware,
		MaxQueueDepth: d.Limits.MaxQueueDepth,
		MaxCQDepth:    d.Limits.MaxCQDepth,
		MaxReadDepth:  d.Limits.MaxReadDepth,
		ConfinesReads: remote.Confines(d.Limits),
	}
	for _, p := range d.Ports {
		port := Port{Number: p.Number, State: p.State.String(), LinkLayer: "Ethernet", MTU: p.MTU, Problem: probe.CheckPort(p)}
		if d.Unusable != nil {
			port.Problem = probe.DeviceError(d.Name, d.Unusable)
		}
		if p.InfiniBand {
			port.LinkLayer = "InfiniBand"
		}
		info.Ports = append(info.Ports, port)
	}
	return info
}
