//go:build linux

package conn_test

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/hostaddr"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/tie"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// serveTCP runs a plain server until t ends.
func serveTCP(t *testing.T, serve func(*net.TCPConn)) (address string) {
	l := plainTCP(t).listen(t)
	go func() {
		for c, err := l.Accept(); err == nil; c, err = l.Accept() {
			go func() {
				defer c.Close()
				serve(c.(*net.TCPConn))
			}()
		}
	}()
	return l.Addr().String()
}

func TestUpgradeThroughAProxy(t *testing.T) {
	onHostAlone(t)
	s := loopback(t, "sluice", conn.SHM)
	l := s.listen(t)
	proxy := serveTCP(t, func(front *net.TCPConn) {
		back, err := net.Dial("tcp", l.Addr().String())
		if err != nil {
			return
		}
		defer back.Close()
		go func() { _, _ = io.Copy(back, front); _ = back.(*net.TCPConn).CloseWrite() }()
		_, _ = io.Copy(front, back)
	})
	client, server := s.dial(t, proxy), s.accept(t, l)
	if client.RemoteAddr().String() != proxy || !client.(*conn.Conn).Info().Tied {
		t.Errorf("the client has %v and %+v", client.RemoteAddr(), client.(*conn.Conn).Info())
	}
	noError(t, errors.Join(put(client, noise(0, 100<<10)), client.Close(), getLast(server, noise(0, 100<<10))))
}

func TestUpgradeWithoutAFastPath(t *testing.T) {
	onHostAlone(t)
	all := loopback(t, "sluice", conn.TCP)
	tcpOnly, shmOnly := all, all
	tcpOnly.config.Transports, shmOnly.config.Transports = []conn.Transport{conn.TCP}, []conn.Transport{conn.SHM}

	client, server := connect(t, tcpOnly, all)
	wantFallback(t, client, conn.SHM, conn.Disabled, "Config.Transports")
	wantFallback(t, server, conn.SHM, conn.PeerChoice, "chose TCP")
	wantOnlyTheseBytes(t, client, server)
	client, server = connect(t, all, tcpOnly)
	wantFallback(t, client, conn.SHM, conn.Refused, "offers none")
	wantOnlyTheseBytes(t, client, server)

	wantError(t, errorOf(shmOnly.tryDial(tcpOnly.listen(t).Addr().String())), syscall.ENETUNREACH, "rules out TCP")
	l := shmOnly.listen(t)
	wantError(t, errorOf(tcpOnly.tryDial(l.Addr().String())), syscall.ECONNREFUSED, "rule out TCP")
	wantIdle(t, l)
}

func TestUpgradeWaitsForTheOnlyTransportAllowed(t *testing.T) {
	onHostAlone(t)
	if !slices.ContainsFunc(hostaddr.All(), netip.Addr.IsGlobalUnicast) {
		t.Skip("the host has no address to offer")
	}
	s := modelledRDMA(t, "sluice")
	s.fallbackDelay, s.config.Transports = atOnce, []conn.Transport{conn.RDMA}
	l := s.listenOn(t, ":0")
	s.HangStep("Accept")
	dial := s.startDial(ownEnv(), onPortOf(t, "127.0.0.1", l))
	awaitHung(t, s)
	dial.blocked(t)
	s.Release()
	wantWorking(t, s.finishDial(t, dial), s.accept(t, l))
}

func TestUpgradeFindsOutAForeignServer(t *testing.T) {
	onHostAlone(t)
	web := plainTCP(t).listen(t)
	go func() { _ = http.Serve(web, http.NotFoundHandler()) }()
	onTCP := loopback(t, "tcp", conn.TCP).listen(t)
	go echoAll(onTCP)
	for name, address := range map[string]string{
		"HTTP": web.Addr().String(), "echo": onTCP.Addr().String(), "closes at once": serveTCP(t, func(*net.TCPConn) {}),
	} {
		_, err := loopback(t, "sluice", conn.SHM).tryDial(address)
		wantFatal(t, err, "dial", tie.ErrForeign)
		if strings.Contains(err.Error(), "\n") {
			t.Errorf("%s: %q has several lines", name, err)
		}
	}
}

func TestUpgradeTellsAForeignClient(t *testing.T) {
	onHostAlone(t)
	s := loopback(t, "sluice", conn.SHM)
	l := s.listen(t)
	for _, client := range []stack{plainTCP(t), loopback(t, "tcp", conn.TCP)} {
		c := client.dial(t, l.Addr().String())
		noError(t, put(c, []byte("G")))
		if answer, err := io.ReadAll(c); err != nil || !strings.Contains(string(answer), `the network "sluice"`) {
			t.Errorf("the answer is %q: %v", answer, err)
		}
	}
	wantWorking(t, s.dial(t, l.Addr().String()), s.accept(t, l))
	if stats := l.(*conn.Listener).Stats(); stats.Refused != 2 || stats.Waiting != 0 {
		t.Errorf("the listener says %+v", stats)
	}
}

func TestUpgradeGivesUpOnSilentPeers(t *testing.T) {
	onHost(t)
	t.Parallel() // it waits for a limit
	s := loopback(t, "sluice", conn.SHM)
	l := s.listen(t)
	mute := plainTCP(t).dial(t, l.Addr().String())
	dial := s.startDial(ownEnv(), plainTCP(t).listen(t).Addr().String())
	wantWorking(t, s.dial(t, l.Addr().String()), s.accept(t, l))
	dial.blocked(t)

	err := dial.wait(t)
	wantTimeout(t, err, "dial")
	wantError(t, err, os.ErrDeadlineExceeded, "backlog", `"sluice"`)
	noError(t, errorOf(io.ReadAll(mute)))
	wantIdle(t, l)
}

func TestUpgradeBacklogIsBounded(t *testing.T) {
	onHostAlone(t)
	s := loopback(t, "sluice", conn.SHM)
	lc := s.listenConfig()
	lc.Backlog = 2
	l, err := lc.Listen(s.ctx, s.network, s.anyPort())
	noError(t, err)
	defer l.Close()
	clients := []duplex{s.dial(t, l.Addr().String()), s.dial(t, l.Addr().String())}
	third := s.startDial(ownEnv(), l.Addr().String())
	third.blocked(t)
	wantWorking(t, clients[0], s.accept(t, l))
	for _, client := range []duplex{clients[1], s.finishDial(t, third)} {
		wantWorking(t, client, s.accept(t, l))
	}
}

func greet(t *testing.T, l net.Listener) (duplex, tie.Offer) {
	t.Helper()
	c := plainTCP(t).dial(t, onPortOf(t, "127.0.0.1", l))
	noError(t, tie.WriteGreeting(c))
	offer, err := tie.ReadOffer(c)
	noError(t, err)
	return c, offer
}

func TestLoopbackListenerOffersNoRDMA(t *testing.T) {
	onHostAlone(t)
	s := modelledRDMA(t, "sluice")
	s.config.Transports = nil
	if got := s.listenOn(t, ":0").(*conn.Listener).Stats().Transports; !slices.Contains(got, conn.RDMA) {
		t.Fatalf("a wildcard listens on %v", got)
	}
	l := s.listen(t)
	_, offer := greet(t, l)
	if got := l.(*conn.Listener).Stats().Transports; slices.Contains(got, conn.RDMA) || len(offer.RDMA) > 0 || len(offer.SHM) != 1 {
		t.Errorf("it listens on %v, and offers %v and %v", got, offer.SHM, offer.RDMA)
	}
}

func TestReplayedOrRelayedJoinIsRefused(t *testing.T) {
	onHostAlone(t)
	s := loopback(t, "sluice", conn.SHM)
	l := s.listen(t)
	tcp, offer := greet(t, l)
	join := func(secret tie.Secret, epoch uint32, seen func(netip.AddrPort) netip.AddrPort) (*setup.Path, error) {
		return mockDial(t, netip.AddrPort{}, offer.SHM[0], func(ep verbs.Endpoint) setup.Bond {
			return setup.Bond{Kind: setup.Join, ID: offer.Secret.ID(), Epoch: epoch, Digest: secret.Proof(tie.Dialer, epoch, seen(ep.LocalAddr()), ep.RemoteAddr())}
		})
	}
	own := func(addr netip.AddrPort) netip.AddrPort { return addr }
	another := func(addr netip.AddrPort) netip.AddrPort { return netip.AddrPortFrom(addr.Addr(), addr.Port()^1) }
	wantError(t, errorOf(join(offer.Secret, 9, another)), setup.ErrNoSession)
	wantError(t, errorOf(join(tie.NewSecret(), 9, own)), setup.ErrNoSession)
	wantError(t, errorOf(loopback(t, "shm", conn.SHM).tryDial(offer.SHM[0].String())), syscall.ECONNREFUSED, "tied")

	// Those have used up no epoch, and this uses up its own.
	path, err := join(offer.Secret, 1, own)
	noError(t, err)
	wantError(t, errorOf(join(offer.Secret, 1, own)), setup.ErrNoSession)
	path.Probe()
	noError(t, errorOf(path.Receive(patient(t))))
	noError(t, tie.WriteChoice(tcp, tie.Dialer, 1))
	s.accept(t, l)
	wantError(t, errorOf(join(offer.Secret, 2, own)), setup.ErrNoSession)
}

// A proof has an IPv4 address in its IPv6 form, so a relay under that name could pass one on.
func TestRelayCannotBorrowTheDialersAddress(t *testing.T) {
	onHostAlone(t)
	_, offer := greet(t, loopback(t, "sluice", conn.SHM).listen(t))
	dialer := netip.AddrPortFrom(offer.SHM[0].Addr(), 4242)
	_, err := mockDial(t, netip.AddrPortFrom(netip.AddrFrom16(dialer.Addr().As16()), dialer.Port()), offer.SHM[0], func(verbs.Endpoint) setup.Bond {
		return setup.Bond{Kind: setup.Join, ID: offer.Secret.ID(), Epoch: 1, Digest: offer.Secret.Proof(tie.Dialer, 1, dialer, offer.SHM[0])}
	})
	wantError(t, err, syscall.ECONNREFUSED)
}

// mockOffer plays a listener up to its offer of addr on shm.
func mockOffer(t *testing.T, l net.Listener, addr netip.AddrPort) duplex {
	t.Helper()
	c, offer := plainTCP(t).accept(t, l), tie.Offer{Secret: tie.NewSecret(), SHM: []netip.AddrPort{addr}}
	noError(t, errors.Join(tie.ReadGreeting(c), put(c, offer.Append(nil))))
	return c
}

func wantTCPChosen(t *testing.T, c duplex) {
	t.Helper()
	if epoch, err := tie.ReadChoice(c, tie.Dialer); epoch != 0 || err != nil {
		t.Fatalf("the dialer chose path %d: %v", epoch, err)
	}
}

func TestDialerJoinsOnlyTheListenerThatMadeTheOffer(t *testing.T) {
	onHostAlone(t)
	s, l := loopback(t, "sluice", conn.TCP), plainTCP(t).listen(t)
	here := hostaddr.OwnLoopback()
	for ip, reason := range map[netip.Addr]conn.Reason{here: conn.Unproven, here.Prev(): conn.Refused} {
		impostor, next := mockListen(t, netip.AddrPortFrom(ip, 0))
		dial := s.startDial(ownEnv(), l.Addr().String())
		server := mockOffer(t, l, impostor.Addr())
		wantTCPChosen(t, server)
		if ip == here { // another namespace's address is not even tried
			next().Abort()
		}
		noError(t, tie.WriteChoice(server, tie.Listener, 0))
		client := s.finishDial(t, dial)
		wantFallback(t, client, conn.SHM, reason, "")
		wantOnlyTheseBytes(t, client, server)
	}
}

func TestUpgradeCancelledAtEachStep(t *testing.T) {
	onHostAlone(t)
	l := plainTCP(t).listen(t)
	nobody := netip.AddrPortFrom(hostaddr.OwnLoopback(), addrOf(l.Addr()).Port())
	for name, play := range map[string]func(*faultyStack) duplex{
		"offer": func(*faultyStack) duplex {
			c := plainTCP(t).accept(t, l)
			noError(t, tie.ReadGreeting(c))
			return c
		},
		"join": func(s *faultyStack) duplex {
			s.HangStep("Resolve")
			c := mockOffer(t, l, nobody)
			awaitHung(t, s)
			return c
		},
		"confirmation": func(*faultyStack) duplex {
			c := mockOffer(t, l, nobody)
			wantTCPChosen(t, c)
			return c
		},
	} {
		s := newFaultyStack(t, faulty.Profile{})
		ctx, cancel := context.WithCancel(s.ctx)
		s.network, s.ctx = "sluice", ctx
		dial := s.startDial(ownEnv(), l.Addr().String())
		server := play(s)
		cancel()
		wantFatal(t, dial.wait(t), "dial", context.Canceled)
		if _, err := io.ReadAll(server); err != nil {
			t.Errorf("cancelled before the %s, the socket gave %v", name, err)
		}
	}
}

func TestDialerLeavesAtEachStepOfAnUpgrade(t *testing.T) {
	onHostAlone(t)
	l := loopback(t, "sluice", conn.SHM).listen(t)
	for _, joins := range []bool{false, true} {
		tcp, offer := greet(t, l)
		if joins {
			path, err := mockDial(t, netip.AddrPort{}, offer.SHM[0], func(ep verbs.Endpoint) setup.Bond {
				return setup.Bond{Kind: setup.Join, ID: offer.Secret.ID(), Epoch: 1, Digest: offer.Secret.Proof(tie.Dialer, 1, ep.LocalAddr(), ep.RemoteAddr())}
			})
			noError(t, err)
			path.Probe()
			noError(t, errors.Join(errorOf(path.Receive(patient(t))), tcp.Close()))
			wantError(t, errorOf(path.Receive(patient(t))), syscall.ECONNRESET)
		}
		_ = tcp.Close()
		wantIdle(t, l)
	}
	wantNothingToAccept(t, l)
}
