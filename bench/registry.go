package main

import (
	"context"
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
	setting  setting
	optional bool // it runs only when -workloads selects it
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
}

// A trial is one contender running one workload once.
type trial struct {
	*options
	workload  *workload
	contender *contender
	round     int
}

func (t trial) String() string {
	return fmt.Sprintf("%s.%s.%d", t.workload.name, t.contender.name, t.round+1)
}

func (t trial) measure(ctx context.Context) (sample, error) {
	if t.contender.tool != nil {
		return t.contender.tool.measure(ctx, t)
	}
	if t.workload.setting.oneCore {
		return t.onOneCore(ctx)
	}
	return t.contender.program.measure(ctx, t)
}

// A sample is the outcome of a trial, per operation. Times are in seconds, and
// NaN marks what the contender cannot report.
type sample struct {
	mean, p50, p99 float64
	cpu, allocs    float64 // both processes together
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
	return slices.Concat(subjects, others)
}
