package conn

import (
	"errors"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/sluice-rdma/sluice/internal/setup"
)

const (
	// briefTTL is how long RDMA is skipped after a single failure. It is short, because the
	// server may be restarting, or one packet may have been lost.
	briefTTL = 2 * time.Second
	// silenceTTL is the longest that it is skipped for a host that stays silent.
	silenceTTL = time.Minute
	// retryTTL is how long one dial has to retry an expired host before another may.
	retryTTL = 5 * time.Second

	maxCacheEntries = 4096
)

// A route is the source and the destination of a dial.
type route struct {
	from netip.Addr
	to   netip.AddrPort
}

// host returns the route that stands for every port of r's destination.
func (r route) host() route { return route{r.from, netip.AddrPortFrom(r.to.Addr(), 0)} }

// A negativeCache holds the routes on which RDMA failed recently, so that dials
// go straight to TCP. The zero value is empty, and it is safe for concurrent use.
type negativeCache struct {
	mu      sync.Mutex
	entries map[route]cacheEntry
}

type cacheEntry struct {
	// reason is zero for a host that is not skipped, and has been silent once.
	reason  Fallback
	expires time.Time
	// silentAt is when a host was last found silent, and ttl what that cost it.
	silentAt time.Time
	ttl      time.Duration
}

// update records the result of an RDMA dial. Any answer, even a refusal, clears
// the host's entry. A local failure says nothing about the peer.
func (c *negativeCache) update(r route, err error, started, now time.Time) {
	switch {
	case err == nil:
		c.answered(r, Fallback{}, now)
	case errors.Is(err, syscall.ECONNREFUSED):
		c.answered(r, fallbackFor(RDMA, err), now)
	case setup.IsShortage(err):
	case errors.Is(err, syscall.ETIMEDOUT) && !errors.Is(err, setup.ErrSlowHost):
		c.silent(r, fallbackFor(RDMA, err), started, now)
	case errors.Is(err, syscall.EHOSTUNREACH):
		c.unavailable(r, fallbackFor(RDMA, err), now)
	}
}

func (c *negativeCache) answered(r route, refusal Fallback, now time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.entries, r.host())
	delete(c.entries, r)
	if refusal.Reason != "" {
		c.put(r, cacheEntry{reason: refusal, expires: now.Add(briefTTL)})
	}
}

// silent records that a dial got no answer. The first time covers only its port. Each
// further time covers the host, for twice as long. Dials that overlap count once.
func (c *negativeCache) silent(r route, reason Fallback, started, now time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch e := c.entries[r.host()]; {
	case e.ttl == 0:
		c.put(r, cacheEntry{reason: reason, expires: now.Add(briefTTL)})
		c.put(r.host(), cacheEntry{silentAt: now, ttl: briefTTL})
	case started.After(e.silentAt):
		ttl := min(2*e.ttl, silenceTTL)
		c.put(r.host(), cacheEntry{reason, now.Add(ttl), now, ttl})
	}
}

// unavailable spares the next dials a wait for this host's own RDMA stack.
func (c *negativeCache) unavailable(r route, reason Fallback, now time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	e := c.entries[r.host()]
	e.reason, e.expires = reason, now.Add(briefTTL)
	c.put(r.host(), e)
}

// skip records a failure that lasts until a given time.
func (c *negativeCache) skip(r route, reason Fallback, until time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.put(r, cacheEntry{reason: reason, expires: until})
}

// put evicts an arbitrary entry if the cache is full. The caller holds mu.
func (c *negativeCache) put(r route, e cacheEntry) {
	if c.entries == nil {
		c.entries = map[route]cacheEntry{}
	}
	delete(c.entries, r)
	for old := range c.entries {
		if len(c.entries) < maxCacheEntries {
			break
		}
		delete(c.entries, old)
	}
	c.entries[r] = e
}

// lookup reports whether to skip RDMA on r, and why. When a host's entry has
// expired, one caller is told to try again while the others go on skipping it.
func (c *negativeCache) lookup(r route, now time.Time) (reason Fallback, skip bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if e, ok := c.entries[r]; ok && now.Before(e.expires) {
		return e.reason, true
	}
	delete(c.entries, r)
	e := c.entries[r.host()]
	if e.reason.Reason != "" && !now.Before(e.expires) {
		e.expires = now.Add(retryTTL)
		c.entries[r.host()] = e
		return Fallback{}, false
	}
	return e.reason, e.reason.Reason != ""
}
