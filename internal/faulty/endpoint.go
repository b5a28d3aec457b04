package faulty

import (
	"cmp"
	"errors"
	"fmt"
	"syscall"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/softqp"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// An Endpoint is a verbs.Endpoint with switches, which any goroutine may turn
// at any time.
type Endpoint struct {
	verbs.Endpoint
	provider *Provider
	cqDepth  int
	handler  atomic.Pointer[verbs.Handler]

	silent, readsFail, fullReadsFail, disconnected, destroyed atomic.Bool
	// broken is the status that Break was given.
	broken atomic.Uint32
}

// Silence loses everything that the endpoint sends from now on, with no error,
// and holds back its completions and events. Disconnect still flushes the QP,
// and the peer does learn of that. The peer's own work goes on succeeding.
func (e *Endpoint) Silence() { e.silent.Store(true) }

// Cut loses everything in both directions from now on, as softqp.Cut does. A real
// device cannot be made to, so there it is Silence: cut the other end too.
func (e *Endpoint) Cut() {
	if inner, wrapped := e.Endpoint.(*Endpoint); wrapped {
		inner.Cut()
	} else if !softqp.Cut(e.Endpoint) {
		e.Silence()
	}
}

// FailReads ends the next READ with RetryExceeded, and flushes the sends after it.
func (e *Endpoint) FailReads() { e.readsFail.Store(true) }

// FailFullReads is FailReads for the next READ that has bytes. A link posts empty ones whenever it likes.
func (e *Endpoint) FailFullReads() { e.fullReadsFail.Store(true) }

// Inject delivers an event that the device did not raise, if there is a QP.
func (e *Endpoint) Inject(ev verbs.Event) {
	if h := e.handler.Load(); h != nil {
		(*h).Event(ev)
	}
}

// Destroyed reports whether Destroy has been called.
func (e *Endpoint) Destroyed() bool { return e.destroyed.Load() }

// Device implements verbs.Endpoint.
func (e *Endpoint) Device() verbs.Device { return device{e.Endpoint.Device(), e.provider} }

// Port implements verbs.Endpoint.
func (e *Endpoint) Port() (verbs.PortInfo, error) {
	port, err := e.Endpoint.Port()
	return e.provider.profile.port(port), err
}

// CreateCQ implements verbs.Endpoint.
func (e *Endpoint) CreateCQ(depth int) (int, error) {
	if err := e.provider.step("CreateCQ"); err != nil {
		return 0, err
	}
	limit := e.provider.profile.CQDepthLimit
	granted, err := e.Endpoint.CreateCQ(lower(depth, limit))
	e.cqDepth = lower(granted, limit)
	return e.cqDepth, err
}

// CreateQP implements verbs.Endpoint.
func (e *Endpoint) CreateQP(want verbs.Caps, h verbs.Handler) (verbs.QP, verbs.Caps, error) {
	if err := e.provider.step("CreateQP"); err != nil {
		return nil, verbs.Caps{}, err
	}
	profile := &e.provider.profile
	allowed := profile.caps(want)
	if allowed.InlineSize != want.InlineSize || allowed != want && !profile.LowersDepth {
		return nil, verbs.Caps{}, fmt.Errorf("creating a QP: %w", syscall.EINVAL)
	}
	inner, granted, err := e.Endpoint.CreateQP(allowed, handler{h, e})
	if err != nil {
		return nil, verbs.Caps{}, err
	}
	q := &qp{QP: inner, endpoint: e, caps: profile.caps(granted), limits: e.Device().Limits(), jitter: newJitter(profile.JitterSeed)}
	e.handler.Store(&h)
	return q, q.caps, nil
}

// Connect implements verbs.Endpoint.
func (e *Endpoint) Connect(p verbs.ConnParams) error {
	return e.greet("Connect", p, e.Endpoint.Connect)
}

// Accept implements verbs.Endpoint.
func (e *Endpoint) Accept(p verbs.ConnParams) error { return e.greet("Accept", p, e.Endpoint.Accept) }

func (e *Endpoint) greet(step string, p verbs.ConnParams, send func(verbs.ConnParams) error) error {
	if err := e.provider.step(step); err != nil {
		return err
	}
	record(e.provider, &e.provider.readDepths, p.ReadDepth)
	if lower(p.ReadDepth, e.provider.profile.ReadDepthLimit) != p.ReadDepth {
		return fmt.Errorf("a READ depth of %d: %w", p.ReadDepth, syscall.EINVAL)
	}
	if p.ReadDepth == 0 {
		e.FailReads()
	}
	if e.silent.Load() {
		return nil
	}
	return send(p)
}

// Disconnect implements verbs.Endpoint.
func (e *Endpoint) Disconnect() {
	e.disconnected.Store(true)
	e.Endpoint.Disconnect()
}

// Destroy implements verbs.Endpoint.
func (e *Endpoint) Destroy() error {
	e.destroyed.Store(true)
	err := cmp.Or(e.Endpoint.Destroy(), e.provider.fails("Destroy"))
	if h := e.handler.Swap(nil); h != nil && e.provider.profile.StaleAfterDestroy {
		go func() {
			(*h).Completions()
			(*h).Event(verbs.Event{Kind: verbs.Fatal, Err: errors.New("an event about a destroyed QP")})
		}()
	}
	return err
}

type handler struct {
	inner    verbs.Handler
	endpoint *Endpoint
}

func (h handler) Completions() {
	if !h.endpoint.silent.Load() {
		h.inner.Completions()
	}
}

func (h handler) Event(ev verbs.Event) {
	switch {
	case h.endpoint.silent.Load():
	case ev.Kind == verbs.Established && h.endpoint.provider.profile.JitterSeed%2 == 1:
		time.AfterFunc(time.Millisecond, func() { h.inner.Event(ev) })
	default:
		h.inner.Event(ev)
	}
}
