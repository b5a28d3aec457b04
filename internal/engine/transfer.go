package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"

	"github.com/sluice-rdma/sluice/internal/link"
	"github.com/sluice-rdma/sluice/internal/message"
	"github.com/sluice-rdma/sluice/internal/remote"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A transfer is a READ, a bind or an invalidation, with the call that waits for it.
type transfer struct {
	link.Transfer
	waiter waiter
	// window is the id of the window that is read, on a message connection.
	window uint64
	// done says that the device has finished with it, and err why that was too early.
	done bool
	err  error
}

// Memory returns the registrar for the device of the fast path, or of the last one.
func (c *Conn) Memory() remote.Memory {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.path.memory
}

// CheckRemote says why that path can neither Expose nor Fetch, or returns nil.
func (c *Conn) CheckRemote(trustPeers bool) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.path.checkRemote(trustPeers)
}

func (p *path) checkRemote(trustPeers bool) error {
	if !p.canTransfer {
		return fmt.Errorf("device %s has no READ, or its queues leave no room for one", p.memory.Device.Name())
	}
	return p.memory.Check(trustPeers)
}

// Remote is Memory for a fast path that is in use and passes CheckRemote, if there is one.
func (c *Conn) Remote(trustPeers bool) (remote.Memory, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.path.memory, !c.link.Stopped() && c.path.checkRemote(trustPeers) == nil
}

// checkPath says why the fast path in use cannot take work on r, or returns nil.
func (c *Conn) checkPath(r *remote.Registration) error {
	switch {
	case c.stream.Closed():
		return net.ErrClosed
	case c.failed():
		return c.stream.Err()
	case c.link.Stopped() || r.Device != c.path.memory.Device || !c.path.canTransfer:
		return ErrPathChanged
	}
	return nil
}

// A Range is where a READ finds the peer's bytes.
type Range struct {
	Addr uint64
	Key  uint32
	// Epoch names the fast path that the key is for.
	Epoch uint32
	// Window is zero, except on a message connection.
	Window uint64
}

// Fetch fills dst, which target was made for, from the peer's memory. When it returns, the
// device is done with dst, unless the error matches remote.ErrStillInUse.
func (c *Conn) Fetch(ctx context.Context, dst []byte, target *remote.Registration, from Range) error {
	landing, standsIn := target.Landing(dst)
	t := &transfer{window: from.Window}
	t.Work = verbs.SendWR{Op: verbs.OpRead, Buf: landing, Region: target.Region, RemoteAddr: from.Addr, RemoteKey: from.Key}
	c.mu.Lock()
	if t.window != 0 && c.watch.poller == nobody {
		c.progress() // the window may have been closed while nobody polled
	}
	err := c.checkPath(target)
	if err == nil && from.Epoch != c.path.epoch {
		err = ErrPathChanged
	}
	if err == nil {
		err = c.run(ctx, t)
	} else if c.failed() {
		err = c.transferError(t)
	}
	c.ensureWatched()
	c.mu.Unlock()
	if errors.Is(err, remote.ErrStillInUse) {
		target.Quarantine()
	}
	if err == nil && standsIn {
		copy(dst, landing)
	}
	return err
}

// run waits for t, on a link that has not stopped. A READ is not empty.
func (c *Conn) run(ctx context.Context, t *transfer) error {
	defer c.ensureWatched()
	p, memory := c.path, t.Work.Buf
	if err := c.begin(t); err != nil {
		return err
	}
	t.waiter.setContext(ctx)
	defer t.waiter.removeHook()
	for !t.done && !p.link.Stopped() {
		err := t.waiter.cancelled()
		if err == nil {
			c.wait(&t.waiter)
			continue
		}
		t.waiter.clearContext()
		c.cancel(t, err)
		// A device needs no process to finish a READ, but shared memory needs the peer's.
		if shared := c.link.SharedMemory(); shared != nil && t.Work.Op == verbs.OpRead {
			shared.AbandonReads(memory)
			return t.err
		}
	}
	if t.done {
		return t.err
	}
	if err := c.awaitTeardown(p); err != nil {
		return fmt.Errorf("%w (%w)", cmp.Or(c.stream.Err(), p.link.Err()), err)
	}
	return c.transferError(t)
}

// transferError says why the connection cannot run t. After an orderly close, the
// disconnect that follows is not the reason.
func (c *Conn) transferError(t *transfer) error {
	switch {
	case !c.failed():
		return ErrPathChanged
	case c.messages == nil:
		return c.stream.Err()
	case t.window != 0 && c.stream.PeerClosed() && !c.stream.Closed():
		return fmt.Errorf("%w: %w", message.ErrWindowClosed, c.stream.OutputEnd())
	}
	return c.stream.OutputEnd()
}

func (c *Conn) begin(t *transfer) error {
	if t.window != 0 {
		if err := c.messages.windows.BeginRead(t.window); err != nil {
			return err
		}
	}
	if c.transfers == nil {
		c.transfers = map[*link.Transfer]*transfer{}
	}
	c.transfers[&t.Transfer] = t
	c.link.Begin(&t.Transfer)
	c.transmit()
	return nil
}

// cancel posts no more of t. It ends once the pieces in flight have.
func (c *Conn) cancel(t *transfer, why error) {
	if t.err == nil {
		t.err = why
	}
	t.Cancel()
	if t.Idle() {
		c.endTransfer(t)
	}
}

func (c *Conn) endFinishedTransfers() {
	for {
		finished := c.link.Finished()
		if finished == nil {
			return
		}
		if t := c.transfers[finished]; t != nil { // or it was cancelled just after its last piece
			c.endTransfer(t)
		}
	}
}

func (c *Conn) endTransfer(t *transfer) {
	delete(c.transfers, &t.Transfer)
	t.done = true
	if t.window != 0 {
		c.messages.windows.EndRead(t.window)
	}
	c.wake(&t.waiter)
}
