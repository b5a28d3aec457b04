package conn

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/tie"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

const (
	defaultFallbackDelay = 300 * time.Millisecond
	// shmFallbackDelay is long, because a process that is silent on shm is stalled,
	// and would not serve TCP either.
	shmFallbackDelay = 2 * time.Second
)

// An outcome is a TCP connection, a fast path or an error.
type outcome struct {
	c    *Conn
	path *fastPath
	err  error
}

// discard ends what lost the race. A server that has it already sees it end in order.
func (c *choice) discard(o outcome) {
	switch {
	case o.err != nil:
	case o.c != nil:
		_ = o.c.Close()
	case o.path.Peer.Bond.Kind == setup.Untied:
		_ = c.untied(o.path).Close()
	default:
		o.path.Abort()
	}
}

// A fastDial is a dial on RDMA or SHM that TCP may overtake.
type fastDial struct {
	*choice
	transport Transport
	started   time.Time
	stop      context.CancelFunc
	// requested is closed when this host has done its part, and the peer's begins.
	requested chan struct{}
	// done gets the outcome, once the cache knows it.
	done chan outcome
	// mu guards ended, and so keeps news of a delay from following the outcome into the cache.
	mu    sync.Mutex
	ended bool
}

func (c *choice) startFast(ctx context.Context, t Transport, dial func(context.Context, setup.Config) (*fastPath, error)) *fastDial {
	ctx, stop := context.WithCancel(context.WithoutCancel(ctx))
	f := &fastDial{choice: c, transport: t, started: c.env.now(), stop: stop, requested: make(chan struct{}), done: make(chan outcome, 1)}
	go func() {
		defer stop()
		cfg := c.setupConfig(t)
		cfg.Requesting = sync.OnceFunc(func() { close(f.requested) })
		path, err := dial(ctx, cfg)
		f.record(true, func() { c.env.cache.update(c.route(), err, f.started, c.env.now()) })
		f.done <- outcome{path: path, err: err}
	}()
	return f
}

func (f *fastDial) record(last bool, update func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.transport == RDMA && !f.ended {
		update()
	}
	f.ended = f.ended || last
}

// abandon lets the dial run on for a while, only to update the cache.
func (f *fastDial) abandon(after time.Duration) {
	stop := time.AfterFunc(after, f.stop)
	go func() {
		defer stop.Stop()
		f.discard(<-f.done)
	}()
}

// await returns the outcome, or else why TCP should start. This host and the peer each
// have a delay of their own, and together they leave TCP half of ctx's time.
func (f *fastDial) await(ctx context.Context) (o outcome, overdue *Fallback) {
	delay := f.fallbackDelay
	if f.transport == SHM {
		delay = shmFallbackDelay
	}
	localDelay := max(f.env.localDelay, delay)
	var halfTime <-chan time.Time
	if deadline, ok := ctx.Deadline(); ok {
		halfTime = time.After(max(time.Until(deadline)/2, f.fallbackDelay))
	}
	timer, requested := time.NewTimer(localDelay), f.requested
	defer timer.Stop()
	for {
		select {
		case o = <-f.done:
			return o, nil
		case <-ctx.Done():
			f.abandon(0)
			return outcome{err: ctx.Err()}, nil
		case <-requested:
			requested = nil
			timer.Reset(delay)
		case <-halfTime:
			return o, &Fallback{f.transport, Unavailable, "the handshake had not ended after half of the dial's time; give it a longer timeout"}
		case <-timer.C:
			if requested != nil {
				return o, f.blameHost(localDelay)
			}
			return o, f.blamePeer(delay)
		}
	}
}

func (f *fastDial) blameHost(delay time.Duration) *Fallback {
	why := Fallback{f.transport, Unavailable, fmt.Sprintf(
		"this host took over %v to find a route to %s and set up its queues, so the peer was not asked; it may be overloaded, or its driver slow (see the kernel log)",
		delay, f.target.Addr())}
	f.record(false, func() { f.env.cache.unavailable(f.route(), why, f.env.now()) })
	return &why
}

func (f *fastDial) blamePeer(delay time.Duration) *Fallback {
	if f.transport == SHM {
		return &Fallback{SHM, Silent, fmt.Sprintf("the peer did not answer within %v; its process may be stalled", delay)}
	}
	why := Fallback{RDMA, Silent, fmt.Sprintf(
		"%s did not answer within %v; check that it has an RDMA device and that the network passes RDMA traffic (UDP port 4791 for RoCE), or take it out of %s",
		f.target.Addr(), delay, envRDMANets)}
	f.record(false, func() { f.env.cache.silent(f.route(), why, f.started, f.env.now()) })
	return &why
}

// race dials t, and TCP as well once t is overdue. If t fails before that, TCP is left to
// the caller.
func (c *choice) race(ctx context.Context, t Transport) outcome {
	fast := c.startFast(ctx, t, func(fastCtx context.Context, cfg setup.Config) (*fastPath, error) {
		p := &fastPath{transport: t, secret: tie.NewSecret()}
		cfg.Bond = func(ep verbs.Endpoint) (setup.Bond, error) { return c.announce(ctx, p, ep) }
		return p, c.handshake(fastCtx, p, cfg)
	})
	o, why := fast.await(ctx)
	if why == nil {
		return o
	}

	c.triedTCP = true
	tcpCtx, stopTCP := context.WithCancel(ctx)
	defer stopTCP()
	tcp := make(chan outcome, 1)
	go func() {
		conn, err := c.dialTCP(tcpCtx)
		tcp <- outcome{c: conn, err: err}
	}()
	var slow outcome
	select {
	case o := <-fast.done:
		if o.err == nil {
			go func() { c.discard(<-tcp) }()
			return o
		}
		*why, slow = fallbackFor(t, o.err), <-tcp
	case slow = <-tcp:
		if slow.err == nil {
			fast.abandon(c.env.lateAnswer)
			break
		}
		// The server may have no TCP port at all.
		select {
		case o := <-fast.done:
			if o.err == nil {
				return o
			}
		case <-ctx.Done():
			fast.abandon(0)
		case <-time.After(c.env.lateAnswer):
			fast.abandon(0)
		}
	}
	c.fallbacks = append(c.fallbacks, *why)
	return slow
}
