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
	// released is the last value seen in ctl.
	released uint32
	// largest follows the size of recent records: up at once, and down slowly.
	largest uint32
	// touched is the highest offset written since the last trim.
	touched uint32
}

// An early wrap keeps light traffic within the ring's first pages, and so in
// the cache. It is considered at each earlyWrapStep, and taken if it leaves room
// for earlyWrapRecords of the recent size.
const (
	earlyWrapStep    = 2048
	earlyWrapRecords = 32
)

// put adds a record whose body is a followed by b, if there is room.
func (p *producer) put(kind recordKind, a, b []byte) bool {
	size := recordSize(len(a) + len(b))
	p.largest = max(size, p.largest-p.largest/16)
	off := p.head % ringSize
	skip := uint32(0)
	if off+size >= ringSize || (off+size)/earlyWrapStep != off/earlyWrapStep && p.wrapsEarly(off) {
		skip = ringSize - off
	}
	if !p.fits(skip + size) {
		return false
	}

	at := (off + skip) % ringSize
	body := p.mem[at+recordHeaderSize : at+size]
	copy(body[copy(body, a):], b)
	// The next header must read as empty before this one is seen.
	binary.LittleEndian.PutUint32(p.mem[at+size:], 0)
	wordAt(p.mem, at).store(uint32(kind)<<kindShift | uint32(len(a)+len(b)))
	if skip > 0 {
		wordAt(p.mem, off).store(uint32(recordWrap) << kindShift)
	}
	p.head += skip + size
	p.touched = max(p.touched, at+size)
	return true
}

func (p *producer) wrapsEarly(off uint32) bool {
	want := earlyWrapRecords * p.largest
	return want <= off && p.fits(ringSize-off+want)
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

// trim gives back the pages that a burst touched, other than those still unread.
func (p *producer) trim() {
	page := uint32(os.Getpagesize())
	keep := max(page, 8<<10)
	if p.touched <= keep {
		return
	}
	p.fits(ringSize) // refreshes released
	from, to := p.head%ringSize, p.released%ringSize
	free := [][2]uint32{{from, to}}
	if to <= from {
		free = [][2]uint32{{from, ringSize}, {0, to}}
	}
	for _, span := range free {
		if lo, hi := max(keep, (span[0]+page-1)/page*page), span[1]/page*page; lo < hi {
			_ = unix.Madvise(p.mem[lo:hi], unix.MADV_REMOVE) // freed pages read as zeros, which is an empty header
		}
	}
	if p.released == p.head { // otherwise the next trim has more to free
		p.touched = 0
	}
}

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
