package conn

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"syscall"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/desk"
	"github.com/sluice-rdma/sluice/internal/limits"
)

// This file has the reasons that the whole process can have to do without fast paths.

var suspended [RDMA + 1]atomic.Bool

var errSuspended error = reasoned{Disabled, errors.New("the process has suspended the transport; conn.Resume ends that")}

// Suspend moves all connections that use SHM or RDMA to TCP, with no byte lost, and keeps that
// transport from being joined until [Resume]. A dial that demands it fails meanwhile. Use it to
// drain a card. It does not wait for the peers, and does nothing for TCP.
func Suspend(t Transport) {
	if t != SHM && t != RDMA {
		return
	}
	suspended[t].Store(true)
	for _, c := range openConnections() {
		c.giveUp(t, errSuspended)
	}
}

// Resume undoes [Suspend]. Connections go back within seconds if they have traffic.
func Resume(t Transport) {
	if t == SHM || t == RDMA {
		suspended[t].Store(false)
	}
}

// Suspended reports whether [Suspend] is in effect for t.
func Suspended(t Transport) bool { return t <= RDMA && suspended[t].Load() }

// giveUp ends the connection's path if that is of transport t, or with zero of any.
func (c *connection) giveUp(t Transport, why error) bool {
	c.mu.Lock()
	p, current := c.stream.Path(), c.transport
	c.mu.Unlock()
	if p == nil || t != 0 && t != current {
		return false
	}
	p.Fail(why)
	return true
}

// descriptors counts those that fast paths hold.
var descriptors atomic.Int64

// descriptorsOf counts a ring's socket, or the channels of a QP's events and completions.
func descriptorsOf(t Transport) int64 {
	if t == SHM {
		return 1
	}
	return 2
}

var errDescriptors = fmt.Errorf("%w: fast paths take an eighth of the descriptors at most, and none of the last quarter; raise ulimit -n", syscall.EMFILE)

// admits says why the process should give c no path of t now, or returns nil.
func (c *connection) admits(t Transport) error {
	limit := limits.Descriptors()
	switch {
	case !c.allowed.has(t):
		return c.disabled(t)
	case Suspended(t):
		return errSuspended
	case !c.demands() && (descriptors.Load() >= int64(limit/8) || descriptorsInUse(c.stream.Socket().FD()) > limit/4*3):
		return errDescriptors
	case !c.stream.Socket().InOwnNamespace():
		return errors.New("the socket is in another network namespace than the process, or no descriptor is left to find out")
	case t == SHM:
		return desk.Admit()
	}
	return nil
}

// descriptorsInUse asks Linux 6.2 or later. Otherwise it goes by the number of a recent one, which is too
// low if a path that was given up has left a gap.
func descriptorsInUse(recent int) int {
	if table, err := os.Stat("/proc/self/fd"); err == nil && table.Size() > 0 {
		return int(table.Size())
	}
	return recent
}

var descriptorLimit = limits.Recent(limits.Descriptors)

// makeRoom gives up a fast path for each new socket that finds the descriptors nearly used up. So
// the process has as many connections as it would on TCP.
func makeRoom(fd int) {
	if descriptors.Load() > 0 && fd >= descriptorLimit()/8*7 {
		giveUpAPath()
	}
}

// withRoom tries open again while it lacks a descriptor, and a fast path has one to give. It waits
// about 5 s in all, since a path with unread bytes keeps its own.
func withRoom[T any](open func() (T, error)) (T, error) {
	const tries = 25
	for try := 0; ; try++ {
		socket, err := open()
		if !errors.Is(err, syscall.EMFILE) || try == tries || !giveUpAPath() {
			return socket, err
		}
		time.Sleep(min(5*time.Millisecond<<try, 250*time.Millisecond)) // in which both ends let go of it, as a rule
	}
}

func giveUpAPath() bool {
	return slices.ContainsFunc(openConnections(), func(c *connection) bool { return c.giveUp(0, errDescriptors) })
}
