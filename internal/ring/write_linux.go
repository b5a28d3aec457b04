package ring

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/internal/bulk"
	"github.com/sluice-rdma/sluice/internal/fault"
	"github.com/sluice-rdma/sluice/internal/path"
	"github.com/sluice-rdma/sluice/internal/prefetch"
	"github.com/sluice-rdma/sluice/internal/race"
	"github.com/sluice-rdma/sluice/internal/release"
	"github.com/sluice-rdma/sluice/internal/wire"
)

// A ring holds records: a header, and bytes padded to its size. The header is the record's size,
// and above that the low half of its offset in the stream. It is stored last, and the next one is
// zero by then. So a reader needs no cursor of the writer's, and a small message is one cache line.
const (
	headerSize = 8
	// wrap, in place of a size, says that the next record is at the start of the ring.
	wrap = 1<<32 - 1
	// maxRecord cuts a large write up, so that the reader's copy overlaps the writer's.
	maxRecord = 16 << 10
	// minRecord keeps a write from being cut into crumbs by a ring that is nearly full.
	minRecord = 1 << 10
	// From alignedFrom on, a record's bytes start a cache line, which makes both copies faster.
	alignedFrom = 1 << 10
	// overhead is the most that a record needs besides its bytes, with the next header.
	overhead = lineSize + 2*headerSize

	// The writer prefetches claimAhead bytes of free ring, and the reader fetchAhead bytes of a record.
	lineSize, claimAhead, fetchAhead = 64, 2 << 10, 256

	// minLimit is as much of a ring as a connection may always use.
	minLimit = 16 << 10
	// ampleLimit is what a ring grows to without ever filling, while memory is ample. It is faster
	// not to come back soon to lines that the peer's cache still has.
	ampleLimit = 256 << 10
)

// A writer uses the ring up to limit, and then wraps. So a ring touches only as many pages as
// its traffic needs.
type writer struct {
	ring    *[ringSize]byte
	control *control
	// position is that of the next header. The ring is known to be free from there to end.
	position, end uint32
	limit         uint32
	// claimed is where the lines end that have been prefetched.
	claimed uint32
	// filled says that the ring has been full since it last grew.
	filled bool
	// used says that a record has been written since the last trim.
	used bool
}

func padded(n uint32) uint32 { return (n + headerSize - 1) &^ (headerSize - 1) }

// bytesAt returns where the bytes of the record at position start.
func bytesAt(position, size uint32) uint32 {
	if size >= alignedFrom {
		return (position + lineSize) &^ (lineSize - 1)
	}
	return position + headerSize
}

// Write implements path.Path.
func (r *Ring) Write(bufs [][]byte, offset uint64) (int, bool) {
	w := &r.out
	want := len(bufs[0])
	for i := 1; i < len(bufs) && want < maxRecord; i++ {
		want += len(bufs[i])
	}
	size := uint32(min(want, maxRecord))
	if w.position+size+overhead > w.end {
		size = r.makeRoom(size)
		if size == 0 {
			return 0, true
		}
	}
	if fault.Gather(w.ring[bytesAt(w.position, size):][:size], bufs) != nil {
		return path.Faulted, true
	}
	r.publish(size, offset)
	return int(size), true
}

// Put implements path.Direct.
func (r *Ring) Put(p []byte, offset uint64) bool {
	w, size := &r.out, uint32(len(p))
	if len(p) > maxRecord || w.position+size+overhead > w.end {
		return false
	}
	if dst := w.ring[bytesAt(w.position, size):]; size < bulk.Min {
		if !fault.Try(dst, p) {
			return false
		}
	} else if _, err := fault.Copy(dst, p); err != nil {
		return false
	}
	r.publish(size, offset)
	return true
}

// publish makes a record of the bytes after the header.
func (r *Ring) publish(size uint32, offset uint64) {
	w := &r.out
	next := bytesAt(w.position, size) + padded(size)
	clearHeader(w.ring, next)
	race.Sending()
	release.Publish64(headerAt(w.ring, w.position), offset<<32|uint64(size))
	w.position, w.used = next, true
	if w.control.reader.Load() != 0 {
		r.ringFor(&w.control.reader)
	}
	// The store of a header waits until the record's lines have been taken from the reader's cache. So
	// take those of the next ones now, but for the line that the reader watches. The next record is likely
	// to be as large as this one, and a bulk copy is faster without.
	from, to := max(w.claimed, next+lineSize), min(next+max(claimAhead, size+overhead), w.end)
	if from < to && size < bulk.Min {
		prefetch.ForWrite(w.ring[from:to])
		w.claimed = (to + lineSize - 1) &^ (lineSize - 1)
	}
}

// makeRoom returns how many of size bytes a record can have now.
func (r *Ring) makeRoom(size uint32) uint32 {
	w := &r.out
	released := w.control.released.Load()
	if released >= ringSize || released%headerSize != 0 {
		r.Fail(wire.Violation("it released a position that is not in the ring"))
		return 0
	}
	least := min(size, minRecord) + overhead
	if released <= w.position && w.position+least > w.limit {
		// The reader has not left the start, or did not on the last lap.
		if released < least || w.filled || w.limit < ampleLimit && resident.Load() < budget()/32 {
			r.grow()
		}
		if w.position+least > w.limit && released >= least {
			clearHeader(w.ring, 0)
			headerAt(w.ring, w.position).Store(wrap)
			w.position, w.claimed = 0, 0
		}
	}
	w.end = w.limit
	if released > w.position {
		w.end = min(released, w.limit)
	}
	if w.position+least > w.end {
		w.filled = true
		return 0
	}
	return min(size, w.end-w.position-overhead)
}

func (r *Ring) grow() {
	w := &r.out
	if w.limit < ringSize && resident.Load() < budget() {
		resident.Add(int64(w.limit))
		w.limit, w.filled = 2*w.limit, false
	}
}

func (w *writer) empty() bool { return w.control.released.Load() == w.position }

// Trim implements path.Path. It gives back the pages of a ring that has been empty and unused
// since the last call, but for the one that the reader watches.
func (r *Ring) Trim() (again bool) {
	w := &r.out
	idle := !w.used && w.empty()
	w.used = false
	if !idle || w.limit == minLimit {
		return !idle
	}
	page := uint32(os.Getpagesize())
	watched := w.position &^ (page - 1)
	_ = unix.Madvise(w.ring[:watched], unix.MADV_REMOVE) // or else they stay until the connection ends
	_ = unix.Madvise(w.ring[watched+page:], unix.MADV_REMOVE)
	resident.Sub(int64(w.limit - minLimit))
	w.limit, w.end, w.filled = minLimit, 0, false
	return false
}

// End implements path.Path. The end of the TCP connection says all.
func (*Ring) End(uint64) bool { return true }

// Leave implements path.Path. What is in the ring is at the peer.
func (*Ring) Leave() ([]byte, bool) { return nil, true }
