//go:build linux

package paths

import (
	"errors"
	"fmt"
	"io"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

func TestLostPeerIsAnError(t *testing.T) {
	inVM(t)
	// Where liveness is off, nothing but the peer's end can end the Read.
	lose := func(liveness time.Duration, words string, how func(*testing.T, *cable, *puppet, *conn.Conn)) func(*testing.T) {
		return func(t *testing.T) {
			c := newCable(t)
			peer, cfg := startPuppet(t, "", envOn(c.far.name)...), on(c.near.name)
			cfg.LivenessTimeout = liveness
			own := adopt(t)(dial(tiedNetwork(), peer.do("listen", tiedNetwork(), c.far.addr+":0"), cfg))
			if path := peer.do("accept"); path != "tied rdma" {
				t.Fatalf("the path is %s, after %v", path, own.Fallbacks())
			}
			how(t, c, peer, own)
			lost := time.Now()
			must(t, own.SetDeadline(lost.Add(20*time.Second))) // which the default timeout would miss
			_, err := own.Read(make([]byte, 1))
			t.Logf("after %v: %v", since(lost), err)
			if !errors.Is(err, syscall.ECONNRESET) || !strings.Contains(err.Error(), words) {
				t.Errorf("want a reset that says %q", words)
			}
		}
	}
	tests := map[string]func(*testing.T){
		"killed": lose(-1, "the peer", func(t *testing.T, _ *cable, peer *puppet, _ *conn.Conn) { must(t, peer.cmd.Process.Kill()) }),
		"frozen": lose(6*time.Second, "liveness timeout", func(_ *testing.T, _ *cable, peer *puppet, _ *conn.Conn) { peer.freeze() }),
	}
	if !onIWARP() {
		tests["killed with RoCE dropped"] = lose(-1, "", func(t *testing.T, c *cable, peer *puppet, _ *conn.Conn) {
			c.drop(t, roce)
			must(t, peer.cmd.Process.Kill())
		})
		tests["killed on TCP"] = lose(-1, "may have exited", func(t *testing.T, c *cable, peer *puppet, own *conn.Conn) {
			c.drop(t, roce)
			_, err := own.Write([]byte("lost"))
			must(t, err)
			testenv.Eventually(t, func() error {
				if info := own.Info(); info.Switches == 0 {
					return fmt.Errorf("%+v", info)
				}
				return nil
			})
			must(t, peer.cmd.Process.Kill())
		})
	}
	sideBySide(t, tests)
}

// The transfers keep both processors busy, which must not be taken for a failure either.
func TestIdleAfterBulkCostsLittle(t *testing.T) {
	inVM(t)
	c := newCable(t)
	l := listen(t, tiedNetwork(), c.far.addr+":0", on(c.far.name))
	const pairs, size = 8, 512 << 10
	before := runtime.NumGoroutine()
	var ends []*conn.Conn
	for range pairs {
		a, b := tiedPair(t, l, tiedNetwork(), c.far.addr, on(c.near.name))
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
			if pinned := end.Stats().RegisteredBytes; pinned > 48<<10 {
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
		if info := end.Info(); info.Switches > 0 || !info.Tied {
			t.Errorf("with nothing wrong, an end has %+v", info)
		}
	}
}
