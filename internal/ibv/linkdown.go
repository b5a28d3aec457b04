//go:build linux && (cgo || (sluice_purego && (amd64 || arm64)))

package ibv

import (
	"time"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

// If Soft-RoCE cannot send one message of the connection manager, it fails the QP
// that carries them all, and the host can make no connection until the device is
// added anew. So while its link is down, the message that ends a connection waits.

// linkSettle outlasts the kernel's delay in reporting that a carrier is lost.
const linkSettle = 1500 * time.Millisecond

func (e *endpoint) softRoCE() bool { return e.dev.limits.KernelDriven && !e.dev.limits.IWARP }

// carrierLost asks the interface under a Soft-RoCE device. The device's port stays active until
// the kernel has reported the loss, and a query of it may have waited for the very call that caused it.
func carrierLost(device string) bool {
	return attribute(interfaceClass, attribute(deviceClass, device, "parent"), "carrier") == "0"
}

func (e *endpoint) linkInDoubt() bool {
	if !e.softRoCE() || e.peerLeft.Load() {
		return false
	}
	// That is how a send fails when the interface refuses it.
	refused := e.qp.firstFailure == verbs.Flushed || e.qp.firstFailure == verbs.LocalQPError
	return refused || e.linkDown()
}

func (e *endpoint) linkDown() bool {
	port, err := e.Port()
	return err == nil && port.State == verbs.PortDown
}

func (e *endpoint) closeWhenLinkIsUp() {
	time.AfterFunc(linkSettle, func() {
		if e.linkDown() {
			e.closeWhenLinkIsUp()
		} else {
			e.release()
		}
	})
}
