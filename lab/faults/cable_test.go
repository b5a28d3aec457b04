//go:build linux

package faults

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"testing"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

func TestLossDelayAndReordering(t *testing.T) {
	inVM(t)
	a, b := pairAcross(t, conn.Config{})
	// With jitter nearly every packet is out of order, and Soft-RoCE itself gives up.
	damageCable(t, "loss 1% delay 1ms reorder 2%")
	must(t, exchange(a, b, length(512<<10, 16<<20)))
	for range length(20, 500) {
		must(t, exchange(a, b, 100))
	}
	if info := a.Info(); info.Switches > 0 {
		t.Errorf("the path did not last: %+v, and at the listener %+v", info, b.Info())
	}
	must(t, errors.Join(a.Close(), b.Close()))
}

// switched joins two more devices through a bridge, whose ports can take their
// links down. Soft-RoCE never recovers once its own interface has been set down.
const switched = `modprobe bridge
	ip link add switch up type bridge
	for i in 2 3; do
		ip link add veth$i address 02:00:00:00:00:0$i mtu 9000 type veth peer name port$i mtu 9000
		ip link set port$i master switch up
		ip addr add 198.51.100.$i/24 dev veth$i
		echo 1 >/proc/sys/net/ipv4/conf/veth$i/accept_local
		ip link set veth$i up
		ip neigh add 198.51.100.$((5 - i)) lladdr 02:00:00:00:00:0$((5 - i)) dev veth$i
		ip route add 198.51.100.0/24 dev veth$i table 10$i
		ip rule add pref 1$i iif lo from 198.51.100.$i to 198.51.100.$((5 - i)) table 10$i
		rdma link add rdma$i type $VM_FABRIC netdev veth$i
	done`

func TestLinkDownAndUpAgain(t *testing.T) {
	// The devices can be removed only after the process that used them has ended.
	inVM(t)
	if os.Getenv("RDMA_ADDR") != "198.51.100.2" {
		shell(t, switched)
		defer shell(t, "for i in 2 3; do rdma link del rdma$i; ip rule del pref 1$i; ip link del veth$i; done; ip link del switch")
		child := exec.Command("/proc/self/exe", "-test.v", "-test.timeout=2m", "-test.run", t.Name())
		child.Env = append(os.Environ(), "RDMA_ADDR=198.51.100.2", "RDMA_PEER_ADDR=198.51.100.3")
		out, err := child.CombinedOutput()
		t.Logf("%s", out)
		must(t, err)
		return
	}
	a, b := pairAcross(t, conn.Config{})
	must(t, exchange(a, b, 300<<10))

	shell(t, "for i in 2 3; do ip link set port$i down; done")
	exchanged := spawn(func() error { return exchange(a, b, 300<<10) })
	testenv.Eventually(t, func() error {
		if a.Info().Path != conn.TCP || b.Info().Path != conn.TCP {
			return errors.New("an end has not given up its path")
		}
		return nil
	})
	shell(t, "for i in 2 3; do ip link set port$i up; done")
	must(t, <-exchanged)
	testenv.Eventually(t, func() error {
		if must(t, exchange(a, b, 100)); a.Info().Path != conn.RDMA {
			return fmt.Errorf("the connection is not back on RDMA: %v", a.Fallbacks())
		}
		return nil
	})
	must(t, exchange(a, b, 100<<10))
	a, b = pairAcross(t, conn.Config{})
	must(t, exchange(a, b, 100<<10))
}
