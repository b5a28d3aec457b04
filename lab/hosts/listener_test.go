//go:build linux

package hosts

import (
	"fmt"
	"os"
	"slices"
	"syscall"
	"testing"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

func TestListenerFollowsDeviceLinkAndAddress(t *testing.T) {
	onFabric(t, "rxe")
	const addr = "198.18.1.1"
	addLink(t, "extra1", addr)
	l := serve(t, "tcp", addr+":0", far)
	awaitRDMA(t, l, "no RDMA device has the address")

	addRoCE(t, "extra1")
	awaitRDMA(t, l, "")
	must(t, visit(farDialer(""), "tcp", at(addr, l), conn.RDMA, ""))

	ip(t, "link set extra1 down")
	awaitRDMA(t, l, "no rdma")
	ip(t, "link set extra1 up")
	awaitRDMA(t, l, "")

	// The kernel leaves the listener on the old device, and says nothing.
	ip(t, "addr del "+addr+"/24 dev extra1", "addr add "+addr+"/24 dev veth0")
	defer ip(t, "addr del "+addr+"/24 dev veth0")
	awaitVisit(t, at(addr, l))
}

func TestWildcardKeepsToTheChosenDevices(t *testing.T) {
	onFabric(t, "rxe")
	cfg := far
	cfg.Devices = []string{"^rdma1"}
	l := serve(t, "tcp", ":0", cfg)
	must(t, visit(farDialer(peer), "tcp", at(own, l), conn.RDMA, ""))
	must(t, visit(farDialer(own), "tcp", at(peer, l), conn.TCP, "refused"))

	ip(t, "addr add 198.18.2.1/24 dev veth0")
	defer ip(t, "addr del 198.18.2.1/24 dev veth0")
	awaitVisit(t, at("198.18.2.1", l))
}

func TestWildcardServesRoCEBesideIWARP(t *testing.T) {
	onFabric(t, "siw")
	const addr = "198.18.3.1"
	early := serve(t, "tcp", ":0", far)
	awaitRDMA(t, early, "iWARP")
	run(t, "", "modprobe", "-a", "crc32_generic", "rdma_rxe")
	addLink(t, "extra3", addr)
	addRoCE(t, "extra3")
	awaitRDMA(t, early, "")
	awaitVisit(t, at(addr, early))

	late := serve(t, "tcp", ":0", far)
	must(t, visit(farDialer(""), "tcp", at(addr, late), conn.RDMA, ""))
	must(t, visit(farDialer(""), "tcp", at(own, late), conn.TCP, "iWARP"))
}

func TestListenerAfterAChangeOfUser(t *testing.T) {
	onFabric(t, "rxe")
	if os.Getenv(roleVariable) != "daemon" {
		if out, err := self("daemon", "-test.run", "^"+t.Name()+"$").CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, out)
		}
		return
	}
	l := serve(t, "tcp", own+":0", conn.Config{})
	awaitRDMA(t, l, "")
	must(t, syscall.Setuid(1234))
	testenv.Eventually(t, func() error { return visit(new(conn.Dialer), "tcp", at(own, l), conn.SHM, "") })
	testenv.Eventually(t, func() error {
		err, s := visit(farDialer(""), "rdma", at(own, l), conn.RDMA, ""), l.Stats()
		if (err == nil) != slices.Contains(s.Transports, conn.RDMA) {
			return fmt.Errorf("a visit gives %w, and the listener says %+v", err, s)
		}
		return nil
	})
}
