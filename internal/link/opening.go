package link

import "time"

// An opening is the exchange of first frames. iWARP requires that the dialer send
// first. Soft-iWARP can also miss a frame that comes during its accept, until another
// follows. So on iWARP the acceptor answers, and until it has, the dialer sends one
// frame at a time, with growing pauses.
//
//	acceptor      awaitingPeer --(frame)--> open, or on iWARP owed --(send)--> open
//	dialer        owed --(send)--> open
//	iWARP dialer  probeOwed --(send)--> awaitingAnswer --(frame)--> open
//	                  ^-----------(pause)------+
type opening uint8

const (
	open opening = iota
	owed
	probeOwed
	awaitingAnswer
	awaitingPeer
	awaitingPeerToAnswer
)

const (
	firstProbePause = 50 * time.Millisecond
	// lastProbePause comes before the last frame that the credits allow.
	lastProbePause = time.Second
)

func (o *opening) start(dialer, iwarp bool) {
	switch {
	case dialer && iwarp:
		*o = probeOwed
	case dialer:
		*o = owed
	case iwarp:
		*o = awaitingPeerToAnswer
	default:
		*o = awaitingPeer
	}
}

func (o opening) owesFrame() bool { return o == owed || o == probeOwed }
func (o opening) maySend() bool   { return o < awaitingAnswer }

func (o *opening) sent() {
	if *o == probeOwed {
		*o = awaitingAnswer
	} else {
		*o = open
	}
}

func (o *opening) received() {
	if *o == awaitingPeerToAnswer {
		*o = owed
	} else if *o != owed {
		*o = open
	}
}

// ProbePause returns how long to wait before calling Probe, or zero if there is no need.
func (l *Link) ProbePause() time.Duration {
	sent := max(1, int(l.credits.spent))
	left := int(l.credits.peerDepth) - 1 - sent // the last credit cannot be spent
	pause := firstProbePause << min(sent-1, 16)
	switch {
	case l.tx.opening != probeOwed && l.tx.opening != awaitingAnswer, left <= 0:
		return 0
	case left == 1:
		return max(pause, lastProbePause)
	}
	return pause
}

// Probe lets one more frame go, if the first has had no answer.
func (l *Link) Probe() {
	if l.tx.opening == awaitingAnswer {
		l.tx.opening = probeOwed
	}
}
