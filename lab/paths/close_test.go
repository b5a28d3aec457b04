//go:build linux

package paths

import (
	"errors"
	"fmt"
	"sync"
	"testing"

	"github.com/sluice-rdma/sluice/internal/testenv"
)

// tiedNetwork is one that ties on the guest's fabric. "tcp" does not use iWARP.
func tiedNetwork() string {
	if onIWARP() {
		return "sluice"
	}
	return "tcp"
}

// pathOn is what a new connection on RDMA says of itself.
func pathOn(network string) string {
	if network == "rdma" {
		return "rdma"
	}
	return "tied rdma"
}

func envOn(devices string) []string {
	return append([]string{"SLUICE_RDMA_NETS=198.18.0.0/16", "SLUICE_RDMA_DEVICES=" + devices}, noSHM...)
}

// starting lets one pair of puppets start at a time: a dial that the guest is too busy for gets TCP.
var starting sync.Mutex

// puppetsAcross returns the two ends of a connection.
func puppetsAcross(t *testing.T, c *cable, network string) (dialer, acceptor *puppet) {
	starting.Lock()
	defer starting.Unlock()
	dialer, acceptor = startPuppet(t, "", envOn(c.near.name)...), startPuppet(t, "", envOn(c.far.name)...)
	address := acceptor.do("listen", network, c.far.addr+":0")
	if path := dialer.do("dial", network, address); path != pathOn(network) {
		t.Fatalf("the path is %s, after %s", path, dialer.do("fallbacks"))
	}
	acceptor.do("accept")
	return dialer, acceptor
}

// exitAndCount has the closer close and exit, and only then wakes the reader.
func exitAndCount(t *testing.T, closer, reader *puppet) {
	written := closer.do("close-and-exit")
	must(t, closer.cmd.Wait())
	reader.thaw()
	wantAll(t, written, reader.do("read"))
}

func wantAll(t *testing.T, written, read string) {
	t.Helper()
	t.Logf("the peer read %s bytes of %s", read, written)
	if read != written {
		t.Fail()
	}
}

func TestCloseAndExitLoseNothing(t *testing.T) {
	inVM(t)
	c := newCable(t)
	tests := map[string]func(*testing.T){}
	for _, network := range []string{"rdma", tiedNetwork()} {
		for _, size := range []int{100, 50 << 10} {
			tests[fmt.Sprintf("%s, frozen peer, writes of %d", network, size)] = func(t *testing.T) {
				closer, reader := puppetsAcross(t, c, network)
				if size > 100 {
					closer, reader = reader, closer
				}
				reader.freeze()
				closer.do("fill", size)
				exitAndCount(t, closer, reader)
			}
		}
		tests[network+", live peer"] = func(t *testing.T) {
			closer, reader := puppetsAcross(t, c, network)
			reader.tell("read")
			closer.tell("write", 6<<20)
			closer.tell("close-and-exit")
			wantAll(t, closer.answer(), reader.answer())
		}
	}
	if !onIWARP() {
		tests["on TCP, with the socket full"] = closeOnTCP
	}
	sideBySide(t, tests)
}

func closeOnTCP(t *testing.T) {
	c := newCable(t)
	closer, reader := puppetsAcross(t, c, "tcp")
	reader.tell("read")
	closer.do("write", 6<<20) // which opens the window wider than the socket
	c.drop(t, roce)
	closer.do("write", 100)
	testenv.Eventually(t, func() error {
		if closer.do("switches") == "0" {
			return errors.New("the connection has not switched")
		}
		return nil
	})
	closer.do("write", 50<<10) // which returns only once the peer has followed
	reader.freeze()
	mend := c.drop(t, tcp) // or the peer's kernel would take it all
	closer.do("fill", 50<<10)
	written := closer.do("close-and-exit")
	must(t, closer.cmd.Wait())
	mend()
	reader.thaw()
	wantAll(t, written, reader.answer())
}
