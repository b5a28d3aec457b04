package main

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"path"
	"slices"
	"strings"

	"github.com/sluice-rdma/sluice/internal/link"
	"github.com/sluice-rdma/sluice/internal/probe"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A survey is what can be said of one host without sending a packet.
type survey struct {
	Build    build         `json:"build"`
	Kernel   string        `json:"kernel"`
	Settings []string      `json:"settings"`
	Devices  []deviceFacts `json:"devices"`
	Checks   findings      `json:"checks"`
	RDMANets string        `json:"rdma_nets"`
}

func takeSurvey(ctx context.Context, h host) (s survey, usable []usablePort) {
	s.Build, s.Kernel = thisBuild(), cmp.Or(h.read("proc/sys/kernel/osrelease"), "unknown")
	var devices []probe.Device
	var listErr error
	provider, err := h.openRDMA()
	if err != nil {
		s.Checks.add("libraries", failed, "%v", err)
	} else {
		s.Checks.add("libraries", good, "libibverbs and librdmacm are loaded")
		devices, listErr = probe.All(ctx, provider)
	}
	s.checkModules(h)
	s.checkPermissions(h)
	s.checkMemlock(h, devices)
	s.checkWaiting(h)
	s.checkSettings(ctx)
	switch {
	case listErr != nil:
		s.Checks.add("devices", failed, "%v", listErr)
	case err == nil:
		usable = s.checkDevices(ctx, h, devices)
	}
	return s, usable
}

// facts is what a report has beside the checks.
func (s *survey) facts() string {
	text := s.Build.text() + fact("kernel", s.Kernel) + fact("settings", cmp.Or(strings.Join(s.Settings, " "), "none"))
	for _, d := range s.Devices {
		text += fact("device", d.String())
	}
	return text
}

// checkModules looks for what the modules create, since they may be built in.
func (s *survey) checkModules(h host) {
	var missing []string
	for _, m := range [][2]string{{"ib_uverbs", "sys/class/infiniband_verbs"}, {"rdma_ucm", "sys/class/misc/rdma_cm"}} {
		if len(h.glob(m[1])) == 0 {
			missing = append(missing, m[0])
		}
	}
	if missing != nil {
		s.Checks.add("modules", failed, "not loaded; on a Linux host, run \"modprobe -a %s\"", strings.Join(missing, " "))
	} else {
		s.Checks.add("modules", good, "ib_uverbs and rdma_ucm are loaded")
	}
}

const accessRemedy = "give this user or container read and write access to /dev/infiniband"

func (s *survey) checkPermissions(h host) {
	nodes := h.glob("dev/infiniband/uverbs*")
	switch {
	case len(nodes) > 0:
	case len(h.kernelDevices()) > 0:
		s.Checks.add("permissions", failed, "the kernel has RDMA devices, but there is no /dev/infiniband/uverbs*; pass that folder in, with docker's --device or Kubernetes's RDMA device plugin")
		return
	default:
		s.Checks.add("permissions", failed, "there is no /dev/infiniband/uverbs*; once the host has a device, %s", accessRemedy)
		return
	}
	nodes = slices.DeleteFunc(nodes, func(node string) bool {
		device := h.read("sys/class/infiniband_verbs/" + path.Base(node) + "/ibdev")
		return device != "" && !fabricOptions().Devices.Allows(device)
	})
	// The nodes are not opened: that calls into a driver, which may be hung.
	for _, node := range append(nodes, "dev/infiniband/rdma_cm") {
		if err := mayUse(h.path(node)); err != nil {
			s.Checks.add("permissions", failed, "/%s: %v; %s", node, err, accessRemedy)
			return
		}
	}
	s.Checks.add("permissions", good, "this user may use /dev/infiniband")
}

func (s *survey) checkMemlock(h host, devices []probe.Device) {
	const remedy = `raise it with "ulimit -l", systemd's LimitMEMLOCK or docker's --ulimit memlock`
	limit, limited := h.lockLimit()
	budget := limit - limit/8
	if !limited {
		budget = math.MaxInt64
	}
	each := link.Bytes(verbs.Limits{}, budget)
	for _, d := range devices {
		each = max(each, link.Bytes(d.Limits, budget))
	}
	room := fmt.Sprintf("room for about %d connections of %d KiB", budget/each, each>>10)
	switch {
	case !limited:
		s.Checks.add("memlock", good, "no limit binds this process; a connection pins %d KiB", each>>10)
	case limit < 1<<20:
		s.Checks.add("memlock", failed, "%d KiB is too little, with %s; %s", limit>>10, room, remedy)
	case limit < 8<<20:
		s.Checks.add("memlock", warning, "%d KiB is under the 8 MiB that Sluice is made for, with %s; %s", limit>>10, room, remedy)
	default:
		s.Checks.add("memlock", good, "%d MiB, with %s", limit>>20, room)
	}
}

func (s *survey) checkWaiting(h host) {
	if way, err := h.waiting(); err != nil {
		s.Checks.add("waiting", failed, "%v", err)
	} else {
		s.Checks.add("waiting", good, "%s", way)
	}
}
