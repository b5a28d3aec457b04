//go:build linux && cgo

package ibv

/*
#cgo LDFLAGS: -ldl -lpthread
#include <stdlib.h>
#include "shim.h"
*/
import "C"

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"unsafe"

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

var libraries struct {
	// mu is held while a library is loaded, and guards loaded.
	mu     sync.Mutex
	loaded bool
}

func load() error {
	libraries.mu.Lock()
	defer libraries.mu.Unlock()
	if libraries.loaded {
		return nil
	}
	var why [256]C.char
	if C.sl_load(&why[0], C.size_t(len(why))) != 0 {
		return orShortage(fmt.Errorf("%w: cannot load the RDMA libraries (%s); install rdma-core (on Debian: libibverbs1, librdmacm1 and ibverbs-providers)",
			errors.ErrUnsupported, C.GoString(&why[0])))
	}
	libraries.loaded = true
	return nil
}

// loadProviders repeats what libibverbs does only once, even if it had no
// descriptor to spare then or the providers were not yet installed.
func loadProviders() {
	libraries.mu.Lock()
	defer libraries.mu.Unlock()
	dir := filepath.Dir(C.GoString(C.sl_verbs_path()))
	for _, config := range namesIn("/etc/libibverbs.d", "*.driver") {
		pattern := "lib" + strings.TrimSuffix(config, ".driver") + "-rdmav*.so"
		for _, name := range namesIn(filepath.Join(dir, "libibverbs"), pattern) {
			path := C.CString(filepath.Join(dir, "libibverbs", name))
			C.sl_load_provider(path)
			C.free(unsafe.Pointer(path))
		}
	}
}

// withDevices lends f the device list.
func withDevices(f func([]*C.struct_sl_ibv_device)) error {
	var n C.int
	list, err := C.sl_ibv_get_device_list(&n)
	if list == nil {
		if errors.Is(err, syscall.ENOSYS) { // the kernel's ib_uverbs module is not loaded
			return nil
		}
		return orShortage(callError("ibv_get_device_list", err))
	}
	defer C.sl_ibv_free_device_list(list)
	f(unsafe.Slice(list, n))
	return nil
}

func deviceName(d *C.struct_sl_ibv_device) string { return C.GoString(&d.name[0]) }

func listedDevices() (names []string, err error) {
	err = withDevices(func(list []*C.struct_sl_ibv_device) {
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
	listErr := withDevices(func(list []*C.struct_sl_ibv_device) {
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
