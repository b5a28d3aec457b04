//go:build linux

package conn_test

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A switchRig makes tied connections on a device whose paths a test breaks. On the host, that
// is a card model on shm.
type switchRig struct {
	*faultyStack
	env *conn.DialEnv
	l   acceptor
	// socket is the TCP socket of the last dial.
	socket syscall.RawConn
}

func newSwitchRig(t *testing.T, cfg conn.Config) *switchRig {
	if testenv.Modelled() || testenv.Current().Name == "siw" {
		t.Skip(`it brings its own card model, and "tcp" does not use iWARP`)
	}
	checkLeaksOnHost(t)
	profile := faulty.Devices["mlx5"]
	if testenv.InVM() {
		profile = faulty.Profile{}
	}
	r := &switchRig{faultyStack: newFaultyStack(t, profile), env: conn.NewDialEnv(time.Now, never, never)}
	r.network, r.transport, r.config = "tcp", conn.RDMA, cfg
	r.config.Transports = []conn.Transport{conn.RDMA, conn.TCP}
	r.config.RDMANets = []netip.Prefix{netip.MustParsePrefix(r.host + "/32")}
	r.l = r.listenOn(t, ":0")
	return r
}

func (r *switchRig) pair(t *testing.T) (client, server *conn.Conn) {
	t.Helper()
	d := r.dialer()
	d.FallbackDelay = never
	d.Control = func(_, _ string, c syscall.RawConn) error { r.socket = c; return nil }
	c, err := d.DialIn(r.ctx, r.env, "tcp", net.JoinHostPort(r.host, fmt.Sprint(r.l.Addr().(*net.TCPAddr).Port)))
	client, server = r.adopt(t, c, err).(*conn.Conn), r.accept(t, r.l).(*conn.Conn)
	wantWorking(t, client, server)
	return client, server
}

// failures are the ways for one end of a path to fail.
var failures = map[string]func(*faulty.Endpoint){
	"retry exceeded": func(ep *faulty.Endpoint) { ep.Break(verbs.RetryExceeded) },
	"fatal event":    func(ep *faulty.Endpoint) { ep.Inject(verbs.Event{Kind: verbs.Fatal, Err: errors.New("injected")}) },
}

// last returns the newest endpoint of the dialer for side 0, and of the listener for side 1.
func (r *switchRig) last(side int) *faulty.Endpoint {
	all := r.Endpoints()
	return all[len(all)-2+side]
}

func awaitPath(t *testing.T, path conn.Transport, switches uint64, ends ...*conn.Conn) {
	t.Helper()
	testenv.Eventually(t, func() error {
		for _, c := range ends {
			if info := c.Info(); info.Path != path || info.Switches != switches || !info.Tied {
				return fmt.Errorf("%+v, want %v after %d switches", info, path, switches)
			}
		}
		return nil
	})
}

// flow streams data both ways until the tasks end.
func flow(a, b duplex, data []byte, piece int) []task {
	send := func(c duplex) error {
		for rest := data; len(rest) > 0; rest = rest[min(piece, len(rest)):] {
			if err := put(c, rest[:min(piece, len(rest))]); err != nil {
				return err
			}
		}
		return nil
	}
	return []task{
		spawn(func() error { return send(a) }), spawn(func() error { return send(b) }),
		spawn(func() error { return get(a, data) }), spawn(func() error { return get(b, data) }),
	}
}

func TestStreamOutlivesItsPathAndGetsAnother(t *testing.T) {
	for name, fail := range failures {
		t.Run(name, func(t *testing.T) {
			r := newSwitchRig(t, conn.Config{})
			a, b := r.pair(t)
			before := conn.ReadTotals()
			for round, piece := range []int{100 << 10, 77} {
				data := noise(round, scaled(min(8<<20, piece*4000)))
				// What is sent into the silence can only arrive by being sent again.
				r.last(1 - round).Silence()
				tasks := flow(a, b, data, piece)
				tasks[2+round].blocked(t)
				fail(r.last(round))
				waitAll(t, tasks...)
				awaitPath(t, conn.RDMA, uint64(2*round+2), a, b)
				waitAll(t, flow(a, b, data, piece)...)
			}
			if info := a.Info(); a.Transport() != conn.RDMA || info.Device == "" || info.LastSwitch.Cause != conn.PathRestored {
				t.Errorf("%v, %+v", a.Transport(), info)
			}
			testenv.Eventually(t, func() error {
				now := conn.ReadTotals()
				if now.Switches[conn.PathRestored]-before.Switches[conn.PathRestored] != 4 || now.Switches[conn.PathFailed]-before.Switches[conn.PathFailed] != 2 {
					return fmt.Errorf("the totals went from %v to %v", before.Switches, now.Switches)
				}
				return nil
			})
		})
	}
}

func TestNewPathIsSoughtWhileTCPIsSilent(t *testing.T) {
	r := newSwitchRig(t, conn.Config{})
	a, b := r.pair(t)
	dropAll := unix.SockFprog{Len: 1, Filter: &unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K}}
	noError(t, r.socket.Control(func(fd uintptr) {
		noError(t, unix.SetsockoptSockFprog(int(fd), unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &dropAll))
	}))
	before := len(r.Endpoints())
	r.last(0).Break(verbs.RetryExceeded)
	testenv.Eventually(t, func() error {
		if len(r.Endpoints()) < before+2 {
			return errors.New("no new path has reached the listener")
		}
		return nil
	})
	noError(t, r.socket.Control(func(fd uintptr) {
		noError(t, unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_DETACH_FILTER, 0))
	}))
	awaitPath(t, conn.RDMA, 2, a, b)
	wantWorking(t, a, b)
}

// onTCP returns a connection that has left its fast path, and cannot get another.
func (r *switchRig) onTCP(t *testing.T) (a, b *conn.Conn) {
	a, b = r.pair(t)
	r.FailStep("Resolve")
	r.last(0).Break(verbs.RetryExceeded)
	awaitPath(t, conn.TCP, 1, a, b)
	return a, b
}

func TestConnectionOnTCPIsWhole(t *testing.T) {
	r := newSwitchRig(t, conn.Config{LivenessTimeout: shortLiveness()})
	a, b := r.onTCP(t)
	if info := a.Info(); info.LastSwitch.Cause != conn.PathFailed || !strings.Contains(info.LastSwitch.Detail, "retry exceeded") || conn.ReadTotals().Transports[conn.RDMA].OnTCP != 2 {
		t.Errorf("%+v", info)
	}
	data := noise(0, r.bulk())
	waitAll(t, flow(a, b, data, 1<<20)...)

	// The window holds a writer back, and pings keep the connection meanwhile.
	noError(t, a.SetWriteDeadline(time.Now().Add(shortLiveness()+moment)))
	n, err := a.Write(append(data, noise(1, 8<<20)...))
	wantTimeout(t, err, "write")
	noError(t, errors.Join(a.CloseWrite(), getLast(b, append(data, noise(1, 8<<20)...)[:n])))
	noError(t, errors.Join(put(b, []byte("last")), b.Close(), getLast(a, []byte("last"))))
}

func TestResetOnTCPIsAnError(t *testing.T) {
	a, b := newSwitchRig(t, conn.Config{}).onTCP(t)
	noError(t, errors.Join(a.SetLinger(0), a.Close()))
	wantFatal(t, readError(b), "read", syscall.ECONNRESET)
}

func TestPathFailsDuringClose(t *testing.T) {
	for _, size := range []int{10, 40 << 10} {
		r := newSwitchRig(t, conn.Config{})
		a, b := r.pair(t)
		data := noise(0, size)
		r.last(0).Silence()
		for piece := range slices.Chunk(data, 1000) {
			noError(t, put(a, piece))
		}
		closed := spawn(a.Close).blocked(t)
		r.last(0).Break(verbs.RetryExceeded)
		r.last(1).Break(verbs.RetryExceeded)
		noError(t, errors.Join(closed.wait(t), getLast(b, data)))
	}
}

func TestSilentPathIsLeft(t *testing.T) {
	r := newSwitchRig(t, conn.Config{LivenessTimeout: shortLiveness()})
	a, b := r.pair(t)
	r.last(0).Silence()
	r.last(1).Silence()
	r.FailStep("Resolve")
	wantWorking(t, a, b)
	if x, y := a.Info().LastSwitch.Cause, b.Info().LastSwitch.Cause; x != conn.PathSilent && y != conn.PathSilent {
		t.Errorf("the causes are %q and %q", x, y)
	}
}

func TestAccessErrorEndsATiedConnection(t *testing.T) {
	r := newSwitchRig(t, conn.Config{})
	a, b := r.pair(t)
	r.last(0).Break(verbs.RemoteAccessError)
	wantFatal(t, readError(a), "read", syscall.ECONNRESET)
	wantFatal(t, readError(b), "read", syscall.ECONNRESET)
}

func TestDisconnectDoesNotHideAnAccessError(t *testing.T) {
	r := newSwitchRig(t, conn.Config{})
	a, _ := r.pair(t)
	r.last(0).BreakAndDisconnect(verbs.RemoteAccessError)
	if info := a.Info(); info.Path == conn.TCP {
		t.Fatalf("it went on over TCP: %+v", info)
	}
	err := readError(a)
	if wantFatal(t, err, "read", syscall.ECONNRESET); !strings.Contains(err.Error(), "remote access error") {
		t.Errorf("the cause is not named: %v", err)
	}
}

func TestDeadCardCausesNoStorm(t *testing.T) {
	const conns = 12
	r := newSwitchRig(t, conn.Config{})
	var ends []*conn.Conn
	for range conns {
		a, b := r.pair(t)
		ends = append(ends, a, b)
	}
	r.HangStep("Resolve")
	for _, ep := range r.Endpoints() {
		ep.Break(verbs.RetryExceeded)
	}
	awaitPath(t, conn.TCP, 1, ends...)
	testenv.Eventually(t, func() error {
		if r.Hung() == 0 {
			return errors.New("no try has begun")
		}
		return nil
	})
	for i := 0; i < len(ends); i += 2 {
		wantWorking(t, ends[i], ends[i+1])
	}
	if n := r.Hung(); n >= conns/2 {
		t.Errorf("%d of %d connections try at once", n, conns)
	}
	r.Release()
	awaitPath(t, conn.RDMA, 2, ends...)
}

func TestIdleTiedConnectionKeepsNoBulk(t *testing.T) {
	r := newSwitchRig(t, conn.Config{LivenessTimeout: -1})
	a, b := r.pair(t)
	waitAll(t, flow(a, b, noise(0, scaled(8<<20)), 64<<10)...)
	noError(t, errors.Join(put(a, noise(0, 60<<10)), get(b, noise(0, 60<<10))))
	testenv.Eventually(t, func() error {
		if x, y := a.Stats().RegisteredBytes, b.Stats().RegisteredBytes; max(x, y) > 48<<10 {
			return fmt.Errorf("the ends hold %d and %d bytes", x, y)
		}
		return nil
	})
}
