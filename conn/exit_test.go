//go:build linux

package conn_test

import (
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

// What Write has accepted survives the exit of its process.

// The ways for a process to end its stream.
const (
	byExit = iota
	byCloseWrite
	byClose
)

var endNames = [...]string{"exit", "CloseWrite", "Close"}

func endStream(c duplex, how int) error {
	return [...]func() error{func() error { return nil }, c.CloseWrite, c.Close}[how]()
}

func init() {
	// Its numbers are a size, that of each write, and how it ends.
	roles["sender"] = dialingRole(func(c duplex, n []int) error {
		return errors.Join(putPieces(c, noise(0, n[0]), n[1]), endStream(c, n[2]))
	})
	// It says its address, sends that many bytes to the first client, and exits.
	roles["announcer"] = func(args []string) error {
		s := stackNamed(args[0])
		size, _ := strconv.Atoi(args[1])
		l, err := s.tryListen(s.anyPort())
		if err != nil {
			return err
		}
		fmt.Println(l.Addr())
		c, err := l.Accept()
		if err != nil {
			return err
		}
		defer runtime.KeepAlive(c)
		return errors.Join(get(os.Stdin, []byte("go")), put(c, noise(0, size)))
	}
	// It reads a request, and says how much of its reply the connection took.
	roles["filler"] = dialingRole(func(c duplex, n []int) error {
		if err := get(c, noise(1, 3000)); err != nil {
			return err
		}
		total, err := fill(c, n[0])
		return errors.Join(err, errorOf(fmt.Println(total)), endStream(c, n[1]))
	})
}

// wantAllThenTheEnd allows a reset only where nothing can prove that the stream is complete.
func (s stack) wantAllThenTheEnd(t *testing.T, c duplex, size, how int) {
	t.Helper()
	noError(t, get(c, noise(0, size)))
	if err := readError(c); err != io.EOF && (how != byExit || s.transport != conn.RDMA || !errors.Is(err, syscall.ECONNRESET)) {
		t.Fatalf("after the last byte, Read returned %v", err)
	}
}

// buffered is a size that a connection takes with nobody reading.
func buffered() int {
	if testenv.InVM() { // where the kernel's buffers start smaller
		return 50_000
	}
	return 1 << 20
}

// The process is gone before the first Read.
func TestExitLosesNothing(t *testing.T) {
	onStacks(t, betweenProcesses(allStacks()), func(t *testing.T, s stack) {
		large := buffered()
		for _, c := range [][3]int{{1, 1, byExit}, {6400, 100, byExit}, {large, 1000, byExit}, {large, large, byExit}, {large, 5000, byCloseWrite}, {large, large, byClose}} {
			peer, conn := s.startPeer(t, "sender", c[:]...)
			noError(t, peer.Wait())
			s.wantAllThenTheEnd(t, conn, c[0], c[2])
		}
	})
}

func TestExitOfAServerThatOnlyWritesLosesNothing(t *testing.T) {
	onStacks(t, betweenProcesses(without(allStacks(), func(s stack) bool { return s.joins == racing })), func(t *testing.T, s stack) {
		peer := start(t, roleCommand(t, "announcer", s.name, strconv.Itoa(buffered())))
		c := s.dial(t, says[string](t, peer))
		noError(t, errors.Join(put(peer.stdin, []byte("go")), peer.Wait()))
		s.wantAllThenTheEnd(t, c, buffered(), byExit)
	})
}

func TestExitDuringReadsLosesNothing(t *testing.T) {
	onStacks(t, betweenProcesses(allStacks()), func(t *testing.T, s stack) {
		for _, how := range []int{byExit, byClose} {
			peer, c := s.startPeer(t, "sender", s.bulk()/2, 30_000, how)
			s.wantAllThenTheEnd(t, c, s.bulk()/2, how)
			noError(t, peer.Wait())
		}
	})
}

// The fast path is full, and so are both kernels' buffers. So any record that reached the
// socket now would draw a reset, and cost the rest.
func TestExitAfterAnOverflowLosesNothing(t *testing.T) {
	for how, name := range endNames {
		t.Run(name, func(t *testing.T) {
			onStacks(t, betweenProcesses(append(tcpStacks(), joinedStacks()...)), func(t *testing.T, s stack) {
				peer, c := s.startPeer(t, "filler", 5000, how)
				noError(t, putPieces(c, noise(1, 3000), 1000))
				total := says[int](t, peer)
				noError(t, peer.Wait())
				time.Sleep(5 * moment) // for this end to hear that the path has ended
				s.wantAllThenTheEnd(t, c, total, how)
			})
		})
	}
}
