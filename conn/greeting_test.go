//go:build linux

package conn_test

import (
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"sync"
	"syscall"
	"testing"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/wire"
)

// These tests are about the network "sluice", whose dialers greet.

func sluiceStacks(when joining) []stack {
	return without(choosingStacks(when), func(s stack) bool { return s.network != "sluice" })
}

// A proxy relays connections, and counts the bytes to the server and from it.
type proxy struct {
	up, down atomic.Int64 // first for alignment
	address  string
}

// startProxy calls before, if that is not nil, before it passes on a client's first byte.
func startProxy(t *testing.T, to net.Addr, before func()) *proxy {
	p := new(proxy)
	relay := func(to, from *net.TCPConn, count *atomic.Int64) {
		_, _ = io.Copy(writerFunc(func(b []byte) (int, error) {
			count.Add(int64(len(b)))
			return to.Write(b)
		}), from)
		_ = to.CloseWrite()
	}
	p.address = serveTCP(t, func(front *net.TCPConn) {
		back, err := net.DialTCP("tcp", nil, to.(*net.TCPAddr))
		if err != nil {
			return
		}
		defer back.Close()
		down := spawn(func() error { relay(front, back, &p.down); return nil })
		if before != nil {
			before()
		}
		relay(back, front, &p.up)
		<-down
	})
	return p
}

func TestJoinThroughAProxy(t *testing.T) {
	onStacks(t, append(sluiceStacks(asked), sluiceStacks(lazily)...), func(t *testing.T, s stack) {
		l := s.listen(t)
		p := startProxy(t, l.Addr(), nil)
		client, server := s.dial(t, p.address), s.accept(t, l)
		if client.RemoteAddr().String() != p.address {
			t.Errorf("the client has %v", client.RemoteAddr())
		}
		s.wantWholeLife(t, client, server)
	})
}

// A proxy's idle timeout counts from the last byte that it has seen.
func TestProxyGoesOnSeeingABusyConnection(t *testing.T) {
	t.Parallel()
	sideBySide(t, sluiceStacks(asked), func(t *testing.T, s stack) {
		l := s.listen(t)
		p := startProxy(t, l.Addr(), nil)
		client, server := s.dial(t, p.address), s.accept(t, l)
		wantFastPathInUse(t, client, server)
		for range 3 {
			up, down := p.up.Load(), p.down.Load()
			testenv.Eventually(t, func() error {
				if wantWorking(t, client, server); p.up.Load() == up || p.down.Load() == down {
					return errors.New("the proxy sees an idle connection")
				}
				return nil
			})
		}
		wantFastPathInUse(t, client, server)
		wantOnlyTheseBytes(t, client, server)
	})
}

// The listener cannot know yet that the client is not plain, so its first bytes go raw.
func TestServerSpeaksBeforeTheGreetingHasCome(t *testing.T) {
	onStacks(t, sluiceStacks(lazily), func(t *testing.T, s stack) {
		l := s.listen(t)
		for _, size := range []int{1, 9, 100_000} {
			banner, heard := noise(size, size), make(chan struct{})
			hear := sync.OnceFunc(func() { close(heard) })
			defer hear()
			client, server := s.dial(t, startProxy(t, l.Addr(), func() { <-heard }).address), s.accept(t, l)
			// The dialer holds back a last byte that could begin the marker, until the server has its greeting.
			reader := spawn(func() error { return get(client, banner) })
			noError(t, put(server, banner))
			hear()
			waitAll(t, reader)
			s.wantWholeLife(t, client, server)
		}
	})
}

func TestSluiceListenerServesPlainClients(t *testing.T) {
	onStacks(t, sluiceStacks(lazily), func(t *testing.T, s stack) {
		var log logBuffer
		s.config.Logger = log.logger(slog.LevelWarn)
		l, plain := s.listen(t), plainTCP()
		wantOnlyTheseBytes(t, plain.dial(t, l.Addr().String()), s.accept(t, l))
		for _, request := range []string{"GET / HTTP/1.1\r\n", "PRI * HTTP/2.0", "\x16\x03\x01", "S", "SLU", "SLUG", "SSH-2.0-"} {
			client, server := plain.dial(t, l.Addr().String()), s.accept(t, l)
			noError(t, errors.Join(putPieces(client, []byte(request), 1), client.CloseWrite(), getLast(server, []byte(request))))
			noError(t, errors.Join(putPieces(server, noise(0, 5000), 50), server.Close(), getLast(client, noise(0, 5000))))
		}

		// Probes only connect, and some end with a reset.
		for _, linger := range []int{-1, 0} {
			check := plain.dial(t, l.Addr().String())
			noError(t, errors.Join(check.SetLinger(linger), check.Close()))
			server := s.accept(t, l)
			if err := readError(server); (err == io.EOF) != (linger < 0) {
				t.Errorf("with a linger of %d, Read returned %v", linger, err)
			}
		}
		time.Sleep(moment)
		if stats := statsOf(l); stats.Refused != 0 || stats.Waiting != 0 || log.text() != "" {
			t.Errorf("the listener says %+v, and its log:\n%s", stats, log.text())
		}
	})
}

func TestPlainClientThatBeginsLikeAGreetingGetsItsAnswer(t *testing.T) {
	t.Parallel() // it waits for a limit
	sideBySide(t, sluiceStacks(lazily), func(t *testing.T, s stack) {
		client, server := connect(t, plainTCP(), s)
		noError(t, errors.Join(put(client, []byte("SL")), get(server, []byte("SL"))))
		wantOnlyTheseBytes(t, client, server)
	})
}

func TestProbeOfAListenerThatDemandsATransportIsNoFault(t *testing.T) {
	onStacks(t, demandingStacks(), func(t *testing.T, s stack) {
		var log logBuffer
		s.config.Logger = log.logger(slog.LevelWarn)
		l := s.listen(t)
		noError(t, plainTCP().dial(t, l.Addr().String()).Close())
		wantWorking(t, s.dial(t, l.Addr().String()), s.accept(t, l))
		wantIdle(t, l)
		wantNothingToAccept(t, l)
		if stats := statsOf(l); stats.Refused != 0 || log.text() != "" {
			t.Errorf("the listener says %+v, and its log:\n%s", stats, log.text())
		}
	})
}

// The dialer would never read a second offer, so its exit would be a reset, and drop its last bytes.
func TestAskThatCrossesAnOfferGetsNoOther(t *testing.T) {
	onStacks(t, demandingStacks(), func(t *testing.T, s stack) {
		c := plainTCP().dial(t, s.listen(t).Addr().String())
		start := make([]byte, len(wire.Digest{})+wire.HeaderSize)
		noError(t, errors.Join(put(c, wire.Greeting{Secret: wire.NewSecret()}.Append(nil)), errorOf(io.ReadFull(c, start))))
		offer, err := wire.ParseHeader(start[len(wire.Digest{}):])
		noError(t, errors.Join(err, errorOf(io.CopyN(io.Discard, c, int64(offer.Size))), put(c, wire.Header{Kind: wire.Ask}.Append(nil))))
		noError(t, c.SetReadDeadline(time.Now().Add(100*time.Millisecond)))
		if err := readError(c); !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Errorf("after the offer, Read gave %v", err)
		}
	})
}

func TestSluiceWithoutAFastPath(t *testing.T) {
	aloneOnHost(t)
	all := loopback("sluice", conn.TCP)
	tcpOnly, shmOnly := all, all
	tcpOnly.config.Transports, shmOnly.config.Transports = []conn.Transport{conn.TCP}, []conn.Transport{conn.SHM}

	client, server := connect(t, tcpOnly, all)
	wantFallback(t, client, conn.SHM, conn.Disabled, "Config.Transports")
	wantFallback(t, server, conn.SHM, conn.PeerChoice, "")
	wantOnlyTheseBytes(t, client, server)

	l := tcpOnly.listen(t)
	go echoAll(l)
	client = all.dial(t, l.Addr().String())
	wantFallback(t, client, conn.SHM, conn.Refused, "offers none")
	noError(t, converse(client, nil))
	wantError(t, errorOf(shmOnly.tryDial(l.Addr().String())), syscall.ECONNREFUSED, "rules out TCP")
}

// Dial cannot know, since it does not wait. The first Read must then not pass the greeting off as data.
func TestDialerFindsOutAServerThatEchoes(t *testing.T) {
	aloneOnHost(t)
	for _, server := range []stack{plainTCP(), loopback("tcp", conn.TCP)} {
		l := server.listen(t)
		go echoAll(l)
		err := converse(loopback("sluice", conn.TCP).tryDial(l.Addr().String()))
		wantError(t, err, syscall.ECONNREFUSED, `the network "sluice"`)
	}
}

func TestDemandingDialerFindsOutAForeignServer(t *testing.T) {
	aloneOnHost(t)
	s := loopback("sluice", conn.SHM)
	s.config.Transports = []conn.Transport{conn.SHM}
	web := plainTCP().listen(t)
	go func() { _ = http.Serve(web, http.NotFoundHandler()) }()
	for _, address := range []string{web.Addr().String(), serveTCP(t, func(*net.TCPConn) {})} {
		wantFatal(t, errorOf(s.tryDial(address)), "dial", syscall.ECONNREFUSED, syscall.ECONNRESET)
	}
}

func TestUnlikeVersionsSaySo(t *testing.T) {
	aloneOnHost(t)
	const at = len(wire.DialerMagic)
	s, newer := loopback("sluice", conn.TCP).joining(lazily), fmt.Sprint("version ", wire.Version+1)

	client, server := connect(t, s, plainTCP())
	refusal := wire.Refusal()
	refusal[at]++
	noError(t, put(server, refusal))
	wantError(t, readError(client), syscall.ECONNREFUSED, newer, "upgrade")

	client, server = connect(t, s, plainTCP())
	noError(t, errors.Join(put(server, refusal), server.Close()))
	wantError(t, writeForever(client), syscall.ECONNREFUSED, newer, "upgrade")

	client, server = connect(t, plainTCP(), s)
	greeting := wire.Greeting{}.Append(nil)
	greeting[at]++
	noError(t, put(client, greeting))
	wantError(t, readError(server), syscall.ECONNREFUSED, newer, "upgrade")
	noError(t, getLast(client, wire.Refusal()))
}

func TestDialerSaysWhatToCheckIfAPlainServerHangsUp(t *testing.T) {
	aloneOnHost(t)
	client, server := connect(t, loopback("sluice", conn.TCP).joining(lazily), plainTCP())
	noError(t, server.Close())
	wantFallback(t, client, conn.SHM, conn.Refused, `listens on the network "sluice"`)
}

func TestMessagesDoNotMeetBytes(t *testing.T) {
	aloneOnHost(t)
	for _, s := range joinedStacks() {
		other := s.joining(lazily)
		other.backend.Messages = true
		l := s.listen(t)
		go echoAll(l)
		if s.network != "tcp" { // where nothing but a join tells them apart
			wantError(t, converse(other.tryDial(l.Addr().String())), syscall.ECONNREFUSED, "package cm")
		}
	}
}

func TestClientsThatNeverJoinHoldTheBacklogOnlyWhileTheyStay(t *testing.T) {
	onStacks(t, demandingStacks(), func(t *testing.T, s stack) {
		lc := s.listenConfig()
		lc.Backlog = 1
		l, err := lc.Listen(s.ctx, s.network, s.anyPort())
		noError(t, err)
		defer l.Close()
		plain := plainTCP().dial(t, l.Addr().String())
		wantNothingToAccept(t, l.(acceptor))
		var server net.Conn
		accepting := spawn(func() (err error) { server, err = l.Accept(); return err }).blocked(t)
		noError(t, plain.Close())
		wantIdle(t, l)
		client, err := s.dial(t, l.Addr().String()), accepting.wait(t)
		wantWorking(t, client, s.adopt(t, server, err))
	})
}
