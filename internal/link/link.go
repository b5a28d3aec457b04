// Package link runs one reliable-connected queue pair (QP) and its completion queue
// (CQ): frames under credit control, the buffers that they need, READs, and teardown.
//
// A Link is passive. It has no lock, timer or goroutine and calls nothing above it.
// Its owner serialises all calls, none of which blocks:
//
//	in    Poll, then Peek and Drop for each frame, then Flush
//	out   Send for each frame, then Flush
package link

import (
	"math/bits"

	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A Link is one end of one queue pair.
//
//	working --(Lose, failed completion, violation)--> lost --(Stop)--> stopped
//
// A lost link posts nothing. A stopped one has given up the provider's objects. Both still hand
// out the frames that had arrived.
type Link struct {
	// What every poll touches comes first, to share cache lines.
	qp    verbs.QP
	state state
	cause error
	// deceived says that a frame broke the protocol, so that no later one counts.
	deceived bool
	Counters Counters
	credits  credits

	rx          receiver
	tx          sender
	transfers   transfers
	kept        keeper
	beacon      beacon
	completions [16]verbs.Completion
	// reserved holds the small buffers, which are all that a link needs.
	reserved pool.Buffer
	region   *verbs.Region

	ep     verbs.Endpoint
	dev    verbs.Device
	limits verbs.Limits
	pool   *pool.Pool
}

type state uint8

const (
	working state = iota
	// flushed is lost, with a cause that is only the echo of one still to be polled.
	flushed
	lost
	stopped
)

// Counters count what a link has done.
type Counters struct {
	FramesSent, FramesReceived uint64
	// Completed counts the completions of the send queue.
	Completed uint64
}

// Params are what one end says of its link in the handshake.
type Params struct {
	RecvDepth            int
	SmallSize, LargeSize int
	ReadDepth            int
}

// Params returns this end's. The READ depth is zero only for a device with no READ
// at all, because a QP that was set up with zero stalls at the first one.
func (l *Link) Params() Params {
	return Params{len(l.rx.slots), SmallSize, LargeSize, readDepth(l.limits)}
}

// Start makes the link ready for frames, once the handshake has ended.
func (l *Link) Start(peer Params) {
	l.credits = newCredits(len(l.rx.slots), peer.RecvDepth)
	l.kept.frames = make([]keptFrame, 1<<bits.Len16(l.credits.peerDepth-1))
	if int(l.credits.peerDepth) <= l.tx.slots.depth {
		l.tx.lasting = l.tx.inline
	}
	l.tx.peerSmall, l.tx.peerLarge = min(peer.SmallSize, LargeSize), min(peer.LargeSize, LargeSize)
	l.transfers.depth = min(l.transfers.free, readDepth(l.limits), peer.ReadDepth)
	l.transfers.maxBytes = transferBytes(l.limits)
}

// Endpoint returns the endpoint, for its addresses and device. It may be called at any time.
func (l *Link) Endpoint() verbs.Endpoint { return l.ep }

// Pool returns the pool that the link uses. It may be called at any time.
func (l *Link) Pool() *pool.Pool { return l.pool }

// QP returns the queue pair, for its channel and windows. It may be called at any time.
func (l *Link) QP() verbs.QP { return l.qp }

// Poll handles one batch of completions, and reports whether there may be more.
func (l *Link) Poll() (more bool) {
	n, busy, err := l.qp.Poll(l.completions[:])
	for i := range l.completions[:n] {
		c := &l.completions[i]
		switch {
		case c.ID != receiveID:
			l.sent(c)
			continue
		case c.Status != verbs.Success:
			l.failed(c, "a receive", verbs.OpSend)
		case !l.deceived:
			if err := l.received(c); err != nil {
				l.deceived = true
				l.Lose(err)
			}
		}
		l.rx.outstanding--
	}
	if err != nil {
		l.Lose(err)
	}
	return busy && err == nil
}

// Flush posts the frames that Send has added, the credits that are due, and whatever transfers
// have room.
func (l *Link) Flush() {
	if l.credits.mustReturn() || l.tx.owesOpen || l.tx.padding > 0 || l.rx.shrink {
		l.sendDue()
	}
	if l.transfers.data.Len()+l.transfers.windows.Len() > 0 {
		l.startTransfers()
	}
	if len(l.tx.batch) > 0 {
		l.post(l.tx.batch)
		l.tx.batch = l.tx.batch[:0]
	}
}

// post posts the receives before the frames that announce them. Until then the peer cannot use
// them, so they need no call of their own.
func (l *Link) post(sends []verbs.SendWR) {
	if l.state == working {
		if err := l.qp.Post(l.rx.reposts, sends); err != nil {
			l.Lose(err)
		} else {
			l.rx.outstanding += len(l.rx.reposts)
		}
	}
	l.rx.reposts = l.rx.reposts[:0]
}

// Arm asks for an event at the next completion. Poll afterwards, because it does
// not cover those that are there already.
func (l *Link) Arm() {
	if err := l.qp.Arm(); err != nil {
		l.Lose(err)
	}
}

// Lose marks the link as lost. The first real cause is kept.
func (l *Link) Lose(cause error) {
	if l.state < lost {
		l.state, l.cause = lost, cause
	}
}

// Err returns why the link was lost, or nil.
func (l *Link) Err() error { return l.cause }
