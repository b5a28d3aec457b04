package main

import (
	"cmp"
	"encoding/hex"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/poller"
	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A host is the source of everything that the command learns about this machine.
type host struct {
	root      string // where sys and dev are
	links     func() []netInterface
	lockLimit func() (bytes int64, limited bool)
	openRDMA  func() (verbs.Provider, error)
	cpus      func() *poller.Host
	// backend is what the connections of perf and of the checks use.
	backend backend.Set
}

type netInterface struct {
	name  string
	mac   net.HardwareAddr
	addrs []netip.Prefix
}

func thisHost() host {
	return host{
		root: "/", links: systemLinks, lockLimit: pool.LockLimit, cpus: poller.Default().Host,
		openRDMA: func() (verbs.Provider, error) { return backend.Set{}.OpenRDMA(fabricOptions()) },
	}
}

// waiting says how a connection with the default settings waits at present, and why.
func (h host) waiting() (string, error) {
	mode, err := poller.ModeOf("")
	if err != nil {
		return "", fmt.Errorf("%w; set it to one of those, or unset it", err)
	}
	return h.cpus().Explain(mode), nil
}

func systemLinks() (links []netInterface) {
	interfaces, _ := net.Interfaces() // a failure shows as ports with no address
	for _, i := range interfaces {
		l := netInterface{name: i.Name, mac: i.HardwareAddr}
		addrs, _ := i.Addrs()
		for _, a := range addrs {
			if p, err := netip.ParsePrefix(a.String()); err == nil && p.Addr().IsGlobalUnicast() {
				l.addrs = append(l.addrs, p)
			}
		}
		links = append(links, l)
	}
	return links
}

func (h host) path(name string) string { return filepath.Join(h.root, name) }

func (h host) glob(pattern string) []string {
	names, _ := fs.Glob(os.DirFS(h.root), pattern)
	return names
}

func (h host) read(name string) string {
	text, _ := os.ReadFile(h.path(name))
	return strings.TrimSpace(string(text))
}

// kernelDevices lists the devices that the kernel has, whether or not libibverbs can use them.
func (h host) kernelDevices() (names []string) {
	for _, dir := range h.glob("sys/class/infiniband/*") {
		names = append(names, path.Base(dir))
	}
	return names
}

// nodeOf returns where the file that opens a device belongs, or "" if it has none.
func (h host) nodeOf(device string) string {
	for _, dir := range h.glob("sys/class/infiniband_verbs/uverbs*") {
		if h.read(dir+"/ibdev") == device {
			return "dev/infiniband/" + path.Base(dir)
		}
	}
	return ""
}

// interfaceOf returns the name of the interface that has addr, or "".
func (h host) interfaceOf(addr netip.Addr) string {
	for _, l := range h.links() {
		if slices.ContainsFunc(l.addrs, func(p netip.Prefix) bool { return p.Addr() == addr.Unmap() }) {
			return l.name
		}
	}
	return addr.Zone()
}

// trafficClass returns the class in effect on a port: Sluice's setting, or else the default
// that root has given the port. That shows only while its folder in configfs exists.
func (h host) trafficClass(p verbs.PortInfo) uint8 {
	file := fmt.Sprintf("sys/kernel/config/rdma_cm/%s/ports/%d/default_roce_tos", p.Device, p.Number)
	hostDefault, _ := strconv.ParseUint(h.read(file), 10, 8)
	return cmp.Or(fabricOptions().TrafficClass, uint8(hostDefault))
}

// addresses returns the IP addresses that lead to a port.
func (h host) addresses(p verbs.PortInfo) (addrs []netip.Prefix) {
	device := "sys/class/infiniband/" + p.Device
	port := device + "/ports/" + strconv.Itoa(p.Number)
	var names []string
	// RoCE names an interface for each GID, VLANs and bonds included.
	for _, file := range h.glob(port + "/gid_attrs/ndevs/*") {
		names = append(names, h.read(file))
	}
	// IPoIB interfaces hang off the same PCI device, and count ports from 0.
	for _, dir := range h.glob(device + "/device/net/*") {
		if h.read(dir+"/dev_port") == strconv.Itoa(p.Number-1) {
			names = append(names, path.Base(dir))
		}
	}
	// A bond or a team has the address, and its members have none.
	for i := 0; i < len(names); i++ {
		target, err := os.Readlink(h.path("sys/class/net/" + names[i] + "/master"))
		if err == nil && !slices.Contains(names, filepath.Base(target)) {
			names = append(names, filepath.Base(target))
		}
	}
	// An iWARP port's GID starts with its interface's MAC address.
	gid := strings.ReplaceAll(h.read(port+"/gids/0"), ":", "")
	for _, l := range h.links() {
		if slices.Contains(names, l.name) || p.IWARP && len(l.mac) > 0 && strings.HasPrefix(gid, hex.EncodeToString(l.mac)) {
			addrs = append(addrs, l.addrs...)
		}
	}
	return addrs
}
