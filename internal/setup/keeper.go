package setup

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/sluice-rdma/sluice/internal/hostaddr"
	"github.com/sluice-rdma/sluice/internal/probe"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

const (
	// glanceEvery is how often a Keeper looks whether the host has changed.
	glanceEvery = time.Second
	// After a change it reconciles again and again, since a device, its permissions and its
	// addresses come one by one. The pause doubles from firstPause: to retryPause while a bind
	// may succeed with no change that a glance shows, and otherwise to restPause.
	firstPause = 50 * time.Millisecond
	retryPause = 2 * time.Second
	restPause  = time.Minute
	// closeWait is how long Close waits for a call into a driver, which may be hung.
	closeWait = 2 * time.Second
)

var errHung = slowHost("the RDMA stack does not answer")

// A Keeper keeps one address bound on RDMA until Close. Whenever it does not
// hold what it should, for whatever reason, it binds again.
type Keeper struct {
	family   Family
	acceptor Acceptor
	stop     context.CancelFunc
	// wake says that a binding has failed, and done that run has returned.
	wake, done chan struct{}

	// These belong to the goroutine of run.
	cfg   Config
	watch hostaddr.Watch
	seen  view
	// byAddress says that a wildcard is held as a binding for each address. It never goes
	// back, which would leave a moment with none.
	byAddress bool

	// mu guards the fields below. Only run changes addr and err.
	mu   sync.Mutex
	addr netip.AddrPort
	err  error
	// held is nil after Close.
	held map[netip.Addr]*binding
	// survey finds the addresses under a wildcard. It is nil until it is needed, and after a change.
	survey *survey
	found  []netip.Addr
}

// Keep starts a Keeper, and returns the error of its first try with it: the caller either
// lets it go on trying, even for an address that is in use, or closes it. The Keeper is nil
// only if ctx ended first. The IPv6 wildcard stands for all of family that the host has.
func Keep(ctx context.Context, addr netip.AddrPort, family Family, cfg Config, a Acceptor) (*Keeper, error) {
	k, err := keep(ctx, addr, family, cfg, a)
	for tries := 1; tries < portTries && addr.Port() == 0 && errors.Is(err, syscall.EADDRINUSE); tries++ {
		k.Close()
		k, err = keep(ctx, addr, family, cfg, a)
	}
	return k, err
}

func keep(ctx context.Context, addr netip.AddrPort, family Family, cfg Config, a Acceptor) (*Keeper, error) {
	k := &Keeper{
		family: family, acceptor: a, cfg: cfg, addr: addr, err: errHung,
		held: map[netip.Addr]*binding{}, wake: make(chan struct{}, 1), done: make(chan struct{}),
	}
	life, stop := context.WithCancel(context.Background())
	k.stop = stop
	bounded, cancel := context.WithTimeout(ctx, 2*probe.Timeout)
	defer cancel()
	first := make(chan error)
	go k.run(life, bounded, first)
	select {
	case err := <-first:
		return k, err
	case <-bounded.Done():
	}
	if ctx.Err() == nil {
		return k, errHung
	}
	k.release()
	return nil, ctx.Err()
}

// Addr returns the address. Its port is chosen by the first bind, if it was zero.
func (k *Keeper) Addr() netip.AddrPort {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.addr
}

// Err says why no request can arrive now, or returns nil.
func (k *Keeper) Err() error {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.err
}

// Close frees the address and ends the handshakes that are under way.
func (k *Keeper) Close() {
	closed := make(chan struct{})
	go func() {
		defer close(closed)
		k.release()
		<-k.done
	}()
	select {
	case <-closed:
	case <-time.After(closeWait): // run frees what the driver returns in the end
	}
}

func (k *Keeper) release() {
	k.stop()
	k.mu.Lock()
	held := k.held
	k.held = nil
	k.mu.Unlock()
	for _, b := range held {
		b.close()
	}
}

// run makes every call into the provider, so a hung one holds up only this goroutine.
func (k *Keeper) run(life, firstCtx context.Context, first chan<- error) {
	defer close(k.done)
	defer k.watch.Close()
	k.glance()
	serving, err := k.reconcile(firstCtx, false)
	k.setState(serving, err)
	select {
	case first <- firstError(serving, err):
	case <-firstCtx.Done():
		k.announce(life)
	}
	// A bind that has just succeeded has no change to catch up with.
	pause := firstPause
	if err == nil && !k.byAddress {
		pause = restPause
	}
	for due := time.Now().Add(pause); ; {
		select {
		case <-life.Done():
			return
		case <-k.wake:
			k.dropFailed(life)
			// The pause keeps a binding that fails at once from making a busy loop.
			pause, due = firstPause, time.Now().Add(firstPause)
			continue
		case <-time.After(min(glanceEvery, time.Until(due))):
		}
		changed := k.glance()
		if changed {
			pause = firstPause
		} else if time.Now().Before(due) {
			continue
		}
		k.forgetSurvey()
		serving, err = k.reconcile(life, changed)
		if k.setState(serving, err) {
			k.announce(life)
		}
		pause = min(2*pause, restPause)
		if mayPass(err) {
			pause = min(pause, retryPause)
		}
		due = time.Now().Add(pause)
	}
}

// firstError lets a wildcard start with some of its addresses, unless another is in use.
func firstError(serving bool, err error) error {
	if serving && !errors.Is(err, syscall.EADDRINUSE) {
		return nil
	}
	return err
}

// mayPass reports whether err can end with no change that a glance shows.
func mayPass(err error) bool {
	lasting := []error{nil, probe.ErrNoDevice, errors.ErrUnsupported, ErrIWARP, verbs.ErrExcluded, syscall.EADDRNOTAVAIL}
	return !slices.ContainsFunc(lasting, func(target error) bool { return errors.Is(err, target) })
}

// setState reports whether the state is news.
func (k *Keeper) setState(serving bool, err error) bool {
	if serving {
		err = nil
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.held == nil {
		return false
	}
	news := !slices.Equal(clauses(err), clauses(k.err))
	k.err = err
	return news
}

// clauses sorts the parts of err's text, because devices answer in any order.
func clauses(err error) []string {
	return slices.Sorted(strings.SplitSeq(fmt.Sprint(err), "; "))
}

func (k *Keeper) announce(life context.Context) {
	if k.cfg.Changed != nil && life.Err() == nil {
		k.cfg.Changed(k.Addr(), k.Err())
	}
}

// A view is what a glance compares.
type view struct {
	uid, gid int
	devices  []string
}

// glance reports whether the host has changed since the last one. It opens no device, and
// with none on the host it does no more than list them.
func (k *Keeper) glance() (changed bool) {
	now := view{uid: os.Geteuid(), gid: os.Getegid()}
	if now.uid != k.seen.uid || now.gid != k.seen.gid {
		// A socket keeps the user that bound it, and rdma_cm serves no other.
		k.drop(func(*binding) bool { return true })
		changed = true
	}
	if k.cfg.Provider != nil {
		now.devices, _ = k.cfg.Provider.Devices() // reconcile reports the failure
		slices.Sort(now.devices)
	}
	if len(now.devices) > 0 && k.watch.Changed() || !slices.Equal(now.devices, k.seen.devices) {
		changed = true
	}
	k.seen = now
	return changed
}

func (k *Keeper) dropFailed(life context.Context) {
	var cause error
	left := k.drop(func(b *binding) bool {
		err := b.failure.Load()
		if err != nil {
			cause = err
		}
		return err != nil
	})
	if cause != nil && left == 0 && k.setState(false, cause) {
		k.announce(life)
	}
}
