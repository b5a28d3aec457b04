package socket

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/internal/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	testenv.Eventually(t, func() error {
		if !holds() {
			return fmt.Errorf("never true: %s", what)
		}
		return nil
	})
}

func listen(t *testing.T) *net.TCPListener {
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	must(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return l
}

func adopt(t *testing.T, tcp net.Conn, err error) *Socket {
	must(t, err)
	t.Cleanup(func() { _ = tcp.Close() })
	must(t, tcp.SetDeadline(time.Now().Add(testenv.Patience)))
	s := new(Socket)
	s.Init(tcp.(*net.TCPConn))
	return s
}

func dial(t *testing.T, l net.Listener) *Socket {
	tcp, err := net.Dial("tcp", l.Addr().String())
	return adopt(t, tcp, err)
}

func accept(t *testing.T, l net.Listener) *Socket {
	tcp, err := l.Accept()
	return adopt(t, tcp, err)
}

func pair(t *testing.T) (near, far *Socket) {
	l := listen(t)
	return dial(t, l), accept(t, l)
}

func send(t *testing.T, s *Socket, text string) {
	t.Helper()
	_, err := io.WriteString(s.TCP, text)
	must(t, err)
}

// fill returns how much the kernel takes.
func fill(t *testing.T, s *Socket) (total int) {
	for block := [][]byte{make([]byte, 32<<10)}; ; {
		n, err := s.Write(block, false)
		must(t, err)
		if n == 0 {
			return total
		}
		total += n
	}
}

func TestBufferIsHeldOnlyWhileItHasBytes(t *testing.T) {
	s, peer := pair(t)
	if more, err := s.Fill(false); more || err != nil || s.buf != nil {
		t.Fatalf("with no input: %v, %v", more, err)
	}
	for _, text := range []string{"abc", "def"} {
		send(t, peer, text)
		_, err := s.Fill(true)
		must(t, err)
		s.Discard(1)
	}
	p := make([]byte, 10)
	if n, err := s.Read(p, false); string(p[:n]) != "cdef" || err != nil || s.buf != nil {
		t.Errorf("read %q, %v, and the buffer is %p", p[:n], err, s.buf)
	}
}

func TestOnlyACallThatMayWaitHasADeadline(t *testing.T) {
	s, peer := pair(t)
	send(t, peer, "x")
	eventually(t, "there is input", func() bool { return !s.Idle() })
	must(t, s.TCP.SetDeadline(time.Unix(1, 0)))
	for _, want := range []error{os.ErrDeadlineExceeded, nil} {
		_, readErr := s.Read(make([]byte, 1), want != nil)
		_, writeErr := s.Write([][]byte{{1}}, want != nil)
		if readErr != want || writeErr != want { //nolint:errorlint // they must be bare
			t.Errorf("got %v and %v, want %v", readErr, writeErr, want)
		}
	}
}

func TestClosedSocketMakesNoSystemCall(t *testing.T) {
	s, _ := pair(t)
	must(t, s.TCP.Close())
	pair(t) // which takes the descriptor's number
	_, readErr := s.Read(make([]byte, 1), false)
	_, writeErr := s.Write([][]byte{{1}}, false)
	for i, err := range []error{readErr, writeErr, s.Mark(), s.ExpectMark()} {
		if !errors.Is(err, net.ErrClosed) {
			t.Errorf("call %d gave %v", i, err)
		}
	}
	if !s.HungUp() || !s.Drained() || s.Idle() {
		t.Error("a wait for it would go on")
	}
}

func TestWriteOfMoreSlicesThanTheKernelTakes(t *testing.T) {
	s, _ := pair(t)
	if n, err := s.Write(slices.Repeat([][]byte{nil, {1}}, 2*maxVectors), true); n != maxVectors || err != nil {
		t.Errorf("it took %d bytes, with %v", n, err)
	}
}

func TestReadStopsAtTheMark(t *testing.T) {
	for _, before := range []string{"", "\x00raw\x00"} {
		for _, size := range []int{1, 100} {
			s, peer := pair(t)
			must(t, s.ExpectMark())
			send(t, peer, before)
			if s.MarkArrived() {
				t.Error("plain bytes were taken for a mark")
			}
			must(t, peer.Mark())
			send(t, peer, "after")
			must(t, peer.TCP.CloseWrite())
			eventually(t, "all has arrived", func() bool { return s.MarkArrived() && s.HungUp() })
			var got bytes.Buffer
			for p := make([]byte, size); ; {
				n, err := s.Read(p, true)
				if got.Write(p[:n]); errors.Is(err, ErrMark) {
					got.WriteByte('|')
				} else if err != nil {
					break
				}
			}
			if got.String() != before+"|after" {
				t.Errorf("reads of %d gave %q", size, got.String())
			}
		}
	}
}

// Go signals a thread whenever it wants to preempt its goroutine.
func TestMarkIsReadAmongSignals(t *testing.T) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	thread := unix.Gettid()
	ctx, cancel := context.WithCancel(t.Context())
	var signalling sync.WaitGroup
	defer signalling.Wait()
	defer cancel()
	signalling.Go(func() {
		for ctx.Err() == nil {
			_ = unix.Tgkill(os.Getpid(), thread, unix.SIGURG)
		}
	})
	s, peer := pair(t)
	for range 3000 {
		must(t, errors.Join(s.ExpectMark(), peer.Mark()))
		for !s.MarkArrived() {
		}
		if _, err := s.Read(make([]byte, 1), false); !errors.Is(err, ErrMark) {
			t.Fatalf("the read at the mark gave %v", err)
		}
	}
}

func TestDrained(t *testing.T) {
	for name, relieve := range map[string]func(peer *Socket, sent int){
		"the peer reads":  func(peer *Socket, sent int) { _, _ = io.CopyN(io.Discard, peer.TCP, int64(sent)) },
		"the peer resets": func(peer *Socket, _ int) { _ = peer.TCP.Close() },
	} {
		s, peer := pair(t)
		sent := fill(t, s)
		if s.Drained() {
			t.Error("a full socket is drained")
		}
		relieve(peer, sent)
		eventually(t, "it is drained once "+name, s.Drained)
	}
}

func TestWidenMakesRoomThoughThePeerReadsNothing(t *testing.T) {
	s, _ := pair(t)
	must(t, s.TCP.SetWriteBuffer(16<<10))
	fill(t, s)
	s.Widen(128 << 10)
	if more := fill(t, s); more < 128<<10 {
		t.Errorf("it took only %d bytes more", more)
	}
}

func TestWidenNeverShrinksABuffer(t *testing.T) {
	s, _ := pair(t)
	fill(t, s)
	before, err := unix.GetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_SNDBUF)
	must(t, err)
	s.Widen(1)
	if after, _ := unix.GetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_SNDBUF); after < before {
		t.Errorf("it went from %d to %d", before, after)
	}
}

func TestWatchTellsOfWhatCameBeforeIt(t *testing.T) {
	s, peer := pair(t)
	send(t, peer, "x")
	var w Watch
	events := make(chan bool, 16)
	set := func(input, end bool) { must(t, w.Set(s, input, end, func(hangup bool) { events <- hangup })) }
	defer set(false, false)
	set(true, true)
	if <-events {
		t.Error("input was taken for the end")
	}
	set(false, true)
	must(t, peer.TCP.CloseWrite())
	for !<-events {
	}
}

func TestOwner(t *testing.T) {
	l := listen(t)
	near := dial(t, l)
	dialer, listener := near.TCP.LocalAddr().(*net.TCPAddr).AddrPort(), l.Addr().(*net.TCPAddr).AddrPort()
	want := func(when string, local, remote netip.AddrPort, owned bool) {
		t.Helper()
		if uid, err := Owner(local, remote); owned && (err != nil || uid != os.Getuid()) || !owned && !errors.Is(err, errNoSocket) {
			t.Errorf("%s: uid %d, %v", when, uid, err)
		}
	}
	eventually(t, "the connection is in the backlog", func() bool { return Pending(l) })
	want("before Accept", listener, dialer, true)
	accept(t, l)
	want("after Accept", listener, dialer, true)
	want("the dialer", dialer, listener, true)
	want("only a listener", listener, netip.AddrPortFrom(dialer.Addr(), 1), false)
	if !near.InOwnNamespace() || Pending(l) {
		t.Error("the socket is in another namespace, or still in the backlog")
	}
	must(t, near.TCP.Close())
	want("after Close", dialer, listener, false)
}

func TestReservedPortIsOnlyForItsCaller(t *testing.T) {
	l := listen(t)
	port, release, err := ReservePort(true)
	must(t, err)
	defer release()
	d := net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: int(port)}}
	if _, err := d.Dial("tcp", l.Addr().String()); !errors.Is(err, syscall.EADDRINUSE) {
		t.Errorf("another socket got %v", err)
	}
	d.Control = func(_, _ string, raw syscall.RawConn) error { return UseReserved(raw) }
	tcp, err := d.Dial("tcp", l.Addr().String())
	adopt(t, tcp, err)
}
