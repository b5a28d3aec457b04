//go:build linux

package conn_test

import (
	"fmt"
	"log/slog"
	"net"
	"slices"
	"syscall"
	"testing"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

func awaitTransports(t *testing.T, l net.Listener, want ...conn.Transport) {
	t.Helper()
	testenv.Eventually(t, func() error {
		if stats := l.(*conn.Listener).Stats(); !slices.Equal(stats.Transports, want) {
			return fmt.Errorf("the listener says %+v, want %v", stats, want)
		}
		return nil
	})
}

func TestListenerGainsAndRegainsATransport(t *testing.T) {
	if testenv.InVM() {
		t.Skip("lab/hosts does this to real devices")
	}
	checkLeaksOnHost(t)
	var log logBuffer
	server, plain, fast := newFaultyStack(t, faulty.Profile{}), plainTCP(t), loopback(t, "tcp", conn.SHM)
	server.network, server.config.Logger = "tcp", slog.New(slog.NewTextHandler(&log, nil))
	server.FailStep("Bind")
	l := server.listen(t)
	wantTCP := func(reason conn.Reason, detail string) {
		t.Helper()
		plain.dial(t, l.Addr().String())
		wantFallback(t, loopback(t, "tcp", conn.TCP).accept(t, l), conn.SHM, reason, detail)
	}
	gain := func(mend func()) {
		t.Helper()
		var c net.Conn
		accepting := spawn(func() (err error) { c, err = l.Accept(); return err })
		accepting.blocked(t)
		mend()
		awaitTransports(t, l, conn.SHM, conn.TCP)
		client, err := fast.dial(t, l.Addr().String()), accepting.wait(t)
		wantWorking(t, client, fast.adopt(t, c, err))
		wantTCP(conn.PeerChoice, "conn.Dial")
	}

	wantTCP(conn.NoMemory, syscall.ENOMEM.Error())
	gain(func() { server.FailStep("") })
	log.await(t, "now listening on a transport")

	server.Remove()
	awaitTransports(t, l, conn.TCP)
	wantTCP(conn.Unavailable, "device was removed")
	log.await(t, "device was removed")
	gain(server.Restore)
}
