package rc

import (
	"context"

	"github.com/sluice-rdma/sluice/internal/remote"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// maxIdleWindows is how many invalidated windows a path keeps for its next exposures.
const maxIdleWindows = 32

// An Exposure lets the peer reach one range, until it is revoked or its path ends.
// Whoever takes it out of the path's exposures frees its window and its source.
type Exposure struct {
	// Addr and Key are what the peer needs, on this path.
	Addr   uint64
	Key    uint32
	path   *Path
	source remote.Registration
	// window is nil if the peer has the key of the registration itself.
	window *verbs.Window
	// reusable says that the window is bound, and that invalidating it revokes the key.
	reusable bool
}

// Expose opens a source, which is not empty, to the peer's READs, and if writable to its WRITEs.
// It takes the source, even if it fails.
func (p *Path) Expose(ctx context.Context, source remote.Registration, writable bool) (*Exposure, error) {
	e := &Exposure{Addr: verbs.Address(source.Bytes), Key: source.Region.RKey, path: p, source: source}
	if err := p.open(e); err != nil {
		e.source.Release()
		return nil, err
	}
	if e.window == nil {
		return e, nil
	}
	e.Key = e.window.Key
	if err := p.runOne(ctx, verbs.SendWR{Op: verbs.OpBind, Buf: source.Bytes, Region: source.Region, Window: e.window, Writable: writable}); err != nil {
		_ = e.Revoke() // which quarantines the source if it fails
		return nil, err
	}
	e.reusable = p.memory.Device.Limits().Invalidates
	return e, nil
}

// open adds e to the exposures. It drops the lock if the driver must allocate a window.
func (p *Path) open(e *Exposure) (err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch last := len(p.idleWindows) - 1; {
	case p.cause != nil || e.source.Device != p.memory.Device:
		return ErrLost
	case !e.source.NeedsWindow():
	case last >= 0:
		e.window, p.idleWindows = p.idleWindows[last], p.idleWindows[:last]
	default:
		p.windowCalls.Add(1)
		defer p.windowCalls.Done()
		p.mu.Unlock()
		e.window, err = p.link.QP().NewWindow()
		p.mu.Lock()
		if err != nil {
			return err
		}
	}
	if p.exposures == nil {
		p.exposures = map[*Exposure]struct{}{}
	}
	p.exposures[e] = struct{}{}
	return nil
}

// closeWindow runs without the lock.
func (e *Exposure) closeWindow() error {
	if e.window == nil {
		return nil
	}
	return e.path.link.QP().CloseWindow(e.window)
}

// Revoke ends the peer's access, once the peer has said that it is done. It is called once. It
// fails only with remote.ErrStillInUse.
func (e *Exposure) Revoke() error {
	p := e.path
	p.mu.Lock()
	keep := e.reusable && len(p.idleWindows) < maxIdleWindows
	p.mu.Unlock()
	if keep {
		_ = p.runOne(context.Background(), verbs.SendWR{Op: verbs.OpInvalidate, Window: e.window}) // which fails only with the path
	}

	p.mu.Lock()
	if p.cause != nil {
		p.mu.Unlock()
		return p.AwaitTeardown()
	}
	delete(p.exposures, e)
	if keep {
		e.window.NextKey()
		p.idleWindows = append(p.idleWindows, e.window)
		p.mu.Unlock()
		e.source.Release()
		return nil
	}
	p.windowCalls.Add(1)
	p.mu.Unlock()

	err := e.closeWindow()
	if err == nil {
		p.windowCalls.Done()
		e.source.Release()
		return nil
	}
	p.mu.Lock()
	p.exposures[e] = struct{}{}
	p.mu.Unlock()
	p.windowCalls.Done()
	return e.Seize(err)
}

// Seize is Revoke for a peer that may still be using the key. Only the end of the QP is sure to
// stop it, so the connection goes on over TCP.
func (e *Exposure) Seize(why error) error {
	e.path.Fail(why)
	return e.path.AwaitTeardown()
}
