//go:build linux

package conn_test

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

// A connection pays for a fast path only when it gains by one.

func init() {
	// It says how many connections work at once within a limit on descriptors, and how many had joined.
	roles["crowd"] = func(args []string) error {
		s := stackNamed(args[0])
		if err := limitDescriptors(); err != nil {
			return err
		}
		l, err := s.tryListen(s.anyPort())
		if err != nil {
			return err
		}
		var ends []net.Conn
		joined := 0
		for len(ends) < crowdLimit-crowdOverhead {
			client, dialErr := s.tryDial(l.Addr().String())
			if dialErr != nil {
				return fmt.Errorf("after %d ends: %w", len(ends), dialErr)
			}
			server, err := l.Accept()
			if err != nil {
				return fmt.Errorf("after %d ends: %w", len(ends), err)
			}
			if own, ok := client.(*conn.Conn); ok && own.Transport() != conn.TCP {
				joined++
			}
			ends = append(ends, client, server)
			time.Sleep(time.Millisecond) // in which a path that is given up frees its descriptors
		}
		for i, c := range ends {
			if err := errors.Join(c.SetDeadline(patience()), put(ends[i^1], []byte("hello")), get(c, []byte("hello"))); err != nil {
				return err
			}
		}
		fmt.Println(joined)
		return nil
	}
}

// limitDescriptors is for a role.
func limitDescriptors() error {
	return syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: crowdLimit, Max: crowdLimit})
}

func init() {
	// It has connections on shm, lets files take all other descriptors, and then makes one more.
	roles["hoarder"] = func([]string) error {
		s := shmStack().on("tcp")
		l, err := s.tryListen(s.anyPort())
		if err := errors.Join(err, limitDescriptors()); err != nil {
			return err
		}
		var ends []net.Conn
		defer func() { runtime.KeepAlive(ends) }()
		const last = crowdLimit / 16
		for i := range last + 1 {
			for i == last && err == nil {
				_, err = syscall.Dup(0)
			}
			client, err := s.tryDial(l.Addr().String())
			for i == last && err == nil && errorOf(syscall.Dup(0)) == nil {
			}
			server, acceptErr := l.Accept()
			if err := errors.Join(err, acceptErr); err != nil {
				return err
			}
			client.(*conn.Conn).Transport()
			ends = append(ends, client, server)
		}
		return nil
	}
	// Its rings have unread bytes, and so keep their descriptors when they are given up.
	roles["stuck"] = func([]string) error {
		s := shmStack().on("tcp")
		l, err := s.tryListen(s.anyPort())
		if err := errors.Join(err, limitDescriptors()); err != nil {
			return err
		}
		x := []byte("x")
		for range 14 {
			client, err := s.tryDial(l.Addr().String())
			server, acceptErr := l.Accept()
			if err := errors.Join(err, acceptErr); err != nil {
				return err
			}
			defer client.Close()
			defer server.Close()
			client.(*conn.Conn).Transport()
			if err := errors.Join(put(client, x), get(server, x), put(server, x), get(client, x), put(client, x), put(server, x)); err != nil {
				return err
			}
		}
		for errorOf(syscall.Dup(0)) == nil {
		}
		d := s.dialer()
		d.Timeout = time.Millisecond
		if _, err := d.Dial("tcp", l.Addr().String()); err != nil && !os.IsTimeout(err) {
			return fmt.Errorf("a dial outlived its timeout: %w", err)
		}
		return nil
	}
	// It says its address, never accepts, and when its standard input ends says how many it has taken.
	roles["doorman"] = func([]string) error {
		if err := limitDescriptors(); err != nil {
			return err
		}
		l, err := conn.Listen("sluice", "127.0.0.1:0")
		if err != nil {
			return err
		}
		fmt.Println(l.Addr())
		_, _ = io.Copy(io.Discard, os.Stdin)
		fmt.Println(statsOf(l).Waiting)
		return nil
	}
}

func TestFastPathsGiveWayWhenFilesHaveTakenTheLastDescriptors(t *testing.T) {
	aloneOnHost(t)
	noError(t, start(t, roleCommand(t, "hoarder")).Wait())
}

func TestTimeoutCoversTheWaitForADescriptor(t *testing.T) {
	aloneOnHost(t)
	noError(t, start(t, roleCommand(t, "stuck")).Wait())
}

func TestListenerTakesFewDescriptorsAheadOfAccept(t *testing.T) {
	aloneOnHost(t)
	peer := start(t, roleCommand(t, "doorman"))
	address := says[string](t, peer)
	for range crowdLimit / 2 {
		plainTCP().dial(t, address)
	}
	time.Sleep(5 * moment)
	noError(t, peer.stdin.Close())
	if n := says[int](t, peer); n > crowdLimit/8 {
		t.Errorf("it has taken %d connections", n)
	}
}

// crowdOverhead is for the descriptors that a process has whatever its connections.
const crowdLimit, crowdOverhead = 256, 24

func TestFastPathsGiveWayToConnectionsAtTheDescriptorLimit(t *testing.T) {
	onStacks(t, append(tcpStacks(), choosingStacks(asked)...), func(t *testing.T, s stack) {
		peer := start(t, roleCommand(t, "crowd", s.name))
		if joined := says[int](t, peer); (joined > 0) != (s.transport != conn.TCP) || joined > crowdLimit/8 {
			t.Errorf("%d connections have joined", joined)
		}
		noError(t, peer.Wait())
	})
}

func TestShortAndQuietConnectionsNeverJoin(t *testing.T) {
	t.Parallel() // it waits for what must not come
	sideBySide(t, choosingStacks(lazily), func(t *testing.T, s stack) {
		l := s.listen(t)
		wantUnjoined := func(ends ...duplex) {
			t.Helper()
			for _, c := range ends {
				if status := conn.StatusOf(c); status.Info.Tied || status.Stats.MessagesSent > 0 {
					t.Fatalf("%+v", status)
				}
			}
		}
		for range scaled(64) {
			a, b := s.dial(t, l.Addr().String()), s.accept(t, l)
			data := noise(0, 100)
			noError(t, errors.Join(put(a, data), get(b, data), put(b, data), b.Close(), getLast(a, data), a.Close()))
			wantUnjoined(a, b)
		}
		// In all, these are more calls than make a connection busy.
		a, b := s.dial(t, l.Addr().String()), s.accept(t, l)
		for range 40 {
			wantWorking(t, a, b)
			time.Sleep(2 * moment)
		}
		wantUnjoined(a, b)
		if stats := statsOf(l); stats.Refused != 0 || stats.Accepted[s.transport] != 0 {
			t.Errorf("the listener says %+v", stats)
		}
	})
}

func TestBusyConnectionJoinsInMidStream(t *testing.T) {
	onStacks(t, choosingStacks(lazily), func(t *testing.T, s stack) {
		l := s.listen(t)
		for _, upload := range []bool{true, false} {
			from, to := s.dial(t, l.Addr().String()), s.accept(t, l)
			if !upload {
				from, to = to, from
			}
			seed := 0
			testenv.Eventually(t, func() error {
				seed++
				data, before := noise(seed, 200_000), sentOnTCP(t, from)
				waitAll(t, spawn(func() error { return putPieces(from, data, 5000) }), spawn(func() error { return get(to, data) }))
				if n := sentOnTCP(t, from) - before; n > len(data)/2 {
					return fmt.Errorf("TCP carried %d bytes: %+v", n, conn.StatusOf(from))
				}
				return onPath(s.transport, from, to)
			})
			noError(t, errors.Join(from.Close(), getLast(to, nil)))
		}
		if stats := statsOf(l); stats.Accepted[s.transport] != 2 || stats.Accepted[conn.TCP] != 0 {
			t.Errorf("the listener says %+v", stats)
		}
	})
}

// A port that the kernel picks at connect serves once for each destination. One that is bound does not.
func TestDialsShareTheirPorts(t *testing.T) {
	needsHost(t)
	const ports = 32
	// A socket's range counts only within the host's. Listeners get the lower half of that.
	var lowest, highest uint32
	text, err := os.ReadFile("/proc/sys/net/ipv4/ip_local_port_range")
	noError(t, errors.Join(err, errorOf(fmt.Sscan(string(text), &lowest, &highest))))
	onStacks(t, append(tcpStacks(), joinedStacks()...), func(t *testing.T, s stack) {
		s.dialControl = setOption(unix.IPPROTO_IP, unix.IP_LOCAL_PORT_RANGE, int(int32(highest<<16|(highest-ports+1))))
		used := map[uint16]bool{}
		for range 3 {
			l := s.listen(t)
			for range ports * 3 / 8 {
				c, err := s.tryDial(l.Addr().String())
				if errors.Is(err, syscall.ENOPROTOOPT) {
					t.Skip("the kernel cannot narrow a socket's ports")
				}
				used[addrOf(s.adopt(t, c, err).LocalAddr()).Port()] = true
			}
		}
		if len(used) > ports {
			t.Errorf("the dials had %d ports", len(used))
		}
	})
}
