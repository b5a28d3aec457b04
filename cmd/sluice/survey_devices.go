package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/sluice-rdma/sluice/internal/probe"
	"github.com/sluice-rdma/sluice/internal/remote"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

const unconfined = "READ cannot be confined to one connection, so large RPC bodies are streamed unless both ends set TrustPeers"

// A usablePort is active and has an address.
type usablePort struct {
	name     string
	addr     netip.Addr
	confines bool
}

// deviceFacts is what a device says of itself.
type deviceFacts struct {
	Name       string `json:"name"`
	Driver     string `json:"driver"`
	Firmware   string `json:"firmware"`
	Vendor     string `json:"vendor_id"`
	GUID       string `json:"node_guid"`
	QueueDepth int    `json:"max_queue_depth"`
	CQDepth    int    `json:"max_cq_depth"`
	ReadDepth  int    `json:"max_read_depth"`
	Windows    string `json:"windows"`
}

func factsOf(d probe.Device) deviceFacts {
	windows := map[verbs.WindowSupport]string{verbs.NoWindows: "none", verbs.LooseWindows: "loose", verbs.ExactWindows: "exact"}[d.Limits.Windows]
	if d.Limits.Windows != verbs.NoWindows && d.Limits.Invalidates {
		windows += ", pooled"
	}
	return deviceFacts{
		Name: d.Name, Driver: cmp.Or(d.Driver, "unknown"), Firmware: cmp.Or(d.Firmware, "unknown"),
		Vendor: fmt.Sprintf("%#x", d.VendorID), GUID: fmt.Sprintf("%016x", d.NodeGUID),
		QueueDepth: d.Limits.MaxQueueDepth, CQDepth: d.Limits.MaxCQDepth, ReadDepth: d.Limits.MaxReadDepth, Windows: windows,
	}
}

func (f deviceFacts) String() string {
	return fmt.Sprintf("%s: driver %s, firmware %s, vendor %s, GUID %s, queue depth %d, CQ depth %d, READ depth %d, windows %s",
		f.Name, f.Driver, f.Firmware, f.Vendor, f.GUID, f.QueueDepth, f.CQDepth, f.ReadDepth, f.Windows)
}

// checkDevices judges the devices that libibverbs lists, and says why it leaves out others.
func (s *survey) checkDevices(ctx context.Context, h host, listed []probe.Device) (usable []usablePort) {
	names, filter := h.kernelDevices(), fabricOptions().Devices
	for _, d := range listed {
		names = append(names, d.Name)
	}
	slices.Sort(names)
	names = slices.Compact(names)
	s.checkFilter(filter, names)
	allowed, missing := 0, ""
	for _, name := range names {
		if !filter.Allows(name) {
			s.Checks.add(name, good, "left alone, because of SLUICE_RDMA_DEVICES")
			continue
		}
		allowed++
		if i := slices.IndexFunc(listed, func(d probe.Device) bool { return d.Name == name }); i >= 0 {
			usable = append(usable, s.checkDevice(ctx, h, listed[i])...)
		} else {
			missing = name
			s.Checks.add(name, warning, "%s", h.whyUnlisted(name))
		}
	}
	switch {
	case len(usable) > 0:
		s.Checks.add("devices", good, "usable ports: %d", len(usable))
	case allowed == 1 && missing != "":
		s.Checks.add("devices", failed, "%s: %s", missing, h.whyUnlisted(missing))
	case allowed > 0:
		s.Checks.add("devices", failed, "no port is usable; see the remedy for each")
	case len(names) > 0:
		s.Checks.add("devices", failed, "SLUICE_RDMA_DEVICES leaves every device alone; this host has %s", strings.Join(names, ", "))
	default:
		s.Checks.add("devices", failed, "%v", probe.ErrNoDevice)
	}
	return usable
}

func (s *survey) checkFilter(filter verbs.DeviceFilter, names []string) {
	for wanted := range strings.SplitSeq(strings.TrimPrefix(string(filter), "^"), ",") {
		if wanted != "" && !slices.ContainsFunc(names, func(name string) bool { return strings.EqualFold(name, wanted) }) {
			s.Checks.add("settings", warning, "SLUICE_RDMA_DEVICES names %s, which this host does not have; \"rdma dev\" lists its devices", wanted)
		}
	}
}

// whyUnlisted is for a device that the kernel has, and that libibverbs passes over in silence.
func (h host) whyUnlisted(device string) string {
	switch node := h.nodeOf(device); {
	case node == "":
		return "the kernel has it, but offers it to no program; run \"modprobe ib_uverbs\""
	case len(h.glob(node)) == 0:
		return fmt.Sprintf("the kernel has it, but /%s is missing; %s", node, accessRemedy)
	}
	return "the kernel has it, but libibverbs has no provider for it; install one (on Debian: ibverbs-providers), or a newer rdma-core"
}

func (s *survey) checkDevice(ctx context.Context, h host, device probe.Device) (usable []usablePort) {
	if device.Err != nil {
		s.Checks.add(device.Name, failed, "%v", device.Err)
		return nil
	}
	facts := factsOf(device)
	s.Devices = append(s.Devices, facts)
	// Like a spare port, a device that Sluice cannot use does not harm the others.
	if device.Unusable != nil {
		s.Checks.add(device.Name, warning, "not used: %v", device.Unusable)
		return nil
	}
	about := fmt.Sprintf("driver %s, firmware %s", facts.Driver, facts.Firmware)
	if device.Limits.KernelDriven {
		about = "software RDMA, good for a trial and not for speed"
	}
	if device.Limits.IWARP {
		about += "; iWARP serves the networks \"sluice\" and \"rdma\", and \"tcp\" only with SLUICE_TRANSPORTS=rdma at both ends"
	}
	s.Checks.add(device.Name, good, "%s", about)
	confines := remote.Confines(device.Limits)
	if confines {
		s.Checks.add(device.Name+" read", good, "READ can be confined to one connection")
	} else {
		s.Checks.add(device.Name+" read", warning, unconfined)
	}
	for _, p := range device.Ports {
		name := fmt.Sprintf("%s/%d", device.Name, p.Number)
		if addr, ok := s.checkPort(ctx, h, name, p); ok {
			usable = append(usable, usablePort{name, addr, confines})
		}
	}
	return usable
}

func (s *survey) checkPort(ctx context.Context, h host, name string, p verbs.PortInfo) (first netip.Addr, usable bool) {
	layer, noAddress := "Ethernet", "give its interface an IP address in this network namespace"
	if p.InfiniBand {
		layer, noAddress = "InfiniBand", noAddress+" (load ib_ipoib first)"
	}
	addrs, err := within(ctx, probe.Timeout, func(context.Context) ([]netip.Prefix, error) { return h.addresses(p), nil })
	if err == nil && len(addrs) == 0 {
		err = errors.New(noAddress)
	}
	about := fmt.Sprintf("%s, %s, MTU %d, addresses %v", p.State, layer, p.MTU, addrs)
	// A spare port is common, so only the lack of any usable one is a failure.
	if err := cmp.Or(probe.CheckPort(p), err); err != nil {
		s.Checks.add(name, warning, "%s: %v", about, err)
		return first, false
	}
	s.Checks.add(name, good, "%s", about)
	switch class := h.trafficClass(p); {
	case class != 0:
		s.Checks.add(name+" tos", good, "%s", describeClass(class))
	case !p.InfiniBand && !p.IWARP:
		s.Checks.add(name+" tos", warning, "RoCE has no traffic class, so it misses a fabric's lossless queue; set SLUICE_RDMA_TOS to what your switches protect, commonly 104 (DSCP 26)")
	}
	for _, a := range addrs {
		if network := a.Masked().String(); !slices.Contains(strings.Split(s.RDMANets, ","), network) {
			s.RDMANets = strings.TrimPrefix(s.RDMANets+","+network, ",")
		}
	}
	return addrs[0].Addr(), true
}
