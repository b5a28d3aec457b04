package rcqp

import "time"

// With one processor, nothing can arrive during a spin. But a peer on this host
// or a software device answers as soon as it is given the processor, which costs
// far less than an event.
const (
	maxTurns = 3
	// A waiter parks at least once in turnTime, because Go runs timers and polls
	// the network only then.
	turnTime = 250 * time.Microsecond
)

// takeTurns reports whether w was woken.
func (q *QP) takeTurns(w *Waiter) bool {
	if q.bulky() {
		return false // events make larger batches
	}
	watch, t := &q.watch, now()
	if t-watch.rescheduled > turnTime || othersRunnable() || !watch.spin.worthTrying() {
		watch.rescheduled = t
		return false
	}
	watch.spinning = true
	for i := 0; i < maxTurns && !w.woken; i++ {
		q.counters.Yields++
		q.mu.Unlock()
		yieldUnlessCostly(now())
		if q.Lock(); q.Poll() {
			q.relieve()
		}
	}
	if watch.spinning = false; w.woken {
		watch.spin.paid()
	} else {
		watch.spin.wasted()
	}
	return w.woken
}
