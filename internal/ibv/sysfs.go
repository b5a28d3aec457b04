//go:build linux && (cgo || (sluice_purego && (amd64 || arm64)))

package ibv

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

// The libraries leave out a device that they cannot use, and do not say why. The
// kernel's own files do.
const (
	deviceDir      = "/dev/infiniband"
	deviceClass    = "/sys/class/infiniband"
	verbsClass     = "/sys/class/infiniband_verbs"
	interfaceClass = "/sys/class/net"
)

func glob(dir, pattern string) []string {
	paths, _ := filepath.Glob(filepath.Join(dir, pattern)) // which fails only for a bad pattern
	return paths
}

func namesIn(dir, pattern string) []string {
	names := glob(dir, pattern)
	for i, path := range names {
		names[i] = filepath.Base(path)
	}
	return names
}

// attribute returns "" for one that cannot be read.
func attribute(path ...string) string {
	text, _ := os.ReadFile(filepath.Join(path...))
	return strings.TrimSpace(string(text))
}

func kernelDevices() []string { return namesIn(deviceClass, "*") }
func deviceFiles() []string   { return namesIn(deviceDir, "uverbs*") }

// checkHiddenDevices is for a process to which the kernel shows no device.
func checkHiddenDevices() error {
	if len(deviceFiles()) == 0 {
		return nil
	}
	return fmt.Errorf("%w: %s has device files but %s shows no device; if it is in another network namespace, move it here "+
		"with \"rdma dev set DEVICE netns NAME\"", syscall.ENODEV, deviceDir, deviceClass)
}

// whyUnlisted explains a device that libibverbs does not list.
func whyUnlisted(name string) error {
	if !slices.Contains(kernelDevices(), name) {
		return syscall.ENODEV
	}
	for _, file := range namesIn(verbsClass, "uverbs*") {
		if attribute(verbsClass, file, "ibdev") != name {
			continue
		}
		if !slices.Contains(deviceFiles(), file) {
			return fmt.Errorf("%w: %s/%s is missing; pass %[2]s to this container", syscall.ENODEV, deviceDir, file)
		}
		return fmt.Errorf("%w: libibverbs has no provider library for it; install the one for this card (on Debian: ibverbs-providers)", syscall.ENODEV)
	}
	return fmt.Errorf("%w: the kernel has made no file in %s for it; load the ib_uverbs module", syscall.ENODEV, deviceDir)
}

// allowAddress finds an address that only excluded RoCE devices have. A bind would find it
// too, but librdmacm opens the device for that.
func (p provider) allowAddress(addr netip.Addr) (err error) {
	if p.options.Devices == "" || addr.IsUnspecified() {
		return nil
	}
	for _, name := range kernelDevices() {
		if hasGID(name, addr) {
			err = p.allow(name)
			if err == nil {
				break
			}
		}
	}
	return err
}

// hasGID stops at a table's first unused entry, since there may be a thousand of those.
func hasGID(device string, addr netip.Addr) bool {
	for _, port := range glob(filepath.Join(deviceClass, device), "ports/*") {
		for i := 0; ; i++ {
			gid, err := netip.ParseAddr(attribute(port, "gids", strconv.Itoa(i)))
			if err != nil || gid.IsUnspecified() {
				break
			}
			if gid.Unmap() == addr.Unmap().WithZone("") {
				return true
			}
		}
	}
	return false
}

func driverOf(sysfs string, vendor uint32) string {
	switch vendor {
	case vendorSoftRoCE:
		return "rxe"
	case vendorSoftIWARP:
		return "siw"
	}
	target, err := os.Readlink(filepath.Join(sysfs, "device", "driver"))
	if err != nil {
		return ""
	}
	return filepath.Base(target)
}

// checkNamespace finds a RoCE device whose addresses are all on interfaces that this
// process lacks. As a rule every network namespace sees every device, usable or not.
func checkNamespace(sysfs string) error {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil //nolint:nilerr // the device gets the benefit of the doubt
	}
	var foreign string
	for _, entry := range glob(sysfs, "ports/*/gid_attrs/ndevs/*") {
		name := attribute(entry)
		if slices.ContainsFunc(interfaces, func(i net.Interface) bool { return i.Name == name }) {
			return nil
		}
		if foreign == "" {
			foreign = name
		}
	}
	if foreign == "" {
		return nil
	}
	return fmt.Errorf("%w: its interface %s is in another network namespace; use the host's network, or give this one an interface on the card "+
		"(a virtual function or a macvlan)", syscall.ENODEV, foreign)
}
