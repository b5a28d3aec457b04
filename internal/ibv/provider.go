//go:build linux && (cgo || (sluice_purego && (amd64 || arm64)))

package ibv

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

type provider struct{ options verbs.Options }

// Open loads the two libraries, unless an earlier call has.
func Open(options verbs.Options) (verbs.Provider, error) {
	if _, err := relaxedOrdering(); err != nil {
		return nil, err
	}
	if err := load(); err != nil {
		return nil, err
	}
	return provider{options}, nil
}

// withDevices lends f the device list.
func withDevices(f func([]*ibv_device)) error {
	var n int32
	list, err := create[*ibv_device](lib("ibv_get_device_list"), &n)
	if list == nil {
		if errors.Is(err, syscall.ENOSYS) { // the kernel's ib_uverbs module is not loaded
			return nil
		}
		return orShortage(err)
	}
	defer lib("ibv_free_device_list").call(list)
	f(unsafe.Slice(list, n))
	return nil
}

func deviceName(d *ibv_device) string { return unix.ByteSliceToString(d.name[:]) }

func listedDevices() (names []string, err error) {
	err = withDevices(func(list []*ibv_device) {
		for _, d := range list {
			names = append(names, deviceName(d))
		}
	})
	return names, err
}

func (p provider) Devices() ([]string, error) {
	names, err := listedDevices()
	if err == nil && len(names) < len(deviceFiles()) {
		loadProviders()
		names, err = listedDevices()
	}
	if err != nil {
		return nil, err
	}
	if len(names) == 0 {
		// Query says what keeps libibverbs from each of these.
		names = kernelDevices()
	}
	if len(names) == 0 {
		return nil, orShortage(checkHiddenDevices())
	}
	all := strings.Join(names, ", ")
	names = slices.DeleteFunc(names, func(name string) bool { return !p.options.Devices.Allows(name) })
	if len(names) == 0 {
		return nil, fmt.Errorf("%w: all that this host has (%s) are %w", syscall.ENODEV, all, verbs.ErrExcluded)
	}
	return names, nil
}

func (p provider) Query(name string) (info verbs.DeviceInfo, err error) {
	if err := p.allow(name); err != nil {
		return info, err
	}
	found := false
	listErr := withDevices(func(list []*ibv_device) {
		for _, d := range list {
			if deviceName(d) == name {
				found = true
				info, err = describe(d)
			}
		}
	})
	switch {
	case listErr != nil:
		return info, listErr
	case !found:
		return info, orShortage(whyUnlisted(name))
	}
	return info, err
}
