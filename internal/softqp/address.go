package softqp

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"syscall"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

// Free ports are picked below those that kernels pick for TCP. A listener that asks
// for the number of its TCP port then never finds a dialer on it.
const (
	firstFreePort = 10000
	freePorts     = 32768 - firstFreePort
)

// A binding is a local address that a listener or a dialer holds.
type binding struct {
	addr     netip.AddrPort
	v6only   bool
	listener *listener // nil for a dialer
}

func (b *binding) covers(ip netip.Addr) bool {
	switch own := b.addr.Addr(); own {
	case netip.IPv4Unspecified():
		return ip.Is4()
	case netip.IPv6Unspecified():
		return ip.Is6() || !b.v6only
	default:
		return ip == own
	}
}

// bind takes ip and port, or a free port in place of zero. The caller holds mu.
func (p *Provider) bind(ip netip.Addr, port uint16, v6only bool) (*binding, error) {
	for tries := 0; port == 0; tries++ {
		if tries == freePorts {
			return nil, fmt.Errorf("picking a port: %w", syscall.EADDRNOTAVAIL)
		}
		p.lastPort = (p.lastPort + 1) % freePorts
		if next := firstFreePort + p.lastPort; len(p.bindings[next]) == 0 {
			port = next
		}
	}
	b := &binding{addr: netip.AddrPortFrom(ip, port), v6only: v6only}
	for _, other := range p.bindings[port] {
		if other.covers(ip) || b.covers(other.addr.Addr()) {
			return nil, fmt.Errorf("binding %v: %w", b.addr, syscall.EADDRINUSE)
		}
	}
	p.bindings[port] = append(p.bindings[port], b)
	return b, nil
}

// unbind gives b's address back, if it still has it. The caller holds mu.
func (p *Provider) unbind(b *binding) {
	port := b.addr.Port()
	p.bindings[port] = slices.DeleteFunc(p.bindings[port], func(other *binding) bool { return other == b })
	if len(p.bindings[port]) == 0 {
		delete(p.bindings, port)
	}
}

// listenerAt returns who listens on addr, or nil. The caller holds mu.
func (p *Provider) listenerAt(addr netip.AddrPort) *listener {
	for _, b := range p.bindings[addr.Port()] {
		if b.listener != nil && b.listener.handler != nil && b.covers(addr.Addr()) {
			return b.listener
		}
	}
	return nil
}

// Resolve implements verbs.Provider. The local IP address defaults to the remote one,
// and an unspecified remote one means loopback.
func (p *Provider) Resolve(ctx context.Context, local, remote netip.AddrPort) (verbs.Endpoint, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	from, to := local.Addr().Unmap(), remote.Addr().Unmap()
	switch to {
	case netip.IPv4Unspecified():
		to = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	case netip.IPv6Unspecified():
		to = netip.IPv6Loopback()
	}
	if !from.IsValid() || from.IsUnspecified() {
		from = to
	}
	if !to.IsValid() || from.Is4() != to.Is4() {
		return nil, fmt.Errorf("resolving %v from %v: %w", remote, local, syscall.EINVAL)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	b, err := p.bind(from, local.Port(), false)
	if err != nil {
		return nil, err
	}
	return &endpoint{provider: p, local: b.addr, remote: netip.AddrPortFrom(to, remote.Port()), binding: b, state: resolved}, nil
}

// Bind implements verbs.Provider.
func (p *Provider) Bind(addr netip.AddrPort, v6only bool) (verbs.Listener, error) {
	if !addr.IsValid() {
		return nil, fmt.Errorf("binding %v: %w", addr, syscall.EINVAL)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	b, err := p.bind(addr.Addr().Unmap(), addr.Port(), v6only)
	if err != nil {
		return nil, err
	}
	b.listener = &listener{provider: p, binding: b}
	return b.listener, nil
}

type listener struct {
	provider *Provider
	binding  *binding
	handler  verbs.ListenHandler // nil before Listen and after Close
	closed   bool
}

func (l *listener) Addr() netip.AddrPort { return l.binding.addr }

func (l *listener) Port() (verbs.PortInfo, bool, error) {
	if l.Addr().Addr().IsUnspecified() {
		return verbs.PortInfo{}, false, nil
	}
	return devicePort, true, nil
}

func (l *listener) Listen(h verbs.ListenHandler) error {
	l.provider.mu.Lock()
	defer l.provider.mu.Unlock()
	if l.closed || l.handler != nil {
		return fmt.Errorf("listening twice, or after Close: %w", syscall.EINVAL)
	}
	l.handler = h
	return nil
}

func (l *listener) Close() error {
	l.provider.mu.Lock()
	defer l.provider.mu.Unlock()
	l.handler, l.closed = nil, true
	l.provider.unbind(l.binding)
	return nil
}
