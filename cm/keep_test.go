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
	device, log := faulty.Wrap(fabric.Provider(t), faulty.Profile{}), make(logLines, 8)
	cfg := &cm.Config{Logger: slog.New(slog.NewTextHandler(log, nil))}
	backend.Inject(cfg, backend.Set{RDMA: device, SHM: device})
	l, err := cm.Listen(patient(t), fabric.Network, fabric.AnyPort(), cfg)
	noError(t, err)
	defer l.Close()

	device.Remove()
	log.expect(t, "device was removed")
	device.Restore()
	log.expect(t, "now listening")
	wantConnected(t, dial(t, l, cm.Config{}), accept(t, l))
}

func TestListenerCloseDoesNotWaitForTheDriver(t *testing.T) {
	device := faulty.Wrap(fabric.Provider(t), faulty.Profile{})
	defer device.Release()
	cfg := new(cm.Config)
	backend.Inject(cfg, backend.Set{RDMA: device, SHM: device})
	l, err := cm.Listen(patient(t), fabric.Network, fabric.AnyPort(), cfg)
	noError(t, err)

	device.HangStep("CreateQP")
	dialled, closed := make(chan error, 1), make(chan error, 1)
	go func() {
		_, err := tryDial(t, l.Addr(), cm.Config{})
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
