package socket

import (
	"cmp"
	"net"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/internal/fdwatch"
)

// Pending reports whether a connection waits in l's backlog.
func Pending(l *net.TCPListener) bool {
	return holds(l, func(fd uintptr) bool { return poll(fd, unix.POLLIN) != 0 })
}

// WatchListener calls f, which must not block, when a connection arrives in l's backlog or is
// there already. stop must come before l is closed.
func WatchListener(l *net.TCPListener, f func()) (stop func(), err error) {
	var watch fdwatch.Watch
	err = net.ErrClosed
	holds(l, func(fd uintptr) bool {
		watch, err = fdwatch.Start(int(fd), func(bool) { f() })
		return true
	})
	return func() { watch.Stop() }, err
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

// UseReserved is for a net.Dialer's Control. The socket ends with a reset, even if its dial is
// cancelled, and so leaves no TIME_WAIT. Its first byte is never in the SYN, which has no urgent data.
func UseReserved(raw syscall.RawConn) error {
	return raw.Control(func(fd uintptr) {
		_ = allowReuse(int(fd)) // or else the bind fails
		_ = unix.SetsockoptLinger(int(fd), unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
		_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_FASTOPEN_CONNECT, 0)
	})
}

func allowReuse(fd int) error { return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1) }
