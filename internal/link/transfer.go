package link

import (
	"github.com/sluice-rdma/sluice/internal/fifo"
	"github.com/sluice-rdma/sluice/internal/race"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// pieceSize is the most that one work request moves. With the depth it caps the bytes in flight,
// which delay every frame behind them.
const pieceSize = 256 << 10

// transfers runs READs, WRITEs and the work on windows, in the send slots that are set aside for them.
type transfers struct {
	// free counts the slots, and moving the READs and WRITEs in flight, up to depth. bytes is their
	// size, up to maxBytes.
	free, moving, depth int
	bytes, maxBytes     int
	// data and windows hold those that have something to post.
	data, windows fifo.Queue[*Transfer]
	// confirmation is Confirm's, which is in use while confirming.
	confirmation Transfer
	confirming   bool
	emptyRead    [1]verbs.SendWR
}

// A Transfer is a list of READs and WRITEs, which go in chains, or the bind or invalidation of a window.
type Transfer struct {
	// Work is what is left to post.
	Work []verbs.SendWR
	// chains counts those in flight.
	chains           int
	begun, cancelled bool
	// confirms, if not zero, counts the frames that had been sent before it.
	confirms uint64
}

// Done reports whether the device has finished with the transfer, and has done all of it that
// was not cancelled. One that fails loses the link, and is never done.
func (t *Transfer) Done() bool { return t.chains == 0 && (t.cancelled || len(t.Work) == 0) }

// Begun reports whether any of it has been posted.
func (t *Transfer) Begun() bool { return t.begun }

// Cancel leaves the rest of the transfer unposted.
func (t *Transfer) Cancel() { t.cancelled = true }

// CanTransfer reports whether the link has slots for transfers.
func (l *Link) CanTransfer() bool { return l.transfers.depth > 0 }

// EmptyRead returns work that completes once the peer's device has placed all that was posted before it.
func (l *Link) EmptyRead() verbs.SendWR {
	if b := &l.beacon; b.own != nil && b.peerKey != 0 {
		return verbs.SendWR{Op: verbs.OpRead, Buf: b.sink, Region: l.region, RemoteAddr: b.peerAddr, RemoteKey: b.peerKey}
	}
	// Some devices reject the key 0, although they do not use it.
	return verbs.SendWR{Op: verbs.OpRead, Buf: l.reserved.Bytes()[:0], Region: l.reserved.Region(), RemoteKey: 1}
}

func movesData(op verbs.Op) bool { return op == verbs.OpRead || op == verbs.OpWrite }

// Begin queues t for Flush.
func (l *Link) Begin(t *Transfer) {
	race.Sending()
	if movesData(t.Work[0].Op) {
		l.transfers.data.Push(t)
	} else {
		l.transfers.windows.Push(t)
	}
}

// startTransfers takes the windows first, which so never wait for a slot, and then the others in
// turn, one chain each.
func (l *Link) startTransfers() {
	ts := &l.transfers
	for ts.free > 0 && l.state == working {
		switch {
		case ts.windows.Len() > 0:
			l.startChain(ts.windows.Pop())
		case ts.data.Len() > 0 && ts.moving < ts.depth && ts.bytes < ts.maxBytes:
			l.startChain(ts.data.Pop())
		default:
			return
		}
	}
}

// startChain adds up to half of what may be in flight, so that the device has work while the next
// chain is posted. Only the last request asks for a completion.
func (l *Link) startChain(t *Transfer) {
	ts, o := &l.transfers, op{transfer: t, kind: t.Work[0].Op}
	if t.cancelled {
		return
	}
	limit := max(1, min(ts.free, ts.depth-ts.moving, (ts.depth+1)/2))
	for len(t.Work) > 0 && o.covers < limit && o.bytes < ts.maxBytes/2 {
		o.covers++
		rest := &t.Work[0]
		wr := *rest
		wr.ID = unsignalledID | uint64(wr.Op)
		if movesData(wr.Op) && len(wr.Buf) > pieceSize {
			wr.Buf, rest.Buf = wr.Buf[:pieceSize], rest.Buf[pieceSize:]
			rest.RemoteAddr += pieceSize
		} else {
			t.Work = t.Work[1:]
		}
		if movesData(wr.Op) {
			o.bytes += len(wr.Buf)
		}
		l.tx.batch = append(l.tx.batch, wr)
	}
	if len(t.Work) > 0 {
		ts.data.Push(t)
	}
	t.chains, t.begun = t.chains+1, true
	ts.account(&o, 1)
	l.signal(&l.tx.batch[len(l.tx.batch)-1], o)
}

func (ts *transfers) account(o *op, sign int) {
	ts.free -= sign * o.covers
	if movesData(o.kind) {
		ts.moving, ts.bytes = ts.moving+sign*o.covers, ts.bytes+sign*o.bytes
	}
}

func (l *Link) transferred(o *op, c *verbs.Completion) {
	if c.Status != verbs.Success {
		l.failedWork(c, o.kind)
		return
	}
	l.transfers.account(o, -1)
	t := o.transfer
	t.chains--
	if t.confirms != 0 {
		l.transfers.confirming = false
		l.kept.confirm(t.confirms)
	}
	race.Received()
}

var workNames = [...]string{
	verbs.OpSend: "a SEND", verbs.OpSendInline: "a SEND", verbs.OpRead: "a READ", verbs.OpWrite: "a WRITE",
	verbs.OpBind: "binding a memory window", verbs.OpInvalidate: "invalidating a memory window",
}

func (l *Link) failedWork(c *verbs.Completion, kind verbs.Op) {
	l.failed(c, workNames[int(kind)%len(workNames)], kind)
}
