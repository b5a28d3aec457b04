package setup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"syscall"

	"github.com/sluice-rdma/sluice/internal/probe"
	"github.com/sluice-rdma/sluice/internal/verbs"
	"github.com/sluice-rdma/sluice/internal/wire"
)

// working holds the last providers that had a good port: one for each
// set of options. Their next dial skips the probe of all devices, which takes milliseconds.
var working struct {
	// mu guards providers, whose newest is the last.
	mu        sync.Mutex
	providers []verbs.Provider
}

const maxWorking = 16

func works(p verbs.Provider) bool {
	working.mu.Lock()
	defer working.mu.Unlock()
	return slices.Contains(working.providers, p)
}

func setWorks(p verbs.Provider, ok bool) {
	working.mu.Lock()
	defer working.mu.Unlock()
	others := slices.DeleteFunc(working.providers, func(other verbs.Provider) bool { return other == p })
	if ok {
		others = append(slices.Delete(others, 0, len(others)/maxWorking), p)
	}
	working.providers = others
}

// ErrSlowHost is matched by a timeout that is this host's doing, and not a peer's.
var ErrSlowHost = errors.New("slow host")

type slowHostError struct{ timeoutError }

func (slowHostError) Is(target error) bool { return target == ErrSlowHost }

func slowHost(what string) error {
	return slowHostError{timeoutError(what + "; a driver may be hung, so see the kernel log")}
}

var (
	errUnprepared = slowHost(fmt.Sprintf("this host did not find a route and set up its queues within %v", handshakeTimeout))
	errUnanswered = unanswered(fmt.Sprintf("no answer within %v", handshakeTimeout))
)

// CheckHost says why this host has no port that can carry traffic. Call it before Dial, because on
// a port that is not active, resolving only times out.
func CheckHost(ctx context.Context, cfg Config) error {
	p, err := cfg.Open()
	if err != nil || works(p) {
		return err
	}
	err = probe.AnyUsable(ctx, p)
	setWorks(p, err == nil)
	return err
}

// portTries is how often to let rdma_cm pick a free port. It does not know TCP's, which Soft-iWARP
// needs too.
const portTries = 8

// Dial connects to remote. It returns once the listener has accepted.
func Dial(ctx context.Context, local, remote netip.AddrPort, cfg Config) (_ *Path, err error) {
	if err := cmp.Or(checkZone(remote.Addr()), checkZone(local.Addr())); err != nil {
		return nil, err
	}
	cfg.Provider, err = cfg.Open()
	if err != nil {
		return nil, err
	}
	d := dial{Config: cfg, local: local, remote: remote}
	path, source, err := d.try(ctx)
	for tries := 1; tries < portTries && errors.Is(err, syscall.EADDRINUSE); tries++ {
		path, source, err = d.try(ctx)
	}
	if mtu, refused := errors.AsType[mtuError](err); refused && mtu.fitsAnyway(source) {
		d.mtu = mtu.listener
	} else if !errors.Is(err, verbs.ErrStale) {
		return path, err
	}
	path, _, err = d.try(ctx)
	return path, err
}

type dial struct {
	Config
	local, remote netip.AddrPort
	// mtu, if not zero, is said in place of the port's.
	mtu int
}

// try sends one request, and also returns the address that it came from. This host's part
// and the peer's each have a bound of their own.
func (d dial) try(ctx context.Context) (_ *Path, source netip.Addr, err error) {
	prepared, err := bounded(ctx, errUnprepared, d.prepare)
	if err != nil {
		return nil, source, err
	}
	source = prepared.Link.Endpoint().LocalAddr().Addr()
	path, err := bounded(ctx, errUnanswered, prepared.connect)
	return path, source, err
}

// bounded detaches step, and gives late if that takes too long.
func bounded(ctx context.Context, late error, step func(context.Context) (*Path, error)) (*Path, error) {
	limited, cancel := context.WithTimeout(ctx, handshakeTimeout)
	defer cancel()
	path, err := detach(limited, func() (*Path, error) { return step(limited) }, (*Path).Abort)
	switch {
	case err == nil || limited.Err() == nil:
		return path, err
	case ctx.Err() == nil:
		return nil, late
	case errors.Is(err, ctx.Err()):
		return nil, err
	}
	return nil, ctx.Err()
}

// A timeoutError is a timeout, as a TCP connect that gets no answer is.
type timeoutError string

func (e timeoutError) Error() string { return syscall.ETIMEDOUT.Error() + ": " + string(e) }
func (timeoutError) Timeout() bool   { return true }
func (timeoutError) Unwrap() error   { return syscall.ETIMEDOUT }

func unanswered(what string) error {
	return timeoutError(what + "; check that the peer runs, has an RDMA device, and that the network passes RDMA traffic (UDP port 4791 for RoCE)")
}

// prepare does all that comes before the request.
func (d dial) prepare(ctx context.Context) (*Path, error) {
	ep, port, err := d.resolve(ctx)
	if err != nil {
		return nil, err
	}
	path, err := newPath(ep, &d.Config, cmp.Or(d.mtu, mtuOf(port)))
	if err != nil {
		_ = ep.Destroy() // nothing was posted
		return nil, err
	}
	path.Dialer, path.Own.Claim = true, d.Claim(ep.LocalAddr(), ep.RemoteAddr())
	return path, nil
}

func (d dial) resolve(ctx context.Context) (_ verbs.Endpoint, port verbs.PortInfo, err error) {
	ep, err := d.Provider.Resolve(ctx, d.local, d.remote)
	if errors.Is(err, syscall.EHOSTUNREACH) {
		if problems := probe.Problems(ctx, d.Provider); problems != nil {
			setWorks(d.Provider, false)
			err = fmt.Errorf("%w; also, %w", err, problems)
		}
	}
	if err != nil {
		return nil, port, err
	}
	port, err = ep.Port()
	err = d.checkPort(port, err)
	if err != nil {
		setWorks(d.Provider, errors.Is(err, ErrIWARP))
		_ = ep.Destroy()
		return nil, port, err
	}
	return ep, port, nil
}

// connect makes the handshake, and ends the path if that fails.
func (p *Path) connect(ctx context.Context) (*Path, error) {
	if err := p.request(ctx); err != nil {
		p.Abort()
		return nil, err
	}
	return p, nil
}

func (p *Path) request(ctx context.Context) error {
	if err := cmp.Or(ctx.Err(), p.Link.Err()); err != nil {
		return err
	}
	if err := p.Link.Endpoint().Connect(p.params()); err != nil {
		if errors.Is(err, syscall.EPIPE) || errors.Is(err, syscall.ECONNRESET) {
			return fmt.Errorf("%w: the listener closed before the handshake", syscall.ECONNREFUSED)
		}
		return err
	}
	var ev verbs.Event
	select {
	case ev = <-p.outcome:
	case <-ctx.Done():
		return ctx.Err()
	}
	switch ev.Kind {
	case verbs.Established:
	case verbs.Rejected:
		return rejection(ev.Private, ev.Err, p.Own)
	case verbs.Unreachable:
		return unanswered(ev.Err.Error())
	default:
		return wire.Reset(ev.Err)
	}
	h, err := parseHello(ev.Private)
	if err == nil {
		_, err = h.check()
	}
	if err != nil {
		return fmt.Errorf("%w: %w", syscall.ECONNREFUSED, err)
	}
	p.Peer = h.Offer
	p.Link.Start(p.Peer.Link)
	return nil
}
