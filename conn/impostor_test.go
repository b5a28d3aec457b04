//go:build linux

package conn_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"go.uber.org/atomic"
	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/desk"
	"github.com/sluice-rdma/sluice/internal/link"
	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/socket"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
	"github.com/sluice-rdma/sluice/internal/wire"
)

// On the network "tcp" either end may be plain, and anybody can hold a desk or a port on RDMA. The
// mock peers here make real handshakes, and then do as a test says.

func mockConfig(t *testing.T) setup.Config {
	provider := testenv.RDMA().Provider(t)
	return setup.Config{
		Open:   func() (verbs.Provider, error) { return provider, nil },
		Queues: link.Config{RecvDepth: link.DefaultDepth, SendDepth: link.DefaultDepth, Pool: pool.Default()},
	}
}

type claimer = func(local, remote netip.AddrPort) setup.Claim

// mockDial's path ends with t.
func mockDial(t *testing.T, to netip.AddrPort, claim claimer) error {
	cfg := mockConfig(t)
	cfg.Claim = claim
	path, err := setup.Dial(patient(t), netip.AddrPort{}, to, cfg)
	if err == nil {
		t.Cleanup(path.Abort)
	}
	return err
}

func joinClaim(secret wire.Secret, epoch uint32) claimer {
	return func(local, remote netip.AddrPort) setup.Claim {
		return setup.Claim{ID: secret.ID(), Epoch: epoch, Proof: secret.Proof(wire.Dialer, epoch, local, remote)}
	}
}

// A mockListener gives its error to every request, or with none accepts them all.
type mockListener struct {
	err      error
	requests atomic.Int32
}

func (m *mockListener) Admit(setup.Request) (setup.Admission, error) {
	m.requests.Inc()
	return setup.Admission{Established: (*setup.Path).Abort}, m.err
}

func (*mockListener) Refused(netip.AddrPort, error) {}

func (m *mockListener) listen(t *testing.T, addr netip.AddrPort) netip.AddrPort {
	k, err := setup.Keep(t.Context(), addr, setup.AnyFamily, mockConfig(t), m)
	noError(t, err)
	t.Cleanup(k.Close)
	return k.Addr()
}

// besideTCP returns the stack that seeks RDMA at a listener's TCP port.
func besideTCP(t *testing.T) stack {
	if onIWARP() {
		t.Skip(`the network "tcp" does not use iWARP`)
	}
	return rdmaStack().on("tcp").joining(lazily)
}

// wantPlain checks that a busy connection has only its programs' bytes, with no urgent one either.
func wantPlain(t *testing.T, client, server duplex) {
	t.Helper()
	for _, c := range []duplex{client, server} {
		if _, plain := c.(*net.TCPConn); plain {
			noError(t, setOption(unix.SOL_SOCKET, unix.SO_OOBINLINE, 1)("", "", socketOf(t, c)))
		}
	}
	chat(t, client, server)
	for _, c := range []duplex{client, server} {
		if own, ok := c.(*conn.Conn); ok && own.Transport() != conn.TCP {
			t.Errorf("it has joined: %+v", own.Info())
		}
	}
	chat(t, client, server)
	wantOnlyTheseBytes(t, client, server)
}

func TestPlainPeersSeeNoAddedByte(t *testing.T) {
	onStacks(t, choosingStacks(lazily), func(t *testing.T, s stack) {
		client, server := connect(t, plainTCP(), s)
		wantPlain(t, client, server)
		if s.network == "tcp" {
			l := plainTCP().listenOn(t, s.anyPort())
			client = s.dial(t, l.Addr().String())
			wantPlain(t, client, plainTCP().accept(t, l))
			wantFallback(t, client, s.transport, conn.Refused, "conn.Listen")
			wantNothingToAccept(t, l)
		}
	})
}

func TestImpostorOnTheRDMAPortGetsNothing(t *testing.T) {
	s := besideTCP(t)
	alone(t)
	for _, answer := range []error{nil, setup.Expected, setup.Unknown} {
		l, impostor := plainTCP().listenOn(t, s.anyPort()), &mockListener{err: answer}
		impostor.listen(t, addrOf(l.Addr()))
		client, server := s.dial(t, l.Addr().String()), plainTCP().accept(t, l)
		asking := spawn(func() error { client.(*conn.Conn).Transport(); return nil })
		if errors.Is(answer, setup.Expected) { // all that it can cause is a call with no bytes
			call := plainTCP().accept(t, l)
			noError(t, put(call, []byte("220 ready\r\n")))
			if got, _ := io.ReadAll(call); len(got) > 0 {
				t.Errorf("the call had the bytes %x", got)
			}
		}
		waitAll(t, asking)
		wantFallback(t, client, conn.RDMA, conn.Unproven, "")
		wantPlain(t, client, server)
		if impostor.requests.Load() == 0 {
			t.Error("the impostor was not asked")
		}
	}
}

func TestImpostorAtTheDeskGetsNoClient(t *testing.T) {
	aloneOnHost(t)
	l := plainTCP().listen(t)
	impostor, err := desk.Open(wire.Listener, addrOf(l.Addr()).Port(), func(call *desk.Call, _ desk.Request) { call.Reply(desk.Answer{}) })
	noError(t, err)
	defer impostor.Close()
	client := loopback("tcp", conn.TCP).dial(t, l.Addr().String())
	wantFallback(t, client, conn.SHM, conn.Unproven, "")
	wantPlain(t, client, plainTCP().accept(t, l))
}

// A desk hangs up on a dialer that stalls before its request.
func TestDialerThatWasNotHeardCallsAgain(t *testing.T) {
	aloneOnHost(t)
	l := plainTCP().listen(t)
	mock, err := net.Listen("unix", fmt.Sprintf("@sluice/%d/L/%d/0", wire.Version, addrOf(l.Addr()).Port()))
	noError(t, err)
	defer mock.Close()
	answering := spawn(func() error {
		first, err := mock.Accept()
		if err != nil {
			return err
		}
		_ = first.Close()
		for range 2 { // a Find, and the request
			call, err := mock.Accept()
			if err != nil {
				return err
			}
			b := make([]byte, 1<<10)
			if err := errors.Join(errorOf(call.Read(b)), errorOf(call.Write(make([]byte, 1<<10))), call.Close()); err != nil {
				return err
			}
		}
		return nil
	})
	wantFallback(t, loopback("tcp", conn.TCP).dial(t, l.Addr().String()), conn.SHM, conn.Unproven, "")
	waitAll(t, answering)
}

// The kernel gives a dial to the socket with the more specific address, and the wildcard
// still has the desk and the port on RDMA.
func TestListenerThatTCPDoesNotReachGetsNoClient(t *testing.T) {
	onStacks(t, without(choosingStacks(lazily), func(s stack) bool { return s.network != "tcp" }), func(t *testing.T, s stack) {
		s.needsWildcard(t)
		plain := plainTCP()
		s.listenControl, plain.listenControl = reusePort, reusePort
		squatter := s.listenOn(t, ":0")
		l := plain.listenOn(t, onPortOf(t, s.host, squatter))
		client := s.dial(t, l.Addr().String())
		wantPlain(t, client, plain.accept(t, l))
		wantFallback(t, client, s.transport, conn.Unproven, `"sluice"`)
		wantNothingToAccept(t, squatter)
		wantNothingToAccept(t, l)
	})
}

// announce claims victim's connection, and returns a function that calls from the announced port.
func announce(t *testing.T, l net.Listener, victim net.Conn) (call func() duplex) {
	t.Helper()
	port, release, err := socket.ReservePort(true)
	noError(t, err)
	t.Cleanup(release)
	wantError(t, mockDial(t, addrOf(l.Addr()), func(_, _ netip.AddrPort) setup.Claim {
		return setup.Claim{Port: addrOf(victim.LocalAddr()).Port(), SidePort: port}
	}), setup.Expected)
	return func() duplex {
		plain := plainTCP()
		plain.dialControl = setOption(unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
		c, err := plain.dialFrom(t.Context(), &net.TCPAddr{Port: int(port)}, l.Addr().String())
		return plain.adopt(t, c, err)
	}
}

func TestFalseClaimToAPlainClientsConnectionGetsNothing(t *testing.T) {
	s := besideTCP(t)
	alone(t)
	l, secret := s.listen(t), wire.NewSecret()
	victim, server := plainTCP().dial(t, l.Addr().String()), s.accept(t, l)
	call := announce(t, l, victim)()
	var sock socket.Socket
	sock.Init(call.(*net.TCPConn))
	noError(t, errors.Join(sock.Mark(), get(call, []byte(wire.ListenerMagic))))
	greeting := wire.Greeting{Secret: secret}.Append(nil)
	noError(t, put(call, wire.AppendAddr(wire.AppendAddr(greeting, addrOf(victim.LocalAddr())), addrOf(l.Addr()))))
	noError(t, get(call, []byte{0, 0})) // which invites the mark

	// No bytes that the client can be made to send stand for that.
	marker := secret.Marker()
	bait := slices.Concat([]byte{0}, marker[:], greeting)
	noError(t, errors.Join(put(victim, bait), get(server, bait)))
	wantError(t, mockDial(t, addrOf(l.Addr()), joinClaim(secret, 1)), setup.Unknown)
	wantPlain(t, victim, server)
	if rest, _ := io.ReadAll(call); !bytes.Equal(rest, []byte{byte(setup.Busy), 0}) {
		t.Errorf("the call got %x", rest)
	}
}

func TestFalseAnnouncementOnlyDelaysAPlainClient(t *testing.T) {
	s := besideTCP(t)
	t.Parallel() // it waits for a limit
	l := s.listen(t)
	own := plainTCP().dial(t, l.Addr().String())
	s.accept(t, l)
	for _, size := range []int{0, 1, 10 << 10} {
		noError(t, putLast(announce(t, l, own)(), noise(size, size)))
		noError(t, getLast(s.accept(t, l), noise(size, size)))
	}

	// A client that waits for the server to speak is let go in the end.
	client := announce(t, l, own)()
	wantPlain(t, client, s.accept(t, l))
}

// greet plays a dialer on "sluice" until it has the listener's offer.
func greet(t *testing.T, l net.Listener, secret wire.Secret) wire.Offer {
	t.Helper()
	c, marker := plainTCP().dial(t, l.Addr().String()), secret.Marker()
	noError(t, put(c, wire.Header{Kind: wire.Ask}.Append(wire.Greeting{Secret: secret}.Append(nil))))
	noError(t, get(c, marker[:]))
	for {
		b := make([]byte, wire.HeaderSize)
		noError(t, errorOf(io.ReadFull(c, b)))
		h, err := wire.ParseHeader(b)
		b = make([]byte, h.Size)
		noError(t, errors.Join(err, errorOf(io.ReadFull(c, b))))
		offer, err := wire.ParseOffer(b)
		if noError(t, err); offer.Final() {
			return offer
		}
	}
}

func TestReplayedOrRelayedJoinIsRefused(t *testing.T) {
	alone(t)
	s, secret := rdmaStack().on("sluice"), wire.NewSecret()
	l := s.listen(t)
	to := netip.AddrPortFrom(addrOf(l.Addr()).Addr(), greet(t, l, secret).RDMA[0].Port())
	relayed := func(local, remote netip.AddrPort) setup.Claim {
		return joinClaim(secret, 9)(netip.AddrPortFrom(local.Addr(), local.Port()^1), remote)
	}
	onlyTheID := func(local, remote netip.AddrPort) setup.Claim {
		claim := joinClaim(wire.NewSecret(), 9)(local, remote)
		claim.ID = secret.ID()
		return claim
	}
	for _, claim := range []claimer{relayed, onlyTheID, joinClaim(wire.NewSecret(), 9)} {
		wantError(t, mockDial(t, to, claim), setup.Unknown)
	}
	// Those have used up no epoch, and this uses up its own.
	noError(t, mockDial(t, to, joinClaim(secret, 1)))
	wantError(t, mockDial(t, to, joinClaim(secret, 1)), setup.Unknown)
}

func TestDeskGivesNoRingWithoutTheSecret(t *testing.T) {
	aloneOnHost(t)
	s, secret := shmStack().on("sluice"), wire.NewSecret()
	l := s.listen(t)
	offer, server := greet(t, l, secret), s.joining(lazily).accept(t, l)
	ends := desk.Request{Dialer: addrOf(server.RemoteAddr()), Listener: addrOf(server.LocalAddr())}
	introduce, join, forged := ends, ends, wire.NewSecret()
	introduce.Verb, introduce.Secret, join.Verb = desk.Introduce, forged, desk.Join
	for _, r := range []desk.Request{introduce, join, {Verb: desk.Join, ID: secret.ID()}} {
		r.Proof = forged.Proof(wire.Dialer, 0, netip.AddrPort{}, netip.AddrPort{})
		if err := askDesk(offer.Port, r); !errors.Is(err, setup.Unknown) && !errors.Is(err, setup.Unwilling) {
			t.Errorf("%+v gave %v", r, err)
		}
	}
	noError(t, onPath(conn.TCP, server))
}

// askDesk returns the refusal of the first desk for a port.
func askDesk(port uint16, r desk.Request) error {
	call, err := desk.Dial(wire.Listener, port, 0, 0)
	if err != nil {
		return err
	}
	defer call.Close()
	answer, err := call.Ask(context.Background(), r)
	if err != nil || answer.Refusal == 0 {
		return err
	}
	return setup.Refusal(answer.Refusal)
}

func TestDialerJoinsOnlyTheListenerThatHasItsSecret(t *testing.T) {
	alone(t)
	s, impostor := rdmaStack().on("sluice").joining(lazily), new(mockListener)
	offer := wire.Offer{RDMA: []netip.AddrPort{impostor.listen(t, netip.MustParseAddrPort(s.anyPort()))}}.Append(nil)
	l := plainTCP().listenOn(t, s.anyPort())
	client, server := s.dial(t, l.Addr().String()), plainTCP().accept(t, l)
	b := make([]byte, wire.GreetingSize)
	noError(t, errorOf(io.ReadFull(server, b)))
	greeting, _, err := wire.ParseGreeting(b)
	marker := greeting.Secret.Marker()
	noError(t, errors.Join(err, put(server, slices.Concat(marker[:], wire.Header{Kind: wire.Offered, Size: len(offer)}.Append(nil), offer))))
	wantFallback(t, client, conn.RDMA, conn.Unproven, "")
	noError(t, onPath(conn.TCP, client))
}

// firstEvent keeps the outcome of a handshake.
type firstEvent chan verbs.Event

func (f firstEvent) Event(e verbs.Event) {
	select {
	case f <- e:
	default:
	}
}

// sayHello connects a bare endpoint that does nothing after its handshake.
func sayHello(t *testing.T, address string, hello verbs.ConnParams) verbs.Event {
	t.Helper()
	ep, err := testenv.RDMA().Provider(t).Resolve(t.Context(), netip.AddrPort{}, netip.MustParseAddrPort(address))
	noError(t, err)
	t.Cleanup(func() { noError(t, ep.Destroy()) })
	_, err = ep.CreateCQ(8)
	noError(t, err)
	outcome := make(firstEvent, 1)
	_, _, err = ep.CreateQP(verbs.Caps{SendDepth: 4, RecvDepth: 4}, outcome)
	noError(t, err)
	noError(t, ep.Connect(hello))
	select {
	case e := <-outcome:
		return e
	case <-time.After(testenv.Patience):
		t.Fatal("the listener did not answer")
		return verbs.Event{}
	}
}

func (firstEvent) Completions() {}

func TestBadHandshakesDoNotEndAccept(t *testing.T) {
	besideTCP(t)
	alone(t)
	s := rdmaStack()
	l, newer := s.listen(t), append([]byte("SLCE"), 8, wire.Version+1, wire.Version+1, 0)
	bad := [][]byte{nil, newer[:3], noise(1, verbs.MaxPrivateSize), newer}
	for _, private := range bad {
		if e := sayHello(t, l.Addr().String(), verbs.ConnParams{Private: private, ReadDepth: 1}); e.Kind != verbs.Rejected {
			t.Errorf("the handshake %x gave %+v, want a rejection", private, e)
		}
	}
	wantWorking(t, s.dial(t, l.Addr().String()), s.accept(t, l))
	if stats := statsOf(l); stats.Refused != uint64(len(bad)) {
		t.Errorf("the listener says %+v", stats)
	}
}
