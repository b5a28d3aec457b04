//go:build linux

package quirks

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

// These tests change the cable, so none is parallel.

// Matches for tc, on RoCE over IPv4. The opcode is the first byte after the UDP header.
const (
	roce      = "match ip protocol 17 0xff match ip dport 4791 0xffff"
	connected = roce + " match u8 0 0xe0 at 28"
	// readyToUse is the last message of the handshake: a datagram with that attribute.
	readyToUse = roce + " match u8 0x64 0xff at 28 match u16 0x14 0xffff at 64"
)

var cableEnds = []string{"veth0", "veth1"}

// filter applies the rules, in order, to what arrives at either end of the cable.
func filter(t *testing.T, rules ...string) {
	var script string
	for _, dev := range cableEnds {
		script += "qdisc add dev " + dev + " ingress\n"
		for i, rule := range rules {
			script += fmt.Sprintf("filter add dev %s ingress pref %d protocol ip u32 %s\n", dev, i+1, rule)
		}
	}
	t.Cleanup(func() { shell(t, "tc qdisc del dev veth0 ingress; tc qdisc del dev veth1 ingress") })
	shell(t, "echo '"+script+"' | tc -batch -")
}

// matched returns how many packets each rule has taken at one end.
func matched(t *testing.T, dev string) (packets []int) {
	for _, m := range regexp.MustCompile(`Sent \d+ bytes (\d+) pkt`).FindAllStringSubmatch(shell(t, "tc -s filter show dev "+dev+" ingress"), -1) {
		n, err := strconv.Atoi(m[1])
		must(t, err)
		packets = append(packets, n)
	}
	return packets
}

func TestTrafficClassIsOnTheWire(t *testing.T) {
	if !under(t) {
		return
	}
	filter(t, connected+" match ip tos 104 0xfc action pass", connected+" action pass")
	connect(t, "rdma", far, near+serve(t, "rdma", near, conn.Config{}), conn.Config{TrafficClass: 104})
	for _, dev := range cableEnds {
		if n := matched(t, dev); n[0] == 0 || n[1] > 0 {
			t.Errorf("%s got %d packets of the class, and %d others", dev, n[0], n[1])
		}
	}
}

func TestDeadPathIsNoticedByTheDeviceOrElseByTheWatchdog(t *testing.T) {
	if !under(t) {
		return
	}
	filter(t)
	causes := map[*conn.Conn]string{}
	for timeout, cause := range map[time.Duration]string{50 * time.Millisecond: "retry exceeded", 10 * time.Second: string(conn.PathSilent)} {
		cfg := conn.Config{AckTimeout: timeout}
		c, err := dial("rdma", far, near+serve(t, "rdma", near, cfg), cfg)
		must(t, err)
		for range 10 { // of which the first may go by TCP. A large one could overflow to it.
			must(t, echo(c, 1))
		}
		causes[c] = cause
	}
	shell(t, "tc filter add dev veth0 ingress protocol ip u32 "+connected+" action drop")
	for c, want := range causes {
		before := c.Stats()
		must(t, echo(c, 1))
		testenv.Eventually(t, func() error {
			// The listener's last reply may be unconfirmed too, and then it can be the first to notice.
			if got := fmt.Sprint(c.Info().LastSwitch); !strings.Contains(got, want) && !strings.Contains(got, string(conn.PeerLeft)) {
				return fmt.Errorf("got %s, want %s; before the drop it had %+v, and now %+v", got, want, before, c.Stats())
			}
			return nil
		})
	}
}

func TestDataStandsInForTheLastMessageOfTheHandshake(t *testing.T) {
	if !under(t) {
		return
	}
	filter(t, readyToUse+" action drop")
	connect(t, "rdma", far, near+serve(t, "rdma", near, conn.Config{}), conn.Config{})
	if matched(t, "veth0")[0] == 0 {
		t.Error("the message was not dropped")
	}
}
