package conn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"syscall"
	"time"

	"github.com/sluice-rdma/sluice/internal/coarse"
	"github.com/sluice-rdma/sluice/internal/desk"
	"github.com/sluice-rdma/sluice/internal/poller"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/stream"
	"github.com/sluice-rdma/sluice/internal/wire"
)

// A join gets a dialer's connection a fast path: see join_shm.go and join_rdma.go. It runs on a
// goroutine of its own, while the connection goes on over TCP.

// A motive is why a join is tried. A stronger one takes less account of earlier failures.
type motive uint8

const (
	byTraffic motive = iota
	// byLoss: the connection has had a path, so the peer is known to be able.
	byLoss
	byQuestion
	byDemand
)

const (
	// stepLimit bounds each wait for the peer, unless the dial demands a path.
	stepLimit = 4 * time.Second
	// The pause after a join that has failed doubles from firstPause: to lostPause for a connection
	// that has had a path or meets a suspension, and otherwise to lastPause. It starts over once a path has lasted lostPause.
	firstPause = 250 * time.Millisecond
	lostPause  = 5 * time.Second
	lastPause  = time.Minute
)

// A joiner is the dialer's part of a connection, whose mu guards it.
type joiner struct {
	// desk, if not nil, is where a listener on this host can ask for a join.
	desk *dialerDesk
	// demandBy is set before a dial demands a path, to when that gives up. These times are those of poller.Now.
	demandBy time.Duration

	// join is the one that is under way.
	join *join
	// notBefore is when traffic may start the next, and joined when the last has succeeded.
	notBefore, joined time.Duration
	pause             time.Duration
	timer             *time.Timer
	lookTimer         *coarse.Timer
	// proposed, if not nil, is the secret until the listener has taken it.
	proposed *wire.Secret
}

type join struct {
	motive motive
	cancel context.CancelFunc
	// err is set before done is closed.
	done chan struct{}
	err  error
}

// startJoin returns the join that is under way, if there is one or should be.
func (c *connection) startJoin(why motive) *join {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.join != nil:
		return c.join
	case c.closed.Load() || c.stream.Path() != nil || why < byQuestion && poller.Now() < c.notBefore:
		return nil
	case why == byTraffic && c.info.Tied:
		why = byLoss
	}
	ctx, cancel := context.WithCancel(context.Background())
	j := &join{motive: why, cancel: cancel, done: make(chan struct{})}
	c.join = j
	go func() {
		defer close(j.done)
		defer cancel()
		var fallbacks []Fallback
		fallbacks, j.err = c.joinBest(ctx, why)
		c.joinEnded(fallbacks, j.err)
	}()
	return j
}

// awaitJoin leaves the join running if ctx ends first.
func (c *connection) awaitJoin(ctx context.Context, why motive) error {
	for {
		j := c.startJoin(why)
		if j == nil {
			return nil
		}
		select {
		case <-j.done:
			if j.err == nil || j.motive >= why {
				return j.err
			}
		case <-ctx.Done():
			c.noteSilence()
			return ctx.Err()
		}
	}
}

func (c *connection) noteSilence() {
	why := c.whyTCP()
	why.Reason, why.Detail = Silent, "the peer has not answered yet; its process may be stalled, or the network may drop RDMA traffic (UDP port 4791 for RoCE)"
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.join != nil && c.transport == TCP && len(c.fallbacks) == 0 {
		c.fallbacks = []Fallback{why}
	}
}

func (c *connection) stopJoining() {
	c.mu.Lock()
	if c.join != nil {
		c.join.cancel()
	}
	if c.timer != nil {
		c.timer.Stop()
	}
	if c.lookTimer != nil {
		c.lookTimer.Stop()
	}
	c.mu.Unlock()
	c.desk.forget(c)
}

// errNoWay is a transport's error where it could never reach the peer, which needs no Fallback.
var errNoWay = errors.New("does not lead there")

// isSuspension reports whether either end may have called Suspend, and so may call Resume at any time.
func isSuspension(err error) bool {
	return errors.Is(err, errSuspended) || errors.Is(err, setup.Unwilling)
}

// joinBest tries the transports, best first. Its error is a suspension, or that of the last which could have served.
func (c *connection) joinBest(ctx context.Context, why motive) (fallbacks []Fallback, failure error) {
	if err := c.stream.CanInstall(); err != nil {
		return nil, err
	}
	var tried asking
	for _, t := range [...]Transport{SHM, RDMA} {
		try := c.joinSHM
		if t == RDMA {
			try = c.joinRDMA
		}
		err := try(ctx, why, &tried)
		if errors.Is(err, desk.ErrUnheard) {
			err = try(ctx, why, &tried)
		}
		switch {
		case err == nil:
			return fallbacks, nil
		case ctx.Err() != nil:
			return nil, net.ErrClosed
		case errors.Is(err, errNoWay) && c.allowed != only(t):
			continue
		case c.allowed.has(t):
			if !isSuspension(failure) {
				failure = err
			}
		case c.network == "rdma" || c.network == "shm":
			continue
		}
		fallbacks = append(fallbacks, fallbackFor(t, err))
	}
	return fallbacks, cmp.Or(failure, fmt.Errorf("%w: no allowed transport leads there", syscall.ENETUNREACH))
}

func (c *connection) joinEnded(fallbacks []Fallback, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.join = nil
	if fallbacks != nil || err == nil {
		for _, f := range fallbacks {
			c.reportFallback(f)
		}
		c.fallbacks = fallbacks
	}
	if err == nil {
		c.joined = poller.Now()
		go c.log.Debug("sluice: joined", "local", c.local, "remote", c.remote, "transport", c.transport.String())
		return
	}
	if errors.Is(err, errCrowded) { // which is no failure. In step, the same crowd would meet again
		c.notBefore = poller.Now() + rand.N(firstPause)
	} else {
		c.backOff(c.info.Tied || isSuspension(err))
	}
	if c.info.Tied && (c.offer == nil || !c.offer.Closed || c.transport == SHM) {
		c.rejoinLater()
	}
}

// reportFallback counts each reason once for a connection, however often it tries.
func (c *connection) reportFallback(f Fallback) {
	if slices.ContainsFunc(c.fallbacks, func(old Fallback) bool { return old.Transport == f.Transport && old.Reason == f.Reason }) {
		return
	}
	record(func() { ledger.fallbacks[f.Reason]++ })
	go c.log.Info("sluice: transport passed over", "remote", c.remote, "transport", f.Transport.String(), "reason", string(f.Reason), "detail", f.Detail)
}

func (c *connection) backOff(hopeful bool) {
	longest := lastPause
	if hopeful {
		longest = lostPause
	}
	c.pause = min(max(2*c.pause, firstPause), longest)
	c.notBefore = poller.Now() + c.pause
}

// scheduleRejoin follows the loss of a path. It needs mu.
func (c *connection) scheduleRejoin() {
	if poller.Now()-c.joined > lostPause {
		c.pause = 0
	}
	c.backOff(true)
	c.rejoinLater()
}

// rejoinLater tries again after the pause, unless the connection has been quiet all that time. It
// then goes on as a new one would. It needs mu.
func (c *connection) rejoinLater() {
	before := c.stats()
	c.after(c.notBefore-poller.Now(), func() {
		now := c.stats()
		if now.BytesRead+now.BytesWritten != before.BytesRead+before.BytesWritten || c.demands() {
			c.startJoin(byLoss)
			return
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.pause < lostPause { // the outage may be what keeps it quiet
			c.backOff(true)
			c.rejoinLater()
		}
	})
}

// after needs mu.
func (c *connection) after(d time.Duration, f func()) {
	if c.timer != nil {
		c.timer.Stop()
	}
	if !c.closed.Load() {
		c.timer = time.AfterFunc(d, f)
	}
}

func stepContext(ctx context.Context, why motive) (context.Context, context.CancelFunc) {
	if why == byDemand {
		return context.WithCancel(ctx)
	}
	return context.WithTimeout(ctx, stepLimit)
}

func (o *observer) Offered(offer wire.Offer) {
	o.mu.Lock()
	defer o.mu.Unlock()
	// A listener says that its port is back only to a busy connection, so a quiet one keeps trying there.
	if o.offer != nil && len(offer.RDMA) == 0 && !offer.Closed {
		offer.RDMA = o.offer.RDMA
	}
	o.offer = &offer
	if offer.Demands && o.listener == nil && o.join == nil && !o.info.Tied {
		go (*connection)(o).startJoin(byQuestion)
	}
}

var errNoOffer = fmt.Errorf(`%w: the server did not answer; it is stalled, or does not listen on the network "sluice"`, syscall.ETIMEDOUT)

// An asking is the result of awaitOffer, which one join calls once at most.
type asking struct {
	done  bool
	offer wire.Offer
	err   error
}

// offerFor returns the listener's offer to a dialer that has greeted.
func (c *connection) offerFor(ctx context.Context, why motive, a *asking) (wire.Offer, error) {
	if !a.done {
		a.done = true
		a.offer, a.err = c.awaitOffer(ctx, why)
	}
	return a.offer, a.err
}

// awaitOffer asks for a final one, unless that has come.
func (c *connection) awaitOffer(ctx context.Context, why motive) (offer wire.Offer, err error) {
	has := func() bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.offer != nil {
			offer = *c.offer
		}
		return c.offer != nil && offer.Final()
	}
	c.stream.Pump()
	if has() {
		return offer, nil
	}
	ctx, cancel := stepContext(ctx, why)
	defer cancel()
	c.stream.Ask()
	err = c.stream.Await(ctx, has)
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		err = errNoOffer
	case errors.Is(err, stream.ErrEnded), errors.Is(err, syscall.ECONNRESET):
		err = fmt.Errorf(`%w: %w; check that it listens on the network "sluice"`, syscall.ECONNREFUSED, stream.ErrEnded)
	}
	return offer, err
}
