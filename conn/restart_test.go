//go:build linux

package conn_test

import (
	"errors"
	"net"
	"net/http/httptrace"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"go.uber.org/atomic"
	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

func reusePort(_, _ string, raw syscall.RawConn) (err error) {
	controlErr := raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEPORT, 1) })
	return errors.Join(controlErr, err)
}

// dropEveryPacket makes a socket as silent as a firewall would.
func dropEveryPacket(fd int) error {
	return unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: 1, Filter: &unix.SockFilter{Code: unix.BPF_RET}})
}

func adoptListener(t *testing.T, s stack, tcp net.Listener) acceptor {
	t.Helper()
	l, err := s.listenConfig().Adopt(s.ctx, s.network, tcp)
	noError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	noError(t, l.(acceptor).SetDeadline(patience()))
	return l.(acceptor)
}

func listenReusing(t *testing.T, s stack, address string) net.Listener {
	t.Helper()
	lc := s.listenConfig()
	lc.Control = reusePort
	l, err := lc.Listen(s.ctx, s.network, address)
	noError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return l
}

func inherit(t *testing.T, s stack, old net.Listener) net.Listener {
	t.Helper()
	f, err := old.(*conn.Listener).File()
	noError(t, err)
	defer f.Close()
	tcp, err := net.FileListener(f)
	noError(t, err)
	return adoptListener(t, s, tcp)
}

// A load is dialers that make one connection after another, until one fails.
type load struct {
	served atomic.Int64 // first for alignment
	ended  atomic.Bool
	// connecting is held for reading during each connect.
	connecting sync.RWMutex
	dialers    []task
}

func startLoad(t *testing.T, s stack, address string) *load {
	ld := new(load)
	t.Cleanup(func() { ld.ended.Store(true) })
	s.ctx = httptrace.WithClientTrace(s.ctx, &httptrace.ClientTrace{
		ConnectStart: func(_, _ string) { ld.connecting.RLock() },
		ConnectDone:  func(_, _ string, _ error) { ld.connecting.RUnlock() },
	})
	for i := range 4 {
		dial := func() (net.Conn, error) { return s.dialer().DialIn(s.ctx, ownEnv(), s.network, address) }
		if i == 0 && s.network == "tcp" {
			dial = func() (net.Conn, error) { return new(net.Dialer).DialContext(s.ctx, "tcp", address) }
		}
		ld.dialers = append(ld.dialers, spawn(func() (err error) {
			for end := patience(); err == nil && !ld.ended.Load() && time.Now().Before(end); {
				err = converse(dial())
				ld.served.Inc()
			}
			ld.ended.Store(true)
			return err
		}))
	}
	return ld
}

func (ld *load) awaitMore(t *testing.T) {
	t.Helper()
	goal := ld.served.Load() + 12
	testenv.Eventually(t, func() error {
		if ld.served.Load() < goal && !ld.ended.Load() {
			return errors.New("the dials are stuck")
		}
		return nil
	})
}

func TestRestartsUnderLoad(t *testing.T) {
	onHostAlone(t)
	for _, name := range []string{"tcp/Adopt", "tcp/SO_REUSEPORT", "sluice/Adopt", "sluice/SO_REUSEPORT"} {
		t.Run(name, func(t *testing.T) {
			network, way, _ := strings.Cut(name, "/")
			s := loopback(t, network, conn.SHM)
			l := net.Listener(s.listen(t))
			if way != "Adopt" {
				l = listenReusing(t, s, s.anyPort())
			}
			address := l.Addr().String()
			go echoAll(l)
			ld := startLoad(t, s, address)
			ld.awaitMore(t) // so that the first listener is serving, and does not stand by
			for range 2 {
				old := l
				if way == "Adopt" {
					l = inherit(t, s, old)
				} else {
					l = listenReusing(t, s, address)
				}
				if network == "tcp" {
					awaitTransports(t, l, conn.TCP)
				}
				go echoAll(l)
				ld.awaitMore(t)
				if way == "Adopt" {
					noError(t, old.Close())
				} else {
					// Only net.ipv4.tcp_migrate_req saves a connect that overlaps the socket's close.
					ld.connecting.Lock()
					err := old.Close()
					ld.connecting.Unlock()
					noError(t, err)
				}
				awaitTransports(t, l, conn.SHM, conn.TCP)
				ld.awaitMore(t)
			}
			ld.ended.Store(true)
			waitAll(t, ld.dialers...)
			noError(t, converse(s.dialIn(t, ownEnv(), address), nil))
		})
	}
}

func TestClosedListenerOfASharedPortHandsOutItsBacklog(t *testing.T) {
	onHostAlone(t)
	s := loopback(t, "tcp", conn.SHM)
	l := listenReusing(t, s, s.anyPort())
	clients := []duplex{s.dial(t, l.Addr().String())}
	for range 4 { // most of which stay in the kernel's queue
		clients = append(clients, plainTCP(t).dial(t, l.Addr().String()))
	}
	noError(t, l.Close())
	for _, client := range clients {
		wantWorking(t, client, s.accept(t, l))
		s.transport = conn.TCP
	}
	wantError(t, acceptError(l), net.ErrClosed)
}

func TestAdoptRefusesWhatItCannotServe(t *testing.T) {
	onHostAlone(t)
	var lc conn.ListenConfig
	tcp := plainTCP(t).listen(t)
	noTCP := conn.ListenConfig{Config: conn.Config{Transports: []conn.Transport{conn.SHM}}}
	for _, c := range []struct {
		err    error
		remedy string
	}{
		{errorOf(lc.Adopt(t.Context(), "tcp", nil)), "*net.TCPListener"},
		{errorOf(lc.Adopt(t.Context(), "tcp", (*net.TCPListener)(nil))), "*net.TCPListener"},
		{errorOf(lc.Adopt(t.Context(), "tcp", listenOnBoth(t))), "*net.TCPListener"},
		{errorOf(lc.Adopt(t.Context(), "shm", tcp)), "tcp or sluice"},
		{errorOf(noTCP.Adopt(t.Context(), "tcp", tcp)), "add tcp"},
	} {
		wantError(t, c.err, asOpError(t, c.err, "listen"), c.remedy)
	}
	wantWorking(t, plainTCP(t).dial(t, tcp.Addr().String()), plainTCP(t).accept(t, tcp))
	wantError(t, errorOf(loopback(t, "shm", conn.SHM).listen(t).(*conn.Listener).File()), errors.ErrUnsupported)
}
