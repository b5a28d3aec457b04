package engine

import (
	"cmp"
	"context"

	"github.com/sluice-rdma/sluice/internal/remote"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// maxIdleWindows is how many invalidated windows a connection keeps for its next exposures.
const maxIdleWindows = 32

// An Exposure lets the peer read one range, until it is revoked or its path ends.
// Whoever takes it out of the path's exposures frees its window and its source.
type Exposure struct {
	Range
	c      *Conn
	path   *path
	source remote.Registration
	// window is nil if the peer has the key of the registration itself.
	window *verbs.Window
	// reusable says that the window is bound, and that invalidating it revokes the key.
	reusable bool
	// waiter is for a Close that waits for the peer.
	waiter waiter
}

// CanCopyExposures reports whether Exposure.Detach works.
func (c *Conn) CanCopyExposures() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.link.SharedMemory() != nil && c.path.memory.Device.Limits().Windows != verbs.NoWindows
}

// servesReads reports whether the peer's READs need this process to poll.
func (c *Conn) servesReads() bool { return len(c.path.exposures) > 0 && c.link.SharedMemory() != nil }

// Expose opens a source, which is not empty, to the peer's READs. It takes the source,
// even if it fails.
func (c *Conn) Expose(ctx context.Context, source remote.Registration) (*Exposure, error) {
	e := &Exposure{Range: Range{Addr: verbs.Address(source.Bytes), Key: source.Region.RKey}, c: c, source: source}
	c.mu.Lock()
	if err := c.open(e); err != nil {
		c.mu.Unlock()
		e.source.Release()
		return nil, err
	}
	var err error
	if e.path.link.Stopped() { // while the driver allocated the window
		err = cmp.Or(c.stream.Err(), ErrPathChanged)
	} else if e.window != nil {
		bind := new(transfer)
		bind.Work = verbs.SendWR{Op: verbs.OpBind, Buf: source.Bytes, Region: source.Region, Window: e.window}
		err = c.run(ctx, bind)
		e.reusable = err == nil && e.path.memory.Device.Limits().Invalidates
	}
	c.mu.Unlock()
	if err != nil {
		_ = e.Revoke() // which quarantines the source if it fails
		return nil, err
	}
	return e, nil
}

// open adds e to the exposures. It drops the lock if the driver must allocate a window.
func (c *Conn) open(e *Exposure) (err error) {
	if err := c.checkPath(&e.source); err != nil {
		return err
	}
	p := c.path
	e.path, e.Epoch = p, p.epoch
	switch last := len(p.idleWindows) - 1; {
	case !e.source.NeedsWindow():
	case last >= 0:
		e.window, p.idleWindows = p.idleWindows[last], p.idleWindows[:last]
	default:
		p.windowCalls.Add(1)
		defer p.windowCalls.Done()
		c.mu.Unlock()
		e.window, err = p.link.QP().NewWindow()
		c.mu.Lock()
		if err != nil {
			return err
		}
	}
	if e.window != nil {
		e.Key = e.window.Key
	}
	if p.exposures == nil {
		p.exposures = map[*Exposure]struct{}{}
	}
	p.exposures[e] = struct{}{}
	c.link.SentBulk() // shared memory takes ring pages to serve it
	c.scheduleTrim()
	return nil
}

// closeWindow runs without the lock.
func (e *Exposure) closeWindow() error {
	if e.window == nil {
		return nil
	}
	return e.path.link.QP().CloseWindow(e.window)
}

// Detach frees the exposed memory without ending the exposure, which goes on with a copy.
func (e *Exposure) Detach() {
	c, p := e.c, e.path
	c.mu.Lock()
	defer c.mu.Unlock()
	if _, open := p.exposures[e]; open && !p.link.Stopped() { // or the window may be another's by now
		c.link.SharedMemory().CopyWindow(e.window)
	}
}

// Revoke ends the peer's access. It is called once. A READ that is in flight then ends
// the connection. It fails only with remote.ErrStillInUse.
func (e *Exposure) Revoke() error {
	c, p := e.c, e.path
	c.mu.Lock()
	keep := e.reusable && !p.link.Stopped() && len(p.idleWindows) < maxIdleWindows
	if keep {
		invalidate := new(transfer)
		invalidate.Work = verbs.SendWR{Op: verbs.OpInvalidate, Window: e.window}
		_ = c.run(context.Background(), invalidate) // which fails only with the path
	}
	if p.link.Stopped() {
		defer c.mu.Unlock()
		return c.awaitTeardown(p)
	}
	delete(p.exposures, e)
	if keep {
		e.window.NextKey()
		p.idleWindows = append(p.idleWindows, e.window)
		c.mu.Unlock()
		e.source.Release()
		return nil
	}
	p.windowCalls.Add(1)
	c.mu.Unlock()

	err := e.closeWindow()
	if err == nil {
		p.windowCalls.Done()
		e.source.Release()
		return nil
	}
	// Only the end of the QP can stop the peer now.
	c.mu.Lock()
	defer c.mu.Unlock()
	p.exposures[e] = struct{}{}
	if !p.link.Stopped() {
		p.link.Lose(err)
		c.linkLost()
	}
	p.windowCalls.Done()
	return c.awaitTeardown(p)
}
