package main

import (
	"encoding/hex"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A host is what the system says about RDMA outside the verbs.
type host struct {
	root      string // where sys and dev are
	links     func() []link
	lockLimit func() (bytes int64, limited bool)
}

// A link is a network interface.
type link struct {
	name  string
	mac   net.HardwareAddr
	addrs []netip.Prefix
}

func thisHost() host { return host{"/", systemLinks, pool.LockLimit} }

func systemLinks() (links []link) {
	interfaces, _ := net.Interfaces() // a failure shows as ports with no address
	for _, i := range interfaces {
		l := link{name: i.Name, mac: i.HardwareAddr}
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
	// An iWARP port's GID starts with its interface's MAC address.
	gid := strings.ReplaceAll(h.read(port+"/gids/0"), ":", "")
	for _, l := range h.links() {
		if slices.Contains(names, l.name) || p.IWARP && len(l.mac) > 0 && strings.HasPrefix(gid, hex.EncodeToString(l.mac)) {
			addrs = append(addrs, l.addrs...)
		}
	}
	return addrs
}
