package rcqp

import (
	"time"

	"github.com/sluice-rdma/sluice/internal/coarse"
)

// Somebody must always be answerable for a working QP's completions, or credits
// would stop. Whenever the lock is released, one of these holds:
//
//	spinning  a waiter polls it, and sees to the rest when it stops
//	waking    a waiter has been woken, and sees to the rest when it runs
//	swept     the sweeper polls it on behalf of parked waiters
//	armed     the provider will call Completions, and the CQ was empty after arming
//	ticking   it was polled a moment ago and nobody waits, so the next tick will do
//
// The last keeps system calls out of a ping-pong: between a Read and the next
// one, the CQ is neither polled nor armed. The tick also takes over the payloads
// that a reader has left in the receives.
type watcher struct {
	spinning, swept, armed, ticking bool
	parked, waking                  int

	// unsettled says that a completion may be waiting that will raise no event.
	unsettled bool
	// backlog says that the user has something to send as soon as it can.
	backlog bool
	// brisk says that the last wait ended without sleeping on an event.
	brisk bool
	// slowReader says that payloads are to be spilled as they come.
	slowReader bool

	// What the last tick saw.
	polls, arrived uint64
	busyTicks      int
	// quietSince is when the sweeper last found a completion.
	quietSince time.Duration
	// rescheduled is when a waiter last entered Go's scheduler by choice.
	rescheduled time.Duration
	spin        spinPolicy
}

// A QP that has been polled through busyTicks ticks in a row is left alone for
// longer, because each tick wakes a thread.
const busyTicks = 8

var (
	tickClock     = coarse.Every(2 * time.Millisecond)
	busyTickClock = coarse.Every(10 * time.Millisecond)
)

// Lock takes the lock.
func (q *QP) Lock() {
	if !q.mu.TryLock() {
		q.knock()
	}
}

func (q *QP) knock() {
	q.knocks.Add(1)
	defer q.knocks.Add(-1)
	// A spinner lets go within a poll, which is much less than a sleep would cost.
	for range lockTries {
		if q.mu.TryLock() {
			return
		}
	}
	q.mu.Lock()
}

// Unlock sees to it that the QP is watched, and releases the lock.
func (q *QP) Unlock() {
	w := &q.watch
	if q.user != nil && q.err == nil && !w.spinning && !w.swept && w.waking == 0 {
		// A provider may have no room for more until the receives are posted again.
		if w.armed && (w.unsettled || len(q.rx.reposts) > 0) || !w.armed && (w.parked > 0 || w.backlog || !w.brisk) {
			q.watchClosely()
		}
		if !w.ticking && (!w.armed || q.rx.held > 0) {
			q.startTicking()
		}
	}
	q.mu.Unlock()
}

func (q *QP) watchClosely() {
	if w := &q.watch; !w.armed && w.parked > 0 && w.brisk {
		q.joinSweep()
	} else {
		q.settle()
	}
}

// settle arms the CQ and then polls it dry, because arming covers only what
// comes later. A QP that stays busy goes to the sweeper, and takes its turn.
func (q *QP) settle() {
	w := &q.watch
	if !w.armed && q.err == nil {
		q.counters.Arms++
		if err := q.qp.Arm(); err != nil {
			q.lose(err)
		}
		w.armed = true
	}
	const rounds = 8
	for range rounds {
		if busy := q.Poll(); q.err != nil || !busy && !w.unsettled {
			return
		}
	}
	q.joinSweep()
}

// serve is what the background does for a QP that nobody polls.
func (q *QP) serve() bool {
	busy := q.Poll()
	q.watch.unsettled = q.watch.unsettled || busy
	q.relieve()
	return busy
}

// relieve frees the receives now if the reader is known to be slow, or if a
// parked waiter could be held up by them.
func (q *QP) relieve() {
	if w := &q.watch; q.rx.held > 0 && q.err == nil && (w.slowReader || w.parked > 0) {
		q.user.Spill(false)
		q.Pump()
	}
}

// Reading says that the application reads again.
func (q *QP) Reading() { q.watch.slowReader = false }

func (q *QP) startTicking() {
	w := &q.watch
	w.ticking, w.polls, w.arrived = true, q.counters.Polls, q.rx.recycled+uint64(q.rx.held)
	if w.busyTicks < busyTicks {
		tickClock.Next((*ticker)(q))
	} else {
		busyTickClock.Next((*ticker)(q))
	}
}

type ticker QP

func (t *ticker) Tick() {
	q := (*QP)(t)
	q.Lock()
	defer q.Unlock()
	w := &q.watch
	if w.ticking = false; q.err != nil {
		return
	}
	if q.rx.recycled < w.arrived {
		w.slowReader = true
		q.user.Spill(true)
		q.Pump()
	}
	if w.busyTicks = min(w.busyTicks+1, busyTicks); q.counters.Polls == w.polls || w.slowReader {
		w.brisk, w.busyTicks = false, 0 // so Unlock arms
	}
}

// A Waiter is one goroutine's wait. The zero value is ready for use.
type Waiter struct {
	woken, parked bool
	wake          chan struct{}
}

// Wake ends w's wait, if there is one.
func (q *QP) Wake(w *Waiter) {
	w.woken = true
	if w.parked {
		w.parked = false
		q.watch.parked--
		q.watch.waking++
		w.wake <- struct{}{}
	}
}

// WaitBriefly is the part of Wait that does not sleep. It reports whether w was woken.
func (q *QP) WaitBriefly(w *Waiter) bool {
	w.woken = false
	if q.Poll(); !w.woken && q.err == nil && !q.watch.spinning && !q.watch.swept {
		q.spin(w)
	}
	return w.woken || q.err != nil
}

// Brisk reports whether the last wait needed no event.
func (q *QP) Brisk() bool { return q.watch.brisk }

// Wait makes progress until Wake is called for w. It may release the lock
// meanwhile. The user must wake its waiters when the connection fails.
func (q *QP) Wait(w *Waiter) {
	if q.WaitBriefly(w) {
		return
	}
	watch := &q.watch
	if w.wake == nil {
		w.wake = make(chan struct{}, 1)
	}
	w.parked = true
	watch.parked++
	watch.unsettled = true
	q.counters.Parks++
	q.relieve()
	q.Unlock()
	<-w.wake
	q.Lock()
	watch.waking--
}
