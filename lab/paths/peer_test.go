//go:build linux

package paths

import (
	"fmt"
	"io"
	"runtime"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

// Only TCP can prove that a stream is whole, so a death on RDMA is a reset.
func TestKilledPeerEndsARead(t *testing.T) {
	withPuppets(t)
	kill := func(want string, before func(*testing.T, *cable, *puppet)) func(*testing.T) {
		return func(t *testing.T) {
			c := newCable(t)
			reader, victim := puppetsAcross(t, c, lazyNetwork())
			victim.do("write", 100)
			reader.do("expect", 100)
			before(t, c, victim)
			must(t, victim.cmd.Process.Kill())
			if got := reader.do("read-to-any-end"); got != want {
				t.Errorf("got %q, want %q", got, want)
			}
		}
	}
	tests := map[string]func(*testing.T){"on RDMA": kill("100 reset", func(*testing.T, *cable, *puppet) {})}
	if !onIWARP() {
		tests["with RoCE dropped"] = kill("100 reset", func(t *testing.T, c *cable, _ *puppet) { c.drop(t, roce) })
		tests["on TCP"] = kill("300 EOF", func(t *testing.T, c *cable, victim *puppet) {
			c.drop(t, roce)
			victim.do("write", 100)
			victim.do("await", "tcp")
			victim.do("write", 100)
		})
	}
	sideBySide(t, tests)
}

// The transfers keep both processors busy, which must not be taken for a failure either.
func TestIdleAfterBulkCostsLittle(t *testing.T) {
	inVM(t)
	c := newCable(t)
	l := listen(t, lazyNetwork(), c.far.addr+":0", on(c.far.name))
	const pairs, size = 8, 512 << 10
	before := runtime.NumGoroutine()
	var ends []*conn.Conn
	for range pairs {
		a, b := joinedPair(t, l, lazyNetwork(), c.far.addr, on(c.near.name))
		ends = append(ends, a, b)
	}
	done := make(chan error)
	for _, end := range ends {
		must(t, end.SetDeadline(time.Now().Add(testenv.Patience)))
		go func() {
			_, err := end.Write(noiseAt(0, size))
			done <- err
		}()
		go func() {
			_, err := io.CopyN(io.Discard, end, size)
			done <- err
		}()
	}
	for range 2 * len(ends) {
		must(t, <-done)
	}
	testenv.Eventually(t, func() error {
		for _, end := range ends {
			if pinned := end.Stats().RegisteredBytes; pinned > 96<<10 { // its 20 small buffers, and no large one
				return fmt.Errorf("an end has %d bytes pinned", pinned)
			}
		}
		// A few serve all connections.
		if more := runtime.NumGoroutine() - before; more >= pairs {
			return fmt.Errorf("%d connections have %d goroutines", pairs, more)
		}
		return nil
	})
	for _, end := range ends {
		if info := end.Info(); info.Switches > 0 || info.Path != conn.RDMA {
			t.Errorf("with nothing wrong, an end has %+v", info)
		}
	}
}
