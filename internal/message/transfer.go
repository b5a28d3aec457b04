package message

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"syscall"

	"github.com/sluice-rdma/sluice/internal/rc"
	"github.com/sluice-rdma/sluice/internal/remote"
	"github.com/sluice-rdma/sluice/internal/wire"
)

// A Range is local memory, with its place in a window of the peer's.
type Range struct {
	Local  []byte
	Window uint64
	Offset uint64
}

// requesting is part of a Conn, whose mu guards it.
type requesting struct {
	// keys are those of the peer's windows that a device can reach, with that many segments in all.
	keys     map[uint64]*keys
	segments int
	requests map[uint32]*request
	lastTag  uint32
	// abandoned counts the writes that were given up, and that the peer may still be applying.
	abandoned int
}

type keys struct {
	id       uint64
	epoch    uint32
	segments []rc.Piece
	// users counts the transfers that the device may have, and revoked says that the owner waits for those.
	users   int
	revoked bool
}

// A request is a transfer that the peer's library serves. Its target is the memory of a read.
type request struct {
	target
	writes bool
	// answer is set with done. abandoned says that the call has returned without it.
	done, abandoned bool
	answer          error
}

// A Batch is one call's ranges, and memory for it that lasts from call to call.
type Batch struct {
	Ranges []Range
	pieces []rc.Piece
	used   []*keys
	frame  []byte
	bufs   [][]byte
	// spare is a request that the Conn no longer knows.
	spare *request
}

var batches = sync.Pool{New: func() any { return new(Batch) }}

// NewBatch returns an empty one, which Transfer takes.
func NewBatch() *Batch { return batches.Get().(*Batch) }

// Add adds a range that is within its window. It is cut where a segment ends.
func (b *Batch) Add(r Range) {
	for {
		part := r
		part.Local = r.Local[:min(uint64(len(r.Local)), 1<<segmentShift-r.Offset%(1<<segmentShift))]
		b.Ranges = append(b.Ranges, part)
		r.Local, r.Offset = r.Local[len(part.Local):], r.Offset+uint64(len(part.Local))
		if len(r.Local) == 0 {
			return
		}
	}
}

// Release is for a batch that will not be transferred.
func (b *Batch) Release() {
	clear(b.Ranges)
	clear(b.pieces)
	clear(b.used)
	clear(b.bufs)
	b.Ranges, b.pieces, b.used, b.bufs = b.Ranges[:0], b.pieces[:0], b.used[:0], b.bufs[:0]
	batches.Put(b)
}

// Transfer reads or writes the ranges: by the device if it has keys for all, and otherwise through the
// peer's library. When it returns, nothing touches their memory, unless the error matches
// remote.ErrStillInUse.
func (c *Conn) Transfer(ctx context.Context, writes bool, b *Batch) error {
	defer b.Release()
	if err := ctx.Err(); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.transferError(c.outputError()); err != nil || len(b.Ranges) == 0 {
		return err
	}
	if p := c.useKeys(b); p != nil {
		op := rc.Read
		if writes {
			op = rc.Write
		}
		c.mu.Unlock()
		err := p.Move(ctx, op, b.pieces)
		c.mu.Lock()
		c.releaseKeys(b)
		if writes && err != nil && p.Err() != nil {
			c.post(le.AppendUint32(c.control(ctlFence), p.Epoch()))
		}
		if err == nil || errors.Is(err, remote.ErrStillInUse) || errors.Is(err, syscall.EFAULT) {
			return err
		}
		if err := ctx.Err(); err != nil {
			return err
		}
	}

	// The owner checks each request whole. One of several must not change anything before that.
	if len(b.Ranges) > maxRanges && slices.ContainsFunc(b.Ranges, func(r Range) bool { return r.Window != b.Ranges[0].Window }) {
		if err := c.requestAll(ctx, b, writes, true); err != nil {
			return err
		}
	}
	return c.requestAll(ctx, b, writes, false)
}

func (c *Conn) requestAll(ctx context.Context, b *Batch, writes, onlyChecks bool) (err error) {
	for rest := b.Ranges; len(rest) > 0 && err == nil; rest = rest[min(len(rest), maxRanges):] {
		err = c.request(ctx, b, rest[:min(len(rest), maxRanges)], writes, onlyChecks)
	}
	return err
}

// transferError says that a peer's close has closed its windows too.
func (c *Conn) transferError(err error) error {
	if err == io.EOF || errors.Is(err, syscall.EPIPE) {
		return fmt.Errorf("%w: %w", ErrWindowClosed, errPeerClosed)
	}
	return err
}

// useKeys makes b's pieces, and returns the path for them, or nil.
func (c *Conn) useKeys(b *Batch) *rc.Path {
	if len(c.keys) == 0 || c.abandoned > 0 {
		return nil
	}
	p := c.devicePath()
	var k *keys
	for i := 0; p != nil && i < len(b.Ranges); i++ {
		r := &b.Ranges[i]
		if k == nil || k.id != r.Window {
			k = c.keys[r.Window]
			if k == nil || k.epoch != p.Epoch() {
				p = nil
				break
			}
			k.users++
			b.used = append(b.used, k)
		}
		if segment := r.Offset >> segmentShift; len(r.Local) > 0 && segment < uint64(len(k.segments)) {
			at := k.segments[segment]
			b.pieces = append(b.pieces, rc.Piece{Local: r.Local, Addr: at.Addr + r.Offset%(1<<segmentShift), Key: at.Key})
		} else if len(r.Local) > 0 {
			p = nil
		}
	}
	if p == nil {
		c.releaseKeys(b)
	}
	return p
}

func (c *Conn) releaseKeys(b *Batch) {
	for _, k := range b.used {
		k.users--
		if k.users == 0 && k.revoked {
			c.post(le.AppendUint64(c.control(ctlRevoked), k.id))
		}
	}
}

func (c *Conn) keysArrived(id uint64, epoch uint32, b []byte) error {
	if c.keys == nil {
		c.keys = map[uint64]*keys{}
	}
	old := c.keys[id]
	if old != nil {
		c.segments -= len(old.segments)
	}
	c.segments += len(b) / keySize
	if len(b) == 0 || len(b)%keySize != 0 || c.segments > 2*MaxWindows {
		return wire.Violation("it sent keys that are malformed, or has too many windows open")
	}
	k := &keys{id: id, epoch: epoch}
	for ; len(b) > 0; b = b[keySize:] {
		k.segments = append(k.segments, rc.Piece{Addr: le.Uint64(b), Key: le.Uint32(b[8:])})
	}
	c.keys[id] = k
	c.startServing() // to answer a Revoke
	return nil
}

func (c *Conn) revokeArrived(id uint64) {
	k := c.keys[id]
	if k != nil {
		delete(c.keys, id)
		k.revoked, c.segments = true, c.segments-len(k.segments)
	}
	if k == nil || k.users == 0 {
		c.post(le.AppendUint64(c.control(ctlRevoked), id))
	}
}

// request has the peer's library serve ranges. It needs mu, and drops that while it waits.
func (c *Conn) request(ctx context.Context, b *Batch, ranges []Range, writes, onlyChecks bool) error {
	if err := cmp.Or(ctx.Err(), c.await(ctx, func() bool { return len(c.requests) < maxRequests })); err != nil {
		return c.transferError(err)
	}
	if c.requests == nil {
		c.requests = map[uint32]*request{}
	}
	c.lastTag++
	for c.requests[c.lastTag] != nil {
		c.lastTag++
	}
	tag, r := c.lastTag, b.spare
	b.spare = nil
	if r == nil {
		r = new(request)
	}
	*r = request{writes: writes}
	frame := le.AppendUint32(append(b.frame[:0], 0, 0, 0, 0, ctlRead), tag)
	clear(b.bufs)
	b.bufs = b.bufs[:0]
	for _, at := range ranges {
		if onlyChecks {
			at.Local = nil
		}
		frame = le.AppendUint32(le.AppendUint64(le.AppendUint64(frame, at.Window), at.Offset), uint32(len(at.Local)))
		b.bufs, r.left = append(b.bufs, at.Local), r.left+int64(len(at.Local))
	}
	le.PutUint32(frame, prefix(kindControl, len(frame)-PrefixSize))
	var sources [][]byte
	b.frame = frame
	if r.writes {
		frame[PrefixSize], sources = ctlWrite, b.bufs
	} else {
		r.bufs = b.bufs
	}
	c.requests[tag] = r

	c.mu.Unlock()
	sent, err := c.sendBytes(ctx, kindWriteData, tag, frame, sources, nil)
	c.mu.Lock()

	switch {
	case !sent:
		if len(c.requests) == maxRequests { // no frame will tell those who wait for the place, and one may be reading
			c.wake()
			c.in.hook.interrupt()
		}
		delete(c.requests, tag)
	case err != nil:
		c.post(le.AppendUint32(c.control(ctlAbandon), tag))
	default:
		err = c.await(ctx, func() bool { return r.done })
	}
	c.drop(&r.target, err)
	if err == nil {
		b.spare = r
		return cmp.Or(r.answer, r.err)
	}
	if sent && !r.done {
		r.abandoned = true
		if r.writes {
			c.abandoned++
		}
		go c.outwait(r)
	}
	return c.transferError(err)
}

// outwait lets the peer get rid of its answer to a request that was given up.
func (c *Conn) outwait(r *request) {
	c.mu.Lock()
	defer c.mu.Unlock()
	_ = c.await(context.Background(), func() bool { return r.done }) // or else nothing more comes
}

func (c *Conn) doneArrived(tag uint32, status byte) error {
	r := c.requests[tag]
	if r == nil || int(status) >= len(statusErrors) || status == statusOK && !r.writes && r.left > 0 {
		return wire.Violation("it ended a transfer that was not under way, or not complete")
	}
	delete(c.requests, tag)
	r.done, r.answer = true, statusErrors[status]
	if r.abandoned && r.writes {
		c.abandoned--
	}
	return nil
}
