package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
)

// A result is one table.
type result struct {
	workload *workload
	rows     []row
}

// A row collects one contender's rounds of one workload.
type row struct {
	contender *contender
	samples   []sample
	stalls    int // rounds in which a tool did not finish
}

func run(ctx context.Context, o *options, out, progress io.Writer) error {
	if o.buildOnly != "" {
		return buildBaseline(ctx, o.against, o.buildOnly)
	}
	if o.against != "" {
		dir, err := os.MkdirTemp("", "sluice-bench-")
		if err != nil {
			return err
		}
		defer os.RemoveAll(dir)
		o.baseline, err = openBaseline(ctx, o.against, dir)
		if err != nil {
			return err
		}
	}
	var results []result
	var scale *workload
	var memory []*workload
	for _, w := range workloads {
		field := o.field(w)
		switch {
		case !o.selects(w) || len(field) == 0:
		case w.kind == kindScale:
			scale = w
		case w.kind == kindMemory:
			memory = append(memory, w)
		default:
			results = append(results, result{w, make([]row, len(field))})
			for i, c := range field {
				results[len(results)-1].rows[i].contender = c
			}
		}
	}
	if results == nil && scale == nil && memory == nil {
		return fmt.Errorf("-workloads and -contenders select nothing on %s; the workloads are %s", o.fabric, workloadNames())
	}
	printHeading(out, o)
	if results != nil {
		if err := runTables(ctx, o, results, out, progress); err != nil {
			return err
		}
	}
	if memory != nil {
		if err := runMemory(ctx, o, memory, out); err != nil {
			return err
		}
	}
	if scale != nil {
		return runScale(ctx, o, scale, o.field(scale), out)
	}
	return nil
}

func runTables(ctx context.Context, o *options, results []result, out, progress io.Writer) error {
	show := printTable
	if o.benchstat {
		show = printRounds
	}
	for _, group := range o.together(results) {
		for round := range o.rounds {
			for _, r := range group {
				if err := r.runRound(ctx, o, round, progress); err != nil {
					return err
				}
			}
		}
		for i, r := range group {
			if err := show(out, r.workload, r.rows); err != nil {
				return err
			}
			if !o.benchstat && i > 0 && r.workload.reference == group[i-1].workload {
				printBesideReference(out, r, group[i-1])
			}
		}
	}
	if !o.benchstat {
		if err := printBesideUCX(out, results); err != nil {
			return err
		}
		_, _ = io.WriteString(out, legend) // a broken output has failed a table
		if o.baseline != nil {
			_, _ = io.WriteString(out, comparisonLegend)
		}
	}
	if o.charts != "" {
		return writeCharts(o, results)
	}
	return nil
}

// together groups the tables that are compared with each other, so that they take
// turns too: the points of a chart, or a workload and its reference.
func (o *options) together(results []result) (groups [][]result) {
	for i, r := range results {
		if i > 0 && (o.charts != "" || r.workload.reference == results[i-1].workload) {
			groups[len(groups)-1] = append(groups[len(groups)-1], r)
		} else {
			groups = append(groups, []result{r})
		}
	}
	return groups
}

// turn returns which of n rows goes i'th in a round. Rotating spreads the machine's
// drift over all of them. With a baseline, every other round also runs backwards,
// because rotation alone would nearly always run the same build first.
func (o *options) turn(round, i, n int) int {
	if o.baseline == nil {
		return (round + i) % n
	}
	if round%2 == 1 {
		i = n - 1 - i
	}
	return (round/2 + i) % n
}

func (res result) runRound(ctx context.Context, o *options, round int, progress io.Writer) error {
	for i := range res.rows {
		r := &res.rows[o.turn(round, i, len(res.rows))]
		t := trial{options: o, workload: res.workload, contender: r.contender, round: round}
		s, err := t.measure(ctx)
		switch {
		case errors.Is(err, errStalled):
			// Another program's fault must not cost the whole run. The table shows it.
			r.stalls++
			reason, _, _ := strings.Cut(err.Error(), "\n")
			_, _ = fmt.Fprintf(progress, "%v: %s\n", t, reason)
		case err != nil:
			return fmt.Errorf("%v: %w", t, err)
		default:
			r.samples = append(r.samples, s)
		}
	}
	return nil
}
