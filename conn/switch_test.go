//go:build linux

package conn_test

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A switchRig makes connections on a device whose paths a test breaks. On the host, that is a
// card model.
type switchRig struct {
	*faultyStack
	l acceptor
	// from, if not nil, keeps all paths on one pair of cards.
	from net.Addr
}

// onSwitchRigs runs test beside others, since it mostly waits.
func onSwitchRigs(t *testing.T, test func(*testing.T, *switchRig)) {
	t.Parallel()
	for _, network := range rdmaNetworks() {
		t.Run(network, func(t *testing.T) {
			t.Parallel()
			var profile faulty.Profile
			if onHost() {
				profile = faulty.Devices["mlx5"]
			}
			r := &switchRig{faultyStack: newFaultyStack(t, profile)}
			r.stack = r.on(network)
			r.l = r.listen(t)
			test(t, r)
		})
	}
}

func (r *switchRig) pair(t *testing.T) (client, server *conn.Conn) {
	t.Helper()
	c, err := r.dialFrom(r.ctx, r.from, r.l.Addr().String())
	client, server = r.adopt(t, c, err).(*conn.Conn), r.accept(t, r.l).(*conn.Conn)
	wantFastPathInUse(t, client, server)
	return client, server
}

// failures are the ways for one end of a path to fail.
var failures = map[string]func(*faulty.Endpoint){
	"retry exceeded": func(ep *faulty.Endpoint) { ep.Break(verbs.RetryExceeded) },
	"fatal event":    func(ep *faulty.Endpoint) { ep.Inject(verbs.Event{Kind: verbs.Fatal, Err: errors.New("injected")}) },
}

// last returns the newest endpoint of the dialer for side 0, and of the listener for side 1.
func (r *switchRig) last(side int) *faulty.Endpoint {
	all := slices.DeleteFunc(r.Endpoints(), (*faulty.Endpoint).Destroyed)
	return all[len(all)-2+side]
}

// flow streams data both ways until the tasks end.
func flow(a, b duplex, data []byte, piece int) []task {
	return []task{
		spawn(func() error { return putPieces(a, data, piece) }), spawn(func() error { return putPieces(b, data, piece) }),
		spawn(func() error { return get(a, data) }), spawn(func() error { return get(b, data) }),
	}
}

func awaitSwitches(t *testing.T, switches uint64, a, b *conn.Conn) {
	t.Helper()
	testenv.Eventually(t, func() error {
		chat(t, a, b)
		if x, y := a.Info(), b.Info(); x.Switches != switches || y.Switches != switches {
			return fmt.Errorf("%+v and %+v, want %d switches: %v", x, y, switches, a.Fallbacks())
		}
		return nil
	})
}

func TestStreamOutlivesItsPathAndGetsAnother(t *testing.T) {
	t.Parallel()
	for name, fail := range failures {
		t.Run(name, func(t *testing.T) {
			onSwitchRigs(t, func(t *testing.T, r *switchRig) {
				a, b := r.pair(t)
				for round, piece := range []int{100 << 10, 77} {
					data := noise(round, scaled(min(2<<20, piece*2000)))
					// What is sent after the cut can only arrive by being sent again.
					failing, other := r.last(round), r.last(1-round)
					other.Cut()
					tasks := flow(a, b, data, piece)
					time.Sleep(time.Millisecond)
					fail(failing)
					time.Sleep(moment)
					other.Inject(verbs.Event{Kind: verbs.Disconnected, Err: verbs.ErrDisconnected})
					waitAll(t, tasks...)
					awaitSwitches(t, uint64(2*round+2), a, b)
					wantFastPathInUse(t, a, b)
					waitAll(t, flow(a, b, data, piece)...)
				}
				if info := a.Info(); a.Transport() != conn.RDMA || info.Device == "" || info.LastSwitch.Cause != conn.PathRestored {
					t.Errorf("%v, %+v", a.Transport(), info)
				}
			})
		})
	}
}

func TestSwitchesAreLoggedAndCounted(t *testing.T) {
	alone(t)
	var log logBuffer
	r := &switchRig{faultyStack: newFaultyStack(t, faulty.Profile{})}
	r.config.Logger = log.logger(slog.LevelInfo)
	r.l = r.listen(t)
	a, b := r.pair(t)
	before := conn.ReadTotals()
	r.last(0).Break(verbs.RetryExceeded)
	awaitSwitches(t, 2, a, b)
	log.await(t, "goes on over TCP")
	log.await(t, "back on its fast path")
	now := conn.ReadTotals()
	if now.Switches[conn.PathRestored]-before.Switches[conn.PathRestored] != 2 || now.Switches[conn.PathFailed] == before.Switches[conn.PathFailed] ||
		now.CompletionErrors["retry exceeded"] == before.CompletionErrors["retry exceeded"] || now.Transports[conn.RDMA].OnTCP != 0 {
		t.Errorf("the totals went from %+v to %+v", before, now)
	}
}

// onTCP returns a connection that has left its fast path, and cannot get another.
func (r *switchRig) onTCP(t *testing.T) (a, b *conn.Conn) {
	a, b = r.pair(t)
	r.FailStep("Resolve")
	r.last(0).Break(verbs.RetryExceeded)
	awaitPath(t, conn.TCP, a, b)
	return a, b
}

func TestConnectionOnTCPIsWhole(t *testing.T) {
	onSwitchRigs(t, func(t *testing.T, r *switchRig) {
		a, b := r.onTCP(t)
		if info := a.Info(); info.LastSwitch.Cause != conn.PathFailed || !strings.Contains(info.LastSwitch.Detail, "retry exceeded") || a.Transport() != conn.RDMA {
			t.Errorf("%+v", info)
		}
		waitAll(t, flow(a, b, noise(0, r.bulk()), 1<<20)...)
		sent, _ := fillUntilTimeout(t, a, "write", a.Write)
		noError(t, errors.Join(a.CloseWrite(), getLast(b, sent)))
		noError(t, errors.Join(put(b, []byte("last")), b.Close(), getLast(a, []byte("last"))))
	})
}

// Neither end has written since the path failed, so only the close can say where the stream ends.
func TestCloseAfterASwitch(t *testing.T) {
	onSwitchRigs(t, func(t *testing.T, r *switchRig) {
		a, b := r.onTCP(t)
		noError(t, errors.Join(a.Close(), getLast(b, nil)))
		r.FailStep("")
		a, b = r.onTCP(t)
		noError(t, errors.Join(a.SetLinger(0), a.Close()))
		wantFatal(t, readError(b), "read", syscall.ECONNRESET)
	})
}

func TestCloseOnACutPathLosesNothing(t *testing.T) {
	onSwitchRigs(t, func(t *testing.T, r *switchRig) {
		r.config.CloseTimeout = time.Hour
		for _, size := range []int{10, 40 << 10} {
			for _, end := range []func(duplex) error{duplex.Close, duplex.CloseWrite} {
				a, b := r.pair(t)
				data := noise(0, size)
				r.last(0).Cut()
				r.last(1).Cut()
				waitAll(t, spawn(func() error { return errors.Join(putPieces(a, data, 1000), end(a)) }))
				noError(t, getLast(b, data))
			}
		}
	})
}

func TestSilentPathIsLeft(t *testing.T) {
	onSwitchRigs(t, func(t *testing.T, r *switchRig) {
		a, b := r.pair(t)
		r.last(0).Silence()
		r.last(1).Silence()
		r.FailStep("Resolve")
		wantWorking(t, a, b)
		testenv.Eventually(t, func() error {
			if x, y := a.Info().LastSwitch.Cause, b.Info().LastSwitch.Cause; x != conn.PathSilent && y != conn.PathSilent {
				return fmt.Errorf("the causes are %q and %q", x, y)
			}
			return nil
		})
	})
}

func TestDisconnectDoesNotHideAnAccessError(t *testing.T) {
	onSwitchRigs(t, func(t *testing.T, r *switchRig) {
		a, _ := r.pair(t)
		r.FailStep("Resolve")
		r.last(0).BreakAndDisconnect(verbs.RemoteAccessError)
		awaitPath(t, conn.TCP, a)
		if info := a.Info(); !strings.Contains(info.LastSwitch.Detail, "remote access error") {
			t.Errorf("the cause is not named: %+v", info)
		}
	})
}

func TestDeadCardCausesNoStorm(t *testing.T) {
	onSwitchRigs(t, func(t *testing.T, r *switchRig) {
		const conns = 12
		r.from = &net.TCPAddr{IP: net.ParseIP(r.host)}
		var pairs [][2]*conn.Conn
		for range conns {
			a, b := r.pair(t)
			pairs = append(pairs, [2]*conn.Conn{a, b})
		}
		r.HangStep("Resolve")
		start := time.Now()
		for _, ep := range r.Endpoints() {
			ep.Break(verbs.RetryExceeded)
		}
		testenv.Eventually(t, func() error {
			for _, pair := range pairs {
				wantWorking(t, pair[0], pair[1])
			}
			// By now each has either begun its try, or been told to wait.
			waiting := slices.DeleteFunc(slices.Clone(pairs), func(pair [2]*conn.Conn) bool {
				return !slices.ContainsFunc(pair[0].Fallbacks(), func(f conn.Fallback) bool { return f.Transport == conn.RDMA })
			})
			if r.Hung() == 0 || r.Hung()+len(waiting) < conns {
				return errors.New("not all have tried")
			}
			return nil
		})
		// A try that has given up stays in the count.
		if n := r.Hung(); n >= conns/2 && time.Since(start) < conn.StepLimit {
			t.Errorf("%d of %d connections try at once", n, conns)
		}
		r.Release()
		for _, pair := range pairs {
			chatUntilOn(t, conn.RDMA, pair[0], pair[1])
		}
	})
}

func TestNoPathIsSoughtAtAListenerThatHasClosed(t *testing.T) {
	onSwitchRigs(t, func(t *testing.T, r *switchRig) {
		a, b := r.pair(t)
		noError(t, r.l.Close())
		wantFastPathInUse(t, a, b)
		r.last(0).Break(verbs.RetryExceeded)
		testenv.Eventually(t, func() error {
			chat(t, a, b)
			if why := a.Fallbacks(); !strings.Contains(fmt.Sprint(why), "offers none") {
				return fmt.Errorf("the fallbacks are %v", why)
			}
			return nil
		})
		before := len(r.Endpoints())
		for range 15 {
			chat(t, a, b)
			time.Sleep(5 * moment)
		}
		if n := len(r.Endpoints()) - before; n > 0 {
			t.Errorf("it has made %d more endpoints", n)
		}
	})
}

// The dialer only reads, so it has no frame whose loss would tell it.
func TestReaderThatMissesTheDisconnectGetsAnotherPath(t *testing.T) {
	onSwitchRigs(t, func(t *testing.T, r *switchRig) {
		a, b := r.pair(t)
		dialer, listener := r.last(0), r.last(1)
		pass := func() { noError(t, errors.Join(put(b, []byte("news")), get(a, []byte("news")))) }
		pass() // whose credits confirm the dialer's last frames
		dialer.Cut()
		listener.Break(verbs.RetryExceeded)
		testenv.Eventually(t, func() error {
			for range 100 {
				pass()
			}
			if info := a.Info(); info.LastSwitch.Cause != conn.PathRestored {
				return fmt.Errorf("the dialer has %+v", info)
			}
			return nil
		})
	})
}
