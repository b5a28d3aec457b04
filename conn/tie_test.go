//go:build linux

package conn_test

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"testing"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/tie"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

var loopbackNet = []netip.Prefix{netip.MustParsePrefix("127.0.0.0/8")}

func TestTiedConnectionHasTCPsAddresses(t *testing.T) {
	onHostAlone(t)
	for _, network := range []string{"tcp", "sluice"} {
		s := loopback(t, network, conn.SHM)
		l, seen := s.listen(t), map[string]bool{}
		for range 8 {
			client, server := s.dial(t, l.Addr().String()), s.accept(t, l)
			wantMirrored(t, client, server, l.Addr().String())
			if from := server.RemoteAddr().String(); seen[from] || !server.(*conn.Conn).Info().Tied {
				t.Errorf("%s is not a tied connection's own address", from)
			}
			seen[server.RemoteAddr().String()] = true
			// The kernel gives no other connection that address.
			if c, err := plainTCP(t).dialFrom(t.Context(), client.LocalAddr(), l.Addr().String()); err == nil {
				t.Errorf("a plain client has %v too: %v", c.LocalAddr(), c.Close())
			}
		}
	}
}

func TestPlainPeersSeeNoAddedBytes(t *testing.T) {
	onHostAlone(t)
	client, server := connect(t, plainTCP(t), loopback(t, "tcp", conn.TCP))
	wantOnlyTheseBytes(t, client, server)
	client, server = connect(t, loopback(t, "tcp", conn.TCP), plainTCP(t))
	wantOnlyTheseBytes(t, client, server)
}

func TestTieOnTheSmallestQueues(t *testing.T) {
	onHostAlone(t)
	for name, profile := range faulty.Devices {
		t.Run(name, func(t *testing.T) {
			s := newFaultyStack(t, profile)
			s.config = conn.Config{RecvDepth: 3, SendDepth: 1}
			for _, network := range []string{"tcp", "sluice"} {
				s.network = network
				client, server := s.pair(t)
				wantWorking(t, client, server)
			}
		})
	}
}

func TestListenerOnTheFastPortAloneGetsNoClient(t *testing.T) {
	onHostAlone(t)
	// Each returns the dialer, and a listener that has the fast port of address.
	for name, squat := range map[string]func(t *testing.T, address string) (stack, acceptor){
		"shm": func(t *testing.T, address string) (stack, acceptor) {
			return loopback(t, "tcp", conn.TCP), loopback(t, "shm", conn.SHM).listenOn(t, address)
		},
		"rdma under auto": func(t *testing.T, address string) (stack, acceptor) {
			dialer := modelledRDMA(t, "tcp")
			dialer.config.AutoRDMANets = true
			_, port, _ := net.SplitHostPort(address)
			return dialer.expecting(conn.TCP), modelledRDMA(t, "rdma").listenOn(t, ":"+port)
		},
	} {
		t.Run(name, func(t *testing.T) {
			plain := plainTCP(t)
			l := plain.listen(t)
			dialer, squatter := squat(t, l.Addr().String())
			wantOnlyTheseBytes(t, dialer.dialIn(t, ownEnv(), l.Addr().String()), plain.accept(t, l))
			wantNothingToAccept(t, squatter)
			if stats := squatter.(*conn.Listener).Stats(); stats.Refused != 1 {
				t.Errorf("the dial did not ask the fast port: %+v", stats)
			}
		})
	}
}

// The kernel gives a dial to the socket with the more specific address, and the wildcard
// still has the fast port.
func TestListenerThatTCPDoesNotReachGetsNoClient(t *testing.T) {
	onHostAlone(t)
	auto := modelledRDMA(t, "tcp")
	auto.config.AutoRDMANets = true
	for _, s := range []stack{loopback(t, "tcp", conn.SHM), auto.stack} {
		lc := s.listenConfig()
		lc.Control = reusePort
		squatter, err := lc.Listen(t.Context(), "tcp", ":0")
		noError(t, err)
		defer squatter.Close()
		address := onPortOf(t, "127.0.0.1", squatter)
		l, err := (&net.ListenConfig{Control: reusePort}).Listen(t.Context(), "tcp", address)
		noError(t, err)
		defer l.Close()

		env := ownEnv()
		for range 2 {
			client := s.expecting(conn.TCP).dialIn(t, env, address)
			wantFallback(t, client, s.transport, conn.Unproven, `"sluice"`)
			wantOnlyTheseBytes(t, client, plainTCP(t).accept(t, l))
		}
		wantIdle(t, squatter)
		wantNothingToAccept(t, squatter.(acceptor))
	}
	if n := len(auto.Endpoints()); n != 2 {
		t.Errorf("the failure was not remembered: two dials made %d endpoints", n)
	}
}

func TestListenersPathFailsAtEachStepOfTheTie(t *testing.T) {
	onHostAlone(t)
	for steps, name := range []string{"after the handshake", "after the connect", "after a false note", "after the secret", "after a false proof"} {
		t.Run(name, func(t *testing.T) {
			s, plain := loopback(t, "tcp", conn.TCP), plainTCP(t)
			l := plain.listen(t)
			_, next := mockListen(t, addrOf(l.Addr()))
			dial := s.startDial(ownEnv(), l.Addr().String())
			a, server := next(), plain.accept(t, l)
			if steps >= 1 {
				noError(t, getNote(patient(t), a.Path, tie.Connected()))
			}
			var secret tie.Secret
			switch {
			case steps == 2:
				a.Send(tie.Held(a.Remote, a.Local))
			case steps >= 3:
				a.Send(tie.Held(addrOf(server.RemoteAddr()), addrOf(server.LocalAddr())))
				noError(t, errorOf(io.ReadFull(server, secret[:])))
			}
			if steps == 4 { // which is what a relay would get, whose own path has another address
				a.Send(tie.Proved(secret.Proof(tie.Listener, 0, netip.AddrPortFrom(a.Remote.Addr(), a.Remote.Port()^1), a.Local)))
			}
			if steps == 2 || steps == 4 {
				wantError(t, errorOf(a.Receive(patient(t))), syscall.ECONNRESET)
			}
			a.Abort()
			if steps >= 3 {
				wantError(t, readError(server), syscall.ECONNRESET)
				server = plain.accept(t, l)
			}
			client := s.finishDial(t, dial)
			wantFallback(t, client, conn.SHM, conn.Unproven, "")
			wantOnlyTheseBytes(t, client, server)
		})
	}
}

func TestDialersPathFailsAtEachStepOfTheTie(t *testing.T) {
	onHostAlone(t)
	s := loopback(t, "tcp", conn.TCP)
	l := s.listen(t)
	for _, play := range []func(m *mockTie) duplex{
		func(m *mockTie) duplex { m.Link.Endpoint().Disconnect(); wantIdle(t, l); return m.connect(t) },
		func(m *mockTie) duplex { m.Send(tie.Connected()); wantIdle(t, l); return m.connect(t) },
		func(m *mockTie) duplex { m.Send(tie.Probe(10)); wantIdle(t, l); return m.connect(t) },
		func(m *mockTie) duplex { defer m.Link.Endpoint().Disconnect(); return m.connect(t) },
	} {
		client := play(announce(t, l, tie.NewSecret()))
		wantOnlyTheseBytes(t, client, s.accept(t, l))
		wantIdle(t, l)
	}

	// Once the socket is said to be held, the secret may come, and is never the program's.
	m := announce(t, l, tie.NewSecret())
	client := m.held(t)
	m.Link.Endpoint().Disconnect()
	wantNothingToAccept(t, l)
	noError(t, errors.Join(put(client, m.secret[:]), client.Close()))
	wantError(t, readError(s.expecting(conn.SHM).accept(t, l)), syscall.ECONNRESET)
	wantIdle(t, l)
}

func TestFalseAnnouncementOnlyDelaysAPlainClient(t *testing.T) {
	onHost(t)
	t.Parallel() // it waits for a limit
	s := loopback(t, "tcp", conn.TCP)
	l := s.listen(t)
	for _, size := range []int{1, len(tie.Secret{}), 10 << 10} {
		m := announce(t, l, tie.NewSecret())
		noError(t, putLast(m.held(t), noise(size, size)))
		noError(t, getLast(s.accept(t, l), noise(size, size)))
		wantError(t, errorOf(m.Receive(patient(t))), syscall.ECONNRESET)
	}

	// A client that waits for the server to speak is let go in the end, and others pass it.
	client := announce(t, l, tie.NewSecret()).held(t)
	fast := s.expecting(conn.SHM)
	wantWorking(t, fast.dial(t, l.Addr().String()), fast.accept(t, l))
	server, err := l.Accept() // with whatever deadline the listener left
	noError(t, err)
	defer server.Close()
	wantOnlyTheseBytes(t, client, server.(duplex))
	wantIdle(t, l)
}

func TestReplayedAnnouncementGainsNothing(t *testing.T) {
	onHostAlone(t)
	s := loopback(t, "tcp", conn.TCP)
	l := s.listen(t)
	m := announce(t, l, tie.NewSecret())
	// The fast path shows the digest, and that is not the secret.
	client := m.held(t)
	noError(t, putLast(client, m.Own.Bond.Digest[:]))
	noError(t, getLast(s.accept(t, l), m.Own.Bond.Digest[:]))
	wantError(t, errorOf(m.Receive(patient(t))), syscall.ECONNRESET)

	// A copy of a true announcement does not get its socket.
	m = announce(t, l, tie.NewSecret())
	replay, err := mockDial(t, netip.AddrPort{}, addrOf(l.Addr()), func(verbs.Endpoint) setup.Bond { return m.Own.Bond })
	noError(t, err)
	noError(t, put(m.held(t), m.secret[:]))
	ep := m.Link.Endpoint()
	noError(t, getNote(patient(t), m.Path, tie.Proved(m.secret.Proof(tie.Listener, 0, ep.LocalAddr(), ep.RemoteAddr()))))
	replay.Send(tie.Connected())
	wantError(t, errorOf(replay.Receive(patient(t))), syscall.ECONNRESET)
	s.expecting(conn.SHM).accept(t, l)
	wantIdle(t, l)
	wantNothingToAccept(t, l)
}

func TestListedNetworkGoesOnWithoutTCP(t *testing.T) {
	onHost(t)
	t.Parallel() // it waits for a limit
	for _, name := range []string{"refused", "silent"} {
		t.Run(name, func(t *testing.T) {
			s := modelledRDMA(t, "tcp")
			s.config.RDMANets = loopbackNet
			var filterable net.ListenConfig
			filterable.SetMultipathTCP(false)
			tcp, err := filterable.Listen(s.ctx, "tcp", ":0")
			noError(t, err)
			l := adoptListener(t, s.stack, tcp)
			address := onPortOf(t, "127.0.0.1", l)
			if name == "refused" {
				noError(t, tcp.Close())
				wantError(t, acceptError(l), net.ErrClosed)
			} else {
				raw, err := tcp.(*net.TCPListener).SyscallConn()
				noError(t, errors.Join(err, raw.Control(func(fd uintptr) { noError(t, dropEveryPacket(int(fd))) })))
				s.fallbackDelay = 50 * moment
			}

			env, connects := ownEnv(), new(traceCounts)
			s.ctx = connects.in(s.ctx)
			for range 2 {
				if c := s.dialIn(t, env, address).(*conn.Conn); c.Info().Tied {
					t.Error("the connection says that it is tied")
				} else if name == "silent" {
					wantWorking(t, c, s.accept(t, l))
				}
			}
			if n := connects.connectStart.Load(); n != 1 {
				t.Errorf("TCP was tried %d times", n)
			}

			if name == "refused" { // where a tie is needed, TCP's answer stands
				s.config.RDMANets, s.config.AutoRDMANets = nil, true
				wantFatal(t, s.startDial(env, address).wait(t), "dial", syscall.ECONNREFUSED)
			}
		})
	}
}

func TestDialCancelledAtEachStepOfTheTie(t *testing.T) {
	onHostAlone(t)
	for _, shown := range []bool{false, true} {
		s, plain := loopback(t, "tcp", conn.TCP), plainTCP(t)
		ctx, cancel := context.WithCancel(s.ctx)
		s.ctx = ctx
		l := plain.listen(t)
		_, next := mockListen(t, addrOf(l.Addr()))
		dial := s.startDial(ownEnv(), l.Addr().String())
		a, server := next(), plain.accept(t, l)
		noError(t, getNote(patient(t), a.Path, tie.Connected()))
		if shown {
			a.Send(tie.Held(addrOf(server.RemoteAddr()), addrOf(server.LocalAddr())))
			noError(t, errorOf(io.ReadFull(server, make([]byte, len(tie.Secret{})))))
		}
		cancel()
		wantFatal(t, dial.wait(t), "dial", context.Canceled)
		wantError(t, errorOf(a.Receive(patient(t))), syscall.ECONNRESET)
		a.Abort()
		if err := readError(server); err != io.EOF && !errors.Is(err, syscall.ECONNRESET) {
			t.Errorf("the socket gave %v", err)
		}
	}
}

func TestSilenceOnSHMLeavesTCPPartOfAShortTimeout(t *testing.T) {
	onHost(t)
	t.Parallel() // it waits for a limit
	s := newFaultyStack(t, faulty.Profile{})
	s.HangStep("Connect")
	s.network, s.transport, s.fallbackDelay, s.ctx = "tcp", conn.TCP, atOnce, soonDue{s.ctx}
	wantFallback(t, s.dialIn(t, ownEnv(), listenOnBoth(t).Addr().String()), conn.SHM, conn.Unavailable, "half of the dial's time")

	s.network, s.fallbackDelay = "sluice", never
	l := loopback(t, "sluice", conn.TCP).listen(t)
	wantFallback(t, s.dialIn(t, ownEnv(), l.Addr().String()), conn.SHM, conn.Silent, "deadline")
}

func TestAnnouncedPortIsFreed(t *testing.T) {
	onHostAlone(t)
	s := loopback(t, "tcp", conn.SHM)
	client, _ := s.pair(t)
	noError(t, errors.Join(client.SetLinger(0), client.Close()))
	testenv.Eventually(t, func() error {
		// A socket that does not ask to reuse addresses can have only a port that nothing holds.
		fd, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM, 0)
		if err != nil {
			return err
		}
		defer syscall.Close(fd)
		return syscall.Bind(fd, &syscall.SockaddrInet4{Port: int(addrOf(client.LocalAddr()).Port())})
	})
}

func TestAutoInTheEnvironment(t *testing.T) {
	onHostAlone(t)
	s := modelledRDMA(t, "tcp")
	tied, untied := s.listenOn(t, ":0"), modelledRDMA(t, "rdma").listenOn(t, ":0")
	for _, c := range []struct {
		nets             string
		toTied, toUntied bool
	}{{"", false, false}, {" Auto ", true, false}, {"10.1.0.0/16, AUTO", true, false}, {"auto 127.0.0.1", true, true}, {"10.1.0.0/16", false, false}} {
		t.Setenv("SLUICE_RDMA_NETS", c.nets)
		var got []bool
		for _, l := range []net.Listener{tied, untied} {
			dial := s.startDial(ownEnv(), onPortOf(t, "127.0.0.1", l))
			err := dial.wait(t)
			got = append(got, err == nil && dial.c.(*conn.Conn).Transport() == conn.RDMA)
			if err == nil {
				noError(t, dial.c.Close())
			}
		}
		if !slices.Equal(got, []bool{c.toTied, c.toUntied}) {
			t.Errorf("with %+v, RDMA was used: %v", c, got)
		}
	}
}

func TestListenerCloseDoesNotWaitForTheDriver(t *testing.T) {
	onHostAlone(t)
	for _, network := range []string{"shm", "tcp", "sluice"} {
		for _, step := range []string{"CreateQP", "Accept"} {
			t.Run(network+"/"+step, func(t *testing.T) {
				server := newFaultyStack(t, faulty.Profile{})
				server.network = network
				l := server.listen(t)
				server.HangStep(step)
				dial := spawn(func() error { return converse(loopback(t, network, conn.SHM).tryDial(l.Addr().String())) })
				awaitHung(t, server)
				waitAll(t, spawn(l.Close))
				server.Release()
				if dial.wait(t) == nil {
					t.Error("a closed listener served a dial")
				}
			})
		}
	}
}

func TestListenerCloseDoesNotWaitForATeardown(t *testing.T) {
	onHostAlone(t)
	server := newFaultyStack(t, faulty.Profile{})
	l := server.listen(t)
	client := loopback(t, "shm", conn.SHM).dial(t, l.Addr().String())
	server.HangStep("Destroy")
	waitAll(t, spawn(l.Close))
	server.Release()
	wantFatal(t, readError(client), "read", syscall.ECONNRESET)
}
