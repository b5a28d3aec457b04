package stream

import (
	"time"

	"github.com/sluice-rdma/sluice/internal/link"
)

// Nothing probes an idle RC connection, and the device of a frozen process still
// acknowledges. So the liveness timeout is cut into steps: after pingSteps without a
// sign of life the peer is pinged, and after deadSteps it is dropped. Steps are counted
// rather than timed, so that a pause of this process is not held against the peer.
const (
	// StepsPerTimeout is how often in one liveness timeout Step is to be called.
	StepsPerTimeout = 6
	pingSteps       = 2
	deadSteps       = 5

	// maxEmptyRate is how many frames in a second may come with no data moving
	// in either direction.
	maxEmptyRate = 2048
)

type liveness struct {
	// signs is the count that the last step saw, and silent the steps since it changed.
	signs  uint64
	silent int
	// empty counts the frames since data last moved or since emptySince.
	empty      int
	emptySince time.Duration
}

// RestartLiveness forgets the silence so far. The next step is a partial one, and
// does not count.
func (s *Stream) RestartLiveness() { s.live.silent = -1 }

// Ping makes the next frame ask for an answer.
func (s *Stream) Ping() { s.due |= flagPing }

// Unanswered returns how many steps ago the peer was pinged, with no sign of life since.
func (s *Stream) Unanswered() int { return max(0, s.live.silent-pingSteps) }

// Step takes a number that changes with every sign of life from the peer, and reports
// whether the peer still counts as alive. A frame may be owed afterwards.
func (s *Stream) Step(signs uint64) (alive bool) {
	l := &s.live
	l.silent++
	if signs != l.signs {
		l.signs, l.silent = signs, 0
	}
	if l.silent == pingSteps {
		s.Ping()
	}
	return l.silent < deadSteps
}

// Progressed notes that the connection has done useful work.
func (s *Stream) Progressed() { s.live.empty = 0 }

// EmptyArrived counts a frame with no payload, and fails if there is a flood of them.
func (s *Stream) EmptyArrived(now time.Duration) error {
	l := &s.live
	if l.empty == 0 || now-l.emptySince >= time.Second {
		l.empty, l.emptySince = 0, now
	}
	l.empty++
	if l.empty > maxEmptyRate {
		return link.Violation("it floods the connection with empty frames")
	}
	return nil
}
