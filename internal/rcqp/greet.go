package rcqp

import "time"

// Soft-iWARP answers a connection request before it hands the socket to the QP,
// and a frame that comes in between lies unseen until another follows it. So on
// iWARP the acceptor answers the greeting, and until it has, the dialer keeps its
// credits for greeting again.
const (
	firstGreetingPause = 50 * time.Millisecond
	// lastGreetingPause comes before the last frame that the credits allow.
	lastGreetingPause = time.Second
)

func (q *QP) greetAgainAfter(pause time.Duration) {
	// The last credit cannot be spent, and the first frame may be yet to go.
	if left := int(q.credits.peerDepth) - 1 - max(1, int(q.credits.spent)); left <= 0 {
		return
	} else if left == 1 {
		pause = max(pause, lastGreetingPause)
	}
	time.AfterFunc(pause, func() {
		q.Lock()
		defer q.Unlock()
		if q.Poll(); q.err == nil && q.tx.unheard {
			q.tx.muted, q.tx.greet = false, true
			q.Pump()
			q.greetAgainAfter(2 * pause)
		}
	})
}
