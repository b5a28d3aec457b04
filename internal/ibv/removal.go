//go:build linux && (cgo || (sluice_purego && (amd64 || arm64)))

package ibv

import (
	"errors"
	"maps"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A driver that cannot detach its users (rxe, siw, cxgb4) makes the removal of a device
// wait until every process has closed it, and may send no event before then. So each
// device that has been used is checked by a timer, which needs no goroutine in between.
const removalCheck = time.Second

// A presence is an open attribute of a device in sysfs, or -1. It cannot be read once
// the removal has begun, and unlike a path it never stands for a later device.
type presence int

func (p presence) lost() bool {
	_, err := unix.Pread(int(p), make([]byte, 1), 0)
	return errors.Is(err, unix.ENODEV)
}

// hold sets anchor and presence, for a device that has the address addr.
func (d *device) hold(addr netip.Addr) error {
	fd, err := unix.Open(unix.ByteSliceToString(d.ctx.device.dev_path[:])+"/ibdev", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if errors.Is(err, unix.EMFILE) {
		return callError("open", err)
	}
	d.presence = presence(fd)
	err = d.anchor.attach(addr)
	if err == nil && d.anchor.id.verbs == d.ctx {
		return nil
	}
	d.anchor.close()
	if errors.Is(err, unix.EMFILE) {
		_ = unix.Close(fd)
		return err
	}
	// The address leads elsewhere, as when two devices share it. This takes a lasting
	// reference to all of them. It fails in versions that never free a context.
	lib("rdma_get_devices").call(nil)
	return nil
}

func (d *device) watchForRemoval() {
	time.AfterFunc(removalCheck, func() {
		d.readEvents(false)
		if !d.presence.lost() || !d.evict() || !d.close() {
			d.watchForRemoval()
		}
	})
}

// evict fails the connections of a removed device, and reports whether all are gone.
func (d *device) evict() bool {
	d.mu.Lock()
	d.removed = true
	left, owners := d.endpoints, slices.Collect(maps.Values(d.owners))
	d.mu.Unlock()
	for _, e := range owners {
		e.deliver(verbs.Event{Kind: verbs.Fatal, Err: errRemoved})
	}
	return left == 0
}

// close frees the regions too, because their owners may keep them for ever. It
// reports false if it must be tried again.
func (d *device) close() bool {
	null, err := unix.Open("/dev/null", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(null)

	d.registering.Lock()
	defer d.registering.Unlock()
	for mr := range d.regions {
		_ = d.destroy(lib("ibv_dereg_mr"), mr)
	}
	clear(d.regions)
	_ = d.destroy(lib("ibv_dealloc_pd"), d.pd)
	d.mu.Lock()
	d.closed = true
	d.mu.Unlock()
	// librdmacm closes the context only when it next meets an unknown device. This lets
	// go of the kernel's side now, and leaves it descriptors on which every command fails.
	_ = unix.Dup3(null, int(d.ctx.cmd_fd), unix.O_CLOEXEC)
	_ = unix.Dup3(null, int(d.ctx.async_fd), unix.O_CLOEXEC)
	devices.Delete(d.ctx)
	d.anchor.close()
	_ = unix.Close(int(d.presence))
	// cxgb4 maps a page of the context, which keeps its file open. A new list makes librdmacm close the
	// context, unless no device is left. Other drivers are spared it, since it opens every device.
	if d.vendor == vendorChelsio {
		if list, _ := lib("rdma_get_devices").call(nil); list != 0 {
			lib("rdma_free_devices").call(list)
		}
	}
	return true
}
