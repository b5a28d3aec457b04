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
	l.rx.large.used, l.trimDue = true, true
	l.rx.tooSmall++
	if l.rx.tooSmall >= growAfter {
		l.rx.wantLarge = true
	}
}

// SentBulk notes that the peer is being sent much data, in frames or by its own READs.
func (l *Link) SentBulk() { l.tx.large.used, l.trimDue = true, l.state != stopped }

// Bulk reports whether large frames have moved since the last Trim.
func (l *Link) Bulk() bool { return l.rx.large.used || l.tx.large.used }

// NeedsTrim reports whether the link may hold memory that a later Trim would give back.
func (l *Link) NeedsTrim() bool { return l.trimDue }

// Trim gives back the memory of each direction that has moved no bulk data since the
// last call. A frame may be owed afterwards.
func (l *Link) Trim() {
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
	}
	if l.shared != nil {
		l.shared.Trim(tx.large.used)
	}
	l.trimDue, rx.tooSmall = l.Bulk() || tx.large.count > 0 || l.shared != nil && l.shared.NeedsTrim(), 0
	for _, b := range [...]*borrowing{&rx.large, &tx.large} {
		b.used, b.refused = false, false
		l.updateShare(b)
	}
}

// RegisteredBytes returns how much of the pool's memory the link holds.
func (l *Link) RegisteredBytes() int64 {
	if l.state == stopped {
		return 0
	}
	return int64(len(l.reserved.Bytes()) + (l.rx.large.count+l.tx.large.count)*LargeSize)
}
