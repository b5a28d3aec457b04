package conn

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/sluice-rdma/sluice/internal/desk"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/stream"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

const (
	// A failure is remembered for firstMemory, and each further one twice as long, up to lastPause.
	// That is short, because the server may be restarting. A host changes more slowly.
	firstMemory = 2 * time.Second
	hostMemory  = 10 * time.Second

	maxRoutes = 4096
	// maxUnasked is how many joins that nobody waits for may be under way on one route.
	maxUnasked = 4
)

// A route is where a join goes.
type route struct {
	transport Transport
	provider  verbs.Provider
	options   verbs.Options
	from      netip.Addr
	to        netip.AddrPort
	// announces and looks are for the two questions that come before a join.
	announces, looks bool
}

// routes remembers where joins have failed, so that later connections do not pay to find out
// again, and a dead card or host causes no storm.
var routes = struct {
	mu    sync.Mutex // guards known, and what is in it
	known map[route]*routeState
}{known: map[route]*routeState{}}

type routeState struct {
	// err is nil unless the last try failed. It did so at that time, and counts for memory.
	err    error
	at     time.Time
	memory time.Duration
	trying int
	// ports is verbs.PortsActivated from before that try.
	ports uint32
}

var errCrowded error = reasoned{Quiet, errors.New("other connections to that listener are joining; this one tries again while it is busy")}

// try runs f, unless the route has failed lately.
func (r route) try(why motive, f func() error) error {
	s, err := r.begin(why)
	if err != nil {
		return err
	}
	start, ports := time.Now(), verbs.PortsActivated.Load()
	err = f()

	routes.mu.Lock()
	defer routes.mu.Unlock()
	s.trying, s.ports = s.trying-1, ports
	switch {
	case err == nil:
		s.err, s.memory = nil, 0
	case !lasts(err) || s.at.After(start): // tries that overlap count once
	case s.err == nil && why == byLoss:
		s.err, s.at, s.memory = err, time.Now(), firstPause
	case fallbackFor(r.transport, err).Reason == Unavailable:
		s.err, s.at, s.memory = err, time.Now(), min(max(2*s.memory, hostMemory), lastPause)
	default:
		s.err, s.at, s.memory = err, time.Now(), min(max(2*s.memory, firstMemory), lastPause)
	}
	if s.err == nil && s.trying == 0 && routes.known[r] == s {
		delete(routes.known, r)
	}
	return err
}

func (r route) begin(why motive) (*routeState, error) {
	routes.mu.Lock()
	defer routes.mu.Unlock()
	s := routes.known[r]
	if s == nil {
		for old := range routes.known {
			if len(routes.known) < maxRoutes {
				break
			}
			delete(routes.known, old)
		}
		s = new(routeState)
		routes.known[r] = s
	}
	memory := s.memory
	if why == byLoss {
		memory = min(memory, lostPause/2)
	}
	if s.ports != verbs.PortsActivated.Load() {
		memory = 0
	}
	switch {
	case why == byDemand:
	case s.err != nil && (time.Since(s.at) < memory || s.trying > 0):
		return nil, s.err
	case why < byQuestion && s.trying >= maxUnasked && r.transport == RDMA:
		return nil, errCrowded
	}
	s.trying++
	return s, nil
}

// lasts reports whether a failure says something about the route, and not only about one
// connection or one moment.
func lasts(err error) bool {
	for _, passing := range [...]error{net.ErrClosed, stream.ErrPinned, stream.ErrHasPath, stream.ErrEnded, setup.Unknown, setup.Busy, setup.Unwilling, desk.ErrUnheard, context.Canceled} {
		if errors.Is(err, passing) {
			return false
		}
	}
	return !setup.IsShortage(err)
}
