// Package linktest makes links for the tests of the packages that are built on them.
package linktest

import (
	"net/netip"
	"testing"

	"github.com/sluice-rdma/sluice/internal/link"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// A Source makes pairs of links, one at a time, until its test ends.
type Source struct {
	t        testing.TB
	cfg      setup.Config
	addr     netip.AddrPort
	accepted acceptor
}

// NewSource listens on host, which is an address of the provider's.
func NewSource(t testing.TB, provider verbs.Provider, host string, queues link.Config) *Source {
	t.Helper()
	s := &Source{t: t, accepted: make(acceptor, 1), cfg: setup.Config{
		Provider: provider,
		Open:     func() (verbs.Provider, error) { return provider, nil },
		Queues:   queues,
		Claim:    func(_, _ netip.AddrPort) setup.Claim { return setup.Claim{} },
	}}
	keeper, err := setup.Keep(t.Context(), netip.AddrPortFrom(netip.MustParseAddr(host), 0), setup.AnyFamily, s.cfg, s.accepted)
	if keeper != nil {
		t.Cleanup(keeper.Close)
	}
	if err != nil {
		t.Fatal(err)
	}
	s.addr = keeper.Addr()
	return s
}

// Connect makes a link as a join does. It gives start the listener's end, which start must open or
// end, and if that has been opened, the dialer's.
func (s *Source) Connect(start func(*setup.Path)) {
	s.t.Helper()
	ctx := s.t.Context()
	dialer, err := setup.Dial(ctx, netip.AddrPort{}, s.addr, s.cfg)
	if err != nil {
		s.t.Fatal(err)
	}
	opened := make(chan error, 1)
	go func() { opened <- dialer.AwaitProbe(ctx) }()
	listener := <-s.accepted
	if err := listener.AwaitProbe(ctx); err != nil {
		s.t.Fatal(err)
	}
	start(listener)
	if <-opened != nil {
		dialer.Abort()
		return
	}
	start(dialer)
}

type acceptor chan *setup.Path

func (a acceptor) Admit(setup.Request) (setup.Admission, error) {
	return setup.Admission{Established: func(p *setup.Path) { a <- p }}, nil
}

func (acceptor) Refused(netip.AddrPort, error) {}
