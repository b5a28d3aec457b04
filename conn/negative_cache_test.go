package conn

import (
	"errors"
	"net/netip"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/internal/setup"
)

func routeToPort(port uint16) route {
	return route{to: netip.AddrPortFrom(netip.MustParseAddr("127.0.0.1"), port)}
}

func TestNegativeCache(t *testing.T) {
	start, dialled, otherPort := time.Unix(0, 0), routeToPort(1), routeToPort(2)
	otherSource := route{netip.MustParseAddr("127.0.0.2"), dialled.to}
	type query struct {
		route route
		after time.Duration
		want  Reason // empty if RDMA is to be tried
	}
	twice := []error{syscall.ETIMEDOUT, syscall.ETIMEDOUT}
	for name, tc := range map[string]struct {
		results []error
		queries []query
	}{
		"one silence covers one port, briefly": {twice[:1], []query{
			{otherPort, 0, ""}, {dialled, briefTTL - 1, Silent}, {dialled, briefTTL, ""},
		}},
		"a second covers the host, from one source": {twice, []query{
			{dialled, 0, Silent}, {otherPort, 2*briefTTL - 1, Silent}, {otherSource, 0, ""},
		}},
		"lasting silence has a bound": {slices.Repeat(twice, 10), []query{{otherPort, silenceTTL - 1, Silent}, {otherPort, silenceTTL, ""}}},
		"no route covers the host, briefly": {slices.Repeat([]error{syscall.EHOSTUNREACH}, 10), []query{
			{otherPort, 0, Unavailable}, {otherPort, briefTTL, ""},
		}},
		"one dial at a time retries an expired host": {twice, []query{
			{dialled, silenceTTL, ""}, {dialled, silenceTTL + retryTTL - 1, Silent}, {dialled, silenceTTL + retryTTL, ""},
		}},
		"a refusal covers one port": {[]error{syscall.ECONNREFUSED}, []query{
			{otherPort, 0, ""}, {dialled, briefTTL - 1, Refused}, {dialled, briefTTL, ""}, {dialled, briefTTL, ""},
		}},
		"a success clears the host and the port": {append(twice, nil), []query{{dialled, 0, ""}}},
		"a refusal clears the host":              {append(twice, syscall.ECONNREFUSED), []query{{otherPort, 0, ""}}},
		"a local failure adds nothing": {[]error{
			syscall.ENOMEM, errors.Join(syscall.EHOSTUNREACH, syscall.EMFILE), errors.Join(syscall.ETIMEDOUT, setup.ErrSlowHost),
		}, []query{{dialled, 0, ""}}},
		"a local failure removes nothing": {[]error{syscall.ETIMEDOUT, syscall.ENOMEM}, []query{{dialled, 0, Silent}}},
	} {
		t.Run(name, func(t *testing.T) {
			var cache negativeCache
			for _, err := range tc.results {
				cache.update(dialled, err, start.Add(1), start) // each dial began after the last
			}
			for i, q := range tc.queries {
				if got, skip := cache.lookup(q.route, start.Add(q.after)); got.Reason != q.want || skip != (q.want != "") {
					t.Errorf("query %d gave %q, %t; want %q", i, got.Reason, skip, q.want)
				}
			}
		})
	}
}

func TestOverlappingDialsAreOneSilence(t *testing.T) {
	var cache negativeCache
	start := time.Unix(0, 0)
	for range 10 {
		cache.update(routeToPort(1), syscall.ETIMEDOUT, start, start.Add(time.Second))
	}
	if reason, skip := cache.lookup(routeToPort(2), start.Add(time.Second)); skip {
		t.Errorf("the host is skipped: %v", reason)
	}
}

func TestNegativeCacheIsBounded(t *testing.T) {
	var cache negativeCache
	now := time.Unix(0, 0)
	for port := range uint16(maxCacheEntries + 10) {
		cache.update(routeToPort(port+1), syscall.ECONNREFUSED, now, now)
	}
	if _, skip := cache.lookup(routeToPort(maxCacheEntries+10), now); !skip || len(cache.entries) != maxCacheEntries {
		t.Errorf("it has %d entries; the newest is among them: %t", len(cache.entries), skip)
	}
}
