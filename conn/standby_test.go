//go:build linux

package conn_test

import (
	"net"
	"slices"
	"testing"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

// onBestTransport runs f on "tcp" and "sluice", where they get shm, or RDMA in the VM.
func onBestTransport(t *testing.T, f func(*testing.T, stack)) {
	fabric := testenv.Current()
	if fabric.Name == "siw" {
		t.Skip("iWARP shares TCP's ports")
	}
	for _, network := range []string{"tcp", "sluice"} {
		t.Run(network, func(t *testing.T) {
			if network == "sluice" {
				onHost(t) // a standby leaves its fast transports alone
			}
			testenv.CheckLeaks(t)
			s := loopback(t, network, conn.SHM)
			if testenv.InVM() {
				s.host, s.transport, s.fallbackDelay = fabric.Host, conn.RDMA, testenv.Patience
				s.config.AutoRDMANets = true
			}
			s.config.Transports = []conn.Transport{s.transport, conn.TCP}
			f(t, s)
		})
	}
}

func socketOf(t *testing.T, l net.Listener) net.Listener {
	t.Helper()
	f, err := l.(*conn.Listener).File()
	noError(t, err)
	defer f.Close()
	tcp, err := net.FileListener(f)
	noError(t, err)
	t.Cleanup(func() { _ = tcp.Close() })
	noError(t, tcp.(*net.TCPListener).SetDeadline(patience()))
	return tcp
}

func TestSupervisorLeavesEveryDialToItsWorker(t *testing.T) {
	onBestTransport(t, func(t *testing.T, s stack) {
		supervisor := s.listen(t)
		address := supervisor.Addr().String()
		for range 2 { // a worker, and the one that replaces it
			worker := inherit(t, s, supervisor)
			go echoAll(worker)
			awaitTransports(t, worker, s.transport, conn.TCP)
			for range 2 {
				noError(t, converse(s.dialIn(t, ownEnv(), address), nil))
			}
			noError(t, worker.Close())
		}
	})
}

func TestSupervisorOfAPlainWorker(t *testing.T) {
	onHostAlone(t)
	s, plain := loopback(t, "tcp", conn.TCP), plainTCP(t)
	supervisor := s.listen(t)
	early := plain.dial(t, supervisor.Addr().String())
	worker := socketOf(t, supervisor)
	wantWorking(t, early, plain.accept(t, worker))
	wantWorking(t, s.dialIn(t, ownEnv(), worker.Addr().String()), plain.accept(t, worker))
}

func TestListenerServesAfterFile(t *testing.T) {
	onBestTransport(t, func(t *testing.T, s stack) {
		l := s.listen(t)
		socketOf(t, l)
		go echoAll(l)
		awaitTransports(t, l, s.transport, conn.TCP)
		noError(t, converse(s.dialIn(t, ownEnv(), l.Addr().String()), nil))

		socketOf(t, l) // for an upgrade, which may yet fail
		if stats := l.(*conn.Listener).Stats(); !slices.Contains(stats.Transports, s.transport) {
			t.Errorf("a listener that serves has let go: %+v", stats)
		}
		noError(t, converse(s.dialIn(t, ownEnv(), l.Addr().String()), nil))
	})
}

func TestCloseDuringTheEndOfAStandbyFreesThePort(t *testing.T) {
	onHostAlone(t)
	s := loopback(t, "tcp", conn.SHM)
	for range 20 {
		l := s.listen(t)
		noError(t, socketOf(t, l).Close())
		go echoAll(l)
		noError(t, l.Close())
		next, err := conn.Listen("shm", l.Addr().String())
		noError(t, err)
		noError(t, next.Close())
	}
}
