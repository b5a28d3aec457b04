//go:build linux

package quirks

import (
	"errors"
	"syscall"
	"testing"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

func TestMemoryIsHeldUntilADetachedDeviceIsDone(t *testing.T) {
	for name, wrapper := range map[string][]string{"default": nil, "EIO hidden": {"env", "RDMAV_ALLOW_DISASSOC_DESTROY=1"}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			if !inside(t, wrapper) {
				return
			}
			e, windowed := newBareEnd(t, near), newBareEnd(t, near)
			region, err := e.Device().Register(make([]byte, 64), verbs.LocalWrite|verbs.RemoteRead)
			must(t, err)
			window, err := windowed.qp.NewWindow()
			must(t, err)

			begin(t, "detaching")
			frees := []func() error{e.Destroy, func() error { return e.Device().Deregister(region) }, func() error { return windowed.qp.CloseWindow(window) }}
			done := make(chan error, len(frees))
			for _, free := range frees {
				go func() {
					err := free()
					if len(calls(t, "event-8-0")) == 0 {
						err = errors.New("a call returned while the device could still use the memory")
					}
					done <- err
				}()
			}
			awaitCalls(t, len(frees), "refused")
			begin(t, "event-8-0")
			for range frees {
				must(t, <-done)
			}
			if freed := calls(t, "freed"); len(freed) != 2 {
				t.Errorf("of the QP and its channel, the library has %q", freed)
			}
		})
	}
}

func TestEIOAloneIsNoProofThatAQPIsGone(t *testing.T) {
	t.Parallel()
	if !under(t) {
		return
	}
	e := newBareEnd(t, near)
	begin(t, "detaching")
	if err := e.Destroy(); !errors.Is(err, syscall.EIO) {
		t.Errorf("got %v", err)
	}
	if freed := calls(t, "freed"); len(freed) > 0 {
		t.Errorf("the library has %q", freed)
	}
}

func TestRemovalOfCxgb4DoesNotWaitForTheExit(t *testing.T) {
	if !under(t, "cxgb4") {
		return
	}
	addDevice(t)
	must(t, newBareEnd(t, extraHost).Destroy())
	removeDevice(t) // which waits for this process to let go
	must(t, newBareEnd(t, near).Destroy())
}
