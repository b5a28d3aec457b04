package cm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"syscall"

	"github.com/sluice-rdma/sluice/internal/rcqp"
	"github.com/sluice-rdma/sluice/internal/survey"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// working holds the last two providers whose dial found a good port. Their next
// one skips the survey of all devices, which takes milliseconds.
var working struct {
	// mu guards providers.
	mu        sync.Mutex
	providers [2]verbs.Provider
}

func works(p verbs.Provider) bool {
	working.mu.Lock()
	defer working.mu.Unlock()
	return slices.Contains(working.providers[:], p)
}

func setWorks(p verbs.Provider, ok bool) {
	working.mu.Lock()
	defer working.mu.Unlock()
	switch i := slices.Index(working.providers[:], p); {
	case ok && i < 0:
		working.providers = [2]verbs.Provider{p, cmp.Or(working.providers[:]...)}
	case !ok && i >= 0:
		working.providers[i] = nil
	}
}

// Dial connects to remote. It returns once the listener's library has accepted,
// whether or not its application has.
func Dial(ctx context.Context, local, remote netip.AddrPort, cfg Config) (*Link, error) {
	bounded, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	link, err := detach(bounded, func() (*Link, error) { return dial(bounded, local, remote, &cfg) }, (*Link).Abort)
	switch {
	case err == nil:
		return link, nil
	case ctx.Err() != nil && errors.Is(err, ctx.Err()):
		return nil, err
	case bounded.Err() != nil:
		return nil, unanswered(fmt.Sprintf("no answer within %v", handshakeTimeout))
	}
	return nil, err
}

// A timeoutError is a timeout, as a TCP connect that gets no answer is.
type timeoutError string

func (e timeoutError) Error() string { return syscall.ETIMEDOUT.Error() + ": " + string(e) }
func (timeoutError) Timeout() bool   { return true }
func (timeoutError) Unwrap() error   { return syscall.ETIMEDOUT }

func unanswered(what string) error {
	return timeoutError(what + "; check that the peer runs, has an RDMA device, and that the network passes RDMA traffic (UDP port 4791 for RoCE)")
}

func dial(ctx context.Context, local, remote netip.AddrPort, cfg *Config) (*Link, error) {
	ep, err := resolve(ctx, local, remote, cfg)
	if err != nil {
		return nil, err
	}
	q, err := rcqp.New(ep, cfg.Queues)
	if err != nil {
		_ = ep.Destroy() // nothing was posted
		return nil, err
	}
	link := &Link{QP: q, Dialer: true}
	if err := link.connect(ctx, cfg); err != nil {
		link.Abort()
		return nil, err
	}
	return link, nil
}

// resolve looks at the ports first, because on a port that is not active,
// resolving only times out.
func resolve(ctx context.Context, local, remote netip.AddrPort, cfg *Config) (verbs.Endpoint, error) {
	if !works(cfg.Provider) {
		if err := survey.AnyUsable(ctx, cfg.Provider); err != nil {
			return nil, err
		}
	}
	ep, err := cfg.Provider.Resolve(ctx, local, remote)
	if errors.Is(err, syscall.EHOSTUNREACH) {
		setWorks(cfg.Provider, false)
		if problems := survey.Problems(ctx, cfg.Provider); problems != nil {
			err = fmt.Errorf("%w; also, %w", err, problems)
		}
	}
	if err != nil {
		return nil, err
	}
	if err := cfg.checkPort(ep.Port()); err != nil {
		setWorks(cfg.Provider, false)
		_ = ep.Destroy()
		return nil, err
	}
	setWorks(cfg.Provider, true)
	return ep, nil
}

func (l *Link) connect(ctx context.Context, cfg *Config) error {
	q := l.QP
	if err := q.Broken(); err != nil {
		return err
	}
	if err := q.Endpoint().Connect(cfg.params(q, q.ReadDepth())); err != nil {
		if errors.Is(err, syscall.EPIPE) || errors.Is(err, syscall.ECONNRESET) {
			return fmt.Errorf("%w: the listener closed before the handshake", syscall.ECONNREFUSED)
		}
		return err
	}
	var ev verbs.Event
	select {
	case ev = <-q.Outcome():
	case <-ctx.Done():
		return ctx.Err()
	}
	switch ev.Kind {
	case verbs.Established:
	case verbs.Rejected:
		return rejection(ev.Private, ev.Err)
	case verbs.Unreachable:
		return unanswered(ev.Err.Error())
	default:
		return rcqp.Reset(ev.Err)
	}
	h, err := parseHello(ev.Private)
	if err == nil {
		_, err = h.check()
	}
	if err != nil {
		return fmt.Errorf("%w: %w", syscall.ECONNREFUSED, err)
	}
	l.Peer, l.Window = h.peer, int(h.window)
	return nil
}
