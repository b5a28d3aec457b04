//go:build linux

package conn_test

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// The fallback delays that decide a race whatever the machine's speed.
const (
	atOnce = time.Nanosecond
	never  = time.Hour
)

// A racer is a "tcp" dialer on loopback whose RDMA provider is shm, with a
// negative cache and a clock of its own.
type racer struct {
	elapsed atomic.Duration // first for alignment
	*faultyStack
	env *conn.DialEnv
	// resolving gets the context of each dial that reaches the RDMA provider.
	resolving chan context.Context
}

type resolveSpy struct {
	verbs.Provider
	calls chan<- context.Context
}

func (s resolveSpy) Resolve(ctx context.Context, local, remote netip.AddrPort) (verbs.Endpoint, error) {
	s.calls <- ctx
	return s.Provider.Resolve(ctx, local, remote)
}

// newRacer's peer is silent on RDMA until Release is called.
func newRacer(t *testing.T, lateAnswer time.Duration) *racer {
	if testenv.InVM() || testenv.Modelled() {
		t.Skip("it brings its own device")
	}
	checkLeaksOnHost(t)
	r := &racer{faultyStack: newFaultyStack(t, faulty.Profile{}), resolving: make(chan context.Context, 16)}
	r.HangStep("Connect")
	r.backend.RDMA = resolveSpy{r.Provider, r.resolving}
	r.config.Transports = []conn.Transport{conn.RDMA, conn.TCP}
	r.config.RDMANets = []netip.Prefix{netip.MustParsePrefix("127.0.0.1/32")}
	r.env = conn.NewDialEnv(r.now, never, lateAnswer)
	return r
}

func (r *racer) now() time.Time { return longAgo.Add(r.elapsed.Load()) }

func (r *racer) tryRace(ctx context.Context, l net.Listener, delay time.Duration) (net.Conn, error) {
	d := r.dialer()
	d.FallbackDelay = delay
	return d.DialIn(ctx, r.env, "tcp", l.Addr().String())
}

// race dials l, and checks the transport that wins.
func (r *racer) race(t *testing.T, l net.Listener, delay time.Duration, want conn.Transport) duplex {
	t.Helper()
	c, err := r.tryRace(r.ctx, l, delay)
	return loopback(t, "tcp", want).adopt(t, c, err)
}

// nextAttempt waits for a dial to reach the RDMA provider, and returns its context.
func (r *racer) nextAttempt(t *testing.T) (ctx context.Context) {
	t.Helper()
	waitAll(t, spawn(func() error { ctx = <-r.resolving; return nil }))
	return ctx
}

func (r *racer) wantNoAttempt(t *testing.T) {
	t.Helper()
	if n := len(r.resolving); n > 0 {
		t.Fatalf("RDMA was tried %d more times", n)
	}
}

func wantCancelled(t *testing.T, ctx context.Context) {
	t.Helper()
	wantError(t, spawn(func() error { <-ctx.Done(); return ctx.Err() }).wait(t), context.Canceled)
}

// listenOnBoth holds one port on TCP and on shm, which is the racer's RDMA.
func listenOnBoth(t *testing.T) acceptor { return loopback(t, "tcp", conn.SHM).listen(t) }

func TestRacePromptRDMAWins(t *testing.T) {
	r, l := newRacer(t, never), listenOnBoth(t)
	r.Release()
	c := r.race(t, l, never, conn.RDMA)
	wantWorking(t, c, loopback(t, "tcp", conn.SHM).accept(t, l))
}

func TestRaceSilenceIsCachedUntilItExpires(t *testing.T) {
	r, l, other := newRacer(t, never), listenOnBoth(t), listenOnBoth(t)
	c := r.race(t, l, atOnce, conn.TCP)
	wantFallback(t, c, conn.RDMA, conn.Silent, "4791")
	wantWorking(t, c, loopback(t, "tcp", conn.TCP).accept(t, l))
	r.nextAttempt(t)

	// The first silence covers one port, and the second the host.
	r.elapsed.Store(conn.BriefTTL - 1)
	wantFallback(t, r.race(t, l, never, conn.TCP), conn.RDMA, conn.Silent, "4791")
	r.wantNoAttempt(t)
	r.race(t, other, atOnce, conn.TCP)
	r.nextAttempt(t)
	r.elapsed.Add(2*conn.BriefTTL - 1)
	wantFallback(t, r.race(t, l, never, conn.TCP), conn.RDMA, conn.Silent, "4791")
	r.wantNoAttempt(t)

	// One dial tries again, and the others do not wait for it.
	r.elapsed.Add(1)
	both := listenOnBoth(t)
	var retried net.Conn
	retry := spawn(func() (err error) { retried, err = r.tryRace(r.ctx, both, never); return err })
	r.nextAttempt(t)
	r.race(t, other, never, conn.TCP)
	r.wantNoAttempt(t)

	r.Release()
	err := retry.wait(t)
	loopback(t, "tcp", conn.RDMA).adopt(t, retried, err)
	r.race(t, both, never, conn.RDMA)
}

func TestRaceLateAnswerClearsTheCache(t *testing.T) {
	r, l := newRacer(t, never), listenOnBoth(t)
	client, server := r.race(t, l, atOnce, conn.TCP), loopback(t, "tcp", conn.TCP).accept(t, l)
	r.Release()
	// The path that lost is ended after the cache is updated, and the program never sees it.
	testenv.Eventually(t, func() error {
		if !r.Endpoints()[0].Destroyed() {
			return errors.New("the path that lost is still there")
		}
		return nil
	})
	wantWorking(t, client, server)
	r.race(t, l, never, conn.RDMA)
}

func TestRaceGivesUpOnAnAnswerThatIsTooLate(t *testing.T) {
	r, free := newRacer(t, atOnce), plainTCP(t).listen(t)
	l := loopback(t, "shm", conn.SHM).listenOn(t, free.Addr().String())
	noError(t, free.Close())
	// With no TCP port, the dial waits for RDMA as long as lateAnswer allows.
	_, err := r.tryRace(r.ctx, l, atOnce)
	wantFatal(t, err, "dial", syscall.ECONNREFUSED)
	plainTCP(t).listenOn(t, l.Addr().String())
	wantFallback(t, r.race(t, l, never, conn.TCP), conn.RDMA, conn.Silent, "4791")
}

func TestRaceDoesNotCountThisHostsSetUp(t *testing.T) {
	r, l := newRacer(t, never), listenOnBoth(t)
	r.HangStep("CreateQP")
	var c net.Conn
	dial := spawn(func() (err error) { c, err = r.tryRace(r.ctx, l, atOnce); return err })
	r.nextAttempt(t)
	dial.blocked(t)
	r.Release()
	noError(t, dial.wait(t))
	noError(t, c.Close())
}

func TestRaceBlamesASlowHostAndForgetsIt(t *testing.T) {
	r, l := newRacer(t, never), listenOnBoth(t)
	r.HangStep("CreateQP")
	r.env = conn.NewDialEnv(r.now, atOnce, never)
	wantFallback(t, r.race(t, l, atOnce, conn.TCP), conn.RDMA, conn.Unavailable, "this host took")
	wantFallback(t, r.race(t, l, never, conn.TCP), conn.RDMA, conn.Unavailable, "this host took")
	r.elapsed.Store(conn.BriefTTL)
	r.HangStep("")
	r.race(t, l, never, conn.RDMA)
}

func TestRaceLeavesTCPPartOfAShortTimeout(t *testing.T) {
	r, l := newRacer(t, never), listenOnBoth(t)
	r.HangStep("CreateQP")
	c, err := r.tryRace(soonDue{r.ctx}, l, atOnce)
	wantFallback(t, loopback(t, "tcp", conn.TCP).adopt(t, c, err), conn.RDMA, conn.Unavailable, "half of the dial's time")
}

// A soonDue context has a deadline that stays a little way off.
type soonDue struct{ context.Context }

func (soonDue) Deadline() (time.Time, bool) { return time.Now().Add(time.Second), true }

func TestRaceSlowRDMAWinsWithoutATCPPort(t *testing.T) {
	r, l := newRacer(t, never), loopback(t, "shm", conn.SHM).listen(t)
	var c net.Conn
	dial := spawn(func() (err error) { c, err = r.tryRace(r.ctx, l, atOnce); return err })
	r.nextAttempt(t)
	dial.blocked(t)
	r.Release()
	err := dial.wait(t)
	loopback(t, "tcp", conn.RDMA).adopt(t, c, err)
	r.race(t, l, never, conn.RDMA)
}

func TestRaceRefusalIsCachedForOnePort(t *testing.T) {
	r, plain := newRacer(t, never), plainTCP(t).listen(t)
	r.Release()
	wantFallback(t, r.race(t, plain, never, conn.TCP), conn.RDMA, conn.Refused, "conn.Listen")
	r.nextAttempt(t)
	r.race(t, listenOnBoth(t), never, conn.RDMA)
	r.nextAttempt(t)

	// The server gains RDMA, which shows only once the entry has expired.
	noError(t, plain.Close())
	loopback(t, "tcp", conn.SHM).listenOn(t, plain.Addr().String())
	r.elapsed.Store(conn.BriefTTL - 1)
	wantFallback(t, r.race(t, plain, never, conn.TCP), conn.RDMA, conn.Refused, "conn.Listen")
	r.wantNoAttempt(t)
	r.elapsed.Store(conn.BriefTTL)
	r.race(t, plain, never, conn.RDMA)
}

func TestRaceCancelledDialCachesNothing(t *testing.T) {
	r, l := newRacer(t, never), listenOnBoth(t)
	r.HangStep("Resolve")
	ctx, cancel := context.WithCancel(r.ctx)
	defer cancel()
	dial := spawn(func() error { return errorOf(r.tryRace(ctx, l, never)) })
	attempt := r.nextAttempt(t)
	cancel()
	wantFatal(t, dial.wait(t), "dial", context.Canceled)
	wantCancelled(t, attempt)
	r.Release()
	r.race(t, l, never, conn.RDMA)
}
