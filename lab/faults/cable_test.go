//go:build linux

package faults

import (
	"errors"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

var impatient = conn.Config{LivenessTimeout: 3 * time.Second, WindowSize: 256 << 10}

func TestLossDelayAndReordering(t *testing.T) {
	inVM(t)
	a, b := pairAcross(t, conn.Config{})
	damageCable(t, "loss 1% delay 1ms 200us reorder 2%")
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

func TestLinkDownAndUpAgain(t *testing.T) {
	inVM(t)
	l := listen(t, impatient)
	a, b := adopt(t)(dialAcross(l.Addr().String(), impatient)), adopt(t)(l.Accept())
	must(t, exchange(a, b, 300<<10))
	writing, reading := spawn(func() error { return writeForever(a) }), spawn(func() error { return readForever(b) })

	shell(t, "ip link set veth1 down")
	down := time.Now()
	wantLost(t, "the Write", writing, down)
	wantLost(t, "the Read", reading, down)
	if c, err := dialAcross(l.Addr().String(), impatient); err == nil {
		t.Error("a dial succeeded with the link down", c.Close())
	} else {
		t.Log(err)
	}

	// The kernel drops an interface's routes and neighbours with it.
	shell(t, `ip link set veth1 up
		ip neigh replace $RDMA_ADDR lladdr 02:00:00:00:00:01 dev veth1
		ip neigh replace $RDMA_PEER_ADDR lladdr 02:00:00:00:00:02 dev veth0
		ip route replace 192.0.2.0/24 dev veth1 table 101`)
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
