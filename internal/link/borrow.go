package link

import "github.com/sluice-rdma/sluice/internal/pool"

// Pinned memory follows traffic. Each direction borrows large buffers while it moves
// bulk data, up to its share of the pool, and gives them back when it has moved none
// between two calls of Trim.

// growAfter is how many frames must be cut short before large receives are worth
// their memory.
const growAfter = 4

// A borrowing is the account of one direction.
type borrowing struct {
	count int
	// share is the most that it should hold.
	share int
	// refused stops it from asking the pool for every frame.
	refused bool
	used    bool // since the last Trim
}

func (l *Link) borrow(b *borrowing) pool.Buffer {
	if b.refused || l.state != working {
		return pool.Buffer{}
	}
	l.updateShare(b)
	if b.count >= b.share {
		b.refused = true
		return pool.Buffer{}
	}
	buf, coming := l.pool.BorrowReady(l.dev, LargeSize)
	if buf != (pool.Buffer{}) {
		l.setBorrowed(b, b.count+1)
	}
	b.refused = !coming
	return buf
}

func (l *Link) updateShare(b *borrowing) {
	b.share = int(min(MaxDepth, max(1, l.pool.Share(l.dev)/LargeSize)))
}

func (l *Link) setBorrowed(b *borrowing, count int) {
	if change := min(count, 1) - min(b.count, 1); change != 0 {
		l.pool.AddBorrowers(l.dev, change)
	}
	b.count = count
}

func (l *Link) disown(b *borrowing) {
	b.refused = false
	l.setBorrowed(b, b.count-1)
}

func (l *Link) giveBack(b *borrowing, buf pool.Buffer) {
	l.disown(b)
	buf.Release()
}

func (l *Link) receivedBulk() {
	l.rx.large.used = true
	l.rx.tooSmall++
	if l.rx.tooSmall >= growAfter {
		l.rx.wantLarge = true
	}
}

func (l *Link) sentBulk() { l.tx.large.used = true }

// Trim gives back the memory of each direction that has moved no bulk data since the last
// call. It reports whether either end may still hold some, which a later call would find.
func (l *Link) Trim() (again bool) {
	rx, tx := &l.rx, &l.tx
	if !rx.large.used {
		// A posted receive cannot be withdrawn, so the peer has to fill it.
		rx.shrink, rx.wantLarge = rx.shrink || rx.wantLarge && rx.large.count > 0, false
	}
	if !tx.large.used {
		for _, buf := range tx.spare {
			l.giveBack(&tx.large, buf)
		}
		tx.spare = nil
		for l.kept.buffers > 0 { // their credits may never come
			l.giveBack(&tx.large, l.evict())
		}
		l.kept.trim()
	}
	if l.kept.credited > tx.lastCut {
		tx.cut = 0
	}
	// Cut frames have the peer borrow, and only a link that polls hears that it wants to shrink.
	peerMayHold := tx.peerLargeMap != 0 || tx.cut >= growAfter
	again, rx.tooSmall = rx.large.used || tx.large.used || tx.large.count+rx.large.count > 0 || peerMayHold, 0
	for _, b := range [...]*borrowing{&rx.large, &tx.large} {
		b.used, b.refused = false, false
		l.updateShare(b)
	}
	return again
}

// RegisteredBytes returns how much of the pool's memory the link holds.
func (l *Link) RegisteredBytes() int64 {
	if l.state == stopped {
		return 0
	}
	return int64(len(l.reserved.Bytes()) + (l.rx.large.count+l.tx.large.count)*LargeSize)
}
