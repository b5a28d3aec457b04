//go:build linux

package paths

import (
	"fmt"
	"sync"
	"testing"
	"time"
)

// lazyNetwork is one that does not demand RDMA, and can get it. "tcp" does not use iWARP.
func lazyNetwork() string {
	if onIWARP() {
		return "sluice"
	}
	return "tcp"
}

func envOn(devices string) []string {
	return append([]string{"SLUICE_RDMA_NETS=198.18.0.0/16", "SLUICE_RDMA_DEVICES=" + devices}, noSHM...)
}

// starting lets one pair of puppets start at a time: a join that the guest is too busy for fails.
var starting sync.Mutex

// puppetsAcross returns the two ends of a connection.
func puppetsAcross(t *testing.T, c *cable, network string) (dialer, acceptor *puppet) {
	starting.Lock()
	defer starting.Unlock()
	dialer, acceptor = startPuppet(t, "", envOn(c.near.name)...), startPuppet(t, "", envOn(c.far.name)...)
	address := acceptor.do("listen", network, c.far.addr+":0")
	dialer.do("dial", network, address, "rdma")
	acceptor.do("accept")
	acceptor.do("await", "rdma")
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
	withPuppets(t)
	c := newCable(t)
	tests := map[string]func(*testing.T){}
	for network, size := range map[string]int{"rdma": 1000, lazyNetwork(): 50 << 10} {
		tests[fmt.Sprintf("%s, frozen peer, writes of %d", network, size)] = func(t *testing.T) {
			closer, reader := puppetsAcross(t, c, network)
			if network != "rdma" {
				closer, reader = reader, closer
			}
			reader.freeze()
			closer.do("fill", size)
			exitAndCount(t, closer, reader)
		}
	}
	tests["live peer"] = func(t *testing.T) {
		closer, reader := puppetsAcross(t, c, lazyNetwork())
		reader.tell("read")
		closer.tell("write", 2<<20)
		closer.tell("close-and-exit")
		wantAll(t, closer.answer(), reader.answer())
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
	closer.do("write", 1<<20)
	c.drop(t, roce)
	closer.do("write", 100)
	closer.do("await", "tcp")
	reader.freeze()
	mend := c.drop(t, tcp) // or the peer's kernel would take it all
	closer.do("fill", 50<<10)
	written := closer.do("close-and-exit")
	must(t, closer.cmd.Wait())
	mend()
	reader.thaw()
	wantAll(t, written, reader.answer())
}

// The cable is mended only once the closer has gone, so a call that needed the peer would not return.
func TestCloseDuringACutLosesNothing(t *testing.T) {
	withPuppets(t)
	tests := map[string]func(*testing.T){}
	for _, size := range []int{100, 20 << 10} { // Write takes the first for sent, and waits for the second
		tests[fmt.Sprint(size, " bytes")] = func(t *testing.T) {
			c := newCable(t)
			closer, reader := puppetsAcross(t, c, lazyNetwork())
			closer.do("write", 100)
			reader.do("expect", 100)
			reader.tell("read")
			mend := c.drop(t, everything)
			closer.do("write", size)
			start := time.Now()
			written := closer.do("close-and-exit")
			t.Logf("Close took %v", since(start))
			must(t, closer.cmd.Wait())
			mend()
			wantAll(t, written, reader.answer())
		}
	}
	sideBySide(t, tests)
}

func TestBareExitLosesNothing(t *testing.T) {
	withPuppets(t)
	c := newCable(t)
	tests := map[string]func(*testing.T){}
	// A last Write of 4000 bytes is about the largest that returns before the device has confirmed it.
	for _, load := range []struct {
		count, size int
		frozen      bool
	}{{500, 100, false}, {1, 4000, true}, {4, 50 << 10, false}, {6, 50 << 10, true}} {
		tests[fmt.Sprintf("%+v", load)] = func(t *testing.T) {
			writer, reader := puppetsAcross(t, c, lazyNetwork())
			writer.do("write", 100)
			reader.do("expect", 100)
			if reader.tell("read-to-any-end"); load.frozen {
				reader.freeze()
			}
			written := writer.do("write-and-exit", load.count, load.size)
			must(t, writer.cmd.Wait())
			reader.thaw()
			if got := reader.answer(); got != written+" EOF" && got != written+" reset" {
				t.Errorf("of %s bytes, the peer read %s", written, got)
			}
		}
	}
	tests["during a cut, where a loss must not pass for the end"] = func(t *testing.T) {
		c := newCable(t)
		writer, reader := puppetsAcross(t, c, lazyNetwork())
		writer.do("write", 100)
		reader.do("expect", 100)
		mend := c.drop(t, everything)
		writer.do("write-and-exit", 1, 100)
		must(t, writer.cmd.Wait())
		mend()
		if got := reader.do("read-to-any-end"); got != "200 EOF" && got != "200 reset" && got != "100 reset" {
			t.Errorf("of 200 bytes, the peer read %s", got)
		}
	}
	sideBySide(t, tests)
}
