package faulty

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"syscall"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A Provider is a verbs.Provider with faults. It is safe for concurrent use.
type Provider struct {
	inner    verbs.Provider
	profile  Profile
	released chan struct{}
	release  sync.Once
	failing  atomic.Pointer[string]
	hanging  atomic.Pointer[string]
	hung     atomic.Int32
	removed  atomic.Bool
	slow     slowVerbs

	// mu guards the fields below.
	mu         sync.Mutex
	endpoints  []*Endpoint
	listeners  []verbs.ListenHandler
	readDepths []int
	violations []error
}

// Wrap returns p with the faults of prof.
func Wrap(p verbs.Provider, prof Profile) *Provider {
	return &Provider{inner: p, profile: prof, released: make(chan struct{})}
}

// Release ends every hang, now and from now on. A test whose profile has one
// calls it before it checks for leaks.
func (p *Provider) Release() { p.release.Do(func() { close(p.released) }) }

func (p *Provider) hangIf(hangs bool) {
	if hangs {
		<-p.released
	}
}

// Endpoints returns every endpoint made so far, the oldest first.
func (p *Provider) Endpoints() []*Endpoint {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.endpoints)
}

// ReadDepths returns the READ depth of every Connect and Accept so far.
func (p *Provider) ReadDepths() []int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.readDepths)
}

// Violations reports each call that some device would punish: a post that went
// beyond what was granted, could have overrun a CQ or was empty, and any use of a
// destroyed QP. Those calls failed as well.
func (p *Provider) Violations() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return errors.Join(p.violations...)
}

func record[T any](p *Provider, list *[]T, v T) T {
	p.mu.Lock()
	defer p.mu.Unlock()
	*list = append(*list, v)
	return v
}

// Devices implements verbs.Provider.
func (p *Provider) Devices() ([]string, error) {
	p.hangIf(p.profile.ListingHangs)
	var sick []string
	for _, d := range p.profile.SickDevices {
		sick = append(sick, d.Name)
	}
	names, err := p.inner.Devices()
	return append(sick, names...), err
}

// Query implements verbs.Provider.
func (p *Provider) Query(name string) (verbs.DeviceInfo, error) {
	for _, d := range p.profile.SickDevices {
		if d.Name == name {
			p.hangIf(d.Hangs)
			return verbs.DeviceInfo{}, syscall.EBUSY
		}
	}
	info, err := p.inner.Query(name)
	info.Limits = p.profile.limits(info.Limits)
	for i, port := range info.Ports {
		info.Ports[i] = p.profile.port(port)
	}
	return info, err
}

// Resolve implements verbs.Provider.
func (p *Provider) Resolve(ctx context.Context, local, remote netip.AddrPort) (verbs.Endpoint, error) {
	p.hangIf(p.profile.OpeningHangs)
	if err := p.step("Resolve"); err != nil {
		return nil, err
	}
	ep, err := p.inner.Resolve(ctx, local, remote)
	if err != nil {
		return nil, err
	}
	return p.wrap(ep), nil
}

func (p *Provider) wrap(ep verbs.Endpoint) *Endpoint {
	return record(p, &p.endpoints, &Endpoint{Endpoint: ep, provider: p})
}

// Bind implements verbs.Provider.
func (p *Provider) Bind(addr netip.AddrPort, v6only bool) (verbs.Listener, error) {
	p.hangIf(p.profile.OpeningHangs)
	if err := p.step("Bind"); err != nil {
		return nil, err
	}
	l, err := p.inner.Bind(addr, v6only)
	if err != nil {
		return nil, err
	}
	return listener{l, p}, nil
}

type listener struct {
	verbs.Listener
	provider *Provider
}

func (l listener) Port() (verbs.PortInfo, bool, error) {
	port, tied, err := l.Listener.Port()
	return l.provider.profile.port(port), tied, err
}

func (l listener) Listen(h verbs.ListenHandler) error {
	return l.Listener.Listen(listenHandler{record(l.provider, &l.provider.listeners, h), l.provider})
}

type listenHandler struct {
	verbs.ListenHandler
	provider *Provider
}

func (h listenHandler) Request(ep verbs.Endpoint, peer verbs.ConnParams) {
	h.ListenHandler.Request(h.provider.wrap(ep), peer)
}

// A device is a value, so that those of two endpoints compare equal.
type device struct {
	verbs.Device
	provider *Provider
}

func (d device) Limits() verbs.Limits { return d.provider.profile.limits(d.Device.Limits()) }

func (d device) Register(mem []byte, access verbs.Access) (*verbs.Region, error) {
	if err := d.provider.step("Register"); err != nil {
		return nil, err
	}
	return d.Device.Register(mem, access)
}
