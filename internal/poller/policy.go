// Package poller decides how a goroutine waits for its connection, and holds what all
// connections share for that: the host's limits, the count of spinners, and the one
// goroutine that polls for many.
//
// The policy in this file is a pure function of its arguments.
package poller

import (
	"fmt"
	"os"
	"strings"
	"time"
)

// A Mode is the user's say in the policy.
type Mode uint8

// The modes.
const (
	Auto Mode = iota
	Always
	Never
)

// ParseMode takes any letter case and stray spaces. Nothing means Auto.
func ParseMode(s string) (Mode, error) {
	switch strings.ToLower(strings.TrimSpace(s)) {
	case "", "auto":
		return Auto, nil
	case "always":
		return Always, nil
	case "never":
		return Never, nil
	}
	return Auto, fmt.Errorf("%q is not auto, always or never", s)
}

// ModeOf reads the Poll field of a Config, or if that is empty, the environment.
func ModeOf(field string) (Mode, error) {
	name := "Poll"
	if field == "" {
		name, field = "SLUICE_POLL", os.Getenv("SLUICE_POLL")
	}
	mode, err := ParseMode(field)
	if err != nil {
		return mode, fmt.Errorf("invalid %s: %w", name, err)
	}
	return mode, nil
}

// A Way is how one wait goes.
type Way uint8

const (
	// Park waits for an event, in Go's network poller.
	Park Way = iota
	// Spin polls on the waiter's own goroutine.
	Spin
	// Share parks, while the shared poller polls on the waiter's behalf.
	Share
)

// A Plan is a Way, with the bounds of a Spin.
type Plan struct {
	Way Way
	// Patience is how long to spin with no progress, besides the History's savings. Zero means for ever.
	Patience time.Duration
	// Yields, if not zero, takes the place of Patience. The spinner offers its CPU to
	// other threads before each poll, at most that many times with no progress.
	Yields int
}

const (
	// patience must outlast the wake-up of a parked peer, or two ends that have both
	// parked would never find back to spinning.
	patience = 150 * time.Microsecond
	// bulkPatience is for large frames, which take as long to copy.
	bulkPatience = 4 * patience
	// A busy peer pauses for longer than that when it collects garbage, and parking then often
	// leaves both ends on one CPU. So each wait that polling ends saves up a small part of
	// what a park would have cost, and a spin may use those savings once its patience is over.
	savedPerWait = time.Microsecond
	mostSavings  = 2 * time.Millisecond

	// A software device needs the CPU to move the bytes, and all of them for a READ.
	softwareYields, softwareReadYields = 2048, 16

	// With one CPU nothing arrives during a spin, but a peer on this host answers as soon
	// as it is given the CPU. Go runs timers and polls the network only when the waiter
	// parks, so it does that at least once in soloParkEvery.
	soloYields    = 3
	soloParkEvery = 250 * time.Microsecond

	// Under a quota of less than two CPUs, spinning is allowed in a part of each dutyPeriod.
	dutyPeriod = 20 * time.Millisecond

	maxSkips = 256

	// After quietGap with no wait in the whole process, the peer has parked too. Spinning through
	// its wake-up would cost more CPU time than the two ends spend on the message.
	quietGap = 500 * time.Microsecond
)

// A Host is what the process may use.
type Host struct {
	// CPUs is runtime.NumCPU, and Procs is GOMAXPROCS.
	CPUs, Procs int
	// Quota is the control group's limit in CPUs, or zero for none.
	Quota float64
	// Throttled says that the group has lately used all of it.
	Throttled bool
}

// Spinners returns how many goroutines may poll at this moment. They get half of the
// processors and half of the quota. Below one CPU, a single spinner would burn the
// quota faster than it comes back.
func (h *Host) Spinners(now time.Duration) int {
	n := min(h.CPUs, h.Procs) / 2
	switch {
	case h.Quota == 0:
		return n
	case h.Throttled || h.Quota < 1:
		return 0
	case h.Quota >= 2:
		return min(n, int(h.Quota/2))
	case float64(now%dutyPeriod) < float64(dutyPeriod)*h.Quota/2:
		return min(n, 1)
	}
	return 0
}

// needsTime reports whether the policy looks at the time on this host.
func (h *Host) needsTime() bool { return h.CPUs == 1 || h.Quota >= 1 && h.Quota < 2 }

// A Load is what a connection is doing when it waits.
type Load struct {
	Mode Mode
	// Bulk says that large frames move, and Reads that a READ may be in flight.
	Bulk, Reads bool
	// Software says that the kernel moves the bytes, on this host's CPUs.
	Software bool
}

// A Moment is the state of the process when a wait begins.
type Moment struct {
	Now time.Duration
	// Spinners counts the goroutines that poll already.
	Spinners int
	// Runnable says that a goroutine waits for a processor. It matters only with one CPU.
	Runnable bool
}

// A History is what one waiter has learnt. Each spin that does not pay halves
// how often it tries.
type History struct {
	skips, penalty int
	savings        time.Duration
	// rescheduled is when the waiter last entered Go's scheduler.
	rescheduled time.Duration
	// untimed counts the waits since one last read the clock.
	untimed int
}

// Choose plans one wait.
func (h *History) Choose(host *Host, load Load, m Moment) Plan {
	switch {
	case load.Mode == Never:
		return Plan{Way: Park}
	case load.Mode == Always && m.Spinners < max(1, min(host.CPUs, host.Procs)/2):
		return Plan{Way: Spin}
	case load.Mode == Always:
		return Plan{Way: Share}
	case host.CPUs == 1:
		// For bulk data, events make larger batches.
		if load.Bulk || m.Runnable || m.Now-h.rescheduled > soloParkEvery || h.skip() {
			h.rescheduled = m.Now
			return Plan{Way: Park}
		}
		return Plan{Way: Spin, Yields: soloYields}
	}
	switch allowed := host.Spinners(m.Now); {
	case allowed == 0 || h.skip():
		return Plan{Way: Park}
	case m.Spinners >= allowed:
		return Plan{Way: Share}
	case load.Software && load.Reads:
		return Plan{Way: Spin, Yields: softwareReadYields}
	case load.Software:
		return Plan{Way: Spin, Yields: softwareYields}
	case load.Bulk:
		return Plan{Way: Spin, Patience: bulkPatience}
	}
	return Plan{Way: Spin, Patience: patience}
}

func (h *History) skip() bool {
	if h.skips == 0 {
		return false
	}
	h.skips--
	return true
}

// Paid notes a wait that polling ended.
func (h *History) Paid() {
	h.penalty /= 2
	h.savings = min(h.savings+savedPerWait, mostSavings)
}

// Wasted notes polling that was given up.
func (h *History) Wasted() {
	h.skips, h.penalty = h.penalty, min(2*h.penalty+1, maxSkips)
}

const (
	// A burst is burstSize events in a row for different connections, each within burstGap
	// of the last. One shared poller then pays, whatever each has learnt alone.
	burstSize = 8
	burstGap  = 20 * time.Microsecond
)

// events follows the wake-ups of the whole process.
type events struct {
	last  time.Duration
	woken uint32
	burst int
}

// note takes in an event that woke the waiter with this id and history.
func (e *events) note(now time.Duration, id uint32, h *History) {
	gap := now - e.last
	e.burst++
	if gap > burstGap || id == e.woken {
		e.burst = 0
	}
	e.last, e.woken = now, id
	if e.burst >= burstSize {
		h.skips, h.penalty = 0, 0
	}
}

// Explain says in a sentence how waiters wait on this host, and why.
func (h *Host) Explain(mode Mode) string {
	switch n := h.Spinners(0); {
	case mode == Never:
		return "park: polling is set to never"
	case mode == Always:
		return "spin: polling is set to always, whatever it costs"
	case h.CPUs == 1:
		return "yield to the peer, then park: the process has one CPU"
	case h.Procs == 1:
		return "park: GOMAXPROCS is 1, so a spinner would hold up every other goroutine"
	case h.Quota > 0 && h.Quota < 1:
		return fmt.Sprintf("park: the CPU quota of %.3g is less than one spinner uses; from 1 CPU on, Sluice spins", h.Quota)
	case h.Throttled:
		return fmt.Sprintf("park: the process has lately used up its CPU quota of %.3g", h.Quota)
	case h.Quota >= 1 && h.Quota < 2:
		return fmt.Sprintf("spin for %.0f%% of the time, and park otherwise: that is half of the CPU quota of %.3g", 50*h.Quota, h.Quota)
	case h.Quota > 0:
		return fmt.Sprintf("spin, then park: up to %d at once, within half of the %d processors and of the CPU quota of %.3g", n, min(h.CPUs, h.Procs), h.Quota)
	default:
		return fmt.Sprintf("spin, then park: up to %d at once, which is half of the %d processors", n, min(h.CPUs, h.Procs))
	}
}
