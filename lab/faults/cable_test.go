//go:build linux

package faults

import (
	"errors"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

var impatient = conn.Config{LivenessTimeout: 3 * time.Second, WindowSize: 256 << 10}

func TestLossDelayAndReordering(t *testing.T) {
	inVM(t)
	a, b := pairAcross(t, conn.Config{})
	// With jitter nearly every packet is out of order, and Soft-RoCE itself gives up.
	damageCable(t, "loss 1% delay 1ms reorder 2%")
	must(t, exchange(a, b, length(512<<10, 16<<20)))
	for range length(20, 500) {
		must(t, exchange(a, b, 100))
	}
	must(t, errors.Join(a.Close(), b.Close()))
}

func TestCutCable(t *testing.T) {
	inVM(t)
	calls := map[string]<-chan error{}
	idle, idlePeer := pairAcross(t, impatient)
	calls["an idle Read"] = spawn(func() error { return readForever(idle) })
	calls["its peer's Read"] = spawn(func() error { return readForever(idlePeer) })

	full, _ := pairAcross(t, impatient)
	calls["a Write out of window"] = spawn(func() error { return writeForever(full) })
	testenv.Eventually(t, func() error {
		if full.Stats().BytesWritten < uint64(impatient.WindowSize) {
			return errors.New("the window is not full")
		}
		return nil
	})

	closing, _ := pairAcross(t, conn.Config{CloseTimeout: time.Second})
	sending, receiving := pairAcross(t, impatient)
	must(t, exchange(sending, receiving, 300<<10))
	calls["a Write under way"] = spawn(func() error { return writeForever(sending) })
	calls["the Read of it"] = spawn(func() error { return readForever(receiving) })

	mend := damageCable(t, "loss 100%")
	cut := time.Now()
	_, _ = closing.Write([]byte("these bytes cannot arrive"))
	if err := closing.Close(); err == nil {
		t.Error("Close said nothing of bytes that were lost")
	}
	for what, call := range calls {
		wantLost(t, what, call, cut)
	}
	mend()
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
	l := listen(t, impatient)
	a, b := adopt(t)(dialAcross(l.Addr().String(), impatient)), adopt(t)(l.Accept())
	must(t, exchange(a, b, 300<<10))
	writing, reading := spawn(func() error { return writeForever(a) }), spawn(func() error { return readForever(b) })

	shell(t, "for i in 2 3; do ip link set port$i down; done")
	down := time.Now()
	wantLost(t, "the Write", writing, down)
	wantLost(t, "the Read", reading, down)

	shell(t, "for i in 2 3; do ip link set port$i up; done")
	testenv.Eventually(t, func() error {
		c, err := dialAcross(l.Addr().String(), impatient) // the port comes up a moment later
		if err != nil {
			return err
		}
		must(t, exchange(adopt(t)(c, nil), adopt(t)(l.Accept()), 100<<10))
		return nil
	})
	a, b = pairAcross(t, impatient)
	must(t, exchange(a, b, 100<<10))
}
