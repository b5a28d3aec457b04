package conn

import (
	"net/netip"
	"slices"
	"strings"
	"testing"
)

func TestOrderOfCards(t *testing.T) {
	for _, tc := range []struct {
		name, own, slow, pinned, offered string
		// want has the order for each turn. The peer is the first that was offered.
		want []string
	}{
		{name: "one card each", own: "10.0.1.2", offered: "10.0.1.1", want: []string{"10.0.1.2>10.0.1.1"}},
		{name: "through a router", own: "10.0.1.2", offered: "10.9.0.1 10.8.0.1", want: []string{">10.9.0.1 >10.8.0.1"}},
		{name: "to this host", own: "10.0.1.1 10.0.1.2", offered: "10.0.1.1", want: []string{"10.0.1.1>10.0.1.1 >10.0.1.1"}},
		{name: "two at the server", own: "10.0.1.2", offered: "10.0.1.1 10.0.1.3", want: []string{
			"10.0.1.2>10.0.1.1 10.0.1.2>10.0.1.3",
			"10.0.1.2>10.0.1.3 10.0.1.2>10.0.1.1",
		}},
		{name: "a subnet for each pair", own: "10.0.1.2 10.0.2.2", offered: "10.0.1.1 10.9.0.1 10.0.2.1", want: []string{
			"10.0.1.2>10.0.1.1 10.0.2.2>10.0.2.1 >10.9.0.1",
			"10.0.2.2>10.0.2.1 10.0.1.2>10.0.1.1 >10.9.0.1",
		}},
		{name: "four in one subnet", own: "10.0.1.2 10.0.1.4", offered: "10.0.1.1 10.0.1.3", want: []string{
			"10.0.1.2>10.0.1.1 10.0.1.4>10.0.1.3 10.0.1.4>10.0.1.1 10.0.1.2>10.0.1.3",
			"10.0.1.4>10.0.1.3 10.0.1.4>10.0.1.1 10.0.1.2>10.0.1.3 10.0.1.2>10.0.1.1",
			"10.0.1.4>10.0.1.1 10.0.1.2>10.0.1.3 10.0.1.2>10.0.1.1 10.0.1.4>10.0.1.3",
			"10.0.1.2>10.0.1.3 10.0.1.2>10.0.1.1 10.0.1.4>10.0.1.3 10.0.1.4>10.0.1.1",
		}},
		{name: "a slow or dead card comes last", own: "10.0.1.2 10.0.1.4", slow: "10.0.1.2", offered: "10.0.1.1", want: []string{
			"10.0.1.4>10.0.1.1 10.0.1.2>10.0.1.1",
		}},
		{name: "a named source comes first", own: "10.0.1.2 10.0.1.4", pinned: "10.0.1.4", offered: "10.0.1.1 10.0.1.3", want: []string{
			"10.0.1.4>10.0.1.1 10.0.1.2>10.0.1.3 10.0.1.4>10.0.1.3",
		}},
	} {
		t.Run(tc.name, func(t *testing.T) {
			var offered []netip.AddrPort
			for ip := range strings.FieldsSeq(tc.offered) {
				offered = append(offered, netip.MustParseAddrPort(ip+":7000"))
			}
			l := layout{peer: offered[0].Addr()}
			l.pinned, _ = netip.ParseAddr(tc.pinned)
			l.neighbours = func(to netip.Addr) (ips []netip.Addr) {
				for ip := range strings.FieldsSeq(tc.own) {
					if subnet := netip.MustParsePrefix(ip + "/24"); subnet.Contains(to) {
						ips = append(ips, subnet.Addr())
					}
				}
				return ips
			}
			l.fastest = func(ips []netip.Addr) []netip.Addr {
				return slices.DeleteFunc(slices.Clone(ips), func(ip netip.Addr) bool { return ip.String() == tc.slow })
			}
			for turn := range uint32(8) {
				var got []string
				for _, p := range l.order(slices.Clone(offered), turn) {
					from, _ := p.from.MarshalText()
					got = append(got, string(from)+">"+p.to.Addr().String())
				}
				if want := tc.want[int(turn)%len(tc.want)]; strings.Join(got, " ") != want {
					t.Errorf("turn %d tries\n%s, want\n%s", turn, strings.Join(got, " "), want)
				}
			}
		})
	}
}
