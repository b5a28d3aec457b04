//go:build linux

package conn_test

import (
	"errors"
	"net"
	"net/netip"
	"runtime"
	"syscall"
	"testing"
	"time"

	"go.uber.org/atomic"
	"golang.org/x/net/netutil"
	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/hostaddr"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

// Whatever a program does to its sockets, threads or listeners works as with package net, and a
// busy connection still gets its fast path.

func setOption(level, option, value int) control {
	return func(_, _ string, raw syscall.RawConn) (err error) {
		return errors.Join(raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), level, option, value) }), err)
	}
}

func bindToHolder(s stack) control {
	return func(_, _ string, raw syscall.RawConn) (err error) {
		name := hostaddr.Interfaces(netip.MustParseAddr(s.host))[0].Name
		return errors.Join(raw.Control(func(fd uintptr) { err = unix.BindToDevice(int(fd), name) }), err)
	}
}

func both(first, second control) control {
	return func(network, address string, raw syscall.RawConn) error {
		return errors.Join(first(network, address, raw), second(network, address, raw))
	}
}

var reusePort = setOption(unix.SOL_SOCKET, unix.SO_REUSEPORT, 1)

// habitStacks has package net, and each choice of transport.
func habitStacks() []stack {
	if !onHost() {
		return choosingStacks(lazily)
	}
	return append(choosingStacks(lazily), plainTCP())
}

// wantWholeLife takes a connection through its join, much data and its end.
func (s stack) wantWholeLife(t *testing.T, a, b duplex) {
	t.Helper()
	if !s.oracle {
		chatUntilOn(t, s.transport, a, b)
		wantFastPathInUse(t, a, b)
	}
	waitAll(t, flow(a, b, noise(0, s.bulk()/16), 10_000)...)
	noError(t, errors.Join(a.Close(), getLast(b, nil), b.Close()))
}

func TestSocketOptions(t *testing.T) {
	tcp := func(option, value int) control { return setOption(unix.IPPROTO_TCP, option, value) }
	for name, hooks := range map[string]func(stack) (listen, dial control){
		"TCP_DEFER_ACCEPT": func(stack) (_, _ control) { return tcp(unix.TCP_DEFER_ACCEPT, 30), nil },
		"TCP_USER_TIMEOUT": func(stack) (_, _ control) {
			return tcp(unix.TCP_USER_TIMEOUT, 20_000), tcp(unix.TCP_USER_TIMEOUT, 20_000)
		},
		// Without the need of a cookie, connect sends nothing, and leaves that to the first write.
		"TCP_FASTOPEN": func(stack) (_, _ control) {
			return tcp(unix.TCP_FASTOPEN, 256), both(tcp(unix.TCP_FASTOPEN_CONNECT, 1), tcp(unix.TCP_FASTOPEN_NO_COOKIE, 1))
		},
		"TCP_NOTSENT_LOWAT": func(stack) (_, _ control) {
			return tcp(unix.TCP_NOTSENT_LOWAT, 4096), tcp(unix.TCP_NOTSENT_LOWAT, 4096)
		},
		"TCP_MAXSEG":      func(stack) (_, _ control) { return nil, tcp(unix.TCP_MAXSEG, 536) },
		"SO_BINDTODEVICE": func(s stack) (_, _ control) { return bindToHolder(s), bindToHolder(s) },
		"SO_OOBINLINE": func(stack) (_, _ control) {
			return setOption(unix.SOL_SOCKET, unix.SO_OOBINLINE, 1), setOption(unix.SOL_SOCKET, unix.SO_OOBINLINE, 1)
		},
		"SO_REUSEPORT": func(stack) (_, _ control) { return reusePort, reusePort },
		"IP_FREEBIND and IP_TOS": func(stack) (_, _ control) {
			return setOption(unix.IPPROTO_IP, unix.IP_FREEBIND, 1), setOption(unix.IPPROTO_IP, unix.IP_TOS, 0x10)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Setenv("GODEBUG", "multipathtcp=0") // such a listener lacks some of them
			onStacks(t, habitStacks(), func(t *testing.T, s stack) {
				s.listenControl, s.dialControl = hooks(s)
				l := s.listen(t)
				for _, asks := range []bool{false, true} {
					a := s.dial(t, l.Addr().String())
					if own, ok := a.(*conn.Conn); ok && asks {
						own.Transport() // which may come too early, and must do no harm
					}
					noError(t, put(a, []byte("request")))
					b := s.accept(t, l)
					noError(t, get(b, []byte("request")))
					s.wantWholeLife(t, a, b)
				}
				wantNothingToAccept(t, l)
			})
		})
	}
}

func TestMultipathClientIsServed(t *testing.T) {
	onStacks(t, habitStacks(), func(t *testing.T, s stack) {
		l := s.listen(t)
		var d net.Dialer
		d.SetMultipathTCP(true)
		c, err := d.Dial("tcp", l.Addr().String())
		a, b := plainTCP().adopt(t, c, err), s.accept(t, l)
		chat(t, a, b)
		wantOnlyTheseBytes(t, a, b)
	})
}

// The client's first byte tells a server which of its connections has been dialled.
const dialled = "!"

// acceptFromAll returns a function that waits for the next connection at any of the listeners.
// Those that end with no byte count as strays.
func acceptFromAll(t *testing.T, s stack, strays *atomic.Int32, listeners ...net.Listener) (next func() duplex) {
	accepted := make(chan net.Conn)
	for _, l := range listeners {
		go func() {
			for c, err := l.Accept(); err == nil; c, err = l.Accept() {
				go func() {
					// A banner makes a call on the side give up at once.
					if put(c, []byte("220 ready")) == nil && get(c, []byte(dialled)) == nil {
						accepted <- c
						return
					}
					strays.Inc()
					_ = c.Close()
				}()
			}
		}()
	}
	return func() duplex {
		var c net.Conn
		waitAll(t, spawn(func() error { c = <-accepted; return nil }))
		return s.adopt(t, c, nil)
	}
}

func TestSeveralListenersOnOnePort(t *testing.T) {
	for name, another := range map[string]func(*testing.T, stack, net.Listener) net.Listener{
		"SO_REUSEPORT": func(t *testing.T, s stack, l net.Listener) net.Listener { return s.listenOn(t, l.Addr().String()) },
		"inherited":    inherit,
	} {
		t.Run(name, func(t *testing.T) {
			onStacks(t, habitStacks(), func(t *testing.T, s stack) {
				s.listenControl = reusePort
				first, strays := s.listen(t), new(atomic.Int32)
				wantNothingToAccept(t, first) // so that it serves, and does not stand by
				next := acceptFromAll(t, s, strays, first, another(t, s, first), another(t, s, first))
				// There only one of them has the port on RDMA, and a call on the side may reach any.
				byChance := s.network == "tcp" && s.transport == conn.RDMA
				for range 8 {
					a := s.dial(t, first.Addr().String())
					noError(t, errors.Join(put(a, []byte(dialled)), get(a, []byte("220 ready"))))
					b := next()
					wantMirrored(t, a, b, first.Addr().String())
					if byChance && a.(*conn.Conn).Transport() == conn.TCP {
						chat(t, a, b)
						wantOnlyTheseBytes(t, a, b)
					} else {
						s.wantWholeLife(t, a, b)
					}
				}
				if n := strays.Load(); n > 0 && !byChance {
					t.Errorf("nobody dialled %d of the connections", n)
				}
			})
		})
	}
}

func TestAdoptedListener(t *testing.T) {
	onStacks(t, choosingStacks(lazily), func(t *testing.T, s stack) {
		tcp := plainTCP().listenOn(t, s.anyPort())
		early := s.dial(t, tcp.Addr().String())
		l := adoptListener(t, s, tcp)
		s.wantWholeLife(t, early, s.accept(t, l))
		s.wantWholeLife(t, s.dial(t, l.Addr().String()), s.accept(t, l))
	})
}

// Such a wrapper calls Accept only while it has room, and hides the type of what that returns.
func TestWrappedListener(t *testing.T) {
	onStacks(t, habitStacks(), func(t *testing.T, s stack) {
		l := netutil.LimitListener(s.listen(t), 1)
		for range 2 {
			a := s.dial(t, l.Addr().String())
			b, err := l.Accept()
			noError(t, errors.Join(err, b.SetDeadline(patience())))
			testenv.Eventually(t, func() error {
				if chat(t, a, b); s.oracle {
					return nil
				}
				return onPath(s.transport, a)
			})
			noError(t, errors.Join(b.Close(), getLast(a, nil)))
		}
	})
}

func TestListenerThatAcceptsLate(t *testing.T) {
	onStacks(t, habitStacks(), func(t *testing.T, s stack) {
		l := s.listen(t)
		busy, asking, data := s.dial(t, l.Addr().String()), s.joining(asked).dial(t, l.Addr().String()), noise(0, 20_000)
		noError(t, errors.Join(putPieces(busy, data, 100), putPieces(asking, data, 100)))
		time.Sleep(moment)
		for _, a := range []duplex{busy, asking} {
			b := s.accept(t, l)
			noError(t, get(b, data))
			s.wantWholeLife(t, a, b)
		}
	})
}

// inNewNamespace runs f on a thread that has a network of its own, with only loopback in it.
func inNewNamespace(t *testing.T, f func() error) {
	t.Helper()
	err := spawn(func() error {
		runtime.LockOSThread() // for good, so that the thread ends
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return err
		}
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		defer unix.Close(fd)
		lo, _ := unix.NewIfreq("lo") // which fails only for a long name
		lo.SetUint16(unix.IFF_UP)
		if err := unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, lo); err != nil {
			return err
		}
		return f()
	}).wait(t)
	if errors.Is(err, syscall.EPERM) {
		t.Skip("needs the privilege to make a network namespace")
	}
	noError(t, err)
}

// Both namespaces have a connection with the same addresses, and each must keep its own bytes.
func TestDialFromAThreadInAnotherNamespace(t *testing.T) {
	needsHost(t)
	onStacks(t, habitStacks(), func(t *testing.T, s stack) {
		l := s.listen(t)
		spare := plainTCP().listen(t)
		noError(t, spare.Close())
		var far [2]net.Conn
		inNewNamespace(t, func() error {
			inner, err := s.tryListen(l.Addr().String())
			if err != nil {
				return err
			}
			t.Cleanup(func() { _ = inner.Close() })
			if far[0], err = s.dialFrom(s.ctx, spare.Addr(), l.Addr().String()); err == nil {
				far[1], err = inner.Accept()
			}
			return err
		})
		c, err := s.dialFrom(s.ctx, spare.Addr(), l.Addr().String())
		a, b := s.adopt(t, c, err), s.accept(t, l)

		onTCP := s.joining(asked).expecting(conn.TCP)
		x, y := onTCP.adopt(t, far[0], nil), onTCP.adopt(t, far[1], nil)
		chat(t, x, y)
		if s.transport == conn.SHM { // the accepting end's question finds this namespace's dialer
			s.joining(asked).adopt(t, b, nil)
		}
		s.wantWholeLife(t, a, b)
		wantOnlyTheseBytes(t, x, y)
	})
}
