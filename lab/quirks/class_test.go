//go:build linux

package quirks

import (
	"net/netip"
	"os"
	"slices"
	"testing"

	"github.com/sluice-rdma/sluice/internal/ibv"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

func TestTrafficClassReachesTheRouteQueryOfIPv6(t *testing.T) {
	t.Parallel()
	if !under(t) {
		return
	}
	p, err := ibv.Open(verbs.Options{TrafficClass: 104})
	must(t, err)
	host := netip.MustParseAddr(os.Getenv("RDMA_ADDR6"))
	for _, from := range []netip.AddrPort{{}, netip.AddrPortFrom(host, 0)} {
		ep, err := p.Resolve(t.Context(), from, netip.AddrPortFrom(host, 1))
		if must(t, err); ep.LocalAddr().Addr() != host {
			t.Errorf("from %v, the source is %v", from, ep.LocalAddr())
		}
		must(t, ep.Destroy())
	}
	if got := calls(t, "route"); !slices.Equal(got, []string{"route class=104", "route class=104"}) {
		t.Errorf("got %q", got)
	}
}
