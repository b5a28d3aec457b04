package cm_test

import (
	"errors"
	"log/slog"
	"syscall"
	"testing"

	"github.com/sluice-rdma/sluice/cm"
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

func TestListenerOutlivesItsDevice(t *testing.T) {
	on := fabric{testenv.RDMA()}
	on.Name, on.Network = "offered", "sluice" // whose dialers need only the binding that the log speaks of
	device, log := faulty.Wrap(on.Provider(t), faulty.Profile{}), make(logLines, 8)
	cfg := &cm.Config{Transports: on.transports(), Logger: slog.New(slog.NewTextHandler(log, nil))}
	backend.Inject(cfg, backend.Set{RDMA: device, Loopback: on.Backend().Loopback})
	l, err := cm.Listen(patient(t), on.Network, on.AnyPort(), cfg)
	noError(t, err)
	defer l.Close()

	for len(log) > 0 { // about the transports that it leaves out
		<-log
	}
	device.Remove()
	log.expect(t, "device was removed")
	device.Restore()
	log.expect(t, "now listening")
	wantConnected(t, on.dial(t, l, cm.Config{}), accept(t, l))
}

func TestListenerCloseDoesNotWaitForTheDriver(t *testing.T) {
	on := fabric{testenv.RDMA()}
	device := faulty.Wrap(on.Provider(t), faulty.Profile{})
	defer device.Release()
	cfg := new(cm.Config)
	backend.Inject(cfg, backend.Set{RDMA: device, Loopback: on.Backend().Loopback})
	l, err := cm.Listen(patient(t), on.Network, on.AnyPort(), cfg)
	noError(t, err)

	device.HangStep("CreateQP")
	dialled, closed := make(chan error, 1), make(chan error, 1)
	go func() {
		_, err := on.tryDial(t, l.Addr(), cm.Config{})
		dialled <- err
	}()
	testenv.Eventually(t, func() error {
		if device.Hung() == 0 {
			return errors.New("the handshake has not begun")
		}
		return nil
	})
	go func() { closed <- l.Close() }()
	select {
	case err := <-closed:
		noError(t, err)
	case <-patient(t).Done():
		t.Error("Close waits for the handshake")
	}
	device.Release()
	wantError(t, <-dialled, syscall.ECONNREFUSED, "")
}
