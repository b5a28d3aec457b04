package conn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/sluice-rdma/sluice/internal/engine"
	"github.com/sluice-rdma/sluice/internal/fifo"
	"github.com/sluice-rdma/sluice/internal/hostaddr"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/tie"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

const (
	// The pause between tries to get a fast path back doubles from firstRejoinPause. It starts
	// over once a path has lasted for lastRejoinPause.
	firstRejoinPause = 250 * time.Millisecond
	lastRejoinPause  = 5 * time.Second
	// rejoinLimit bounds the try of one address.
	rejoinLimit = 3 * time.Second
	// maxUnproven is how many addresses that have never worked one try may spend that time on.
	// A listener with many cards would otherwise keep a mended path waiting for minutes.
	maxUnproven = 3
)

// A rejoin is the dialer's record of a tied connection, for getting its fast path back.
type rejoin struct {
	*attempt
	secret tie.Secret
	// host is the peer's address on TCP, and first where the first fast path went.
	host  netip.Addr
	first netip.AddrPort
	// c is set before started is closed.
	c       *engine.Conn
	started chan struct{}

	// The queue's turn owns epoch, that of the last try.
	epoch uint32
	// The lock of rejoins guards these.
	queued   bool
	pause    time.Duration
	restored time.Time
}

// rejoins holds the connections that are on TCP, by listener. Each queue has one try under
// way at a time, and one pause for all, so a dead card or host causes no storm.
type rejoins struct {
	// mu guards queues, and what is in them.
	mu     sync.Mutex
	queues map[route]*rejoinQueue
}

type rejoinQueue struct {
	waiting fifo.Queue[*rejoin]
	pause   time.Duration
	// good is the address that worked last.
	good netip.AddrPort
	// failures counts the tries that have failed since.
	failures int
}

func (r *rejoin) switched(s engine.Switch) {
	if s.Cause != engine.Restored {
		return
	}
	r.env.rejoins.mu.Lock()
	defer r.env.rejoins.mu.Unlock()
	r.restored = time.Now()
}

// left queues the connection without waiting for a word from the peer. After a cut cable, TCP
// may stay silent past the liveness timeout, and then only a new fast path shows that the peer lives.
func (r *rejoin) left() {
	<-r.started
	all, key := &r.env.rejoins, route{r.local.Addr(), r.first}
	all.mu.Lock()
	defer all.mu.Unlock()
	if time.Since(r.restored) > lastRejoinPause {
		r.pause = 0
	}
	r.pause = longer(r.pause)
	if r.queued {
		return
	}
	q := all.queues[key]
	if q == nil {
		if all.queues == nil {
			all.queues = map[route]*rejoinQueue{}
		}
		q = &rejoinQueue{pause: r.pause}
		all.queues[key] = q
		time.AfterFunc(q.pause, func() { all.turn(key, q) })
	}
	r.queued = true
	q.waiting.Push(r)
}

func longer(pause time.Duration) time.Duration {
	return min(max(2*pause, firstRejoinPause), lastRejoinPause)
}

// turn tries each connection of the queue once, until one fails.
func (all *rejoins) turn(key route, q *rejoinQueue) {
	all.mu.Lock()
	defer all.mu.Unlock()
	for range q.waiting.Len() {
		r, good, failures := q.waiting.Pop(), q.good, q.failures
		r.queued = false // so that a switch from now on is not missed
		all.mu.Unlock()
		good, done, err := r.try(good, failures)
		all.mu.Lock()
		if !done && !r.queued {
			r.queued = true
			q.waiting.Push(r)
		}
		q.good = good
		if err != nil {
			q.failures++
			break
		}
		q.failures = 0
	}
	if q.waiting.Len() == 0 {
		delete(all.queues, key)
		return
	}
	q.pause = q.nextPause()
	time.AfterFunc(q.pause, func() { all.turn(key, q) })
}

// nextPause grows only while tries fail. Otherwise the way is open, and a connection waits
// no longer than its own history calls for.
func (q *rejoinQueue) nextPause() time.Duration {
	if q.failures > 0 {
		return longer(q.pause)
	}
	pause := lastRejoinPause
	for i := range q.waiting.Len() {
		pause = min(pause, (*q.waiting.At(i)).pause)
	}
	return pause
}

// try offers the connection a new fast path, if it needs one. It tries good first, and returns
// the address that worked. done says that no later try is needed.
func (r *rejoin) try(good netip.AddrPort, failures int) (_ netip.AddrPort, done bool, err error) {
	paths := r.c.Paths()
	if paths.Settled || paths.Moving {
		return good, paths.Settled, nil
	}
	forgotten := true
	for _, addr := range candidates(cmp.Or(good, r.first), r.first, r.likeliestFirst(paths.Offered, r.host), failures) {
		r.epoch++
		ctx, cancel := context.WithTimeout(context.Background(), rejoinLimit)
		var path *setup.Path
		path, err = r.join(ctx, r.setupConfig(RDMA), r.sourceFor(addr, r.host), addr, r.secret, r.epoch)
		cancel()
		if err == nil {
			r.c.Offer(path, r.epoch)
			return addr, false, nil
		}
		forgotten = forgotten && errors.Is(err, setup.ErrNoSession)
		r.log.Debug("sluice: no new fast path", "remote", addr, "error", err)
	}
	if forgotten { // by another process, which has taken the listener's place
		return good, true, nil
	}
	return good, false, err
}

// candidates returns the addresses for one try: those that have worked, and some of the
// rest, which take turns from one failure to the next.
func candidates(good, first netip.AddrPort, offered []netip.AddrPort, failures int) []netip.AddrPort {
	addrs := slices.Compact([]netip.AddrPort{good, first})
	rest := slices.DeleteFunc(slices.Clone(offered), func(addr netip.AddrPort) bool { return addr == good || addr == first })
	for i := range min(len(rest), maxUnproven) {
		addrs = append(addrs, rest[(failures*maxUnproven+i)%len(rest)])
	}
	return addrs
}

// likeliestFirst returns the offered addresses that RDMA can reach: the peer's address on
// TCP, then those in this host's subnets, and then the rest.
func (a *attempt) likeliestFirst(offered []netip.AddrPort, host netip.Addr) []netip.AddrPort {
	rank := func(addr netip.AddrPort) int {
		switch {
		case addr.Addr() == host:
			return 0
		case hostaddr.OnLink(addr.Addr()):
			return 1
		}
		return 2
	}
	addrs := slices.DeleteFunc(slices.Clone(offered), func(addr netip.AddrPort) bool {
		return !a.rdmaReaches(addr.Addr()) || addr.Addr().IsUnspecified() || addr.Addr().IsMulticast()
	})
	slices.SortStableFunc(addrs, func(x, y netip.AddrPort) int { return rank(x) - rank(y) })
	return addrs
}

// sourceFor applies LocalAddr to the address that it was meant for. To any other, the route
// chooses the device.
func (a *attempt) sourceFor(addr netip.AddrPort, host netip.Addr) netip.AddrPort {
	if ip := a.local.Addr(); addr.Addr() == host && ip.IsValid() && !ip.IsUnspecified() {
		return netip.AddrPortFrom(ip, 0)
	}
	return netip.AddrPort{}
}

// join makes a fast path to the listener that knows secret, and probes it.
func (a *attempt) join(ctx context.Context, cfg setup.Config, from, to netip.AddrPort, secret tie.Secret, epoch uint32) (*setup.Path, error) {
	cfg.Bond = func(ep verbs.Endpoint) (setup.Bond, error) {
		return setup.Bond{Kind: setup.Join, ID: secret.ID(), Epoch: epoch, Digest: secret.Proof(tie.Dialer, epoch, ep.LocalAddr(), ep.RemoteAddr())}, nil
	}
	path, err := setup.Dial(ctx, from, to, cfg)
	if err != nil {
		return nil, err
	}
	if err := probe(ctx, path, secret, epoch); err != nil {
		go path.Abort()
		return nil, err
	}
	return path, nil
}

func probe(ctx context.Context, path *setup.Path, secret tie.Secret, epoch uint32) error {
	ep := path.Link.Endpoint()
	if bond := path.Peer.Bond; bond.Kind != setup.Join || !bond.Digest.Equal(secret.Proof(tie.Listener, epoch, ep.LocalAddr(), ep.RemoteAddr())) {
		return errNoProof
	}
	path.Probe()
	ctx, cancel := context.WithTimeout(ctx, probeLimit)
	defer cancel()
	note, err := path.Receive(ctx)
	if err == nil && !note.IsProbe() {
		err = syscall.EPROTO
	}
	if err != nil {
		return fmt.Errorf("the path to %s connected, and did not carry a frame of full size (%w); check that both ends and the switches agree on the MTU", ep.RemoteAddr(), err)
	}
	return nil
}
