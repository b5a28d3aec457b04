package tie

import "github.com/sluice-rdma/sluice/internal/link"

// A State says which path an end sends on.
//
//	        Lost, or the peer's Left                  the dialer's Offer
//	Fast ------------------------------> Slow ---------------------------> Moving
//	 ^                                    | ^    Lost, or the peer's Left    |
//	 |     Moved, at a listener that      | +--------------------------------+
//	 +---- was offered that path ---------+                                  |
//	 +----------------------- the listener's Moved --------------------------+
//
// An end that leaves a fast path sends again, on TCP, all that the peer is not known to
// have, so it needs no answer. It takes frames from a new fast path only after the peer's
// Moved, which follows the peer's last bytes on TCP. Each fast path has a higher epoch than
// the one before, and none is used twice.
type State uint8

const (
	// Fast is on the fast path.
	Fast State = iota
	// Slow is on TCP.
	Slow
	// Moving sends on neither, until the listener has answered.
	Moving
)

// A Switch is one end's state. The zero value is on the fast path of epoch zero.
type Switch struct {
	Dialer bool
	state  State
	// epoch is that of the fast path in use or last given up, and offered that of the last
	// one that Offer took. A path waits to be used while offered is the greater, or in Moving.
	epoch, offered uint32
}

// A Step is what the owner of a Switch must do, in this order.
type Step struct {
	// Stop the fast path that is in use, and keep the bytes that it has not delivered.
	Stop bool
	// Drop the path that was offered.
	Drop bool
	// Send a frame of this Kind, if it is not zero, with the Switch's Epoch. The bytes that
	// were kept follow a Left.
	Send Kind
	// Start using the path that was offered.
	Start bool
}

// State returns the state.
func (s *Switch) State() State { return s.state }

// Epoch returns that of the fast path in use, or else of the last.
func (s *Switch) Epoch() uint32 { return s.epoch }

// Lost gives up the fast path that is in use, or that the dialer is moving to.
func (s *Switch) Lost() Step {
	was := s.state
	if was == Slow {
		return Step{}
	}
	s.state = Slow
	return Step{Stop: was == Fast, Drop: was == Moving, Send: Left}
}

// Offer takes a new fast path that has passed its probe, and reports false if it is of no use.
func (s *Switch) Offer(epoch uint32) (Step, bool) {
	if epoch <= max(s.epoch, s.offered) || s.Dialer && s.state != Slow {
		return Step{}, false
	}
	step := Step{Drop: s.offered > s.epoch}
	s.offered = epoch
	if s.Dialer {
		s.state, s.epoch, step.Send = Moving, epoch, Moved
	}
	return step, true
}

// Left takes in the peer's frame of that kind.
func (s *Switch) Left(epoch uint32) Step {
	if epoch != s.epoch {
		return Step{}
	}
	return s.Lost()
}

// Moved takes in the peer's frame of that kind.
func (s *Switch) Moved(epoch uint32) (Step, error) {
	switch {
	case s.Dialer && (s.state != Moving || epoch != s.epoch): // it has left again since
		return Step{}, nil
	case s.Dialer:
		s.state = Fast
		return Step{Start: true}, nil
	case s.state != Slow || epoch <= s.epoch:
		return Step{}, link.Violation("it moved to a fast path without leaving the last")
	case epoch == s.offered:
		s.state, s.epoch = Fast, epoch
		return Step{Send: Moved, Start: true}, nil
	}
	step := Step{Drop: s.epoch < s.offered && s.offered < epoch, Send: Left}
	s.epoch = epoch
	return step, nil
}
