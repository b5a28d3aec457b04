package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
)

const (
	fabricSHM  = "shm"
	fabricRDMA = "rdma"
)

// Each file that defines a workload or a contender appends it in its init.
var (
	workloads  []*workload
	contenders []*contender
)

// A workload is one table of the report.
type workload struct {
	name, title string
	kind        kind
	size        int // payload bytes in one operation
	figure      figure
	// overConn runs the workload on any net.Conn. It is nil for a workload that
	// needs more, such as an RPC library.
	overConn *connWorkload
	calls    callWorkload // for the kinds that are calls
	load     lightLoad    // for kindMemory
	setting  setting
	// delay is added to each round trip of the workloads that move blocks.
	delay time.Duration
	// unasked says that nothing may ask a connection about its transport, which would make it
	// join. Such a workload shows what Sluice costs by its own choice, as a multiple of TCP's cost.
	unasked  bool
	optional bool // it runs only when -workloads selects it
	// minOperations is the fewest that make a measurement, however long they take.
	minOperations int
	// maxOperations, if set, is the most in one batch.
	maxOperations int
	// stretch, if set, is how many times -duration a measurement lasts.
	stretch int
	// reference is the workload listed before this one, if the two are to take
	// turns and be compared.
	reference *workload
}

// A kind says what one operation is. A contender with loops of its own, such as
// another program, picks its workloads by kind.
type kind string

// A contender is one row of a table.
type contender struct {
	name    string
	fabric  string
	subject bool // it is Sluice, and the ratios compare the other rows with it
	runs    func(*workload) bool

	// Exactly one of these is set.
	program *program // Go code, which this package drives and times
	tool    *tool    // another executable, which times itself

	// current is set in a row of the baseline build. It is the same row in this build.
	current *contender
}

// usesSluice reports whether the row depends on the library's revision.
func (c *contender) usesSluice() bool { return c.subject || strings.HasPrefix(c.name, "sluice-") }

// A trial is one contender running one workload once.
type trial struct {
	*options
	workload  *workload
	contender *contender
	round     int
	groups    controlGroups // empty unless a CPU quota is enforced
}

func (t trial) String() string {
	return fmt.Sprintf("%s.%s.%d", t.workload.name, t.contender.name, t.round+1)
}

func (t trial) measure(ctx context.Context) (sample, error) {
	if t.contender.tool != nil {
		return t.contender.tool.measure(ctx, t)
	}
	switch s := t.workload.setting; {
	case (s.quota > 0 || s.env != "") && t.remote != "":
		return sample{}, errors.New("this workload runs on one host, so it does not go with -remote")
	case s.quota > 0:
		return t.underQuota(ctx)
	case s.env != "":
		return t.inClient(ctx, "env", s.env)
	case s.oneCore:
		return t.onOneCore(ctx)
	case t.baseline != nil:
		// The baseline's client must be a fresh process, so every client is.
		return t.inClient(ctx)
	}
	return t.contender.program.measure(ctx, t)
}

// A sample is the outcome of a trial, per operation. Times are in seconds, and
// NaN marks what the contender cannot report.
type sample struct {
	mean, p50, p99 float64
	cpu, allocs    float64 // both processes together
	// throttled is how long the kernel held back both processes' control groups.
	throttled float64
}

// operationsIn returns how many operations fill d, at mean seconds each.
func operationsIn(d time.Duration, mean float64) int {
	return max(1, int(d.Seconds()/mean))
}

func workloadNames() string {
	var names []string
	for _, w := range workloads {
		name := w.name
		if group, _, isGroup := strings.Cut(name, "-"); w.optional && isGroup {
			name = group + "-*"
		}
		names = append(names, name)
	}
	return strings.Join(slices.Compact(names), ", ")
}

func (o *options) selects(w *workload) bool {
	if o.workloads.String() == "" {
		return !w.optional
	}
	// An optional one is asked for from the start of its name, so "rtt" is not all the sizes.
	at := o.workloads.FindStringIndex(w.name)
	return at != nil && (!w.optional || at[0] == 0)
}

// field returns the selected contenders that can run w, with Sluice first.
func (o *options) field(w *workload) []*contender {
	var subjects, others []*contender
	for _, c := range contenders {
		switch {
		case c.fabric != o.fabric || !o.contenders.MatchString(c.name) || !c.runs(w):
		case c.tool != nil && o.remote != "": // the tools' servers start only here
		case c.subject:
			subjects = append(subjects, c)
		default:
			others = append(others, c)
		}
	}
	return o.baseline.addRows(w, slices.Concat(subjects, others))
}
