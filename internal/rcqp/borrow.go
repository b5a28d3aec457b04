package rcqp

import (
	"time"

	"github.com/sluice-rdma/sluice/internal/coarse"
	"github.com/sluice-rdma/sluice/internal/pool"
)

// Pinned memory follows traffic. Each direction borrows large buffers while it
// moves bulk data, up to its share of the pool, and gives them back when it has
// moved none for one to two ticks of trimClock.
var trimClock = coarse.Every(500 * time.Millisecond)

// growAfter is how many frames in a row must be cut short before large receives
// are worth their memory.
const growAfter = 4

// A borrowing is the account of one direction.
type borrowing struct {
	count int
	// share is the most that it should hold. It is updated at each tick.
	share int
	// refused stops it from asking the pool for every frame.
	refused bool
	used    bool // since the last tick
}

func (q *QP) borrow(b *borrowing) pool.Buffer {
	if b.refused || q.err != nil {
		return pool.Buffer{}
	}
	q.scheduleTrim()
	if q.updateShare(b); b.count < b.share {
		// This may be the goroutine that all connections share, so it must not
		// wait for a driver.
		buf, coming := q.pool.BorrowReady(q.dev, LargeSize)
		if buf != (pool.Buffer{}) {
			q.own(b)
		}
		b.refused = !coming
		return buf
	}
	b.refused = true
	return pool.Buffer{}
}

func (q *QP) updateShare(b *borrowing) {
	b.share = int(min(MaxDepth, max(1, q.pool.Share(q.dev)/LargeSize)))
}

func (q *QP) own(b *borrowing) {
	if b.count++; b.count == 1 {
		q.pool.AddBorrowers(1)
	}
}

func (q *QP) disown(b *borrowing) {
	b.refused = false
	if b.count--; b.count == 0 {
		q.pool.AddBorrowers(-1)
	}
}

func (q *QP) giveBack(b *borrowing, buf pool.Buffer) {
	q.disown(b)
	buf.Release()
}

// bulky reports whether large messages have moved since the last tick.
func (q *QP) bulky() bool { return q.rx.large.used || q.tx.large.used }

func (q *QP) sawBulk() {
	if q.rx.cutShort++; q.rx.cutShort >= growAfter {
		q.rx.wantLarge = true
	}
	q.usedLarge(&q.rx.large)
}

func (q *QP) usedLarge(b *borrowing) {
	b.used = true
	q.scheduleTrim()
}

func (q *QP) scheduleTrim() {
	if !q.trimPending {
		q.trimPending = true
		trimClock.Next((*trimmer)(q))
	}
}

type trimmer QP

func (t *trimmer) Tick() {
	q := (*QP)(t)
	q.Lock()
	defer q.Unlock()
	if q.trimPending = false; q.err != nil {
		return
	}
	rx, tx := &q.rx, &q.tx
	active := q.bulky()
	if !rx.large.used {
		// A posted receive cannot be withdrawn, so the peer has to fill it.
		rx.shrink, rx.wantLarge = rx.shrink || rx.wantLarge && rx.large.count > 0, false
	}
	if !tx.large.used {
		for _, buf := range tx.spare {
			q.giveBack(&tx.large, buf)
		}
		tx.spare = nil
		q.qp.Trim()
	}
	for _, b := range [...]*borrowing{&rx.large, &tx.large} {
		b.used, b.refused = false, false
		q.updateShare(b)
	}
	if active || tx.large.count > 0 {
		q.scheduleTrim()
	}
	q.Pump()
}
