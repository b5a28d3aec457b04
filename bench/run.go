package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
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
	var results []result
	var scale *workload
	for _, w := range workloads {
		switch field := o.field(w); {
		case !o.selects(w) || len(field) == 0:
		case w.kind == kindScale:
			scale = w
		default:
			results = append(results, result{w, make([]row, len(field))})
			for i, c := range field {
				results[len(results)-1].rows[i].contender = c
			}
		}
	}
	if results == nil && scale == nil {
		return fmt.Errorf("-workloads and -contenders select nothing on %s; the workloads are %s", o.fabric, workloadNames())
	}
	printHeading(out, o)
	if results != nil {
		if err := runTables(ctx, o, results, out, progress); err != nil {
			return err
		}
	}
	if scale != nil {
		return runScale(ctx, o, scale, o.field(scale), out)
	}
	return nil
}

func runTables(ctx context.Context, o *options, results []result, out, progress io.Writer) error {
	// The points of a chart are compared with each other, so they take turns too.
	together, show := 1, printTable
	if o.charts != "" {
		together = len(results)
	}
	if o.benchstat {
		show = printRounds
	}
	for group := range slices.Chunk(results, together) {
		for round := range o.rounds {
			for _, r := range group {
				if err := r.runRound(ctx, o, round, progress); err != nil {
					return err
				}
			}
		}
		for _, r := range group {
			if err := show(out, r.workload, r.rows); err != nil {
				return err
			}
		}
	}
	if !o.benchstat {
		_, _ = io.WriteString(out, legend) // a broken output has failed a table
	}
	if o.charts != "" {
		return writeCharts(o, results)
	}
	return nil
}

func (res result) runRound(ctx context.Context, o *options, round int, progress io.Writer) error {
	for i := range res.rows {
		// Rotating spreads the machine's drift over all the contenders.
		r := &res.rows[(round+i)%len(res.rows)]
		t := trial{o, res.workload, r.contender, round}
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
