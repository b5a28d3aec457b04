//go:build linux

package paths

import (
	"fmt"
	"net"
	"strings"
	"testing"
	"time"
)

// twins are two processes with a connection on RDMA, and a plain TCP connection beside it.
type twins struct {
	*cable
	dialer, acceptor *puppet
}

func newTwins(t *testing.T) twins {
	w := twins{cable: newCable(t)}
	w.dialer, w.acceptor = puppetsAcross(t, w.cable, lazyNetwork())
	w.dialer.do("use", plain)
	w.acceptor.do("use", plain)
	w.dialer.do("dial", plain, w.acceptor.do("listen", plain, w.far.addr+":0"), "tcp")
	w.acceptor.do("accept")
	return w
}

// both gives an order for each of a puppet's two connections, which must answer alike.
func both(p *puppet, words ...any) string {
	p.t.Helper()
	p.do("use", plain)
	want := p.do(words...)
	p.do("use", first)
	if got := p.do(words...); got != want {
		p.t.Fatalf("%v gave %q, and on plain TCP %q", words, got, want)
	}
	return want
}

func (w twins) shortenKeepAlive() {
	both(w.dialer, "keep-alive")
	both(w.acceptor, "keep-alive")
}

// finish checks that all that the dialer has written arrives, and then the end.
func (w twins) finish(t *testing.T) {
	both(w.dialer, "write", 100)
	wantAll(t, both(w.dialer, "close"), both(w.acceptor, "read"))
}

// outlasting is longer than a path takes to fail, and than shortened keep-alive takes to give up.
func outlasting() {
	if *long {
		time.Sleep(35 * time.Second)
	}
	time.Sleep(5 * time.Second)
}

func TestLivesAsLongAsTCP(t *testing.T) {
	withPuppets(t)
	sideBySide(t, map[string]func(*testing.T){
		"a frozen peer ends neither": func(t *testing.T) {
			w := newTwins(t)
			w.shortenKeepAlive()
			w.acceptor.freeze()
			both(w.dialer, "write", 100<<10)
			outlasting()
			w.acceptor.thaw()
			w.finish(t)
		},
		"a cut that is mended ends neither": func(t *testing.T) {
			w := newTwins(t)
			both(w.dialer, "write", 100)
			mend := w.drop(t, everything)
			both(w.dialer, "write", 10<<10)
			outlasting()
			mend()
			w.finish(t)
		},
		"a cut that outlasts keep-alive ends both": func(t *testing.T) {
			w := newTwins(t)
			both(w.dialer, "write", 100)
			w.shortenKeepAlive()
			w.drop(t, everything)
			if got := both(w.acceptor, "read-to-any-end"); got != "100 timed out" {
				t.Error(got)
			}
		},
	})
}

func TestFirewallKeepsOutEveryNetwork(t *testing.T) {
	withPuppets(t)
	c := newCable(t)
	devices := "SLUICE_RDMA_DEVICES=" + strings.Join(c.devices(), ",")
	server, remote, local := startPuppet(t, "", devices), startPuppet(t, "", envOn(c.near.name)...), startPuppet(t, "")
	for _, network := range []string{"tcp", "sluice"} {
		server.do("use", network)
		address := server.do("listen", network, c.far.addr+":0")
		ways := map[*puppet][]string{local: {"shm", "tcp", network}, remote: {"rdma", "tcp", network}}
		if onIWARP() { // which "tcp" does not use
			ways[remote] = map[string][]string{"sluice": {"rdma", "sluice"}}[network]
		}
		// Each has been there before, so it knows a way that it could take again.
		for client, networks := range ways {
			for _, dialled := range networks {
				client.do("dial", dialled, address, networks[0])
				server.do("accept")
			}
		}
		_, port, _ := net.SplitHostPort(address)
		must(t, script(fmt.Sprintf("nft 'add table ip labwall { chain in { type filter hook input priority 0; ip daddr %s tcp dport %s drop; }; }'", c.far.addr, port)))
		for client := range ways {
			client.tell("try", address, "tcp", "sluice", "rdma", "shm")
		}
		for client := range ways {
			if got := client.answer(); got != "[]" {
				t.Errorf("%s got through to a listener on %s", got, network)
			}
		}
		if got := server.do("waiting"); got != "false" {
			t.Errorf("a listener on %s has a connection to accept", network)
		}
		must(t, script("nft delete table ip labwall"))
	}
}
