package stream

import (
	"fmt"
	"time"

	"github.com/sluice-rdma/sluice/internal/coarse"
	"github.com/sluice-rdma/sluice/internal/rcqp"
)

// Nothing probes an idle RC connection, and the device of a frozen process still
// acknowledges. So the timeout is cut into steps: after pingSteps without a frame
// the peer is pinged, and after deadSteps it is dropped. Steps are counted rather
// than timed, so that a pause of this process is not held against the peer.
const (
	stepsPerTimeout = 6
	pingSteps       = 2
	deadSteps       = 5

	// DefaultLiveness is the timeout, unless it is configured.
	DefaultLiveness = 30 * time.Second
	// MinLiveness keeps an honest peer's pings far below maxEmptyRate.
	MinLiveness = 60 * time.Millisecond
	// maxEmptyRate is how many frames in a second may come with no data moving
	// in either direction.
	maxEmptyRate = 2048
)

type liveness struct {
	// probe is the current one, or nil. Others end at their next tick.
	probe   *probe
	timeout time.Duration
	// empty counts the frames since data last moved or since emptySince.
	empty      int
	emptySince time.Time
}

func (l *liveness) countEmpty() error {
	switch l.empty++; l.empty {
	case maxEmptyRate / 2:
		l.emptySince = time.Now()
	case maxEmptyRate/2 + maxEmptyRate:
		if l.empty = 0; time.Since(l.emptySince) < time.Second {
			return rcqp.Violation("it floods the connection with empty frames")
		}
	}
	return nil
}

type probe struct {
	s       *Stream
	timeout time.Duration
	clock   *coarse.Clock
	// These are the frames received and sent by the last step, and the steps since each.
	frames, sent uint64
	silent, mute int
}

// SetKeepAlive turns liveness on or off. A timeout of zero leaves it as it is.
func (s *Stream) SetKeepAlive(on bool, timeout time.Duration) error {
	return s.locked(func() { s.watchPeer(on, timeout) })
}

// SetLiveness changes the timeout, unless it is zero.
func (s *Stream) SetLiveness(timeout time.Duration) error {
	return s.locked(func() { s.watchPeer(s.live.probe != nil, timeout) })
}

func (s *Stream) watchPeer(on bool, timeout time.Duration) {
	l := &s.live
	if timeout > 0 {
		l.timeout = max(timeout, MinLiveness).Truncate(time.Millisecond)
	}
	if !on {
		l.probe = nil
	} else if l.probe == nil || l.probe.timeout != l.timeout {
		// The first step is a partial one, so it does not count.
		l.probe = &probe{s: s, timeout: l.timeout, clock: coarse.Every(l.timeout / stepsPerTimeout), silent: -1}
		l.probe.clock.Next(l.probe)
	}
}

func (p *probe) Tick() {
	s := p.s
	s.q.Lock()
	defer s.q.Unlock()
	if s.live.probe != p {
		return
	}
	if p.silent == deadSteps-1 || s.q.Whispers() {
		s.q.Poll() // the answer may be waiting
	}
	if s.q.Err() != nil {
		return
	}
	p.silent++
	counters := s.q.Counters()
	if counters.FramesReceived != p.frames {
		p.frames, p.silent = counters.FramesReceived, 0
	}
	// A sign of life at every other step spares the peer its pings.
	if p.mute++; counters.FramesSent != p.sent {
		p.mute = 1
	} else if p.mute >= pingSteps {
		s.q.Whisper()
		p.mute = 0
	}
	p.sent = s.q.Counters().FramesSent
	switch p.silent {
	case pingSteps:
		s.due |= flagPing
		s.q.Pump()
	case deadSteps:
		s.q.Fail(rcqp.Reset(fmt.Errorf("the peer did not answer within the liveness timeout of %v; its process is frozen, or its host or the link is down", p.timeout)))
		return
	}
	p.clock.Next(p)
}
