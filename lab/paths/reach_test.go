//go:build linux

package paths

import (
	"fmt"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

// A pod is a network namespace whose first interface leads to the node, and has no RDMA device.
// The first namespace stands for one too, since Soft-RoCE works in no other.
type pod struct {
	namespace string
	number    int
}

var firstNamespace, podA, podB = pod{"", 1}, pod{"laba", 2}, pod{"labb", 3}

// The node has an address for each way to forward. There, port 8000 plus a pod's number leads to that pod.
var services = map[string]string{"DNAT": "198.19.200.1", "IPVS": "198.19.200.2", "proxy": "198.19.200.3"}

const podPort = 8080

func (p pod) addr() string              { return fmt.Sprintf("198.19.%d.2:%d", p.number, podPort) }
func (p pod) service(way string) string { return fmt.Sprintf("%s:%d", services[way], 8000+p.number) }

func (p pod) ip(t *testing.T, lines string) {
	if p.namespace == "" {
		batch(t, "ip", lines)
	} else {
		batch(t, "ip -n "+p.namespace, "link set lo up\n"+lines)
	}
}

// layOutCluster masquerades as kube-proxy does, so that a pod can reach its own service.
func layOutCluster(t *testing.T) {
	firstNamespace.ip(t, "netns add labnode\nnetns add laba\nnetns add labb")
	links := fmt.Sprintf("addr add %s dev lo\naddr add %s dev lo", services["IPVS"], services["proxy"])
	var dnat, ipvs string
	for _, p := range []pod{firstNamespace, podA, podB} {
		p.ip(t, fmt.Sprintf("link add labeth0 up type veth peer name pod%d netns labnode\naddr add 198.19.%[1]d.2/24 dev labeth0\nroute add 198.19.0.0/16 via 198.19.%[1]d.1", p.number))
		links += fmt.Sprintf("\naddr add 198.19.%d.1/24 dev pod%[1]d\nlink set pod%[1]d up", p.number)
		dnat += fmt.Sprintf("ip daddr %s tcp dport %d dnat to %s;", services["DNAT"], 8000+p.number, p.addr())
		ipvs += fmt.Sprintf("-A -t %s -s rr\n-a -t %[1]s -r %s -m\n", p.service("IPVS"), p.addr())
	}
	pod{namespace: "labnode"}.ip(t, links)
	must(t, script(`modprobe -a ip_vs ip_vs_rr nft_chain_nat nft_nat nft_masq; nsenter --net=/run/netns/labnode sh -ec '
		echo 1 >/proc/sys/net/ipv4/ip_forward; echo 1 >/proc/sys/net/ipv4/vs/conntrack
		echo "table ip nat { chain pre { type nat hook prerouting priority -100; `+dnat+` }; chain post { type nat hook postrouting priority 100; masquerade; }; }" | nft -f -
		printf %s "`+ipvs+`" | ipvsadm -R'`))
	node := startPuppet(t, "labnode")
	for _, p := range []pod{firstNamespace, podA} {
		node.do("proxy", p.service("proxy"), p.addr())
	}
}

func TestReachingThroughServices(t *testing.T) {
	inVM(t)
	layOutCluster(t)
	visit := func(t *testing.T, client, server *puppet, to pod, want string) {
		for way := range services {
			client.do("dial", "sluice", to.service(way), want)
			server.do("accept")
			server.tell("read")
			client.do("write", 100<<10)
			wantAll(t, client.do("close"), server.answer())
		}
	}
	serve := func(t *testing.T, p pod) *puppet {
		server := startPuppet(t, p.namespace)
		server.do("listen", "sluice", fmt.Sprint(":", podPort))
		return server
	}
	sideBySide(t, map[string]func(*testing.T){
		"RDMA in another subnet": func(t *testing.T) {
			visit(t, startPuppet(t, "", noSHM...), serve(t, firstNamespace), firstNamespace, "rdma")
		},
		"pods": func(t *testing.T) {
			server, outsider := serve(t, podA), startPuppet(t, podB.namespace)
			visit(t, startPuppet(t, podA.namespace), server, podA, "shm")
			visit(t, outsider, server, podA, "tcp")
		},
	})
	if !onIWARP() {
		return
	}
	t.Run("pods with a second interface", func(t *testing.T) {
		// A wildcard listens on the devices of all namespaces, whose sockets clash if two
		// interfaces have one index.
		podA.ip(t, "link add labnet1 index 1001 up type veth peer name labnet2 index 1002 netns labb\naddr add 203.0.113.1/24 dev labnet1")
		podB.ip(t, "link set labnet2 up\naddr add 203.0.113.2/24 dev labnet2")
		batch(t, "nsenter --net=/run/netns/laba rdma", addDevice("labnet1"))
		batch(t, "nsenter --net=/run/netns/labb rdma", addDevice("labnet2"))
		visit(t, startPuppet(t, podB.namespace), serve(t, podA), podA, "rdma")
	})
}

func TestAutoGivesASquatterNoClient(t *testing.T) {
	onRoCE(t)
	t.Setenv("SLUICE_RDMA_NETS", "auto")
	c := newCable(t)
	auto := conn.Config{Transports: far().Transports}
	joinedPair(t, listen(t, "tcp", c.far.addr+":0", auto), "tcp", c.far.addr, auto)

	// The host sends the traffic for the squatter's TCP port to a plain server.
	server, err := net.Listen("tcp", c.far.addr+":0")
	must(t, err)
	defer server.Close()
	must(t, server.(*net.TCPListener).SetDeadline(time.Now().Add(testenv.Patience)))
	squatter := listen(t, "tcp", c.far.addr+":0", auto)
	must(t, script(fmt.Sprintf("nft 'add table ip lab { chain out { type nat hook output priority -100; ip daddr %s tcp dport %d dnat to %s; }; }'",
		c.far.addr, squatter.Addr().(*net.TCPAddr).Port, server.Addr())))
	t.Cleanup(func() { must(t, script("nft delete table ip lab")) })
	for range 2 { // the second dial remembers the first
		client := adopt(t)(dial("tcp", squatter.Addr().String(), auto))
		if client.Transport() != conn.TCP || !strings.Contains(fmt.Sprint(client.Fallbacks()), string(conn.Unproven)) {
			t.Fatalf("the dial got %v after %v", client.Transport(), client.Fallbacks())
		}
		wantOnly(t, server, client, "hello")
	}
	must(t, squatter.SetDeadline(time.Now().Add(100*time.Millisecond)))
	if stolen, err := squatter.Accept(); err == nil {
		t.Errorf("the squatter got %v", stolen.RemoteAddr())
	}
}

// wantOnly checks that the next connection of l has the client's words, and no other byte.
func wantOnly(t *testing.T, l net.Listener, client *conn.Conn, words string) {
	t.Helper()
	_, err := io.WriteString(client, words)
	must(t, err)
	must(t, client.CloseWrite())
	server, err := l.Accept()
	must(t, err)
	defer server.Close()
	must(t, server.SetDeadline(time.Now().Add(testenv.Patience)))
	got, err := io.ReadAll(server)
	if string(got) != words || err != nil {
		t.Errorf("the server read %q, and then %v", got, err)
	}
}
