package socket

import (
	"io"
	"math"
	"net"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/internal/fdwatch"
)

// unsentLimit keeps most of the socket's buffer free, for Widen, when the peer stops reading.
// The kernel still has all in flight that the network can hold.
const unsentLimit = 128 << 10

// usualBufferLimit is the largest send buffer that a program can ask for, with the default net.core.wmem_max.
const usualBufferLimit = 416 << 10

// A Socket owns a TCP connection. The caller serialises its methods, except AwaitRoom, and
// calls none after Close.
type Socket struct {
	conn  *net.TCPConn
	raw   syscall.RawConn
	fd    int
	watch fdwatch.Watch
	// room is how much Write may add to the send buffer before it measures that again.
	room int
}

// Watch takes conn, even if it fails, and calls onInput as package fdwatch does.
func Watch(conn *net.TCPConn, onInput func()) (*Socket, error) {
	s := &Socket{conn: conn}
	var err error
	s.raw, err = conn.SyscallConn()
	if err == nil {
		err = s.raw.Control(func(fd uintptr) { s.fd = int(fd) }) // which lasts until Close
	}
	if err == nil {
		_ = unix.SetsockoptInt(s.fd, unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, unsentLimit)
		s.watch, err = fdwatch.Start(s.fd, func(bool) { onInput() })
	}
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	return s, nil
}

// Read returns zero if nothing has arrived.
func (s *Socket) Read(b []byte) (int, error) {
	n, err := unix.Read(s.fd, b)
	if n == 0 && err == nil {
		return 0, io.EOF
	}
	return result("read", n, err)
}

// Write returns how much the kernel took.
func (s *Socket) Write(b []byte) (int, error) {
	if s.room < len(b) {
		s.room = s.measureRoom()
	}
	if s.room == 0 {
		return 0, nil
	}
	n, err := unix.SendmsgN(s.fd, b[:min(len(b), s.room)], nil, nil, unix.MSG_NOSIGNAL)
	s.room -= max(n, 0)
	return result("write", n, err)
}

// measureRoom keeps back a quarter of the buffer that Widen can get, since bytes in flight
// could otherwise fill it. That holds the rest of a frame and the small writes behind it. It
// is less than the third that must be free for the kernel to report room, so AwaitRoom blocks
// whenever Write has none.
func (s *Socket) measureRoom() int {
	size, _ := unix.GetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_SNDBUF)
	queued, _ := unix.IoctlGetUint32(s.fd, unix.SIOCOUTQ)
	return max(0, max(size, usualBufferLimit)/4*3-int(queued))
}

func result(call string, n int, err error) (int, error) {
	if err == unix.EAGAIN {
		return 0, nil
	}
	return max(n, 0), os.NewSyscallError(call, err)
}

// AwaitRoom blocks until the kernel reports room, or the socket has failed or been closed.
// A Write may succeed sooner.
func (s *Socket) AwaitRoom() {
	_ = s.raw.Write(func(fd uintptr) bool { return ready(fd, unix.POLLOUT) })
}

func ready(fd uintptr, event int16) bool {
	n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: event}}, 0)
	return n != 0
}

// Widen lets the kernel take the last bytes of a stream, although the peer reads nothing.
func (s *Socket) Widen() {
	s.room = math.MaxInt
	_ = unix.SetsockoptInt(s.fd, unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, math.MaxInt32)
	// The kernel lowers a request to its limit, which may be less than it has given by itself.
	if size, _ := unix.GetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_SNDBUF); size < usualBufferLimit {
		_ = unix.SetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_SNDBUF, 4<<20)
	}
}

// Deafen drops all input from now on. A closed socket answers any byte with a reset, and
// forgets what it has not sent. So a filter cuts each segment down to its header, which
// still carries acknowledgements. The filter lasts after the process has gone.
func (s *Socket) Deafen() error {
	keepHeader := unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: 1}
	if err := unix.SetsockoptSockFprog(s.fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: 1, Filter: &keepHeader}); err != nil {
		return os.NewSyscallError("setsockopt", err)
	}
	// Input that is unread at the close would cause the reset too.
	var discard [16 << 10]byte
	for {
		if n, err := s.Read(discard[:]); n == 0 || err != nil {
			return nil
		}
	}
}

// Close ends the connection: in order, or with a reset, which leaves no TIME_WAIT.
func (s *Socket) Close(inOrder bool) {
	s.watch.Stop()
	if !inOrder {
		_ = s.conn.SetLinger(0)
	}
	_ = s.conn.Close()
}
