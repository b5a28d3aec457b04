package rc

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/sluice-rdma/sluice/internal/link"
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

// CheckRemote says why the path can neither Expose nor Fetch, or returns nil.
func (p *Path) CheckRemote(trustPeers bool) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.cause != nil:
		return ErrLost
	case !p.link.CanTransfer():
		return fmt.Errorf("device %s has no READ, or its queues leave no room for one", p.traits.Device)
	}
	return p.memory.Check(trustPeers)
}

// A Range is where a READ finds the peer's bytes.
type Range struct {
	Addr uint64
	Key  uint32
	// Epoch names the path that the key is for.
	Epoch uint32
}

// Fetch fills dst, which target was made for, from the peer's memory. When it returns, the
// device is done with dst, unless the error matches remote.ErrStillInUse.
func (p *Path) Fetch(ctx context.Context, dst []byte, target *remote.Registration, from Range) error {
	if from.Epoch != p.epoch || target.Device != p.memory.Device {
		return ErrLost
	}
	landing, standsIn := target.Landing(dst)
	err := p.run(ctx, verbs.SendWR{Op: verbs.OpRead, Buf: landing, Region: target.Region, RemoteAddr: from.Addr, RemoteKey: from.Key})
	if errors.Is(err, remote.ErrStillInUse) {
		target.Quarantine()
	}
	if err == nil && standsIn {
		copy(dst, landing)
	}
	return err
}

// A transfer is a READ, a bind or an invalidation, with the call that waits for it.
type transfer struct {
	link.Transfer
	waiter poller.Waiter
	path   *Path
	// ctx is nil once it has cancelled the transfer.
	ctx context.Context
}

var transfers = sync.Pool{New: func() any {
	t := new(transfer)
	t.waiter.Init(poller.Default())
	return t
}}

func (t *transfer) Arm() { t.path.Arm(0) }

func (t *transfer) Ready() bool {
	p := t.path
	p.mu.Lock()
	defer p.unlock()
	return p.until(func() bool { return t.Done() || p.link.Err() != nil }) || t.ctx != nil && t.ctx.Err() != nil
}

// run waits for the device to do work, or the pieces of it that had begun when ctx ended.
func (p *Path) run(ctx context.Context, work verbs.SendWR) (err error) {
	t := transfers.Get().(*transfer)
	t.Transfer, t.path, t.ctx = link.Transfer{Work: work}, p, ctx
	if ctx.Done() != nil {
		defer context.AfterFunc(ctx, p.bell.Ring)()
	}
	p.mu.Lock()
	p.transfers++
	p.link.Begin(&t.Transfer)
	p.link.Flush()
	for !t.Done() && p.link.Err() == nil {
		if err == nil && ctx.Err() != nil {
			t.Cancel()
			t.ctx, err = nil, ctx.Err()
			continue
		}
		p.unlock()
		t.waiter.Wait(t, poller.Load{Mode: p.mode, Bulk: true, Reads: true, Software: p.traits.Software}, &p.bell)
		p.mu.Lock()
	}
	p.transfers--
	done, cause := t.Done(), p.link.Err()
	p.unlock()
	if !done {
		return errors.Join(fmt.Errorf("%w: %s", ErrLost, cause.Error()), p.AwaitTeardown())
	}
	if err == nil { // or the link's queue may still have it
		t.Transfer, t.path, t.ctx = link.Transfer{}, nil, nil
		transfers.Put(t)
	}
	return err
}
