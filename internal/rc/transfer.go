package rc

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/sluice-rdma/sluice/internal/fault"
	"github.com/sluice-rdma/sluice/internal/link"
	"github.com/sluice-rdma/sluice/internal/path"
	"github.com/sluice-rdma/sluice/internal/poller"
	"github.com/sluice-rdma/sluice/internal/remote"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// ErrLost is matched by the error of a transfer or an exposure that has lost its path. The
// connection may well go on.
var ErrLost = errors.New("the connection has left the fast path of this transfer")

// Memory returns the registrar for the path's device.
func (p *Path) Memory() remote.Memory { return p.memory }

// Epoch tells the path from the connection's others. Both ends have the same.
func (p *Path) Epoch() uint32 { return p.epoch }

// CheckRemote says why the path can neither Expose nor Move, or returns nil.
func (p *Path) CheckRemote(trustPeers bool) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.cause != nil:
		return ErrLost
	case !p.link.CanTransfer():
		return fmt.Errorf("device %s has no READ, or its queues leave no room for one", p.memory.Device.Name())
	}
	return p.memory.Check(trustPeers)
}

// The operations of Move.
const (
	Read  = verbs.OpRead
	Write = verbs.OpWrite
)

// A Piece is local memory, which is not empty, with its place in the peer's.
type Piece struct {
	Local []byte
	Addr  uint64
	Key   uint32
}

// Move READs or WRITEs the pieces, which it may change. Registered memory is used in place, and any
// other is copied. When Move returns, the device is done with all of it, unless the error matches
// remote.ErrStillInUse. Without an error, what was written is in the peer's memory.
func (p *Path) Move(ctx context.Context, op verbs.Op, pieces []Piece) (err error) {
	t := transfers.Get().(*transfer)
	defer t.recycle()
	for len(pieces) > 0 && err == nil {
		pieces, err = t.plan(p, op, pieces)
		if err == nil {
			err = p.run(ctx, t)
		}
		err = t.finishRound(err)
	}
	return err
}

// A transfer is work for the device, with the call that waits for it.
type transfer struct {
	link.Transfer
	waiter *poller.Waiter
	path   *Path
	// ctx is nil once it has cancelled the transfer.
	ctx context.Context
	// queued says that the link may still refer to the transfer.
	queued bool

	// These are for one round, which uses one stand-in at most. landings are the READs into that.
	work          []verbs.SendWR
	registrations []remote.Registration
	landings      []landing
}

type landing struct{ at, local []byte }

var transfers = sync.Pool{New: func() any { return &transfer{waiter: poller.Default().NewWaiter()} }}

func (t *transfer) recycle() {
	if !t.queued {
		clear(t.work)
		t.Transfer, t.path, t.ctx, t.work = link.Transfer{}, nil, nil, t.work[:0]
		transfers.Put(t)
	}
}

// plan makes the work for the first pieces, and returns the rest.
func (t *transfer) plan(p *Path, op verbs.Op, pieces []Piece) (_ []Piece, err error) {
	var last, standIn *verbs.Region
	var room []byte
	t.work = t.work[:0]
	for ; len(pieces) > 0; pieces = pieces[1:] {
		piece := &pieces[0]
		wr := verbs.SendWR{Op: op, Buf: piece.Local, RemoteAddr: piece.Addr, RemoteKey: piece.Key}
		if last == nil || !last.Contains(wr.Buf) {
			r, lasts := p.memory.Lasting(wr.Buf, op)
			last = r.Region
			if lasts {
				t.registrations = append(t.registrations, r)
			}
		}
		wr.Region = last
		if last != nil {
			t.work = append(t.work, wr)
			continue
		}

		if standIn == nil {
			r, err := p.memory.StandIn(sizeOf(pieces), op)
			if err != nil {
				return nil, err
			}
			t.registrations, standIn, room = append(t.registrations, r), r.Region, r.Bytes
		}
		n := min(len(room), len(piece.Local))
		if n == 0 {
			break
		}
		wr.Buf, wr.Region, room = room[:n], standIn, room[n:]
		if op == verbs.OpRead {
			t.landings = append(t.landings, landing{wr.Buf, piece.Local[:n]})
		} else if _, err := fault.Copy(wr.Buf, piece.Local); err != nil {
			return nil, err
		}
		t.work = append(t.work, wr)
		if n < len(piece.Local) {
			piece.Local, piece.Addr = piece.Local[n:], piece.Addr+uint64(n)
			break
		}
	}
	return pieces, nil
}

func sizeOf(pieces []Piece) (n int) {
	for i := 0; i < len(pieces) && n < remote.MaxStandIn; i++ {
		n += min(len(pieces[i].Local), remote.MaxStandIn)
	}
	return min(n, remote.MaxStandIn)
}

func (t *transfer) finishRound(err error) error {
	for i := 0; i < len(t.landings) && err == nil; i++ {
		_, err = fault.Copy(t.landings[i].local, t.landings[i].at)
	}
	for i := range t.registrations {
		if errors.Is(err, remote.ErrStillInUse) {
			t.registrations[i].Quarantine()
		}
		t.registrations[i].Release()
	}
	clear(t.landings)
	t.landings, t.registrations = t.landings[:0], t.registrations[:0]
	return err
}

// runOne is run for a bind or an invalidation.
func (p *Path) runOne(ctx context.Context, work verbs.SendWR) error {
	t := transfers.Get().(*transfer)
	defer t.recycle()
	t.work = append(t.work, work)
	return p.run(ctx, t)
}

func (t *transfer) Arm() { t.path.Arm(0) }

func (t *transfer) Ready() bool {
	p := t.path
	p.mu.Lock()
	defer p.unlock()
	return p.until(func() bool { return t.Done() || p.link.Err() != nil }) || t.ctx != nil && t.ctx.Err() != nil
}

// abandonAfter is how long a call whose context has ended waits for the pieces in flight. Only the
// end of the path can take those back.
const abandonAfter = 250 * time.Millisecond

// run waits for the device to do t's work, or the pieces of it that had begun when ctx ended.
func (p *Path) run(ctx context.Context, t *transfer) (err error) {
	if ctx.Done() != nil {
		defer context.AfterFunc(ctx, p.bell.Ring)()
	}
	p.mu.Lock()
	if p.cause == nil {
		if t.work[0].Op == verbs.OpWrite { // whose own completion does not say that the bytes are placed
			t.work = append(t.work, p.link.EmptyRead())
		}
		t.Transfer, t.path, t.ctx = link.Transfer{Work: t.work}, p, ctx
		p.link.Begin(&t.Transfer)
		p.link.Flush()
	}
	begun := p.cause == nil
	p.transfers++
	for begun && !t.Done() && p.link.Err() == nil {
		if err == nil && ctx.Err() != nil {
			// On iWARP a WRITE that has completed may still be on its way, so the last READ stays.
			if last := len(t.Work) - 1; last >= 0 && t.Begun() && t.work[0].Op == verbs.OpWrite && p.memory.Device.Limits().IWARP {
				t.Work = t.Work[last:]
			} else {
				t.Cancel()
			}
			t.ctx, err = nil, ctx.Err()
			defer time.AfterFunc(abandonAfter, func() { p.Fail(fmt.Errorf("%w: a transfer outlasted its context", path.ErrSilent)) }).Stop()
			continue
		}
		p.unlock()
		t.waiter.Wait(t, poller.Load{Mode: p.mode, Bulk: true, Reads: true, Software: p.traits.Software}, &p.bell)
		p.mu.Lock()
	}
	p.transfers--
	done, cause := begun && t.Done(), p.link.Err()
	t.queued = begun && (!done || err != nil)
	p.unlock()
	if done {
		return err
	}
	if err == nil {
		err = fmt.Errorf("%w: %s", ErrLost, cause.Error())
	}
	if inUse := p.AwaitTeardown(); inUse != nil {
		return fmt.Errorf("%s: %w", err.Error(), inUse)
	}
	return err
}
