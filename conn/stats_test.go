//go:build linux

package conn_test

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"runtime"
	"syscall"
	"testing"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/conn"
)

func TestStats(t *testing.T) {
	inTurn(t, append(without(tcpStacks(), isOracle), joinedStacks()...), func(t *testing.T, s stack) {
		before := conn.ReadTotals().Transports[s.transport]
		client, server := s.pair(t)
		data := noise(1, 100<<10)
		sent := spawn(func() error { return putLast(client, data) })
		noError(t, getLast(server, data))
		noError(t, sent.wait(t))

		size := uint64(len(data))
		a, b := client.(*conn.Conn).Stats(), server.(*conn.Conn).Stats()
		if rdma := s.transport == conn.RDMA; a.BytesWritten != size || a.BytesRead != 0 || b.BytesRead != size ||
			rdma != (a.MessagesSent > 0) || rdma != (b.RegisteredBytes > 0) {
			t.Errorf("the ends count %+v and %+v", a, b)
		}
		open := conn.ReadTotals().Transports[s.transport]
		noError(t, errors.Join(client.Close(), server.Close()))
		closed := conn.ReadTotals().Transports[s.transport]
		if open.Open != before.Open+2 || closed.Open != before.Open || closed.Opened != before.Opened+2 ||
			open.BytesRead != before.BytesRead+size || closed.BytesWritten != before.BytesWritten+size || closed.Lost != before.Lost {
			t.Errorf("the totals went from %+v to %+v to %+v", before, open, closed)
		}
		if after := client.(*conn.Conn).Stats(); after.BytesWritten != size {
			t.Errorf("after Close the dialer counts %+v", after)
		}
	})
}

func TestTotalsNeverFallAndMissNoByte(t *testing.T) {
	inTurn(t, choosingStacks(lazily), func(t *testing.T, s stack) {
		read := func() (each [conn.RDMA + 1]uint64, sum uint64) {
			for transport, totals := range conn.ReadTotals().Transports {
				each[transport], sum = totals.BytesRead, sum+totals.BytesRead
			}
			return each, sum
		}
		var done atomic.Bool
		last, before := read()
		watcher := spawn(func() error {
			for !done.Load() {
				now, _ := read()
				for transport := range now {
					if now[transport] < last[transport] {
						return fmt.Errorf("the totals fell from %v to %v", last, now)
					}
				}
				last = now
				runtime.Gosched()
			}
			return nil
		})
		defer done.Store(true)
		a, b := s.pair(t)
		chatUntilOn(t, s.transport, a, b)
		noError(t, errors.Join(a.Close(), b.Close()))
		done.Store(true)
		waitAll(t, watcher)
		if _, after := read(); after-before != a.(*conn.Conn).Stats().BytesRead+b.(*conn.Conn).Stats().BytesRead {
			t.Errorf("the totals grew by %d, and the ends count %+v and %+v", after-before, a.(*conn.Conn).Stats(), b.(*conn.Conn).Stats())
		}
	})
}

func TestLostConnectionIsLoggedAndCounted(t *testing.T) {
	inTurn(t, demandingStacks(), func(t *testing.T, s stack) {
		var log logBuffer
		s.config.Logger = log.logger(slog.LevelWarn)
		before := conn.ReadTotals().Transports[s.transport].Lost
		client, server := s.pair(t)
		chat(t, client, server)
		noError(t, errors.Join(client.SetLinger(0), client.Close()))
		wantFatal(t, readError(server), "read", syscall.ECONNRESET)
		log.await(t, "connection lost")
		if n := conn.ReadTotals().Transports[s.transport].Lost - before; n != 1 {
			t.Errorf("%d connections count as lost", n)
		}
	})
}

func TestFallbackAndRefusalAreLoggedAndCounted(t *testing.T) {
	alone(t)
	var log logBuffer
	before := conn.ReadTotals().Refused
	s := rdmaStack().on("sluice").expecting(conn.TCP)
	s.config.Logger = log.logger(slog.LevelInfo)
	poor, _ := s.withPool(t, 4096)
	l := poor.listen(t)
	s.dial(t, l.Addr().String())
	log.await(t, "request refused")
	log.await(t, "reason=refused")
	if n := conn.ReadTotals().Refused - before; n == 0 || n != statsOf(l).Refused {
		t.Errorf("the process counts %d refusals, and the listener says %+v", n, statsOf(l))
	}
}

func TestOrderlyLifeLogsNoWarning(t *testing.T) {
	t.Parallel() // it waits for what must not come
	sideBySide(t, joinedStacks(), func(t *testing.T, s stack) {
		var log logBuffer
		s.config.Logger = log.logger(slog.LevelWarn)
		client, server := s.pair(t)
		chat(t, client, server)
		noError(t, client.Close())
		time.Sleep(20 * moment)
		noError(t, getLast(server, nil))
		if info := server.(*conn.Conn).Info(); log.text() != "" || info.Switches != 0 {
			t.Errorf("%+v, and the log has:\n%s", info, log.text())
		}
	})
}

func TestConnectionsListsTheOpenOnesAndMakesNoneJoin(t *testing.T) {
	inTurn(t, choosingStacks(lazily), func(t *testing.T, s stack) {
		a, b := s.pair(t)
		find := func(c net.Conn) (conn.Status, bool) {
			for _, status := range conn.Connections() {
				if status.LocalAddr.String() == c.LocalAddr().String() && status.RemoteAddr.String() == c.RemoteAddr().String() {
					return status, true
				}
			}
			return conn.Status{}, false
		}
		wantWorking(t, a, b)
		for c, reason := range map[duplex]conn.Reason{a: conn.Quiet, b: conn.PeerChoice} {
			if got, _ := find(c); got.Network != s.network || got.Info.Path != conn.TCP || got.Stats.BytesRead != 4 || len(got.Fallbacks) != 1 || got.Fallbacks[0].Reason != reason {
				t.Errorf("a quiet connection is %+v", got)
			}
		}
		chatUntilOn(t, s.transport, a, b)
		if got, _ := find(b); got.Info.Path != s.transport || !got.Info.Tied || (got.Info.Device != "") != (s.transport == conn.RDMA) {
			t.Errorf("a busy connection is %+v", got)
		}
		noError(t, a.Close())
		if got, listed := find(a); listed {
			t.Errorf("a closed connection is %+v", got)
		}
	})
}
