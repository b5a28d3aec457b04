package link

import "fmt"

// The smallest queues that work, and the largest that a frame can describe.
const (
	MinRecvDepth = 3
	MinSendDepth = 1
	MaxDepth     = 64
)

// credits is the rule that keeps a SEND from ever meeting an empty receive
// queue. It does no I/O, so that a test can explore all of its states.
//
//  1. Every frame costs one credit, and returns all that are owed. A credit is
//     owed once its receive is posted again.
//  2. The last credit is spent only on a frame that returns at least one.
//  3. A frame is sent just to return credits only when max(2, depth/2) are owed.
//
// By rule 2, the two ends are never both without credit. By rule 3, a frame that
// only returns credits is not answered by another. All counts run from the start
// of the connection, and wrap.
//
// An end may hold one credit in reserve, and follow the rules with the others. It can
// then end its stream at any time, with no help from the peer.
type credits struct {
	// Our receives: posted, made known to the peer, and filled.
	posted, announced, filled uint16
	threshold                 uint16
	// The peer's receives: made known to us, and used.
	granted, spent uint16
	peerDepth      uint16
	// floor is the credit that rule 2 is about: 1, or 2 with a reserve. It is 0 for the
	// frames of a close, after which nothing waits for a credit.
	floor uint16
}

func newCredits(depth, peerDepth int) credits {
	return credits{
		posted: uint16(depth), announced: uint16(depth), threshold: uint16(max(2, depth/2)),
		granted: uint16(peerDepth), peerDepth: uint16(peerDepth), floor: 1,
	}
}

func (c *credits) available() uint16 { return c.granted - c.spent }
func (c *credits) owed() uint16      { return c.posted - c.announced }

func (c *credits) canSend() bool {
	return c.available() > c.floor || c.available() == c.floor && c.floor > 0 && c.owed() > 0
}

// reserve holds a credit back, if the others are enough to make the peer return some.
func (c *credits) reserve() bool {
	if c.peerDepth > MinRecvDepth {
		c.floor = 2
	}
	return c.floor == 2
}

func (c *credits) mustReturn() bool { return c.owed() >= c.threshold }

// returnExpected reports whether so many credits are out that the peer is bound
// to send a frame, by rule 3.
func (c *credits) returnExpected() bool {
	return c.peerDepth-c.available() >= max(2, c.peerDepth/2)
}

// spend takes the credit for one frame, and returns the count for its header.
func (c *credits) spend() uint16 {
	c.spent++
	c.announced = c.posted
	return c.announced
}

// reposted notes a receive that will be posted before the next frame is.
func (c *credits) reposted() { c.posted++ }

// arrived notes a frame, with the count from its header.
func (c *credits) arrived(granted uint16) error {
	if c.filled == c.announced {
		return Violation("it sent a frame without a credit")
	}
	if more := granted - c.granted; more > c.peerDepth-c.available() {
		return Violation(fmt.Sprintf("it granted %d credits more, beyond its depth of %d", more, c.peerDepth))
	}
	c.filled++
	c.granted = granted
	return nil
}

// sendSlots keeps the send queue from filling. A slot is free again only when a
// completion that covers it has been polled. Inline sends mostly ask for none,
// and are covered by the next one.
type sendSlots struct {
	depth, free, uncovered, signalEvery int
}

func newSendSlots(depth int) sendSlots {
	return sendSlots{depth: depth, free: depth, signalEvery: max(1, depth/2)}
}

// take uses one slot. It returns how many the send's completion will free, or
// zero if the send is not to be signalled.
func (s *sendSlots) take(mustSignal bool) (covers int) {
	s.free--
	s.uncovered++
	if mustSignal || s.uncovered == s.signalEvery {
		covers, s.uncovered = s.uncovered, 0
	}
	return covers
}

func (s *sendSlots) completed(covers int) { s.free += covers }
