package link

import (
	"github.com/sluice-rdma/sluice/internal/fifo"
	"github.com/sluice-rdma/sluice/internal/race"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// readPieceSize and the READ depth cap the bytes in flight, which delay every
// frame behind them.
const readPieceSize = 256 << 10

// transfers runs READs and the work on windows, in the send slots that are set aside for them.
type transfers struct {
	// free counts the slots, and reading the READs in flight, up to readDepth.
	free, reading, readDepth int
	// reads and windows hold those that have something to post.
	reads, windows fifo.Queue[*Transfer]
	// confirmation is Confirm's, which is in use while confirming.
	confirmation Transfer
	confirming   bool
}

// A Transfer is a READ, which goes in pieces, or the bind or invalidation of a window.
type Transfer struct {
	// Work is what is left to post.
	Work     verbs.SendWR
	inFlight int
	// posted says that all of Work has been, and cancelled that no more is to be.
	posted, cancelled bool
	// confirms, if not zero, counts the frames that had been sent before it.
	confirms uint64
}

// Done reports whether the device has finished with the transfer, and has done all of it that
// was not cancelled. One that fails loses the link, and is never done.
func (t *Transfer) Done() bool { return t.inFlight == 0 && (t.cancelled || t.posted) }

// Cancel leaves the rest of the transfer unposted.
func (t *Transfer) Cancel() { t.cancelled = true }

// CanTransfer reports whether the link has slots for READs and binds.
func (l *Link) CanTransfer() bool { return l.transfers.readDepth > 0 }

// Begin queues t for Flush. A READ is not empty.
func (l *Link) Begin(t *Transfer) {
	if t.Work.Op == verbs.OpRead {
		l.transfers.reads.Push(t)
	} else {
		l.transfers.windows.Push(t)
	}
}

// startTransfers takes the windows first, and then the READs in turn, one piece each.
func (l *Link) startTransfers() {
	ts := &l.transfers
	for ts.free > 0 && l.state == working {
		var t *Transfer
		switch {
		case ts.windows.Len() > 0:
			t = ts.windows.Pop()
		case ts.reads.Len() > 0 && ts.reading < ts.readDepth:
			t = ts.reads.Pop()
		default:
			return
		}
		if !t.cancelled {
			l.startPiece(t)
		}
	}
}

func (l *Link) startPiece(t *Transfer) {
	ts, wr := &l.transfers, t.Work
	if wr.Op == verbs.OpRead {
		wr.Buf = wr.Buf[:min(len(wr.Buf), readPieceSize)]
		ts.reading++
	}
	t.Work.Buf = t.Work.Buf[len(wr.Buf):]
	t.Work.RemoteAddr += uint64(len(wr.Buf))
	if t.posted = len(t.Work.Buf) == 0; !t.posted {
		ts.reads.Push(t)
	}
	t.inFlight++
	ts.free--
	l.signal(&wr, op{transfer: t})
	l.tx.batch = append(l.tx.batch, wr)
}

var transferNames = [...]string{verbs.OpRead: "a READ", verbs.OpBind: "binding a memory window", verbs.OpInvalidate: "invalidating a memory window"}

func (l *Link) transferred(t *Transfer, c *verbs.Completion) {
	if c.Status != verbs.Success {
		l.failed(c, transferNames[t.Work.Op], t.Work.Op)
		return
	}
	l.transfers.free++
	if t.Work.Op == verbs.OpRead {
		l.transfers.reading--
	}
	t.inFlight--
	if t.confirms != 0 {
		l.transfers.confirming = false
		l.kept.confirm(t.confirms)
	}
	race.Received()
}
