//go:build linux

package paths

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/testenv"
)

// A cable joins two interfaces of the guest, each with an RDMA device of the same name. All
// that goes to one end's address comes from the other. Each test has cables of its own.
type cable struct {
	// near is the dialer's end, and far the listener's.
	near, far end
	number    int32
}

type end struct{ name, addr, mac string }

var cables atomic.Int32

func planCable() *cable {
	n := cables.Inc()
	plan := func(side int) end {
		return end{fmt.Sprintf("lab%d%c", n, 'a'+side-1), fmt.Sprintf("198.18.%d.%d", n, side), fmt.Sprintf("02:00:00:01:%02x:%02x", n, side)}
	}
	return &cable{plan(1), plan(2), n}
}

// expand replaces NEAR and FAR with the names of the ends.
func (c *cable) expand(text string) string {
	return strings.NewReplacer("NEAR", c.near.name, "FAR", c.far.name).Replace(text)
}

func (c *cable) ip(t *testing.T, lines string) {
	t.Helper()
	batch(t, "ip", c.expand(lines))
}

// plainCable has no RDMA devices.
func plainCable(t *testing.T) *cable {
	return planCable().lay(t, "link add NEAR type veth peer name FAR")
}

func newCable(t *testing.T) *cable { return plainCable(t).withDevices(t) }

// switchedCable goes through a bridge, whose ports NEARp and FARp can take the carriers away.
func switchedCable(t *testing.T) *cable {
	return planCable().lay(t, `link add NEARs up mtu 9000 type bridge
		link add NEARp up mtu 9000 master NEARs type veth peer name NEAR
		link add FARp up mtu 9000 master NEARs type veth peer name FAR`).withDevices(t)
}

// unplug takes both carriers of a switchedCable away in one call. The kernel tells the devices
// only when that call ends, and spare links draw it out, so the ends lose their paths meanwhile.
func (c *cable) unplug(t *testing.T) {
	lines := "link set NEARp group GROUP\nlink set FARp group GROUP\n"
	for i := range 8 {
		lines += fmt.Sprintf("link add NEARx%d up group GROUP type bridge\n", i)
	}
	c.ip(t, strings.ReplaceAll(lines+"link set group GROUP down", "GROUP", fmt.Sprint(c.number)))
}

// bondedCable has a bond at its far end, of FAR0 and FAR1. Their ports are FAR0p and FAR1p.
func bondedCable(t *testing.T) *cable {
	return planCable().lay(t, `link add NEARs up mtu 9000 type bridge
		link add NEARp up mtu 9000 master NEARs type veth peer name NEAR
		link add FAR type bond mode active-backup miimon 100
		link add FAR0p up mtu 9000 master NEARs type veth peer name FAR0
		link add FAR1p up mtu 9000 master NEARs type veth peer name FAR1
		link set FAR0 master FAR
		link set FAR1 master FAR`).withDevices(t)
}

// lay takes the lines that make the two interfaces.
func (c *cable) lay(t *testing.T, links string) *cable {
	for _, e := range []end{c.near, c.far} {
		links += fmt.Sprintf("\nlink set %s address %s mtu 9000 addrgenmode none\nlink set %[1]s up", e.name, e.mac)
	}
	c.ip(t, links+c.address(c.near, c.far)+c.address(c.far, c.near))
	// Adding these stops an interface for a moment, which Soft-RoCE would take for a failure.
	batch(t, "tc", c.expand("qdisc add dev NEAR ingress\nqdisc add dev FAR ingress"))
	for _, e := range []end{c.near, c.far} {
		must(t, os.WriteFile("/proc/sys/net/ipv4/conf/"+e.name+"/accept_local", []byte("1"), 0))
	}
	return c
}

// address returns the lines that give an end its address, and with that its way to the other.
func (*cable) address(e, other end) string {
	return fmt.Sprintf("\naddr add %[2]s/24 dev %[1]s\nneigh replace %[3]s lladdr %[4]s dev %[1]s\nroute replace %[3]s dev %[1]s src %[2]s table 200",
		e.name, e.addr, other.addr, other.mac)
}

func (c *cable) withDevices(t *testing.T) *cable {
	batch(t, "rdma", addDevice(c.near.name)+"\n"+addDevice(c.far.name))
	return c
}

func addDevice(name string) string {
	return fmt.Sprintf("link add %s type %s netdev %[1]s", name, testenv.Current().Name)
}

func (c *cable) devices() []string { return []string{c.near.name, c.far.name} }

// What a cable can drop, as matches for tc.
const (
	roce       = "match ip protocol 17 0xff match ip dport 4791 0xffff"
	tcp        = "match ip protocol 6 0xff"
	everything = "match u8 0 0"
)

// drop loses the packets that match, in both directions and with no word to their sender.
func (c *cable) drop(t *testing.T, match string) (mend func()) {
	t.Helper()
	both := func(lines string) { batch(t, "tc", c.expand(lines+"\n"+strings.ReplaceAll(lines, "NEAR", "FAR"))) }
	both("filter add dev NEAR ingress pref 1 protocol ip u32 " + match + " action drop")
	return func() { both("filter del dev NEAR ingress pref 1") }
}
