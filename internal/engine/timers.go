package engine

import (
	"fmt"
	"time"

	"github.com/sluice-rdma/sluice/internal/coarse"
	"github.com/sluice-rdma/sluice/internal/link"
	"github.com/sluice-rdma/sluice/internal/poller"
	"github.com/sluice-rdma/sluice/internal/stream"
)

// A connection that has been polled through busyTicks ticks in a row is left alone for
// longer, because each tick wakes a thread.
const busyTicks = 8

var (
	tickClock     = coarse.Every(2 * time.Millisecond)
	busyTickClock = coarse.Every(10 * time.Millisecond)
	trimClock     = coarse.Every(500 * time.Millisecond)
)

// timers holds the periodic work, all of which runs on clocks that connections share.
type timers struct {
	tick, trim, liveness coarse.Timer
	ticking, trimming    bool
	// These are the polls and the frames that had come when the tick was started.
	polls, arrived uint64
	busyTicks      int

	livenessTimeout time.Duration
	// livenessClock is nil while liveness is off.
	livenessClock *coarse.Clock
}

func (c *Conn) startTimers() {
	t := &c.timers
	t.tick.Func = c.inBackground((*Conn).tick)
	t.trim.Func = c.inBackground((*Conn).trim)
	t.liveness.Func = c.inBackground((*Conn).livenessStep)
	t.livenessTimeout = DefaultLiveness
	c.setLiveness(c.cfg.Liveness > 0, c.cfg.Liveness)
}

func (t *timers) stop() {
	t.tick.Stop()
	t.trim.Stop()
	t.liveness.Stop()
}

// scheduleTick starts a tick if nobody else watches the CQ, or if bytes are waiting
// in the receives or for company.
func (c *Conn) scheduleTick(unwatched bool) {
	t := &c.timers
	if t.ticking || c.link.Stopped() {
		return
	}
	held, consumed := c.link.Held()
	if !unwatched && held == 0 && !c.coalescingBuffered() {
		return
	}
	t.ticking, t.polls, t.arrived = true, c.link.Counters.Polls, consumed+uint64(held)
	if t.busyTicks < busyTicks {
		t.tick.Start(tickClock)
	} else {
		t.tick.Start(busyTickClock)
	}
}

// coalescingBuffered reports whether buffered bytes wait by choice, and not for a credit.
func (c *Conn) coalescingBuffered() bool {
	size := len(c.stream.Buffered())
	return size > 0 && c.coalescing(size) && c.link.CanSend()
}

// tick does what the application's next call would have done, had it come.
func (c *Conn) tick() {
	t, w := &c.timers, &c.watch
	t.ticking = false
	if _, consumed := c.link.Held(); consumed < t.arrived {
		c.in.slow = true
		c.copyOut()
	}
	unattended := w.poller == nobody && w.parked == 0 && c.servesReads()
	t.busyTicks = min(t.busyTicks+1, busyTicks)
	if c.link.Counters.Polls == t.polls || c.in.slow || unattended {
		w.history.Pace, t.busyTicks = poller.Idle, 0
	}
	c.out.overdue = true
	c.transmit()
	c.out.overdue = false
	c.cfg.Poller.Refresh(poller.Now())
}

func (c *Conn) scheduleTrim() {
	if c.link.NeedsTrim() && !c.timers.trimming {
		c.timers.startTrim()
	}
}

func (t *timers) startTrim() {
	t.trimming = true
	t.trim.Start(trimClock)
}

func (c *Conn) trim() {
	c.timers.trimming = false
	if c.link.Stopped() {
		return
	}
	if !c.link.Bulk() && c.link.KeepsBulk() {
		c.stream.Ping() // for the credits, which the peer would keep until it has more
	}
	c.link.Trim()
	c.transmit()
	c.scheduleTrim()
}

// scheduleProbe repeats an iWARP dialer's first frame until it has had an answer.
func (c *Conn) scheduleProbe() {
	if pause := c.link.ProbePause(); pause > 0 && !c.link.Stopped() {
		time.AfterFunc(pause, c.inBackground((*Conn).probe))
	}
}

func (c *Conn) probe() {
	c.progress()
	c.link.Probe()
	c.transmit()
	c.scheduleProbe()
}

// SetKeepAlive turns liveness on or off. A timeout of zero leaves it as it is.
func (c *Conn) SetKeepAlive(on bool, timeout time.Duration) error {
	return c.update(func() { c.setLiveness(on, timeout) })
}

// SetLiveness changes the timeout, unless it is zero.
func (c *Conn) SetLiveness(timeout time.Duration) error {
	return c.update(func() { c.setLiveness(c.timers.livenessClock != nil, timeout) })
}

func (c *Conn) setLiveness(on bool, timeout time.Duration) {
	t := &c.timers
	before := t.livenessTimeout
	if timeout > 0 {
		t.livenessTimeout = max(timeout, MinLiveness).Truncate(time.Millisecond)
	}
	switch {
	case !on || c.failed():
		t.liveness.Stop()
		t.livenessClock = nil
	case t.livenessClock == nil || t.livenessTimeout != before:
		t.livenessClock = coarse.Every(t.livenessTimeout / stream.StepsPerTimeout)
		t.liveness.Start(t.livenessClock)
		c.stream.RestartLiveness()
	}
}

// livenessStep looks for a sign of life. On shared memory heartbeats give one at no
// system call, so two idle ends never ping.
func (c *Conn) livenessStep() {
	t, shared := &c.timers, c.link.SharedMemory()
	if t.livenessClock == nil {
		return
	}
	var beats uint32
	if shared != nil && !c.link.Stopped() {
		beats = shared.Heartbeat()
	}
	// The answer may be waiting. A first-release peer on shared memory also sends its
	// signs of life as frames that raise no event.
	if shared != nil || c.stream.Unanswered() > 0 {
		c.progress()
	}
	if c.stream.Unanswered() > 0 {
		c.tcpInput()
	}
	signs := c.link.Counters.FramesReceived + uint64(beats)
	if c.tcp != nil && c.link.Stopped() {
		signs += c.tcp.frames
	}
	alive := c.stream.Step(signs)
	if c.canSwitch() && c.checkSilence() {
		alive = true
	}
	if !alive {
		c.executeWills() // of a peer that closed, and then froze or was cut off
		c.fail(link.Reset(fmt.Errorf("the peer did not answer within the liveness timeout of %v; its process is frozen, or its host or the link is down", t.livenessTimeout)))
	}
	c.transmit()
	if !c.failed() {
		t.liveness.Start(t.livenessClock)
	}
}
