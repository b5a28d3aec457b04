// Package link runs one reliable-connected queue pair (QP) and its completion queue
// (CQ): frames under credit control, the buffers that they need, READs, and teardown.
//
// A Link is passive. It has no lock, timer or goroutine and calls nothing above it.
// Its owner serialises all calls, none of which blocks:
//
//	in    Poll, then Next for each frame, then Hold, Peek and Consume for its payload
//	out   Send for each frame, then Flush
package link

import (
	"net"

	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A Link is one end of one queue pair.
//
//	working --(Lose, failed completion, violation)--> lost --(Stop)--> stopped
//
// A lost link posts nothing, and still hands out the frames that had arrived. A
// stopped one has passed the provider's objects to its Remains.
type Link struct {
	// What every poll touches comes first, to share cache lines.
	qp    verbs.QP
	state state
	// needsPoll says that a completion may be waiting that will raise no event.
	needsPoll bool
	trimDue   bool
	cause     error
	// polled is the part of completions that Next has yet to handle.
	polled   []verbs.Completion
	Counters Counters
	credits  credits
	// shared is qp again, if that is shared memory.
	shared verbs.SharedMemory

	rx          receiver
	tx          sender
	transfers   transfers
	kept        keeper
	completions [16]verbs.Completion
	// reserved holds the small buffers, which are all that a link needs.
	reserved pool.Buffer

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
	// Polls, Posts and Arms are calls to the provider.
	Polls, EmptyPolls, Completions, Posts, Arms uint64
	FramesSent, FramesReceived                  uint64
	// CreditStalls counts the times that a frame had to wait for a credit.
	CreditStalls uint64
	// These count the frames that no CPU has copied.
	SentInPlace, Detached uint64
	// Evictions counts the kept frames that were copied to free their buffers.
	Evictions uint64
}

// Add returns the sum of two links' counters.
func (c Counters) Add(d Counters) Counters {
	return Counters{
		c.Polls + d.Polls, c.EmptyPolls + d.EmptyPolls, c.Completions + d.Completions, c.Posts + d.Posts, c.Arms + d.Arms,
		c.FramesSent + d.FramesSent, c.FramesReceived + d.FramesReceived, c.CreditStalls + d.CreditStalls,
		c.SentInPlace + d.SentInPlace, c.Detached + d.Detached, c.Evictions + d.Evictions,
	}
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
func (l *Link) Start(peer Params, dialer bool) {
	l.credits = newCredits(len(l.rx.slots), peer.RecvDepth)
	l.tx.peerSmall, l.tx.peerLarge = min(peer.SmallSize, LargeSize), min(peer.LargeSize, LargeSize)
	l.tx.opening.start(dialer, l.limits.IWARP)
	l.transfers.readDepth = min(l.transfers.free, readDepth(l.limits), peer.ReadDepth)
}

// Endpoint returns the endpoint, for its addresses and device. It may be called at any time.
func (l *Link) Endpoint() verbs.Endpoint { return l.ep }

// Pool returns the pool that the link uses. It may be called at any time.
func (l *Link) Pool() *pool.Pool { return l.pool }

// QP returns the queue pair, for its channel and windows. It may be called at any time.
func (l *Link) QP() verbs.QP { return l.qp }

// SharedMemory returns the queue pair if it is one, or nil. It may be called at any time.
func (l *Link) SharedMemory() verbs.SharedMemory { return l.shared }

// Poll takes one batch of completions for Next, and reports whether the provider did any work.
// It leaves a batch that Next has not finished as it is.
func (l *Link) Poll() bool {
	if len(l.polled) > 0 {
		return true
	}
	n, busy, err := l.qp.Poll(l.completions[:])
	l.needsPoll = busy
	l.Counters.Polls++
	if busy {
		l.polled = l.completions[:n]
		l.Counters.Completions += uint64(n)
	} else {
		l.Counters.EmptyPolls++
	}
	if err != nil {
		l.Lose(err)
	}
	return busy
}

// Next handles the polled completions up to the next frame, and reports whether
// there was one. The caller passes its payload, or nothing, to Hold. A frame that
// breaks the protocol is an error, after which the link must be stopped.
func (l *Link) Next(f *Frame) (bool, error) {
	for len(l.polled) > 0 {
		c := &l.polled[0]
		l.polled = l.polled[1:]
		if c.ID != receiveID {
			l.sent(c)
			continue
		}
		l.rx.outstanding--
		if c.Status == verbs.Success {
			err := l.received(c, f)
			return err == nil, err
		}
		l.failed(c, "a receive", verbs.OpSend)
	}
	return false, nil
}

// Flush posts the frames that Send has added, which frees their payloads, and
// whatever transfers have room.
func (l *Link) Flush() {
	if l.transfers.reads.Len()+l.transfers.windows.Len() > 0 {
		l.startTransfers()
	}
	if len(l.tx.batch) > 0 {
		l.post()
	}
}

// Repost posts the consumed receives, which otherwise wait to share a call with a frame.
func (l *Link) Repost() {
	if len(l.rx.reposts) > 0 {
		l.post()
	}
}

// post posts the receives before the frames that announce them.
func (l *Link) post() {
	if l.state == working {
		l.Counters.Posts++
		if err := l.qp.Post(l.rx.reposts, l.tx.batch); err != nil {
			l.Lose(err)
		} else {
			l.rx.outstanding += len(l.rx.reposts)
		}
		l.trimDue = l.trimDue || l.shared != nil && l.shared.NeedsTrim()
	}
	for i := range l.tx.batch { // or an idle connection would keep its caller's last body alive
		l.tx.batch[i].Buf, l.tx.batch[i].Tail = nil, nil
	}
	l.rx.reposts, l.tx.batch = l.rx.reposts[:0], l.tx.batch[:0]
}

// Arm asks for an event at the next completion. Poll afterwards, because it does
// not cover those that are there already.
func (l *Link) Arm() {
	l.Counters.Arms++
	l.needsPoll = true
	if err := l.qp.Arm(); err != nil {
		l.Lose(err)
	}
}

// NeedsPoll reports whether waiting for an event now could wait for ever. The
// provider may also have no room for more until the receives are posted again.
func (l *Link) NeedsPoll() bool { return l.needsPoll || len(l.rx.reposts) > 0 }

// Lose marks the link as lost. The first real cause is kept.
func (l *Link) Lose(cause error) {
	if l.state < lost {
		l.state, l.cause, l.needsPoll = lost, cause, true
	}
}

// Err returns why the link was lost, or nil.
func (l *Link) Err() error { return l.cause }

// Stopped reports whether Stop has been called.
func (l *Link) Stopped() bool { return l.state == stopped }

// Stop ends the link's use of the provider, and drops the payloads that are still held.
func (l *Link) Stop() *Remains {
	l.Lose(net.ErrClosed)
	l.state, l.trimDue = stopped, false
	r := &Remains{ep: l.ep, qp: l.qp, pool: l.pool, buffers: append(l.tx.spare, l.reserved)}
	r.outstanding = l.rx.outstanding + len(l.tx.ops) - len(l.tx.freeOps)
	// The link's own tables say what it holds, since completions may be lost.
	for _, slot := range l.rx.slots {
		r.buffers = append(r.buffers, slot.large)
	}
	for _, o := range l.tx.ops {
		r.buffers = append(r.buffers, o.large)
	}
	for _, f := range l.kept.frames {
		r.buffers = append(r.buffers, f.large)
	}
	l.setBorrowed(&l.rx.large, 0)
	l.setBorrowed(&l.tx.large, 0)
	l.rx, l.tx, l.transfers, l.kept, l.reserved, l.polled = receiver{}, sender{}, transfers{}, keeper{}, pool.Buffer{}, nil
	return r
}
