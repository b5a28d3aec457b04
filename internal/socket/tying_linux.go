package socket

import (
	"cmp"
	"encoding/binary"
	"math"
	"net"
	"net/netip"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// Peek copies what has arrived on conn and leaves it there. It waits for at least one byte,
// within conn's read deadline.
func Peek(conn *net.TCPConn, b []byte) (n int, err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return 0, err
	}
	peek := func(fd uintptr) bool {
		n, _, err = unix.Recvfrom(int(fd), b, unix.MSG_PEEK)
		return err != unix.EAGAIN
	}
	if waitErr := raw.Read(peek); waitErr != nil {
		_ = raw.Control(func(fd uintptr) { peek(fd) }) // a deadline that has passed keeps Read from looking
	}
	return max(n, 0), err
}

// Pending reports whether a connection waits in l's backlog.
func Pending(l *net.TCPListener) bool {
	return holds(l, func(fd uintptr) bool { return ready(fd, unix.POLLIN) })
}

// SharesPort reports whether l has SO_REUSEPORT set.
func SharesPort(l *net.TCPListener) bool { return hasOption(l, unix.SOL_SOCKET, unix.SO_REUSEPORT) }

// V6Only reports whether l is an IPv6 socket that takes no IPv4.
func V6Only(l *net.TCPListener) bool { return hasOption(l, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY) }

func hasOption(l *net.TCPListener, level, option int) bool {
	return holds(l, func(fd uintptr) bool {
		on, err := unix.GetsockoptInt(int(fd), level, option)
		return err == nil && on != 0
	})
}

// holds reports false for a listener that has been closed.
func holds(l *net.TCPListener, test func(fd uintptr) bool) (ok bool) {
	if raw, err := l.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { ok = test(fd) })
	}
	return ok
}

// ReservePort keeps a free TCP port from others until release. A socket that has been
// through UseReserved can bind it.
func ReservePort(ipv4 bool) (port uint16, release func(), err error) {
	family, wildcard := unix.AF_INET6, unix.Sockaddr(new(unix.SockaddrInet6))
	if ipv4 {
		family, wildcard = unix.AF_INET, new(unix.SockaddrInet4)
	}
	fd, err := unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, nil, os.NewSyscallError("socket", err)
	}
	release = func() { _ = unix.Close(fd) }
	// The option comes second, or the kernel could pick a port that others have with it too.
	err = cmp.Or(unix.Bind(fd, wildcard), allowReuse(fd))
	bound, nameErr := unix.Getsockname(fd)
	if err := cmp.Or(err, nameErr); err != nil {
		release()
		return 0, nil, os.NewSyscallError("bind", err)
	}
	if ipv4 {
		return uint16(bound.(*unix.SockaddrInet4).Port), release, nil
	}
	return uint16(bound.(*unix.SockaddrInet6).Port), release, nil
}

// UseReserved is for a net.Dialer's Control.
func UseReserved(raw syscall.RawConn) error {
	return raw.Control(func(fd uintptr) { _ = allowReuse(int(fd)) }) // or else the bind fails
}

func allowReuse(fd int) error { return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1) }

// ListenerUID returns the user who made the socket that listens for addr on this host, if
// the kernel says.
func ListenerUID(addr netip.AddrPort) (uid int, known bool) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.NETLINK_SOCK_DIAG)
	if err != nil {
		return 0, false
	}
	defer unix.Close(fd)
	// The layouts are inet_diag_req_v2 and inet_diag_msg, of sock_diag(7).
	const requestSize, portAt, addrAt, cookieAt, uidAt = 56, 8, 12, 48, 64
	message := make([]byte, unix.NLMSG_HDRLEN+requestSize)
	binary.NativeEndian.PutUint32(message, uint32(len(message)))
	binary.NativeEndian.PutUint16(message[4:], unix.SOCK_DIAG_BY_FAMILY)
	binary.NativeEndian.PutUint16(message[6:], unix.NLM_F_REQUEST)
	request := message[unix.NLMSG_HDRLEN:]
	request[0], request[1] = unix.AF_INET6, unix.IPPROTO_TCP
	if addr.Addr().Is4() {
		request[0] = unix.AF_INET
	}
	binary.BigEndian.PutUint16(request[portAt:], addr.Port())
	copy(request[addrAt:], addr.Addr().AsSlice())
	binary.NativeEndian.PutUint64(request[cookieAt:], math.MaxUint64)

	_, _ = unix.Write(fd, message) // the answer is there when it returns, or else none
	var answer [512]byte
	n, _ := unix.Read(fd, answer[:])
	if n < unix.NLMSG_HDRLEN+uidAt+4 || binary.NativeEndian.Uint16(answer[4:]) != unix.SOCK_DIAG_BY_FAMILY {
		return 0, false
	}
	return int(binary.NativeEndian.Uint32(answer[unix.NLMSG_HDRLEN+uidAt:])), true
}
