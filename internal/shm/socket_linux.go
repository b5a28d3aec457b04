package shm

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// The abstract socket names of a listener and a dialer end in their addresses.
const (
	listenPrefix = "@sluice/listen/"
	dialPrefix   = "@sluice/dial/"
)

func socketName(prefix string, addr netip.AddrPort) *unix.SockaddrUnix {
	return &unix.SockaddrUnix{Name: prefix + netip.AddrPortFrom(addr.Addr().WithZone(""), addr.Port()).String()}
}

// wildcardName is the name of a listener on every address of one family, which
// is "4" or "6", or of both, which is "46".
func wildcardName(families string, port uint16) *unix.SockaddrUnix {
	return &unix.SockaddrUnix{Name: listenPrefix + "*" + families + ":" + strconv.Itoa(int(port))}
}

// namesServing lists the names of the listeners that could take addr.
func namesServing(addr netip.AddrPort) []*unix.SockaddrUnix {
	return []*unix.SockaddrUnix{
		socketName(listenPrefix, addr),
		wildcardName("46", addr.Port()),
		wildcardName(familyOf(addr.Addr()), addr.Port()),
	}
}

func familyOf(addr netip.Addr) string {
	if addr.Is4() {
		return "4"
	}
	return "6"
}

func newSocket() (int, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	return fd, sysError("socket", err)
}

func sysError(call string, err error) error {
	switch {
	case errors.Is(err, unix.EMFILE):
		return fmt.Errorf("%w; raise ulimit -n", os.NewSyscallError(call, err))
	case errors.Is(err, unix.ENOMEM) && call == "mmap":
		return fmt.Errorf("%w; each connection takes one mapping, so raise vm.max_map_count", os.NewSyscallError(call, err))
	}
	return os.NewSyscallError(call, err)
}

// procNumbers reads the numbers in a file under /proc, or returns the fallback.
func procNumbers(path string, fallback ...int) []int {
	text, _ := os.ReadFile(path)
	var numbers []int
	for _, field := range strings.Fields(string(text)) {
		if n, err := strconv.Atoi(field); err == nil {
			numbers = append(numbers, n)
		}
	}
	if len(numbers) != len(fallback) {
		return fallback
	}
	return numbers
}

var (
	overflowUID    = sync.OnceValue(func() int { return procNumbers("/proc/sys/kernel/overflowuid", 65534)[0] })
	ephemeralPorts = sync.OnceValue(func() []int { return procNumbers("/proc/sys/net/ipv4/ip_local_port_range", 32768, 60999) })
)

// checkUser refuses the user that every user without a mapping appears as.
func checkUser() error {
	if uid := os.Geteuid(); uid == overflowUID() {
		return fmt.Errorf("%w: uid %d stands for every unmapped user, so shm cannot tell its peers apart; run as another user", unix.EACCES, uid)
	}
	return nil
}

// checkPeer is needed because anyone can bind an abstract name, or connect to one.
func checkPeer(fd int) error {
	cred, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return sysError("getsockopt", err)
	}
	if uid := os.Geteuid(); int(cred.Uid) != uid {
		return fmt.Errorf("%w: the peer runs as uid %d and this process as uid %d; shm joins only processes of one user", unix.EACCES, cred.Uid, uid)
	}
	return nil
}

// bindDialer gives a dialer its own port. It prefers one that TCP would not
// pick, so that a listener on both transports never sees one address twice.
func bindDialer(fd int, addr netip.AddrPort) (netip.AddrPort, error) {
	if addr.Port() != 0 {
		return addr, sysError("bind", unix.Bind(fd, socketName(dialPrefix, addr)))
	}
	const tries = 2000
	tcp := ephemeralPorts()
	for try := range tries {
		port := 1024 + rand.IntN(65536-1024)
		if port >= tcp[0] && port <= tcp[1] && try < tries/2 {
			continue
		}
		addr = netip.AddrPortFrom(addr.Addr(), uint16(port))
		if err := unix.Bind(fd, socketName(dialPrefix, addr)); err != unix.EADDRINUSE {
			return addr, sysError("bind", err)
		}
	}
	return addr, fmt.Errorf("%w: every shm port of %s is taken; close connections or dial from another address", unix.EADDRNOTAVAIL, addr.Addr())
}

// A doorbell wakes the peer by a byte on the socket. Its owner serialises it.
type doorbell struct {
	fd int
	// unread is the most bytes that an honest peer can have left in the socket.
	unread int
	// greeted says that the socket holds no greeting, which a drain would eat.
	// It alone may be set at any time.
	greeted atomic.Bool
}

// drainEvery saves a system call for most wake-ups: the socket is watched for
// new bytes, whether or not old ones are there, and it holds some hundreds.
const drainEvery = 16

var bellByte = []byte{0}

// ring ignores failure. A full socket has woken the peer already, and a closed
// one is noticed by the watch.
func (d *doorbell) ring() { _ = unix.Sendto(d.fd, bellByte, unix.MSG_NOSIGNAL, nil) }

// expect makes room for the peer to ring once more.
func (d *doorbell) expect() {
	if d.unread++; d.unread >= drainEvery && d.greeted.Load() {
		var discard [2 * drainEvery]byte
		_, _ = unix.Read(d.fd, discard[:])
		d.unread = 0
	}
}
