//go:build linux && (cgo || (sluice_purego && (amd64 || arm64)))

package ibv

import (
	"errors"
	"fmt"
	"math/bits"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// These are the symbols in use. One with a question mark may be missing.
const (
	libcSymbols  = `dlopen dlerror dlsym dlvsym? dladdr sigfillset sigdelset pthread_sigmask`
	verbsSymbols = `ibv_get_device_list ibv_free_device_list ibv_open_device ibv_close_device ibv_query_device ibv_query_port
		ibv_get_async_event ibv_ack_async_event ibv_alloc_pd ibv_dealloc_pd ibv_reg_mr ibv_reg_mr_iova2? ibv_dereg_mr
		ibv_create_comp_channel ibv_destroy_comp_channel ibv_create_cq ibv_destroy_cq ibv_get_cq_event ibv_ack_cq_events
		ibv_modify_qp ibv_destroy_qp verbs_allow_disassociate_destroy?`
	cmSymbols = `rdma_get_devices rdma_free_devices rdma_create_event_channel rdma_destroy_event_channel rdma_create_id rdma_destroy_id
		rdma_migrate_id rdma_set_option rdma_bind_addr rdma_resolve_addr rdma_resolve_route rdma_create_qp rdma_listen
		rdma_connect rdma_accept rdma_reject rdma_notify rdma_disconnect rdma_get_cm_event rdma_ack_cm_event`
)

var (
	// loading is held while a library is loaded. It guards the others until loaded is set.
	loading sync.Mutex
	loaded  bool
	symbols = map[string]uintptr{}
)

func lib(name string) function { return function{name, symbols[name]} }

func cString(s string) *byte { return unsafe.StringData(s + "\x00") }

func load() error {
	loading.Lock()
	defer loading.Unlock()
	if loaded {
		return nil
	}
	if bits.UintSize == 32 { // abi.go has the layouts for 64 bits
		return fmt.Errorf("%w: RDMA needs a 64-bit program", errors.ErrUnsupported)
	}
	if !findAll(libcSymbols, globalSymbol) {
		return fmt.Errorf("%w: this program is linked statically, so it cannot load the RDMA libraries", errors.ErrUnsupported)
	}
	runtime.LockOSThread() // for dlerror
	defer runtime.UnlockOSThread()
	if !loadLibrary("libibverbs.so.1", verbsSymbols) || !loadLibrary("librdmacm.so.1", cmSymbols) {
		why, _ := lib("dlerror").call()
		return orShortage(fmt.Errorf("%w: cannot load the RDMA libraries (%s); install rdma-core (on Debian: libibverbs1, librdmacm1 and ibverbs-providers)",
			errors.ErrUnsupported, unix.BytePtrToString(pointer[byte](why))))
	}
	loaded = true
	return nil
}

func findAll(names string, find func(name string) uintptr) bool {
	for name := range strings.FieldsSeq(names) {
		name, optional := strings.CutSuffix(name, "?")
		symbols[name] = find(name)
		if symbols[name] == 0 && !optional {
			return false
		}
	}
	return true
}

func dlopen(path string) uintptr {
	const now = 2
	handle, _ := lib("dlopen").call(cString(path), now)
	return handle
}

func loadLibrary(path, names string) bool {
	handle := dlopen(path)
	return handle != 0 && findAll(names, func(name string) (found uintptr) {
		// Many verbs also exist in version 1.0, with other structs.
		if lib("dlvsym").address != 0 {
			found, _ = lib("dlvsym").call(handle, cString(name), cString("IBVERBS_1.1"))
		}
		if found == 0 {
			found, _ = lib("dlsym").call(handle, cString(name))
		}
		return found
	})
}

// loadProviders repeats what libibverbs does only once, even if it had no
// descriptor to spare then or the providers were not yet installed.
func loadProviders() {
	loading.Lock()
	defer loading.Unlock()
	var info [4]*byte // a Dl_info, which starts with the file's name
	lib("dladdr").call(lib("ibv_get_device_list").address, &info)
	dir := filepath.Join(filepath.Dir(unix.BytePtrToString(info[0])), "libibverbs")
	for _, config := range namesIn("/etc/libibverbs.d", "*.driver") {
		for _, path := range glob(dir, "lib"+strings.TrimSuffix(config, ".driver")+"-rdmav*.so") {
			dlopen(path) // which makes itself known to libibverbs
		}
	}
}
