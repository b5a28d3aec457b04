//go:build linux && (cgo || (sluice_purego && (amd64 || arm64)))

package ibv

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/fdwatch"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A device is a context that librdmacm opened, with the one protection domain
// that all of Sluice's connections on it share. Both last from the first use until
// the kernel removes the device; see removal.go.
type device struct {
	ctx *ibv_context
	// turn picks the completion vector of the next CQ.
	turn atomic.Uint32
	// dead says that the device touches no memory any more, and firstEIO since when that is awaited.
	dead     atomic.Bool
	firstEIO func() time.Time

	// opening guards the fields up to pd, until pd is set.
	opening sync.Mutex
	name    string
	vendor  uint32
	limits  verbs.Limits
	relaxed bool
	// anchor keeps librdmacm from freeing ctx, and so its address from being reused.
	anchor   cmID
	presence presence
	pd       *ibv_pd

	// registering is held for reading while a region is made or freed, and for
	// writing while the device is closed.
	registering sync.RWMutex

	// mu guards the fields below. It is never held across a call that waits.
	mu      sync.Mutex
	removed bool
	// closed says that ctx may be gone.
	closed    bool
	endpoints int
	regions   map[*ibv_mr]struct{}
	// owners finds the endpoint that an asynchronous event is about, by the
	// address of its CQ or QP. The events are watched while it is not empty, and
	// otherwise read by the timer of removal.go.
	owners map[uintptr]*endpoint
	watch  fdwatch.Watch
}

var devices sync.Map // *ibv_context to *device

var errRemoved = fmt.Errorf("the RDMA device was removed (%w)", syscall.ENODEV)

// check says why the device that id has been bound to, by addr, is not to be used.
func (p provider) check(id *rdma_cm_id, addr netip.Addr) error {
	if id.verbs == nil {
		return fmt.Errorf("the RDMA device of %s: %w", addr, errNoGUID)
	}
	return p.allow(deviceName(id.verbs.device))
}

// deviceOf returns the device that id has been bound to, by addr.
func (p provider) deviceOf(id *rdma_cm_id, addr netip.Addr) (*device, error) {
	if err := p.check(id, addr); err != nil {
		return nil, err
	}
	v, ok := devices.Load(id.verbs)
	if !ok {
		v, _ = devices.LoadOrStore(id.verbs, &device{ctx: id.verbs, firstEIO: sync.OnceValue(time.Now), regions: map[*ibv_mr]struct{}{}, owners: map[uintptr]*endpoint{}})
	}
	d := v.(*device)
	if err := d.open(addr); err != nil {
		return nil, fmt.Errorf("device %s: %w", deviceName(id.verbs.device), err)
	}
	return d, nil
}

// open leaves nothing behind if it fails, and may be called again.
func (d *device) open(addr netip.Addr) error {
	d.opening.Lock()
	defer d.opening.Unlock()
	if d.pd != nil {
		return nil
	}
	var attr ibv_device_attr
	if err := lib("ibv_query_device").do(d.ctx, &attr); err != nil {
		return err
	}
	if err := syscall.SetNonblock(int(d.ctx.async_fd), true); err != nil {
		return callError("fcntl", err)
	}
	pd, err := create[ibv_pd](lib("ibv_alloc_pd"), d.ctx)
	if pd == nil {
		return err
	}
	if err := d.hold(addr); err != nil {
		_ = lib("ibv_dealloc_pd").try(pd)
		return err
	}
	d.relaxed, _ = relaxedOrdering() // Open has checked it
	// Processes start at different vectors, since many have only a few connections.
	d.turn.Store(uint32(os.Getpid()))
	d.name, d.vendor, d.limits, d.pd = deviceName(d.ctx.device), attr.vendor_id, limitsOf(pd, &attr), pd
	d.watchForRemoval()
	return nil
}

// enter counts an endpoint in, so that the device is not closed under it.
func (d *device) enter() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.removed {
		return errRemoved
	}
	d.endpoints++
	return nil
}

func (d *device) leave() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.endpoints--
}

// nextVector spreads the interrupts of CQs over the processors.
func (d *device) nextVector() int32 {
	return int32(d.turn.Inc() % uint32(max(1, d.ctx.num_comp_vectors)))
}

func (d *device) Name() string         { return d.name }
func (d *device) Limits() verbs.Limits { return d.limits }

// Register leaves it to Region.Mem to keep memory of the Go heap alive. Storing
// it there also keeps it off the stack, which could move.
func (d *device) Register(mem []byte, access verbs.Access) (*verbs.Region, error) {
	var flags int32
	for bit, flag := range map[verbs.Access]int32{
		verbs.LocalWrite:  _IBV_ACCESS_LOCAL_WRITE,
		verbs.RemoteRead:  _IBV_ACCESS_REMOTE_READ,
		verbs.RemoteWrite: _IBV_ACCESS_REMOTE_WRITE,
		verbs.WindowBind:  _IBV_ACCESS_MW_BIND,
	} {
		if access&bit != 0 {
			flags |= flag
		}
	}
	d.registering.RLock()
	defer d.registering.RUnlock()
	d.mu.Lock()
	removed := d.removed
	d.mu.Unlock()
	if removed {
		return nil, errRemoved
	}
	// A relaxed region may miss mlx5's cache of keys, and then takes a command to the firmware.
	mr, err := d.register(verbs.Address(mem), len(mem), flags, d.relaxed && access&verbs.Lasting != 0)
	if mr == nil {
		return nil, err
	}
	d.mu.Lock()
	d.regions[mr] = struct{}{}
	d.mu.Unlock()
	return &verbs.Region{Mem: mem, Access: access, LKey: mr.lkey, RKey: mr.rkey, Handle: mr}, nil
}

func (d *device) register(address uint64, size int, flags int32, relaxed bool) (*ibv_mr, error) {
	// rdma-core has had this call since version 28.
	if relax := lib("ibv_reg_mr_iova2"); relaxed && relax.address != 0 {
		relax.name = "ibv_reg_mr"
		mr, err := create[ibv_mr](relax, d.pd, address, size, address, flags|_IBV_ACCESS_RELAXED_ORDERING)
		// A driver should ignore the flag if it does not know it, but may refuse it.
		if !errors.Is(err, syscall.EINVAL) && !errors.Is(err, syscall.EOPNOTSUPP) {
			return mr, err
		}
	}
	return create[ibv_mr](lib("ibv_reg_mr"), d.pd, address, size, flags)
}

func (d *device) Deregister(r *verbs.Region) error {
	mr := r.Handle.(*ibv_mr)
	d.registering.RLock()
	defer d.registering.RUnlock()
	// The entry goes first, because the address may be reused as soon as it is free.
	d.mu.Lock()
	_, live := d.regions[mr]
	delete(d.regions, mr)
	d.mu.Unlock()
	if !live {
		return nil // it went with the device
	}
	err := d.destroy(lib("ibv_dereg_mr"), mr)
	if err != nil {
		d.mu.Lock()
		d.regions[mr] = struct{}{}
		d.mu.Unlock()
	}
	return err
}
