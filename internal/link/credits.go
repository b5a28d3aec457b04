package link

import (
	"fmt"

	"github.com/sluice-rdma/sluice/internal/wire"
)

// The smallest queues that work, and the largest that a frame can describe.
const (
	MinRecvDepth = 3
	MinSendDepth = 1
	MaxDepth     = 64

	// spareReceives are those that no credit stands for.
	spareReceives = 2
)

// credits is the rule that keeps a SEND from ever meeting an empty receive queue. It does no
// I/O, so that a test can explore all of its states.
//
//  1. An end has a credit for each of the peer's receives but two. A frame costs one, and
//     returns all that are owed. A credit is owed once its receive is posted again, which waits
//     for the program to read.
//  2. A credit frame costs none, and carries nothing else. It goes only when half of the
//     peer's credits are owed. Its receive is posted again before its credits are used.
//
// By rule 2, at most two credit frames are ever on their way. So they always find a receive, and
// a reader that has stalled holds up nothing in the other direction. All counts run from the
// start of the path, and wrap.
type credits struct {
	// Our receives, but for the spare ones: posted, made known to the peer, and filled.
	posted, announced, filled uint16
	threshold                 uint16
	// The peer's: made known to us, and used. peerDepth is how many it has.
	granted, spent uint16
	peerDepth      uint16
}

func newCredits(depth, peerDepth int) credits {
	own, peer := uint16(depth-spareReceives), uint16(peerDepth-spareReceives)
	return credits{posted: own, announced: own, threshold: half(own), granted: peer, peerDepth: peer}
}

func half(n uint16) uint16 { return (n + 1) / 2 }

func (c *credits) available() uint16 { return c.granted - c.spent }
func (c *credits) mustReturn() bool  { return c.posted-c.announced >= c.threshold }

// caughtUp reports whether the peer may have consumed every frame: it keeps the credits for
// fewer than half.
func (c *credits) caughtUp() bool { return c.peerDepth-c.available() < half(c.peerDepth) }

// send notes a frame, and returns the count for its header.
func (c *credits) send(creditFrame bool) uint16 {
	if !creditFrame {
		c.spent++
	}
	c.announced = c.posted
	return c.announced
}

// reposted notes a receive that will be posted before the next frame is.
func (c *credits) reposted() { c.posted++ }

// arrived notes a frame, with the count from its header. It reports false if that breaks a rule.
func (c *credits) arrived(granted uint16, creditFrame bool) bool {
	if granted-c.granted > c.peerDepth-c.available() || creditFrame && granted-c.granted < half(c.peerDepth) {
		return false
	}
	if !creditFrame {
		if c.filled == c.announced {
			return false
		}
		c.filled++
	}
	c.granted = granted
	return true
}

// violation names the rule.
func (c *credits) violation(granted uint16, creditFrame bool) error {
	switch more := granted - c.granted; {
	case more > c.peerDepth-c.available():
		return wire.Violation(fmt.Sprintf("it granted %d credits more, beyond its depth of %d", more, c.peerDepth))
	case creditFrame:
		return wire.Violation("it sent a credit frame that was not due")
	}
	return wire.Violation("it sent a frame without a credit")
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
