// Package probe asks a provider about its devices without ever hanging on a
// sick one, and judges whether a port can carry traffic.
package probe

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"syscall"
	"time"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

// Timeout is how long a device has to answer, unless the context ends sooner.
const Timeout = 5 * time.Second

// A Device is the result of querying one device. If Err is set, it names the device.
type Device struct {
	Name string
	verbs.DeviceInfo
	Err error
}

// A call is a driver call in progress. Later callers wait for the same one, so that
// a device that hangs forever holds only one thread.
type call[T any] struct {
	done  chan struct{}
	value T
	err   error
}

type callKey struct {
	provider verbs.Provider
	device   string // empty for the list of devices
}

var calls sync.Map

func ask[T any](ctx context.Context, key callKey, f func() (T, error)) (T, error) {
	v, joined := calls.LoadOrStore(key, &call[T]{done: make(chan struct{})})
	c := v.(*call[T])
	if !joined {
		go func() {
			c.value, c.err = f()
			calls.Delete(key)
			close(c.done)
		}()
	}
	select {
	case <-c.done:
		return c.value, c.err
	case <-ctx.Done():
		var none T
		return none, fmt.Errorf("no answer in time (%w); the driver or firmware may be hung, so see the kernel log", ctx.Err())
	}
}

// visit queries all devices at once, and passes each answer to f as it comes,
// until f returns false.
func visit(ctx context.Context, p verbs.Provider, f func(Device) bool) error {
	timeout := Timeout
	if deadline, ok := ctx.Deadline(); ok {
		// Stop early, so that the name of a hung device reaches a caller who is
		// racing this call against the same deadline.
		left := time.Until(deadline)
		timeout = min(timeout, left-left/10)
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	names, err := ask(ctx, callKey{provider: p}, p.Devices)
	if err != nil {
		return fmt.Errorf("listing RDMA devices: %w", err)
	}
	answers := make(chan Device, len(names))
	for _, name := range names {
		go func() {
			info, err := ask(ctx, callKey{p, name}, func() (verbs.DeviceInfo, error) { return p.Query(name) })
			answers <- Device{name, info, DeviceError(name, err)}
		}()
	}
	for range names {
		if !f(<-answers) {
			break
		}
	}
	return nil
}

// DeviceError adds the device's name, and a remedy if there is one, to err.
func DeviceError(name string, err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, syscall.EBUSY):
		return fmt.Errorf("device %s: %w; it may be resetting or held by another driver, so see the kernel log", name, err)
	case errors.Is(err, syscall.EACCES), errors.Is(err, syscall.EPERM), errors.Is(err, syscall.ENOENT):
		return fmt.Errorf("device %s: %w; give this user or container access to /dev/infiniband", name, err)
	}
	return fmt.Errorf("device %s: %w", name, err)
}

// All describes every device, in no order.
func All(ctx context.Context, p verbs.Provider) (devices []Device, err error) {
	err = visit(ctx, p, func(d Device) bool {
		devices = append(devices, d)
		return true
	})
	return devices, err
}

// ErrNoDevice says that the host has no RDMA device at all.
var ErrNoDevice = fmt.Errorf("%w: this host has no RDMA device; load its driver, or add Soft-RoCE with \"rdma link add rxe0 type rxe netdev eth0\"", syscall.ENODEV)

// AnyUsable returns nil as soon as it finds a port that can carry traffic.
// Otherwise it says what is wrong with each.
func AnyUsable(ctx context.Context, p verbs.Provider) error {
	usable, problems, err := inspect(ctx, p, false)
	switch {
	case err != nil || usable:
		return err
	case problems == nil:
		return ErrNoDevice
	}
	return problems
}

// Problems says what is wrong with each device and port, if anything.
func Problems(ctx context.Context, p verbs.Provider) error {
	_, problems, _ := inspect(ctx, p, true)
	return problems
}

func inspect(ctx context.Context, p verbs.Provider, all bool) (usable bool, problems, err error) {
	note := func(problem error) {
		if problems != nil {
			problem = fmt.Errorf("%w; %w", problems, problem)
		}
		problems = problem
	}
	err = visit(ctx, p, func(d Device) bool {
		if d.Err != nil {
			note(d.Err)
			return true
		}
		if d.Unusable != nil {
			note(DeviceError(d.Name, d.Unusable))
			return true
		}
		for _, port := range d.Ports {
			if problem := CheckPort(port); problem != nil {
				note(problem)
			} else {
				usable = true
			}
		}
		return all || !usable
	})
	return usable, problems, err
}

// CheckPort says why a port cannot carry traffic, or returns nil.
func CheckPort(p verbs.PortInfo) error {
	const findManager = "check that a subnet manager (such as opensm) runs on the fabric"
	var problem string
	switch {
	case p.State == verbs.PortInit || p.State == verbs.PortArmed:
		problem = fmt.Sprintf("has a link but is stuck in %s; %s", p.State, findManager)
	case p.State != verbs.PortActive && p.State != verbs.PortActiveDefer:
		problem = fmt.Sprintf("is %s; check the cable, and that the interface is up", p.State)
	case p.MTU == 0:
		problem = "reports an invalid MTU; " + findManager + " and has configured the port"
	default:
		return nil
	}
	return fmt.Errorf("%w: port %d of %s %s", syscall.ENETDOWN, p.Number, p.Device, problem)
}
