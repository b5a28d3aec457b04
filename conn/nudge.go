package conn

import (
	"context"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/sluice-rdma/sluice/internal/desk"
	"github.com/sluice-rdma/sluice/internal/hostaddr"
	"github.com/sluice-rdma/sluice/internal/setup"
	"github.com/sluice-rdma/sluice/internal/wire"
)

// Only a dialer joins. A listener whose program wants to know the transport, or demands one, nudges
// a dialer on the same host. For that, a process has a desk for each local port that it has dialled.

// deskLinger is how long such a desk outlasts its last connection, so that short ones share it.
const deskLinger = time.Second

var dialerDesks = struct {
	mu     sync.Mutex // guards byPort, and the desks in it
	byPort map[uint16]*dialerDesk
}{byPort: map[uint16]*dialerDesk{}}

type dialerDesk struct {
	port  uint16
	desk  *desk.Desk
	conns map[ends]*connection
	// visits are the dials that may have connected already.
	visits map[*visit]struct{}
	// used says that there has been a dial since the last look, and resting that none is due.
	used, resting bool
}

// A visit is one dial. It is at a desk before it connects, so no nudge can come too early.
type visit struct {
	// The lock of dialerDesks guards these.
	at    *dialerDesk
	ended bool
}

func (v *visit) begin(address string, _ syscall.RawConn) {
	to, err := netip.ParseAddrPort(address)
	if err != nil || !hostaddr.IsLocal(hostaddr.Canonical(to.Addr())) {
		return
	}
	dialerDesks.mu.Lock()
	defer dialerDesks.mu.Unlock()
	if v.ended { // package net's other attempt has won
		return
	}
	d := dialerDesks.byPort[to.Port()]
	if d == nil {
		d = &dialerDesk{port: to.Port(), conns: map[ends]*connection{}, visits: map[*visit]struct{}{}}
		if len(dialerDesks.byPort) < descriptorLimit()/64 {
			// This thread may be in another network namespace, and the desk is for every dial.
			var opening sync.WaitGroup
			opening.Go(func() { d.desk, _ = desk.Open(wire.Dialer, d.port, d.serve) }) // without one, the listener's answer is TCP
			opening.Wait()
		}
		dialerDesks.byPort[d.port] = d
		time.AfterFunc(deskLinger, d.closeIfUnused)
	}
	v.at, d.visits[v], d.used = d, struct{}{}, true
}

func (v *visit) arrive(c *connection) {
	dialerDesks.mu.Lock()
	defer dialerDesks.mu.Unlock()
	c.desk = v.at
	if c.desk != nil {
		c.desk.conns[c.ends()] = c
	}
}

func (v *visit) end() {
	dialerDesks.mu.Lock()
	defer dialerDesks.mu.Unlock()
	v.ended = true
	if v.at != nil {
		delete(v.at.visits, v)
	}
}

// forget does nothing to a nil desk.
func (d *dialerDesk) forget(c *connection) {
	if d == nil {
		return
	}
	dialerDesks.mu.Lock()
	defer dialerDesks.mu.Unlock()
	if d.conns[c.ends()] == c {
		delete(d.conns, c.ends())
	}
	if len(d.conns) == 0 && d.resting {
		d.resting = false
		time.AfterFunc(deskLinger, d.closeIfUnused)
	}
}

func (d *dialerDesk) closeIfUnused() {
	dialerDesks.mu.Lock()
	defer dialerDesks.mu.Unlock()
	switch {
	case len(d.conns) > 0:
		d.resting = true
	case d.used || len(d.visits) > 0:
		d.used = false
		time.AfterFunc(deskLinger, d.closeIfUnused)
	default:
		delete(dialerDesks.byPort, d.port)
		if d.desk != nil {
			d.desk.Close()
		}
	}
}

// find waits for the dials that were under way, since one may be that connection.
func (d *dialerDesk) find(e ends) *connection {
	dialerDesks.mu.Lock()
	defer dialerDesks.mu.Unlock()
	start := time.Now()
	for _, v := range slices.Collect(maps.Keys(d.visits)) {
		for d.conns[e] == nil && !v.ended && time.Since(start) < questionLimit {
			dialerDesks.mu.Unlock()
			time.Sleep(100 * time.Microsecond)
			dialerDesks.mu.Lock()
		}
	}
	return d.conns[e]
}

// serve needs no check of its caller: a join is harmless, and has checks of its own.
func (d *dialerDesk) serve(call *desk.Call, r desk.Request) {
	c := d.find(ends{r.Dialer, r.Listener})
	if c == nil || r.Verb != desk.Nudge && r.Verb != desk.Find {
		call.Reply(desk.Answer{Refusal: uint8(setup.Unknown)})
		return
	}
	if r.Verb == desk.Nudge {
		c.settle()
	}
	call.Reply(desk.Answer{})
}

// nudge is the listener's side. It does not wait for a client that has no desk.
func (c *connection) nudge(ctx context.Context) {
	if c.allowed == only(TCP) || !hostaddr.IsLocal(addrPortOf(c.remote).Addr()) {
		return
	}
	if call, err := c.callPeer(ctx, wire.Dialer); err == nil {
		defer call.Close()
		e := c.ends()
		_, _ = call.Ask(ctx, desk.Request{Verb: desk.Nudge, Dialer: e.dialer, Listener: e.listener}) // or else the answer is TCP
	}
}
