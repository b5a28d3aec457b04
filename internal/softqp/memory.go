package softqp

import (
	"fmt"
	"syscall"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A key is an index of 24 bits, which names a region or a window, and a low byte.
const (
	indexShift = 8
	maxIndex   = 1<<24 - 1
)

// newIndex comes back to an index as late as it can, so that a stale key is refused.
// The caller holds mu.
func (p *Provider) newIndex() uint32 {
	for {
		p.lastIndex = p.lastIndex%maxIndex + 1
		if p.regions[p.lastIndex] == nil && p.windows[p.lastIndex] == nil {
			return p.lastIndex
		}
	}
}

// A device is a value, so that those of one provider compare equal.
type device struct{ provider *Provider }

// A region is the device's own record of a verbs.Region, which the caller could change.
type region struct {
	verbs.Region
	windows int // how many are bound to it
}

func (device) Name() string         { return DeviceName }
func (device) Limits() verbs.Limits { return limits }

func (d device) Register(mem []byte, access verbs.Access) (*verbs.Region, error) {
	if len(mem) == 0 || access&(verbs.RemoteWrite|verbs.LocalWrite) == verbs.RemoteWrite {
		return nil, fmt.Errorf("registering memory: %w", syscall.EINVAL)
	}
	p := d.provider
	p.mu.Lock()
	defer p.mu.Unlock()
	index, own := p.newIndex(), new(region)
	r := &verbs.Region{Mem: mem, Access: access, LKey: index << indexShift, RKey: index << indexShift, Handle: own}
	own.Region, p.regions[index] = *r, own
	return r, nil
}

func (d device) Deregister(r *verbs.Region) error {
	p := d.provider
	p.mu.Lock()
	defer p.mu.Unlock()
	switch own := p.registered(r); {
	case own == nil:
		return fmt.Errorf("deregistering memory that is not registered: %w", syscall.EINVAL)
	case own.windows > 0:
		return fmt.Errorf("deregistering memory under a window: %w", syscall.EBUSY)
	}
	delete(p.regions, r.LKey>>indexShift)
	return nil
}

// registered returns the record of r, or nil unless r is a live region of this
// provider. The caller holds mu.
func (p *Provider) registered(r *verbs.Region) *region {
	if r == nil {
		return nil
	}
	if own := p.regions[r.LKey>>indexShift]; r.Handle == own {
		return own
	}
	return nil
}

// permits reports whether r is live, holds b and allows need. The caller holds mu.
func (p *Provider) permits(r *verbs.Region, b []byte, need verbs.Access) bool {
	own := p.registered(r)
	return own != nil && own.Access&need == need && own.Contains(b)
}

// A window is the device's record of a type 2 memory window.
type window struct {
	qp  *qp
	key uint32 // of the last bind
	// under and mem are nil unless the window is bound.
	under    *region
	mem      []byte
	writable bool
}

func (w *window) unbind() {
	if w.under != nil {
		w.under.windows--
		w.under, w.mem = nil, nil
	}
}

func (q *qp) NewWindow() (*verbs.Window, error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.endpoint.destroyed {
		return nil, errDestroyed
	}
	p := q.endpoint.provider
	index := p.newIndex()
	own := &window{qp: q, key: index << indexShift}
	p.windows[index] = own
	q.windows++
	w := &verbs.Window{Key: own.key, Handle: own}
	w.NextKey()
	return w, nil
}

func (q *qp) CloseWindow(w *verbs.Window) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	own := q.window(w)
	if own == nil {
		return fmt.Errorf("closing a window that is not open on this QP: %w", syscall.EINVAL)
	}
	own.unbind()
	delete(q.endpoint.provider.windows, w.Key>>indexShift)
	q.windows--
	return nil
}

// The caller of each method below holds the provider's lock.

// window returns the record of w, or nil unless w is an open window of this QP.
func (q *qp) window(w *verbs.Window) *window {
	if w == nil {
		return nil
	}
	if own := q.endpoint.provider.windows[w.Key>>indexShift]; own != nil && w.Handle == own && own.qp == q {
		return own
	}
	return nil
}

func (q *qp) bind(wr *verbs.SendWR) verbs.Status {
	p, w := q.endpoint.provider, q.window(wr.Window)
	if w == nil || w.under != nil || w.key == wr.Window.Key || len(wr.Buf) == 0 || int64(len(wr.Buf)) > verbs.MaxWindowSize || !p.permits(wr.Region, wr.Buf, verbs.WindowBind) {
		return verbs.BindError
	}
	w.key, w.under, w.mem = wr.Window.Key, p.registered(wr.Region), wr.Buf
	w.writable = wr.Writable
	w.under.windows++
	return verbs.Success
}

func (q *qp) invalidate(wr *verbs.SendWR) verbs.Status {
	w := q.window(wr.Window)
	if w == nil || w.under == nil || w.key != wr.Window.Key {
		return verbs.BindError
	}
	w.unbind()
	return verbs.Success
}

// reachable returns the size bytes at addr, if key lets the peer of this QP read them.
func (q *qp) reachable(key uint32, addr uint64, size int, access verbs.Access) ([]byte, bool) {
	p := q.endpoint.provider
	if size == 0 { // a device checks no key then
		return nil, true
	}
	var mem []byte
	if r := p.regions[key>>indexShift]; r != nil && r.RKey == key && r.Access&access != 0 {
		mem = r.Mem
	} else if w := p.windows[key>>indexShift]; w != nil && w.key == key && w.qp == q && (w.writable || access == verbs.RemoteRead) {
		mem = w.mem
	}
	offset := addr - verbs.Address(mem)
	if mem == nil || offset > uint64(len(mem)) || uint64(size) > uint64(len(mem))-offset {
		return nil, false
	}
	return mem[offset:][:size], true
}
