//go:build linux

package paths

import (
	"fmt"
	"maps"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/internal/testenv"
)

// Within one host a path has the same card at both ends.
func TestConnectionsSpreadOverTheServersCards(t *testing.T) {
	inVM(t)
	first, second, host := newCable(t).far.name, newCable(t).far.name, plainCable(t).far.addr
	l := listen(t, "sluice", host+":0", on(first, second))
	used := map[string]int{}
	for range 4 {
		_, acceptor := joinedPair(t, l, "sluice", host, on(first, second))
		used[acceptor.Info().Device]++
	}
	if !maps.Equal(used, map[string]int{first: 2, second: 2}) {
		t.Errorf("the cards carry %v", used)
	}
}

// The kernel's route to a subnet names one card, whether or not that works. The two hosts need
// namespaces of their own for that, in which Soft-RoCE does not run.
func TestCardsInOneSubnetShareAndTakeOver(t *testing.T) {
	if !onIWARP() {
		t.Skip("needs lab/rdma-vm with VM_FABRIC=siw")
	}
	here, there := pod{namespace: "labhere"}, pod{namespace: "labthere"}
	firstNamespace.ip(t, "netns add labhere\nnetns add labthere")
	here.ip(t, "link add labtcp up type veth peer name labtcp netns labthere\naddr add 198.19.9.1/24 dev labtcp")
	there.ip(t, "link set labtcp up\naddr add 198.19.9.2/24 dev labtcp\nlink add labswitch index 2000 address 02:00:00:02:00:09 up type bridge\naddr add 198.19.10.9/24 dev labswitch")
	// As on any host with two interfaces in a subnet, each answers for its own address, and has its own route.
	must(t, script("nsenter --net=/run/netns/labhere sh -c 'echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore'"))
	for n := 1; n <= 2; n++ {
		here.ip(t, fmt.Sprintf(`link add labcard%d index 200%[1]d up type veth peer name labcard%[1]dp index 201%[1]d netns labthere
			addr add 198.19.10.%[1]d/24 dev labcard%[1]d
			rule add from 198.19.10.%[1]d table %[1]d
			route add 198.19.10.0/24 dev labcard%[1]d table %[1]d`, n))
		there.ip(t, fmt.Sprintf("link set labcard%dp up master labswitch", n))
	}
	batch(t, "nsenter --net=/run/netns/labhere rdma", addDevice("labcard1")+"\n"+addDevice("labcard2"))
	batch(t, "nsenter --net=/run/netns/labthere rdma", addDevice("labswitch"))

	client, server := startPuppet(t, here.namespace), startPuppet(t, there.namespace)
	address, used := server.do("listen", "sluice", "198.19.9.2:0"), map[string]int{}
	for range 4 {
		client.do("dial", "sluice", address, "rdma")
		server.do("accept")
		used[client.do("device")]++
	}
	if !maps.Equal(used, map[string]int{"labcard1": 2, "labcard2": 2}) {
		t.Errorf("the cards carry %v", used)
	}

	server.tell("read")
	other := map[string]string{"labcard1": "labcard2", "labcard2": "labcard1"}
	for range 2 {
		failing, failed := client.do("device"), time.Now()
		there.ip(t, "link set "+failing+"p down")
		testenv.Eventually(t, func() error {
			client.do("write", 10<<10)
			if now := client.do("device"); now == "" || now != other[failing] {
				return fmt.Errorf("%s has lost its carrier, and the connection is on %q", failing, now)
			}
			return nil
		})
		t.Logf("on the other card after %v", since(failed))
		there.ip(t, "link set "+failing+"p up")
	}
	wantAll(t, client.do("close"), server.answer())
}
