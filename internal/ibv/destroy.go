//go:build linux && (cgo || (sluice_purego && (amd64 || arm64)))

package ibv

import (
	"fmt"
	"sync"
	"syscall"
	"time"
)

// When the kernel detaches a device from its users, it first makes every command fail with EIO,
// and only then destroys their objects, one process after another. In between, a QP still fills
// and serves memory. The context's DEVICE_FATAL comes after its QPs, regions and windows are gone.

// detachWait bounds the wait for that event, which another user of the context may have read.
const detachWait = 5 * time.Second

// destroy frees an object. After an error, the device may still use it.
func (d *device) destroy(f function, object any) error {
	result, errno := f.call(object)
	switch code := failure(result, errno); code {
	case 0:
		if syscall.Errno(errno) == syscall.EIO { // which RDMAV_ALLOW_DISASSOC_DESTROY has hidden
			d.awaitDeath()
		}
	case syscall.EINTR:
		return d.destroy(f, object)
	case syscall.EIO:
		if !d.awaitDeath() {
			return fmt.Errorf("%s: %w, and the device has not reported its removal; see the kernel log", f.name, code)
		}
		forget(f, object)
	default:
		return callError(f.name, code)
	}
	return nil
}

func (d *device) awaitDeath() bool {
	for !d.dead.Load() && time.Since(d.firstEIO()) < detachWait {
		go d.readEvents(false) // whose handlers may need a lock that the caller holds
		time.Sleep(10 * time.Millisecond)
	}
	return d.dead.Load()
}

// forgetting guards the switch that forget sets.
var forgetting sync.Mutex

// forget frees what the provider keeps for an object that the kernel has destroyed, such as a queue's
// memory. It sets the switch behind RDMAV_ALLOW_DISASSOC_DESTROY only for this call: left on, that
// would free queues to which a card still writes. A library without the symbol leaks them.
func forget(f function, object any) {
	if allow := pointer[bool](lib("verbs_allow_disassociate_destroy").address); allow != nil {
		forgetting.Lock()
		defer forgetting.Unlock()
		before := *allow
		*allow = true
		f.call(object)
		*allow = before
	}
}
