//go:build linux

package conn_test

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

func TestEachStepFailsInTurn(t *testing.T) {
	alone(t)
	for _, step := range faulty.Steps {
		for _, side := range []string{"dialer", "listener"} {
			if side == "dialer" && step == "Accept" || side == "listener" && (step == "Resolve" || step == "Connect") {
				continue
			}
			t.Run(side+"/"+step, func(t *testing.T) {
				t.Parallel()
				hosts := map[string]*faultyStack{"dialer": newFaultyStack(t, faulty.Profile{}), "listener": newFaultyStack(t, faulty.Profile{})}
				strict, lenient := hosts["listener"].listen(t), hosts["listener"].on("sluice").listen(t)
				go echoAll(strict)
				hosts[side].FailStep(step)
				err := converse(hosts["dialer"].tryDial(strict.Addr().String()))
				if err == nil || errors.Is(err, os.ErrDeadlineExceeded) || side == "dialer" && !strings.Contains(err.Error(), syscall.ENOMEM.Error()) {
					t.Errorf("got %v", err)
				}

				// A connection that demands nothing does without.
				s := hosts["dialer"].on("sluice")
				chat(t, s.expecting(conn.TCP).dial(t, lenient.Addr().String()), s.joining(lazily).accept(t, lenient))
				hosts[side].FailStep("")
				noError(t, converse(hosts["dialer"].tryDial(strict.Addr().String())))
			})
		}
	}
}

func TestHungDriverHoldsUpNoCall(t *testing.T) {
	alone(t)
	for _, network := range rdmaNetworks() {
		for _, c := range []struct{ side, step string }{{"dialer", "Resolve"}, {"dialer", "Connect"}, {"listener", "CreateQP"}, {"listener", "Accept"}} {
			t.Run(network+"/"+c.step, func(t *testing.T) {
				t.Parallel()
				hosts := map[string]*faultyStack{"dialer": newFaultyStack(t, faulty.Profile{}), "listener": newFaultyStack(t, faulty.Profile{})}
				s := hosts["dialer"].on(network).joining(lazily)
				l := hosts["listener"].on(network).listen(t)
				hosts[c.side].HangStep(c.step)
				a, b := s.dial(t, l.Addr().String()), s.accept(t, l)
				go a.(*conn.Conn).Transport()
				awaitHung(t, hosts[c.side])
				chat(t, a, b)
				chat(t, s.dial(t, l.Addr().String()), s.accept(t, l))
				waitAll(t, spawn(func() error { return errors.Join(put(a, []byte("last")), a.Close(), l.Close()) }))
				noError(t, getLast(b, []byte("last")))
			})
		}
	}
}

// Each question to the listener takes descriptors.
func TestQuietDialsTakeTurnsToAskWhetherTheyAreHeldBack(t *testing.T) {
	aloneOnHost(t)
	const dials = 16
	client, l := newFaultyStack(t, faulty.Profile{}), rdmaStack().on("tcp").listen(t)
	client.HangStep("Resolve")
	for range dials {
		client.on("tcp").joining(lazily).dial(t, l.Addr().String())
	}
	awaitHung(t, client)
	time.Sleep(15 * moment)
	if n := client.Hung(); n > dials/2 {
		t.Errorf("%d of %d ask at once", n, dials)
	}
}

func TestCloseDoesNotWaitForATeardown(t *testing.T) {
	alone(t)
	f := newFaultyStack(t, faulty.Profile{})
	l := f.listen(t)
	a, b, waiting := f.dial(t, l.Addr().String()), f.accept(t, l), f.dial(t, l.Addr().String())
	chat(t, a, b)
	f.HangStep("Destroy")
	waitAll(t, spawn(a.Close), spawn(l.Close))
	noError(t, getLast(b, nil))
	wantFatal(t, readError(waiting), "read", syscall.ECONNRESET)
}

func TestDemandingDialWaitsForItsTransportWithinBounds(t *testing.T) {
	alone(t)
	for _, network := range []string{"rdma", "sluice"} {
		client, server := newFaultyStack(t, faulty.Profile{}), newFaultyStack(t, faulty.Profile{})
		client.network, client.config.Transports, server.network = network, []conn.Transport{conn.RDMA}, network
		address := server.listen(t).Addr().String()
		server.HangStep("Accept")

		ctx, cancel := context.WithCancel(client.ctx)
		dial := spawn(func() error { return errorOf(client.dialFrom(ctx, nil, address)) })
		awaitHung(t, server)
		dial.blocked(t)
		cancel()
		wantFatal(t, dial.wait(t), "dial", context.Canceled)

		const limit = 5 * moment
		for _, bound := range []func(*conn.Dialer){func(d *conn.Dialer) { d.Timeout = limit }, func(d *conn.Dialer) { d.Deadline = time.Now().Add(limit) }} {
			d, start := client.dialer(), time.Now()
			bound(d)
			err := errorOf(d.Dial(network, address))
			if !asOpError(t, err, "dial", context.DeadlineExceeded).Timeout() || time.Since(start) < limit {
				t.Errorf("got %v after %v, want a timeout after %v", err, time.Since(start), limit)
			}
		}

		dial = spawn(func() error {
			c, err := client.tryDial(address)
			if err != nil {
				return err
			}
			return errors.Join(onPath(conn.RDMA, c), c.Close())
		}).blocked(t)
		server.Release()
		waitAll(t, dial)
	}
}

func TestDeviceRemovedUnderLoad(t *testing.T) {
	alone(t)
	client, server := newFaultyStack(t, faulty.Devices["mlx5"]), newFaultyStack(t, faulty.Devices["bnxt_re"])
	l, data := server.listen(t), noise(0, server.bulk()/2)
	var tasks []task
	var ends []net.Conn
	for range 3 {
		a, b := client.dial(t, l.Addr().String()), server.accept(t, l)
		chat(t, a, b)
		tasks, ends = append(tasks, flow(a, b, data, 5000)...), append(ends, b)
	}
	accepting := spawn(func() error { return errorOf(l.Accept()) })
	server.Remove()
	waitAll(t, tasks...)
	awaitPath(t, conn.TCP, ends...)
	// In the guest, the real device's flush can overtake the staged event.
	if info := ends[0].(*conn.Conn).Info(); onHost() && !strings.Contains(info.LastSwitch.Detail, "device was removed") {
		t.Errorf("on the removed device: %+v", info)
	}
	// The listener waits for the device to come back.
	accepting.blocked(t)
	noError(t, l.Close())
	wantError(t, accepting.wait(t), net.ErrClosed)
}

func TestListenerGainsAndRegainsATransport(t *testing.T) {
	if testenv.InVM() {
		t.Skip("lab/hosts does this to real devices")
	}
	t.Parallel() // it waits for the listener's next try
	var log logBuffer
	server := newFaultyStack(t, faulty.Profile{})
	server.config.Logger = log.logger(slog.LevelInfo)
	server.FailStep("Bind")
	l, fast := server.on("tcp").listen(t), rdmaStack()
	wantTCP := func(reason conn.Reason, detail string) {
		t.Helper()
		plainTCP().dial(t, l.Addr().String())
		wantFallback(t, fast.expecting(conn.TCP).accept(t, l), conn.RDMA, reason, detail)
	}
	gain := func(mend func()) {
		t.Helper()
		mend()
		awaitTransports(t, l, conn.RDMA, conn.TCP)
		wantWorking(t, fast.dial(t, l.Addr().String()), fast.accept(t, l))
		wantTCP(conn.PeerChoice, "conn.Dial")
	}

	wantTCP(conn.NoMemory, syscall.ENOMEM.Error())
	gain(func() { server.FailStep("") })
	log.await(t, "now listening on a transport")

	server.Remove()
	awaitTransports(t, l, conn.TCP)
	wantTCP(conn.Unavailable, "device was removed")
	log.await(t, "device was removed")
	gain(server.Restore)
}
