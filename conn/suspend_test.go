//go:build linux

package conn_test

import (
	"errors"
	"slices"
	"testing"

	"github.com/sluice-rdma/sluice/conn"
)

func suspend(t *testing.T, transport conn.Transport) {
	t.Cleanup(func() { conn.Resume(transport) })
	conn.Suspend(transport)
}

func TestSuspendAndResumeLoseNoByte(t *testing.T) {
	inTurn(t, joinedStacks(), func(t *testing.T, s stack) {
		a, b := s.pair(t)
		chat(t, a, b)
		data := noise(0, s.bulk()/4)
		// These are in the path, unread, when it is given up.
		noError(t, errors.Join(put(a, data[:3000]), put(b, data[:3000])))
		tasks := []task{spawn(func() error { return putPieces(a, data[3000:], 999) }), spawn(func() error { return put(b, data[3000:]) })}
		suspend(t, s.transport)
		waitAll(t, append(tasks, spawn(func() error { return get(a, data) }), spawn(func() error { return get(b, data) }))...)
		awaitPath(t, conn.TCP, a, b)
		chat(t, a, b)
		if totals := conn.ReadTotals().Transports[s.transport]; !conn.Suspended(s.transport) || totals.OnTCP != 2 {
			t.Errorf("the totals are %+v", totals)
		}
		if x, y := a.(*conn.Conn).Info(), b.(*conn.Conn).Info(); x.LastSwitch.Cause != conn.PathGivenUp && y.LastSwitch.Cause != conn.PathGivenUp {
			t.Errorf("the ends say %+v and %+v", x, y)
		}

		conn.Resume(s.transport)
		chatUntilOn(t, s.transport, a, b)
		wantFastPathInUse(t, a, b)
	})
}

func TestSuspendedTransportIsNotJoined(t *testing.T) {
	inTurn(t, demandingStacks(), func(t *testing.T, demanding stack) {
		s := demanding.on("sluice")
		l, strict := s.listen(t), demanding.listen(t)
		suspend(t, s.transport)
		wantOpError(t, errorOf(demanding.tryDial(strict.Addr().String())), "dial")
		onTCP := s.expecting(conn.TCP)
		a, b := onTCP.dial(t, l.Addr().String()), onTCP.accept(t, l)
		wantFallback(t, a, s.transport, conn.Disabled, "conn.Resume")
		if stats := statsOf(l); slices.Contains(stats.Transports, s.transport) {
			t.Errorf("the listener says %+v", stats)
		}
		conn.Resume(s.transport)
		chatUntilOn(t, s.transport, a, b)
	})
}

func TestSuspendLeavesOtherTransportsAlone(t *testing.T) {
	aloneOnHost(t)
	a, b := shmStack().pair(t)
	for _, other := range []conn.Transport{conn.RDMA, conn.TCP, 0, 200} {
		suspend(t, other)
		if conn.Suspended(other) != (other == conn.RDMA) {
			t.Errorf("Suspended(%v) is wrong", other)
		}
	}
	wantFastPathInUse(t, a, b)
	if info := a.(*conn.Conn).Info(); info.Switches != 0 {
		t.Errorf("%+v", info)
	}
}
