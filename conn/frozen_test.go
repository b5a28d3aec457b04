//go:build linux

package conn_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/conn"
)

// A connection lives as long as TCP's would, and no call waits where TCP's would not.

func init() {
	// It says its address, and then for each connection how many bytes came before an orderly end.
	roles["counter"] = func(args []string) error {
		s := stackNamed(args[0])
		l, err := s.tryListen(s.anyPort())
		if err != nil {
			return err
		}
		for fmt.Println(l.Addr()); ; {
			c, err := l.Accept()
			if err != nil {
				return err
			}
			got, err := io.ReadAll(c)
			if err := errors.Join(err, sameBytes(got, noise(0, len(got))), c.Close()); err != nil {
				return err
			}
			fmt.Println(len(got))
		}
	}
}

func (s stack) startCounter(t *testing.T) (peerProcess, string) {
	peer := start(t, roleCommand(t, "counter", s.name))
	return peer, says[string](t, peer)
}

func (p peerProcess) thaw(t *testing.T) { noError(t, p.Process.Signal(syscall.SIGCONT)) }

func (p peerProcess) wantCount(t *testing.T, want int) {
	t.Helper()
	if got := says[int](t, p); got != want {
		t.Errorf("the peer read %d bytes of %d", got, want)
	}
}

func TestDialWriteAndCloseNeedNoPeer(t *testing.T) {
	onStacks(t, betweenProcesses(append(tcpStacks(), choosingStacks(lazily)...)), func(t *testing.T, s stack) {
		s.config.CloseTimeout = time.Hour
		peer, address := s.startCounter(t)
		peer.freeze(t)
		// The second is busy, so its join gets no answer.
		sizes := []int{100, 40_000}
		for _, size := range sizes {
			c := s.dial(t, address)
			waitAll(t, spawn(func() error { return errors.Join(putPieces(c, noise(0, size), 100), c.CloseWrite(), c.Close()) }))
		}
		peer.thaw(t)
		for _, size := range sizes {
			peer.wantCount(t, size)
		}
	})
}

// With a long CloseTimeout, a call that needed the peer would not return.
func TestCloseOfAJoinedConnectionNeedsNoPeer(t *testing.T) {
	onStacks(t, betweenProcesses(joinedStacks()), func(t *testing.T, s stack) {
		s.config.CloseTimeout = time.Hour
		peer, address := s.startCounter(t)
		for _, c := range []struct{ piece, how int }{{0, byClose}, {scaled(800), byCloseWrite}, {5000, byClose}} {
			client, total := s.dial(t, address), 0
			peer.freeze(t)
			if c.piece > 0 {
				var err error
				total, err = fill(client, max(c.piece, 800))
				noError(t, err)
			}
			waitAll(t, spawn(func() error { return endStream(client, c.how) }))
			peer.thaw(t)
			peer.wantCount(t, total)
		}
	})
}

func TestQuestionToAFrozenPeerGetsAnAnswer(t *testing.T) {
	t.Parallel() // it waits for a limit
	sideBySide(t, betweenProcesses(choosingStacks(asked)), func(t *testing.T, s stack) {
		peer, address := s.startCounter(t)
		peer.freeze(t)
		c := s.expecting(conn.TCP).dial(t, address)
		wantFallback(t, c, s.transport, conn.Silent, "")
		noError(t, putLast(c, noise(0, 100)))
		peer.thaw(t)
		peer.wantCount(t, 100)
	})
}

// Unix sockets are named after the port alone, and that of a frozen process still takes calls.
func TestFrozenServerHoldsUpNoOtherWithItsPort(t *testing.T) {
	aloneOnHost(t)
	s := shmStack()
	peer, address := s.startCounter(t)
	peer.freeze(t)
	_, port, _ := net.SplitHostPort(address)
	l := s.listenOn(t, net.JoinHostPort("127.0.0.2", port))
	wantWorking(t, s.dial(t, l.Addr().String()), s.accept(t, l))
}

func TestFrozenClientHoldsUpNoQuestionAboutAnother(t *testing.T) {
	aloneOnHost(t)
	s := shmStack().on("tcp")
	l := s.listen(t)
	peer := start(t, roleCommand(t, "idler", s.name, l.Addr().String(), "1"))
	noError(t, get(s.accept(t, l), noise(0, 1)))
	peer.freeze(t)
	s.joining(lazily).dial(t, l.Addr().String())
	s.accept(t, l)

	plainTCP().dial(t, l.Addr().String())
	began := time.Now()
	s.expecting(conn.TCP).accept(t, l)
	if took := time.Since(began); took >= conn.QuestionLimit {
		t.Errorf("the question about a plain client took %v", took)
	}
}

// The pause outlasts keep-alive's limit, and the silence after which a path is left.
func TestFrozenPeerLives(t *testing.T) {
	t.Parallel()
	sideBySide(t, betweenProcesses(joinedStacks()), func(t *testing.T, s stack) {
		s.config.LivenessTimeout = 2 * time.Second
		peer, c := s.startPeer(t, "echo")
		noError(t, errors.Join(put(c, []byte("before")), get(c, []byte("before"))))
		peer.freeze(t)
		noError(t, errors.Join(put(c, []byte("during")), c.SetReadDeadline(time.Now().Add(5*time.Second))))
		wantTimeout(t, readError(c), "read")
		peer.thaw(t)
		noError(t, errors.Join(c.SetReadDeadline(patience()), get(c, []byte("during")), onPath(s.transport, c)))
		noError(t, errors.Join(c.CloseWrite(), getLast(c, nil), peer.Wait()))
	})
}

// dropEveryPacket makes a socket as silent as a firewall would, and needs no privilege.
func dropEveryPacket(_, _ string, raw syscall.RawConn) (err error) {
	return errors.Join(raw.Control(func(fd uintptr) {
		err = unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_MINTTL, 255)
	}), err)
}

// Only the kernel can tell, and it must also wake a Read that waits on a fast path.
func TestConnectionEndsWhenTCPDoes(t *testing.T) {
	t.Parallel()
	sideBySide(t, append(tcpStacks(), joinedStacks()...), func(t *testing.T, s stack) {
		a, b := s.pair(t)
		chat(t, a, b)
		noError(t, a.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: time.Second, Interval: time.Second, Count: 1}))
		// Keep-alive does not run while a record waits for its acknowledgement.
		noError(t, both(setOption(unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, 2000), dropEveryPacket)("", "", socketOf(t, a)))
		wantError(t, readError(a), syscall.ETIMEDOUT)
		wantFatal(t, firstWriteError(t, a), "write", syscall.EPIPE)
	})
}

func TestFirewallKeepsEveryNetworkOut(t *testing.T) {
	t.Setenv("GODEBUG", "multipathtcp=0") // such a listener takes no least TTL
	onStacks(t, append(tcpStacks(), joinedStacks()...), func(t *testing.T, s stack) {
		s.listenControl = dropEveryPacket
		l := s.listen(t)
		for _, dialer := range append(demandingStacks(), s) {
			ctx, cancel := context.WithTimeout(s.ctx, 5*moment)
			defer cancel()
			if err := errorOf(dialer.dialFrom(ctx, nil, l.Addr().String())); !asOpError(t, err, "dial").Timeout() {
				t.Errorf("on %s the dial gave %v", dialer.network, err)
			}
		}
		wantNothingToAccept(t, l)
	})
}
