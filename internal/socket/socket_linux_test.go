package socket

import (
	"errors"
	"io"
	"math"
	"net"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// pair returns a Socket, which the caller closes, and its peer. input gets a value when something arrives.
func pair(t *testing.T) (s *Socket, peer *net.TCPConn, input chan struct{}) {
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	must(t, err)
	defer l.Close()
	near, err := net.DialTCP("tcp", nil, l.Addr().(*net.TCPAddr))
	must(t, err)
	peer, err = l.AcceptTCP()
	must(t, err)
	t.Cleanup(func() { _ = peer.Close() })
	must(t, peer.SetDeadline(time.Now().Add(time.Minute)))
	input = make(chan struct{}, 16)
	s, err = Watch(near, func() { input <- struct{}{} })
	must(t, err)
	return s, peer, input
}

// fill returns how much the kernel takes.
func fill(t *testing.T, s *Socket) (total int) {
	for block := make([]byte, 32<<10); ; {
		n, err := s.Write(block)
		must(t, err)
		if n == 0 {
			return total
		}
		total += n
	}
}

func TestDeafSocketDeliversAfterItsClose(t *testing.T) {
	for _, deaf := range []bool{true, false} {
		s, peer, input := pair(t)
		_, err := peer.Write([]byte("unread at the close"))
		must(t, err)
		<-input
		written := fill(t, s)
		s.Widen()
		written += fill(t, s)
		if deaf {
			must(t, s.Deafen())
		}
		s.Close(true)
		_, writeErr := peer.Write([]byte("after the close"))
		read, readErr := io.Copy(io.Discard, peer)
		if err := errors.Join(writeErr, readErr); (err == nil && int(read) == written) != deaf {
			t.Errorf("deaf is %v, and the peer read %d of %d bytes, with %v", deaf, read, written, err)
		}
	}
}

func TestWidenMakesRoomThoughThePeerReadsNothing(t *testing.T) {
	s, _, _ := pair(t)
	defer s.Close(false)
	fill(t, s)
	room := make(chan struct{})
	go func() {
		s.AwaitRoom()
		close(room)
	}()
	before, err := unix.GetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_SNDBUF)
	must(t, err)
	s.Widen()
	<-room
	after, err := unix.GetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_SNDBUF)
	must(t, err)
	if more := fill(t, s); more < 64<<10 || after < before {
		t.Errorf("it took %d bytes more, and its buffer went from %d to %d", more, before, after)
	}
}

func TestWidenFindsRoomInABufferThatCannotGrow(t *testing.T) {
	s, _, _ := pair(t)
	defer s.Close(false)
	// Unsent bytes stand for those in flight on a network, which loopback does not have.
	must(t, unix.SetsockoptInt(s.fd, unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, math.MaxInt32))
	must(t, s.conn.SetWriteBuffer(usualBufferLimit/2)) // which Linux doubles
	fill(t, s)
	s.Widen()
	if more := fill(t, s); more < 96<<10 {
		t.Errorf("it took only %d bytes more", more)
	}
}

func TestCloseEndsAwaitRoomAndCanReset(t *testing.T) {
	s, peer, _ := pair(t)
	fill(t, s)
	go s.Close(false)
	s.AwaitRoom()
	if _, err := io.Copy(io.Discard, peer); !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("the peer got %v", err)
	}
}
