package shm

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/internal/hostaddr"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

const (
	// A dialer greets right after it connects. One that does not is dropped after
	// greetingTimeout, or sooner if maxSilent others are waiting too.
	greetingTimeout = 10 * time.Second
	maxSilent       = 1024
	acceptPause     = 50 * time.Millisecond
)

type listener struct {
	provider provider
	addr     netip.AddrPort
	socket   *os.File
	// reservation is a bound TCP socket that keeps a chosen port from being
	// given to a TCP listener as well, or -1.
	reservation int
	running     sync.WaitGroup

	// mu guards silent, which is nil once the listener has closed.
	mu     sync.Mutex
	silent map[*os.File]time.Time
}

func (p provider) Bind(addr netip.AddrPort, v6only bool) (verbs.Listener, error) {
	if err := checkUser(); err != nil && !p.strangers {
		return nil, err
	}
	hostaddr.Forget() // the address may be new
	if !hostaddr.IsLocal(addr.Addr()) {
		return nil, fmt.Errorf("%w: %s is not an address of this host", unix.EADDRNOTAVAIL, addr.Addr())
	}
	for try := 1; ; try++ {
		l := &listener{provider: p, addr: addr, reservation: -1, silent: map[*os.File]time.Time{}}
		err := l.bind(v6only)
		if err == nil {
			return l, nil
		}
		_ = l.Close()
		if addr.Port() != 0 || !errors.Is(err, unix.EADDRINUSE) || try == 10 {
			return nil, err
		}
	}
}

func (l *listener) bind(v6only bool) error {
	if l.addr.Port() == 0 {
		if err := l.reservePort(); err != nil {
			return err
		}
	}
	own, rivals := socketName(listenPrefix, l.addr), namesServing(l.addr)
	if ip, port := l.addr.Addr(), l.addr.Port(); ip.IsUnspecified() {
		families := "46"
		if ip.Is4() || v6only {
			families = familyOf(ip)
		}
		own, rivals = wildcardName(families, port), nil
		for _, a := range append(boundAddrs(port), hostaddr.All()...) {
			if strings.Contains(families, familyOf(a)) {
				rivals = append(rivals, namesServing(netip.AddrPortFrom(a, port))...)
			}
		}
	}
	for _, rival := range rivals {
		if rival.Name != own.Name && listening(rival) {
			return sysError("bind", unix.EADDRINUSE)
		}
	}
	fd, err := newSocket()
	if err != nil {
		return err
	}
	err = unix.Bind(fd, own)
	if err == nil {
		err = unix.Listen(fd, 1<<16) // the kernel lowers it to its own limit
	}
	l.socket = os.NewFile(uintptr(fd), "shm listener")
	return sysError("bind", err)
}

// boundAddrs finds the addresses at which port may have a listener, including
// those that no interface lists, such as 127.0.0.2.
func boundAddrs(port uint16) (addrs []netip.Addr) {
	table, _ := os.ReadFile("/proc/net/unix") // without it, the interfaces' addresses must do
	for line := range strings.Lines(string(table)) {
		if _, name, ok := strings.Cut(line, listenPrefix); ok {
			addr, err := netip.ParseAddrPort(strings.TrimSpace(name))
			if err == nil && addr.Port() == port && !slices.Contains(addrs, addr.Addr()) {
				addrs = append(addrs, addr.Addr())
			}
		}
	}
	return addrs
}

func listening(name *unix.SockaddrUnix) bool {
	fd, err := newSocket()
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	err = unix.Connect(fd, name)
	return err == nil || err == unix.EAGAIN
}

func (l *listener) reservePort() (err error) {
	l.reservation, err = unix.Socket(unix.AF_INET, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return sysError("socket", err)
	}
	if err := unix.Bind(l.reservation, &unix.SockaddrInet4{}); err != nil {
		return sysError("bind", err)
	}
	sa, err := unix.Getsockname(l.reservation)
	if err != nil {
		return sysError("getsockname", err)
	}
	l.addr = netip.AddrPortFrom(l.addr.Addr(), uint16(sa.(*unix.SockaddrInet4).Port))
	return nil
}

func (l *listener) Addr() netip.AddrPort                { return l.addr }
func (l *listener) Port() (verbs.PortInfo, bool, error) { return port, true, nil }

func (l *listener) Listen(h verbs.ListenHandler) error {
	raw, err := l.socket.SyscallConn()
	if err != nil {
		return err
	}
	l.running.Go(func() {
		for {
			var (
				fd   int
				peer unix.Sockaddr
				err  error
			)
			if raw.Read(func(socket uintptr) bool {
				fd, peer, err = unix.Accept4(int(socket), unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
				return err != unix.EAGAIN
			}) != nil {
				return
			}
			if err != nil {
				h.Dropped(sysError("accept", err))
				time.Sleep(acceptPause) // out of descriptors or memory, and the request is still there
				continue
			}
			l.admit(fd, peer, h)
		}
	})
	return nil
}

func (l *listener) admit(fd int, peer unix.Sockaddr, h verbs.ListenHandler) {
	file := os.NewFile(uintptr(fd), "shm request")
	stranger := checkPeer(fd)
	if stranger != nil && !l.provider.strangers {
		_ = file.Close()
		h.Dropped(stranger)
		return
	}
	if !l.track(file) {
		_ = file.Close()
		return
	}
	l.running.Go(func() {
		e, params, err := l.awaitRequest(file, peer)
		_ = file.Close()
		l.mu.Lock()
		delete(l.silent, file)
		closed := l.silent == nil
		l.mu.Unlock()
		if err == nil {
			e.stranger = stranger
			h.Request(e, params)
		} else if !closed && !errors.Is(err, errNoGreeting) { // which is how another listener probes the name
			h.Dropped(err)
		}
	})
}

// track notes a socket that has yet to greet, and reports false after Close.
func (l *listener) track(file *os.File) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.silent == nil {
		return false
	}
	now := time.Now()
	if len(l.silent) == maxSilent {
		oldest, since := file, now
		for f, t := range l.silent {
			if !t.After(since) {
				oldest, since = f, t
			}
		}
		_ = oldest.SetReadDeadline(now)
		delete(l.silent, oldest)
	}
	l.silent[file] = now
	_ = file.SetReadDeadline(now.Add(greetingTimeout))
	return true
}

func (l *listener) awaitRequest(file *os.File, peer unix.Sockaddr) (*endpoint, verbs.ConnParams, error) {
	raw, err := file.SyscallConn()
	if err != nil {
		return nil, verbs.ConnParams{}, err
	}
	var g greeting
	e := &endpoint{fd: -1, memfd: -1, side: 1}
	if waitErr := raw.Read(func(fd uintptr) bool {
		g, e.memfd, err = readGreeting(int(fd))
		if err == nil {
			// The endpoint needs a descriptor that Go's poller does not watch.
			e.fd, err = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0)
		}
		return err != unix.EAGAIN
	}); waitErr != nil {
		return nil, g.params, fmt.Errorf("waiting for the peer's handshake: %w", waitErr)
	}
	if err == nil {
		e.local, e.peerReadDepth = g.dialed, g.params.ReadDepth
		name, named := strings.CutPrefix(peer.(*unix.SockaddrUnix).Name, dialPrefix)
		e.remote, err = netip.ParseAddrPort(name)
		// Another spelling of a name would let a process pass itself off as its holder.
		if err != nil || !named || name != netip.AddrPortFrom(e.remote.Addr().Unmap().WithZone(""), e.remote.Port()).String() || g.kind != greetConnect || e.memfd < 0 {
			err = errBadGreeting
		}
	}
	if err == nil {
		err = l.addZones(e)
	}
	if err != nil {
		_ = e.Destroy()
		return nil, g.params, err
	}
	return e, g.params, nil
}

// addZones completes the link-local addresses of a request. The names of sockets have no
// zones, so it may be meant for the same address on another link.
func (l *listener) addZones(e *endpoint) error {
	e.local, e.remote = hostaddr.AddZones(e.local, e.remote, l.addr.Addr().Zone())
	if own := l.addr.Addr().Zone(); own != "" && own != e.local.Addr().Zone() {
		return fmt.Errorf("the request is for %s, and the listener on %s", e.local, l.addr)
	}
	return nil
}

func (l *listener) Close() error {
	l.mu.Lock()
	silent := l.silent
	l.silent = nil
	l.mu.Unlock()
	if silent == nil {
		return net.ErrClosed
	}
	for file := range silent {
		_ = file.SetReadDeadline(time.Now())
	}
	if l.socket != nil {
		_ = l.socket.Close()
	}
	if l.reservation >= 0 {
		_ = unix.Close(l.reservation)
	}
	l.running.Wait()
	return nil
}
