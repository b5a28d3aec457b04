package rpc

import (
	"errors"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/pool"
	"github.com/sluice-rdma/sluice/internal/rcqp"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A direct gives one connection's peer access to memory, and reads the peer's. It
// never waits for registered memory: without it, the bytes go through the stream.
type direct struct {
	q      *rcqp.QP
	dev    verbs.Device
	limits verbs.Limits
	pool   *pool.Pool
	// freed wakes those who wait for one of the maxExposures.
	freed chan struct{}
}

func newDirect(s *session) (d *direct, readOff string) {
	_, own := s.conn.(*conn.Conn)
	switch {
	case s.cfg.ReadThreshold < 0:
		return nil, "ReadThreshold is negative"
	case !own:
		return nil, "the connection is not a *conn.Conn; READ would bypass a wrapper such as TLS"
	case s.stream == nil:
		return nil, "the connection is plain TCP"
	}
	q := s.stream.QP()
	dev := q.Endpoint().Device()
	d = &direct{q, dev, dev.Limits(), q.Pool(), make(chan struct{}, maxExposures)}
	switch {
	case !q.CanRead():
		return nil, "device " + dev.Name() + " has no READ, or its queues leave no room for one"
	case !s.cfg.TrustPeers && (d.limits.Windows == verbs.NoWindows || d.limits.IWARP):
		return nil, "device " + dev.Name() + " cannot confine a key to one connection; set TrustPeers on both ends if every peer is trusted"
	}
	return d, ""
}

// A hold keeps memory registered until it is dropped.
type hold struct {
	region *verbs.Region
	// shared is the pool's slab or the caller's region, if region is that one's.
	shared *pool.Memory
}

// hold registers b by itself, unless it may use a registration that exists.
func (d *direct) hold(b []byte, access verbs.Access, exact bool) (hold, bool) {
	if !exact {
		if m := pool.Use(b); m != nil {
			if region, err := m.RegionOn(d.dev); err == nil {
				return hold{region, m}, true
			}
			m.Done()
		}
	}
	region, err := d.pool.Pin(d.dev, b, access)
	return hold{region: region}, err == nil
}

func (d *direct) drop(h hold) {
	if h.shared != nil {
		h.shared.Done()
	} else {
		_ = d.pool.Unpin(d.dev, h.region) // if it fails, the pool goes on counting it
	}
}

// target prepares b to be filled by READs. On iWARP the peer learns the target's
// key and can write with it, so that is never the key of anything larger.
func (d *direct) target(b []byte) (hold, bool) {
	if d.limits.IWARP {
		return d.hold(b, verbs.LocalWrite|verbs.RemoteWrite, true)
	}
	return d.hold(b, verbs.LocalWrite, false)
}

func (d *direct) read(dst []byte, target hold, from offer) error {
	d.q.Lock()
	defer d.q.Unlock()
	err := d.q.Read(dst, target.region, from.addr, from.key)
	if errors.Is(err, rcqp.ErrStillInUse) {
		pool.Quarantine(dst)
	}
	return err
}

// A grant lets the peer read one range.
type grant struct {
	hold
	window *rcqp.Exposure // nil if the registration's own key was given
	key    uint32
}

// grant gives b a registration of its own if the grant may outlast its owner's use of b.
func (d *direct) grant(b []byte, outlasts bool) (g grant, ok bool) {
	if d.limits.Windows == verbs.NoWindows {
		if g.hold, ok = d.hold(b, verbs.RemoteRead, true); ok {
			g.key = g.region.RKey
		}
		return g, ok
	}
	// A loose window is confined only by the registration under it.
	if g.hold, ok = d.hold(b, verbs.LocalWrite|verbs.WindowBind, outlasts || d.limits.Windows == verbs.LooseWindows); !ok {
		return g, false
	}
	d.q.Lock()
	window, err := d.q.Expose(b, g.region)
	d.q.Unlock()
	if err != nil {
		d.drop(g.hold)
		return g, false
	}
	g.window, g.key = window, window.Key()
	return g, true
}

// lends reports whether a body can be exposed in place and taken back at any time.
func (d *direct) lends() bool { return d.limits.ReadCopies && d.limits.Windows != verbs.NoWindows }

func (d *direct) takeBack(lent []grant) {
	d.q.Lock()
	defer d.q.Unlock()
	for _, g := range lent {
		d.q.Unshare(g.window)
	}
}

func (d *direct) revoke(g grant, b []byte) {
	if g.window != nil {
		d.q.Lock()
		err := d.q.Revoke(g.window)
		d.q.Unlock()
		if err != nil {
			pool.Quarantine(b)
		}
	}
	d.drop(g.hold)
}
