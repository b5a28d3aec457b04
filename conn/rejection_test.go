//go:build linux

package conn_test

import (
	"context"
	"net/netip"
	"syscall"
	"testing"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/faulty"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

func TestOnlyALargerMTUOnRoCEIsRefused(t *testing.T) {
	if testenv.InVM() {
		t.Skip("lab/hosts does this to real devices")
	}
	checkLeaksOnHost(t)
	with := func(mtu int, infiniBand, iWARP bool) stack {
		return newFaultyStack(t, faulty.Profile{EditPort: func(p *verbs.PortInfo) {
			p.MTU, p.InfiniBand, p.IWARP = mtu, infiniBand, iWARP
		}}).stack
	}
	_, err := with(4096, false, false).tryDial(with(1024, false, false).listen(t).Addr().String())
	wantError(t, err, syscall.ECONNREFUSED, "MTU is 4096", "only 1024", "ip link set")

	for _, ends := range [][2]stack{
		{with(1024, false, false), with(4096, false, false)},
		{with(4096, true, false), with(1024, true, false)},
		{with(4096, false, true), with(1024, false, true)},
	} {
		a, b := connect(t, ends[0], ends[1])
		wantWorking(t, a, b)
	}
}

// A staleProvider's first requests are rejected as stale.
type staleProvider struct {
	*faulty.Provider
	left *atomic.Int32
}

func (p staleProvider) Resolve(ctx context.Context, local, remote netip.AddrPort) (verbs.Endpoint, error) {
	ep, err := p.Provider.Resolve(ctx, local, remote)
	if err != nil || p.left.Dec() < 0 {
		return ep, err
	}
	return staleEndpoint{ep.(*faulty.Endpoint)}, nil
}

type staleEndpoint struct{ *faulty.Endpoint }

func (e staleEndpoint) Connect(verbs.ConnParams) error {
	e.Inject(verbs.Event{Kind: verbs.Rejected, Err: verbs.ErrStale})
	return nil
}

func TestStaleRejectionIsRetriedOnce(t *testing.T) {
	checkLeaksOnHost(t)
	client, server := newFaultyStack(t, faulty.Profile{}), newFaultyStack(t, faulty.Profile{})
	p, l := staleProvider{client.Provider, atomic.NewInt32(3)}, server.listen(t)
	client.backend.RDMA, client.backend.SHM = p, p
	_, err := client.tryDial(l.Addr().String())
	wantError(t, err, syscall.ECONNREFUSED, "stale")
	wantWorking(t, client.dial(t, l.Addr().String()), server.accept(t, l))
}
