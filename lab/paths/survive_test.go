//go:build linux

package paths

import (
	"slices"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

// on is far, for a program that has only those devices.
func on(devices ...string) conn.Config {
	cfg := far()
	cfg.Devices = devices
	return cfg
}

// loadAcross has TCP and RDMA on the one cable.
func (u turn) loadAcross(t *testing.T, c *cable) *load {
	return u.startLoad(t, "tcp", c.far.addr, on(c.near.name), on(c.far.name))
}

// loadBeside has RDMA on the cables, and TCP on another, as a pod has.
func (u turn) loadBeside(t *testing.T, cables ...*cable) *load {
	dialer, listener := on(), on()
	for _, c := range cables {
		dialer.Devices, listener.Devices = append(dialer.Devices, c.near.name), append(listener.Devices, c.far.name)
	}
	host := plainCable(t).far.addr
	return u.startLoad(t, "sluice", host, dialer, listener)
}

func TestSurviving(t *testing.T) {
	onRoCE(t)
	together(t, map[string]func(*testing.T, turn){
		"RoCE is dropped again and again": dropRoCE,
		"the cable is cut":                cutCable,
		"the MTU is lowered":              lowerMTU,
		"the address is removed":          removeAddress,
		"the carrier is lost":             loseCarrier,
		"a bond fails over":               failBondOver,
		"one of two cards fails":          failOneCard,
		"the device is removed":           removeDevice,
	})
}

func TestSurvivingOnIWARP(t *testing.T) {
	if !onIWARP() {
		t.Skip("needs lab/rdma-vm with VM_FABRIC=siw")
	}
	together(t, map[string]func(*testing.T, turn){
		"the device is removed": removeDevice,
		// The device retransmits for minutes, so only the watchdog on sends can tell.
		"the cable is cut": func(t *testing.T, u turn) {
			c := newCable(t)
			w := u.loadBeside(t, c)
			w.outage(func() func() { return c.drop(t, everything) })
			w.finish()
		},
	})
}

func dropRoCE(t *testing.T, u turn) {
	c := newCable(t)
	w := u.loadAcross(t, c)
	rounds := 3
	if *long {
		rounds = 30
	}
	for range rounds {
		w.outage(func() func() { return c.drop(t, roce) })
	}
	w.finish()
}

func cutCable(t *testing.T, u turn) {
	c := newCable(t)
	w := u.loadAcross(t, c)
	mend := c.drop(t, everything)
	outlasting()
	mend()
	// An idle end may learn of the cut only now, so its being on RDMA proves nothing.
	mended := time.Now()
	w.awaitAll("a new path", func(info conn.Info) bool { return info.Switches > 0 && info.Path == conn.RDMA })
	t.Logf("on RDMA %v after the repair", since(mended))
	w.awaitREAD()
	w.finish()
}

func lowerMTU(t *testing.T, u turn) {
	c := newCable(t)
	w := u.loadAcross(t, c)
	c.ip(t, "link set NEAR mtu 1500\nlink set FAR mtu 1500")
	w.awaitAll("a switch", func(info conn.Info) bool { return info.Switches > 0 })
	w.awaitReturn()
	w.finish()
}

// longOutage outlasts the waits and the first retransmission of the connection manager. If
// Soft-RoCE is made to send one of its messages meanwhile, it never connects again.
const longOutage = 6 * time.Second

func removeAddress(t *testing.T, u turn) {
	c := newCable(t)
	w := u.loadAcross(t, c)
	for _, ends := range [][2]end{{c.far, c.near}, {c.near, c.far}} {
		c.ip(t, "addr flush dev "+ends[0].name)
		time.Sleep(longOutage)
		c.ip(t, c.address(ends[0], ends[1]))
		w.awaitTraffic()
		w.awaitReturn()
	}
	w.finish()
}

func loseCarrier(t *testing.T, u turn) {
	c := switchedCable(t)
	w := u.loadBeside(t, c)
	w.outage(func() func() {
		c.unplug(t)
		return func() {
			time.Sleep(longOutage)
			c.ip(t, "link set FARp up\nlink set NEARp up")
		}
	})
	w.finish()
}

func failBondOver(t *testing.T, u turn) {
	c := bondedCable(t)
	w := u.loadAcross(t, c)
	for _, lines := range []string{"link set FAR0p down", "link set FAR0p up\nlink set FAR1p down"} {
		w.longestGap.Store(0)
		c.ip(t, lines)
		w.awaitTraffic()
		t.Logf("the streams paused for %v", w.longestGap.Load())
		w.awaitReturn()
	}
	w.finish()
}

func failOneCard(t *testing.T, u turn) {
	first, second := newCable(t), newCable(t)
	w := u.loadBeside(t, first, second)
	if !slices.Contains(first.devices(), w.ends[0].Info().Device) {
		first, second = second, first
	}
	for _, cards := range [][2]*cable{{first, second}, {second, first}} {
		mend := cards[0].drop(t, everything)
		failed := time.Now()
		w.awaitAll("the other card", func(info conn.Info) bool { return slices.Contains(cards[1].devices(), info.Device) })
		t.Logf("on the other card after %v", since(failed))
		w.awaitREAD()
		mend()
	}
	w.finish()
}

func removeDevice(t *testing.T, u turn) {
	c := newCable(t)
	w := u.loadBeside(t, c)
	for _, name := range c.devices() {
		w.outage(func() func() {
			// That returns only when this process has let go of the device.
			removed := make(chan error, 1)
			go func() { removed <- script("rdma link del " + name) }()
			return func() {
				select {
				case err := <-removed:
					must(t, err)
				case <-time.After(testenv.Patience):
					t.Fatal("the device is still held")
				}
				batch(t, "rdma", addDevice(name))
			}
		})
	}
	w.finish()
}
