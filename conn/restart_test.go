//go:build linux

package conn_test

import (
	"errors"
	"net"
	"net/http/httptrace"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

func adoptListener(t *testing.T, s stack, tcp net.Listener) acceptor {
	t.Helper()
	l, err := s.listenConfig().Adopt(s.ctx, s.network, tcp)
	noError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	noError(t, l.(acceptor).SetDeadline(patience()))
	return l.(acceptor)
}

// socketBehind returns a listener on a copy of l's socket.
func socketBehind(t *testing.T, l net.Listener) net.Listener {
	t.Helper()
	f, err := l.(interface{ File() (*os.File, error) }).File()
	noError(t, err)
	defer f.Close()
	tcp, err := net.FileListener(f)
	noError(t, err)
	t.Cleanup(func() { _ = tcp.Close() })
	noError(t, tcp.(*net.TCPListener).SetDeadline(patience()))
	return tcp
}

func inherit(t *testing.T, s stack, old net.Listener) net.Listener {
	t.Helper()
	if s.oracle {
		return socketBehind(t, old)
	}
	return adoptListener(t, s, socketBehind(t, old))
}

// A load is dialers that make one connection after another, until one fails.
type load struct {
	served atomic.Int64 // first for alignment
	ended  atomic.Bool
	// connecting is held for reading during each connect.
	connecting sync.RWMutex
	dialers    []task
}

// Of the dialers one is plain, one never asks, and two ask before their first byte.
func startLoad(t *testing.T, s stack, address string) *load {
	ld := new(load)
	t.Cleanup(func() { ld.ended.Store(true) })
	ctx := httptrace.WithClientTrace(s.ctx, &httptrace.ClientTrace{
		ConnectStart: func(_, _ string) { ld.connecting.RLock() },
		ConnectDone:  func(_, _ string, _ error) { ld.connecting.RUnlock() },
	})
	for i, dialer := range []stack{plainTCP(), s, s, s} {
		ld.dialers = append(ld.dialers, spawn(func() (err error) {
			for end := patience(); err == nil && !ld.ended.Load() && time.Now().Before(end); {
				c, dialErr := dialer.dialFrom(ctx, nil, address)
				if dialErr == nil && i >= 2 {
					c.(*conn.Conn).Transport()
				}
				err = converse(c, dialErr)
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

// wantServedFast waits for the listener at address, which echoes, to give a dial its transport.
func (s stack) wantServedFast(t *testing.T, address string) {
	t.Helper()
	testenv.Eventually(t, func() error {
		c, err := s.tryDial(address)
		noError(t, err)
		joinErr := s.join(c)
		noError(t, converse(c, nil))
		return joinErr
	})
}

func TestRestartsUnderLoad(t *testing.T) {
	t.Parallel() // it waits for the calls on the side that reach the other listener
	for _, way := range []string{"Adopt", "SO_REUSEPORT"} {
		t.Run(way, func(t *testing.T) {
			t.Parallel()
			sideBySide(t, choosingStacks(asked), func(t *testing.T, s stack) {
				if way != "Adopt" {
					s.listenControl = reusePort
				}
				l := net.Listener(s.listen(t))
				address := l.Addr().String()
				go echoAll(l)
				ld := startLoad(t, s, address)
				ld.awaitMore(t) // so that the first listener is serving, and does not stand by
				for range 2 {
					old := l
					if way == "Adopt" {
						l = inherit(t, s, old)
					} else {
						l = s.listenOn(t, address)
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
					ld.awaitMore(t)
				}
				ld.ended.Store(true)
				waitAll(t, ld.dialers...)
				s.wantServedFast(t, address)
			})
		})
	}
}

func TestClosedListenerOfASharedPortHandsOutItsBacklog(t *testing.T) {
	onStacks(t, choosingStacks(asked), func(t *testing.T, s stack) {
		s.listenControl = reusePort
		l := s.listen(t)
		wantNothingToAccept(t, l) // which shows that the program accepts
		clients := []duplex{s.dial(t, l.Addr().String())}
		for range 4 { // which stay in the kernel's queue
			clients = append(clients, plainTCP().dial(t, l.Addr().String()))
		}
		noError(t, l.Close())
		for _, client := range clients {
			wantWorking(t, client, s.accept(t, l))
			s.transport = conn.TCP
		}
		wantError(t, acceptError(l), net.ErrClosed)
	})
}

func TestAdoptRefusesWhatItCannotServe(t *testing.T) {
	aloneOnHost(t)
	var lc conn.ListenConfig
	tcp := plainTCP().listen(t)
	for _, c := range []struct {
		err    error
		remedy string
	}{
		{errorOf(lc.Adopt(t.Context(), "tcp", nil)), "*net.TCPListener"},
		{errorOf(lc.Adopt(t.Context(), "tcp", (*net.TCPListener)(nil))), "*net.TCPListener"},
		{errorOf(lc.Adopt(t.Context(), "tcp", tcpOnly().listen(t))), "*net.TCPListener"},
		{errorOf(lc.Adopt(t.Context(), "udp", tcp)), "use tcp"},
		{errorOf(lc.Adopt(t.Context(), "rdma", tcp)), "loopback"},
	} {
		wantError(t, c.err, asOpError(t, c.err, "listen"), c.remedy)
	}
	wantWorking(t, plainTCP().dial(t, tcp.Addr().String()), plainTCP().accept(t, tcp))
}

func TestSupervisorLeavesEveryDialToItsWorker(t *testing.T) {
	onStacks(t, choosingStacks(asked), func(t *testing.T, s stack) {
		supervisor := s.listen(t)
		address := supervisor.Addr().String()
		for range 2 { // a worker, and the one that replaces it
			worker := inherit(t, s, supervisor)
			for range 2 {
				wantWorking(t, s.dial(t, address), s.accept(t, worker))
			}
			noError(t, worker.Close())
		}
	})
}

func TestWorkerThatDoesNotAcceptLeavesClientsToTheOthersFirst(t *testing.T) {
	aloneOnHost(t)
	s, plain := loopback("sluice", conn.TCP), plainTCP()
	socket := plain.listen(t)
	worker, began := inherit(t, s, socket), time.Now()
	plain.dial(t, socket.Addr().String())
	testenv.Eventually(t, func() error {
		if statsOf(worker).Waiting == 0 {
			return errors.New("a dialer would get no answer")
		}
		return nil
	})
	if took := time.Since(began); took < conn.SocketGrace {
		t.Errorf("it took the connection after %v", took)
	}
}

func TestJoinAtOneWorkerHasNoOtherTakeClients(t *testing.T) {
	aloneOnHost(t)
	s, plain := shmStack().on("tcp").joining(lazily), plainTCP()
	socket := plain.listen(t)
	idle, busy := inherit(t, s, socket), inherit(t, s, socket)
	client := s.dial(t, socket.Addr().String())
	s.accept(t, busy)
	plain.dial(t, socket.Addr().String())
	if got := client.(*conn.Conn).Transport(); got != conn.SHM {
		t.Errorf("the client is on %v", got)
	}
	time.Sleep(moment)
	if n := statsOf(idle).Waiting; n > 0 {
		t.Errorf("the worker that does not accept has taken %d", n)
	}
}

func TestSupervisorOfAPlainWorker(t *testing.T) {
	aloneOnHost(t)
	s, plain := loopback("tcp", conn.TCP), plainTCP()
	supervisor := s.listen(t)
	early := plain.dial(t, supervisor.Addr().String())
	worker := socketBehind(t, supervisor)
	wantWorking(t, early, plain.accept(t, worker))
	wantWorking(t, s.dial(t, worker.Addr().String()), plain.accept(t, worker))
}

func TestListenerServesAfterFile(t *testing.T) {
	onStacks(t, choosingStacks(asked), func(t *testing.T, s stack) {
		l := s.listen(t)
		socketBehind(t, l)
		go echoAll(l)
		s.wantServedFast(t, l.Addr().String())

		socketBehind(t, l) // for an upgrade, which may yet fail
		noError(t, converse(s.dial(t, l.Addr().String()), nil))
	})
}

func TestCloseDuringTheEndOfAStandbyFreesThePort(t *testing.T) {
	aloneOnHost(t)
	s := rdmaStack().on("tcp")
	for range 20 {
		l := s.listen(t)
		noError(t, socketBehind(t, l).Close())
		go echoAll(l)
		noError(t, l.Close())
		next := s.listenOn(t, l.Addr().String())
		if stats := statsOf(next); !slices.Contains(stats.Transports, conn.RDMA) {
			t.Fatalf("the next listener says %+v", stats)
		}
		noError(t, next.Close())
	}
}
