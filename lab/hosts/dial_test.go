//go:build linux

package hosts

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/cm"
	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

func TestUnequalMTUs(t *testing.T) {
	onFabric(t, "rxe")
	ip(t, "link set veth0 mtu 1500")
	defer ip(t, "link set veth0 mtu 9000")
	l := serve(t, "tcp", ":0", far)
	must(t, visit(farDialer(peer), "tcp", at(own, l), conn.TCP, "MTU is 4096 and the listener's only 1024"))
	must(t, visit(farDialer(own), "tcp", at(peer, l), conn.RDMA, ""))

	// The dialer's port is too large still, but its VLAN is not.
	run(t, "", "modprobe", "8021q")
	for i := range 2 {
		link, addr, other := fmt.Sprint("extravlan", i), fmt.Sprint("198.18.4.", 1+i), fmt.Sprint("198.18.4.", 2-i)
		ip(t, fmt.Sprintf("link add link veth%d name %s mtu 1500 up type vlan id 4", i, link),
			"addr add "+addr+"/24 dev "+link,
			fmt.Sprintf("neigh add %s lladdr 02:00:00:00:00:0%d dev %s", other, 2-i, link),
			fmt.Sprintf("route add %s dev %s table 4%d", other, link, i),
			fmt.Sprintf("rule add pref 4%d iif lo from %s to %s table 4%[1]d", i, addr, other))
		defer ip(t, fmt.Sprint("rule del pref 4", i), "link del "+link)
		must(t, os.WriteFile("/proc/sys/net/ipv4/conf/"+link+"/accept_local", []byte("1"), 0))
	}
	testenv.Eventually(t, func() error { return visit(farDialer("198.18.4.2"), "rdma", at("198.18.4.1", l), conn.RDMA, "") })
}

// withNames adds to the guest's hosts file, which package net reads again within 5 seconds.
func withNames(t *testing.T, lines, last string) {
	before, _ := os.ReadFile("/etc/hosts")
	must(t, os.WriteFile("/etc/hosts", fmt.Appendf(nil, "%s\n%s\n", before, lines), 0o644))
	t.Cleanup(func() { must(t, os.WriteFile("/etc/hosts", before, 0o644)) })
	testenv.Eventually(t, func() error { _, err := net.LookupHost(last); return err })
}

func TestNames(t *testing.T) {
	onFabric(t, "rxe")
	// Nothing answers at this address, and it has a neighbour entry, as a host that has just died does.
	const dead = "192.0.2.9"
	ip(t, "neigh add "+dead+" lladdr 02:00:00:00:00:09 dev veth0", "neigh add "+dead+" lladdr 02:00:00:00:00:09 dev veth1")
	defer ip(t, "neigh del "+dead+" dev veth0", "neigh del "+dead+" dev veth1")
	withNames(t, fmt.Sprintf("%s pool.test\n%s both.test\n%s pool.test both.test\n%s%%veth0 link.test",
		dead, testenv.Current().Host6, own, linkLocal0), "link.test")
	l := serve(t, "tcp", "both.test:0", far)
	messages, err := cm.Listen(t.Context(), "rdma", "both.test:0", nil)
	must(t, err)
	defer messages.Close()

	// Only one of this name's addresses is listed for RDMA, and it is TCP that chooses.
	wildcard := serve(t, "tcp", ":0", far)
	must(t, visit(farDialer(""), "tcp4", at("both.test", wildcard), conn.RDMA, ""))
	must(t, visit(farDialer(""), "tcp6", at("both.test", wildcard), conn.TCP, string(conn.Unlisted)))
	must(t, visit(new(conn.Dialer), "shm", at("link.test", serve(t, "shm", "link.test:0", conn.Config{})), conn.SHM, ""))

	const timeout = 8 * time.Second
	d := farDialer(peer)
	d.Timeout = timeout
	var dials sync.WaitGroup
	defer dials.Wait()
	for _, network := range []string{"tcp", "rdma"} {
		dials.Go(func() {
			if err := visit(d, network, at("pool.test", l), conn.RDMA, ""); err != nil {
				t.Errorf("%s: %v", network, err)
			}
		})
	}
	ctx, cancel := context.WithTimeout(t.Context(), timeout)
	defer cancel()
	q, err := cm.Dial(ctx, "rdma", at("pool.test", messages), nil)
	must(t, err)
	must(t, q.Close())
}

// These come from the MAC addresses of veth0 and veth1.
const linkLocal0, linkLocal1 = "fe80::ff:fe00:1", "fe80::ff:fe00:2"

// meet listens on one host and dials another. It describes the addresses of both ends, less the ports.
func meet(listen func(network, address string) (net.Listener, error), dial func(network, address string) (net.Conn, error), network, on, to string) string {
	failure := func(err error) string {
		if errno, ok := errors.AsType[syscall.Errno](err); ok {
			return errno.Error()
		}
		return err.Error()
	}
	l, err := listen(network, net.JoinHostPort(on, "0"))
	if err != nil {
		return "listen: " + failure(err)
	}
	defer l.Close()
	client, err := dial(network, at(to, l))
	if err != nil {
		return "dial: " + failure(err)
	}
	defer client.Close()
	server, err := l.Accept()
	if err != nil {
		return "accept: " + failure(err)
	}
	defer server.Close()
	var hosts []string
	for _, a := range []net.Addr{client.LocalAddr(), client.RemoteAddr(), server.LocalAddr(), server.RemoteAddr()} {
		hosts = append(hosts, a.(*net.TCPAddr).AddrPort().Addr().String())
	}
	return fmt.Sprint(hosts)
}

func TestLinkLocalAgreesWithNet(t *testing.T) {
	onFabric(t, "rxe")
	veth0, err := net.InterfaceByName("veth0")
	must(t, err)
	byName, byNumber := linkLocal0+"%veth0", linkLocal0+"%"+strconv.Itoa(veth0.Index)
	for _, c := range []struct {
		on, to   string
		networks []string
	}{
		{byName, byNumber, []string{"tcp", "shm", "rdma"}},
		{byNumber, byName, []string{"tcp", "shm", "rdma"}},
		{"", byName, []string{"tcp", "shm", "rdma"}},
		{linkLocal0, byName, []string{"tcp", "shm", "rdma"}},
		{"", linkLocal0, []string{"tcp", "shm", "rdma"}},
		{"", linkLocal0 + "%absent", []string{"tcp", "shm", "rdma"}},
		// Seen from veth1, this host's address on veth0 is at the cable's other end.
		{"", linkLocal0 + "%veth1", []string{"tcp", "rdma"}},
		{linkLocal1 + "%veth1", linkLocal1 + "%veth0", []string{"tcp", "rdma"}},
	} {
		want := meet(net.Listen, net.Dial, "tcp", c.on, c.to)
		for _, network := range c.networks {
			if got := meet(conn.Listen, conn.Dial, network, c.on, c.to); got != want {
				t.Errorf("%s, listening on %q and dialling %s: got %s, want %s", network, c.on, c.to, got, want)
			}
		}
	}

	// One address on two links has two owners.
	ip(t, "addr add fe80::5/64 dev veth0 nodad", "addr add fe80::5/64 dev veth1 nodad")
	defer ip(t, "addr del fe80::5/64 dev veth0", "addr del fe80::5/64 dev veth1")
	want := meet(net.Listen, net.Dial, "tcp", "fe80::5%veth0", "fe80::5%veth1")
	if got := meet(conn.Listen, conn.Dial, "shm", "fe80::5%veth0", "fe80::5%veth1"); got != want {
		t.Errorf("dialling the other link: got %s, want %s", got, want)
	}
}
