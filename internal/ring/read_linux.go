package ring

import (
	"github.com/sluice-rdma/sluice/internal/bulk"
	"github.com/sluice-rdma/sluice/internal/fault"
	"github.com/sluice-rdma/sluice/internal/path"
	"github.com/sluice-rdma/sluice/internal/prefetch"
	"github.com/sluice-rdma/sluice/internal/race"
	"github.com/sluice-rdma/sluice/internal/release"
	"github.com/sluice-rdma/sluice/internal/wire"
)

const wakeEvery = 2 << 10

type reader struct {
	ring    *[ringSize]byte
	control *control
	// position is that of the record in hand, or else of the next one.
	position uint32
	// rest is the unread part of the record in hand, and next the position after it.
	rest []byte
	next uint32
}

// Read implements path.Path.
func (r *Ring) Read(p []byte, offset uint64) (int, error) {
	in := &r.in
	// The peer's end is looked at first, because its last record comes before that.
	ended, start := r.silent.Load(), in.position
	n, faulted := r.copyOut(p, offset)
	if in.position != start {
		// A writer sleeps only on a full ring, which takes many times wakeEvery to read. So most Reads
		// can do without the fence that makes sure of seeing it.
		if (in.position^start)&^(wakeEvery-1) != 0 {
			in.control.released.Store(in.position)
		} else {
			release.Store32(&in.control.released, in.position)
		}
		if in.control.writer.Load() != 0 {
			r.ringFor(&in.control.writer)
		}
	}
	switch {
	case n > 0:
	case faulted:
		return 0, fault.Err
	case r.broken != nil:
		return 0, r.broken
	case ended && r.Unread() == 0:
		return 0, path.ErrDone
	}
	return n, nil
}

func (r *Ring) copyOut(p []byte, offset uint64) (n int, faulted bool) {
	before := fault.Arm()
	faulted = true
	defer func() {
		fault.Disarm(before)
		if faulted {
			fault.Confirm(recover())
		}
	}()
	for in := &r.in; n < len(p) && (len(in.rest) > 0 || r.takeRecord(offset+uint64(n))); {
		if len(in.rest) > len(p)-n {
			in.rest = in.rest[bulk.Copy(p[n:], in.rest):]
			return len(p), false
		}
		n += bulk.Copy(p[n:], in.rest)
		in.rest, in.position = in.rest[:0], in.next
	}
	return n, false
}

// peek returns the header of the next record with its position, or zero.
func (in *reader) peek() (header uint64, position uint32) {
	header = headerAt(in.ring, in.position).Load()
	if header == wrap {
		return headerAt(in.ring, 0).Load(), 0
	}
	return header, in.position
}

// takeRecord leaves a record for a later offset: the bytes before that come on TCP.
func (r *Ring) takeRecord(offset uint64) bool {
	in := &r.in
	header, position := in.peek()
	size := uint32(header)
	in.position = position
	if header == 0 || uint32(header>>32) != uint32(offset) && size != 0 {
		return false
	}
	start := bytesAt(position, size)
	if size == 0 || size > maxRecord || start+padded(size)+headerSize > ringSize {
		r.broken = wire.Violation("it wrote a record that does not fit the ring")
		return false
	}
	race.Received()
	in.next = start + padded(size)
	in.rest = in.ring[start:][:size]
	return true
}

// Unread implements path.Path. It counts the first record alone.
func (r *Ring) Unread() int {
	if n := len(r.in.rest); n > 0 {
		return n
	}
	header, _ := r.in.peek()
	return int(min(uint32(header), maxRecord))
}

func (r *Ring) hasInput(offset uint64) bool {
	if len(r.in.rest) > 0 {
		return true
	}
	header, position := r.in.peek()
	if header == 0 {
		return r.silent.Load()
	}
	// The record's other lines travel while the waiter finds its way back to Read.
	prefetch.ForRead(r.in.ring[position:min(position+2*headerSize+min(uint32(header), fetchAhead), ringSize)])
	return uint32(header>>32) == uint32(offset) || uint32(header) == 0
}
