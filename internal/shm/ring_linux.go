package shm

import (
	"encoding/binary"
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// A record is a header word, four unused bytes and a body, padded to a multiple
// of recordAlign. The consumer waits on the header itself, so that a message
// costs it no cache line but the message's own. Positions count bytes and wrap
// at 2³².
const (
	recordHeaderSize = 8
	recordAlign      = 16
	kindShift        = 24
	maxMessageSize   = 128 << 10
)

type recordKind uint32

const (
	recordNone recordKind = iota
	recordSend
	recordRead // address (8), key (4), size (4)
	recordData // the next piece of the oldest READ
	recordWrap // the next record is at the start of the ring
)

const readRequestSize = 16

func recordSize(body int) uint32 {
	return uint32(recordHeaderSize+body+recordAlign-1) &^ (recordAlign - 1)
}

var errCorrupt = errors.New("the peer corrupted the shared memory")

type producer struct {
	mem  []byte
	ctl  *control
	head uint32
	// runway is how many bytes from head on are known to be free, resident and no place to wrap.
	runway uint32
	// released is the last value seen in ctl.
	released uint32
	// largest follows the size of recent records: up at once, and down slowly.
	largest uint32
	// extent is how much of the ring, from its start, counts as resident in budget.
	extent uint32
	budget *budget
}

// An early wrap keeps traffic within the ring's first pages, and so in the cache. It is
// considered at each earlyWrapStep. Until the consumer has followed, the ring holds only what
// lies before the wrap: earlyWrapRecords of the recent size, or if it was empty, leastWrap.
const (
	earlyWrapStep    = 2048
	earlyWrapRecords = 32
	leastWrap        = 16 << 10
)

var (
	pageSize = uint32(os.Getpagesize())
	// restingExtent is the part of a ring that is never trimmed.
	restingExtent = max(pageSize, 8<<10)
)

// put adds a record whose body is a followed by b, if there is room.
func (p *producer) put(kind recordKind, a, b []byte) bool {
	size := recordSize(len(a) + len(b))
	p.largest = max(size, p.largest-p.largest/16)
	var skip uint32
	if size >= p.runway {
		var ok bool
		skip, ok = p.place(size)
		if !ok {
			return false
		}
	}

	off := p.head % ringSize
	at := (off + skip) % ringSize
	record := p.mem[at : at+size+recordHeaderSize]
	// The next header must read as empty before this one is seen. The consumer spins on
	// the first cache line, and takes it back after each store, so that line comes last.
	binary.LittleEndian.PutUint32(record[size:], 0)
	copy(record[recordHeaderSize+len(a):], b)
	copy(record[recordHeaderSize:], a)
	wordAt(record, 0).store(uint32(kind)<<kindShift | uint32(len(a)+len(b)))
	if skip > 0 {
		wordAt(p.mem, off).store(uint32(recordWrap) << kindShift)
	}
	p.head += skip + size
	p.runway -= min(p.runway, size)
	return true
}

// holds reports whether put would succeed.
func (p *producer) holds(body int) bool {
	size := recordSize(body)
	if size < p.runway {
		return true
	}
	_, ok := p.place(size)
	return ok
}

// place finds room for a record, at the head or, after skip bytes, at the start of the ring.
func (p *producer) place(size uint32) (skip uint32, ok bool) {
	off := p.head % ringSize
	end := off + size
	p.runway = 0
	if (end >= p.extent || end/earlyWrapStep != off/earlyWrapStep) && p.wraps(off, size) {
		skip, end = ringSize-off, size
	}
	if !p.fits(skip + size) {
		return 0, false
	}
	if end >= p.extent {
		p.setExtent(wholePages(end))
	}
	if skip == 0 {
		free := ringSize - recordHeaderSize - (p.head - p.released)
		p.runway = min(free, (end/earlyWrapStep+1)*earlyWrapStep-off)
	}
	return skip, true
}

// wraps reports whether a record belongs at the start of the ring. It may have to wait there
// only if the ring, or the budget, has no more to give.
func (p *producer) wraps(off, size uint32) bool {
	if off+size >= ringSize {
		return true
	}
	if want := earlyWrapRecords * max(size, p.largest); want <= off && p.fits(ringSize-off+want) {
		return true
	}
	if off < max(leastWrap, size+recordHeaderSize) {
		return false
	}
	return off+size >= p.extent && (p.budget.spent() || !p.budget.ample() && p.drained())
}

// drained reports whether the consumer is done with every record.
func (p *producer) drained() bool {
	p.fits(ringSize) // refreshes released
	return p.released == p.head
}

func (p *producer) setExtent(extent uint32) {
	p.budget.resident.Add(int64(extent) - int64(p.extent))
	p.extent, p.runway = extent, 0
}

// fits reports whether n more bytes, and the header after them, are free. A
// false position from the peer can only make this process overwrite what the
// peer has not read.
func (p *producer) fits(n uint32) bool {
	if p.head-p.released+n+recordHeaderSize <= ringSize {
		return true
	}
	if released := p.ctl.released.load(); p.head-released <= ringSize {
		p.released = released
	}
	return p.head-p.released+n+recordHeaderSize <= ringSize
}

// tighten trims a ring that is in use, if it is empty just now, to two of its recent records.
func (p *producer) tighten() {
	if p.drained() {
		p.trim(wholePages(max(leastWrap, p.largest) + p.largest))
	}
}

// wholePages returns the extent that a record needs if it ends at end.
func wholePages(end uint32) uint32 { return (end/pageSize + 1) * pageSize }

// trim gives back the pages from keep on, other than those still unread.
func (p *producer) trim(keep uint32) {
	if p.extent <= keep {
		return
	}
	drained := p.drained()
	from, to := p.head%ringSize, p.released%ringSize
	free := [][2]uint32{{from, to}}
	if to <= from {
		free = [][2]uint32{{from, ringSize}, {0, to}}
	}
	for _, span := range free {
		if lo, hi := max(keep, (span[0]+pageSize-1)/pageSize*pageSize), span[1]/pageSize*pageSize; lo < hi {
			_ = unix.Madvise(p.mem[lo:hi], unix.MADV_REMOVE) // freed pages read as zeros, which is an empty header
		}
	}
	if drained { // otherwise the next trim has more to free
		p.setExtent(keep)
	}
}

func (p *producer) needsTrim() bool { return p.extent > restingExtent }

type consumer struct {
	mem  []byte
	ctl  *control
	next uint32
}

func (c *consumer) empty() bool { return wordAt(c.mem, c.next%ringSize).load() == 0 }

// get returns the next record, or recordNone. The body stays in place until its
// position is released.
func (c *consumer) get() (kind recordKind, body []byte, start uint32, err error) {
	start = c.next
	off := start % ringSize
	header := wordAt(c.mem, off).load()
	if header == 0 {
		return recordNone, nil, start, nil
	}
	if header == uint32(recordWrap)<<kindShift && off != 0 {
		c.next += ringSize - off
		off = 0
		header = wordAt(c.mem, 0).load()
	}
	kind, n := recordKind(header>>kindShift), int(header&(1<<kindShift-1))
	if kind == recordNone || kind >= recordWrap || n > maxMessageSize || off+recordSize(n) >= ringSize {
		return recordNone, nil, start, errCorrupt
	}
	c.next += recordSize(n)
	return kind, c.mem[off+recordHeaderSize:][:n:n], start, nil
}
