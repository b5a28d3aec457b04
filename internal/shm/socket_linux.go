package shm

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"strconv"
	"strings"

	"go.uber.org/atomic"
	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/internal/verbs"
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

// A procNumbers is the numbers in a file under /proc.
type procNumbers struct {
	path     string
	fallback []int
	known    atomic.Pointer[[]int]
}

// get does not remember the fallback, since a read may fail for want of a descriptor.
func (p *procNumbers) get() []int {
	if known := p.known.Load(); known != nil {
		return *known
	}
	text, _ := os.ReadFile(p.path)
	var numbers []int
	for _, field := range strings.Fields(string(text)) {
		if n, err := strconv.Atoi(field); err == nil {
			numbers = append(numbers, n)
		}
	}
	if len(numbers) != len(p.fallback) {
		return p.fallback
	}
	p.known.Store(&numbers)
	return numbers
}

var (
	overflowUIDFile    = procNumbers{path: "/proc/sys/kernel/overflowuid", fallback: []int{65534}}
	ephemeralPortsFile = procNumbers{path: "/proc/sys/net/ipv4/ip_local_port_range", fallback: []int{32768, 60999}}
)

func overflowUID() int      { return overflowUIDFile.get()[0] }
func ephemeralPorts() []int { return ephemeralPortsFile.get() }

// checkUser refuses the user that every user without a mapping appears as.
func checkUser() error {
	if uid := os.Geteuid(); uid == overflowUID() {
		return fmt.Errorf("%w: uid %d stands for every unmapped user, so shm cannot tell its peers apart; run as another user", unix.EACCES, uid)
	}
	return nil
}

// checkPeer is needed because anyone can bind an abstract name, or connect to one.
// gVisor may answer with the caller's own user, so there its sandbox is the only boundary.
func checkPeer(fd int) error {
	cred, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return sysError("getsockopt", err)
	}
	if uid := os.Geteuid(); int(cred.Uid) != uid {
		return verbs.OtherUser{Own: uid, Peer: int(cred.Uid)}
	}
	return checkUser()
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
