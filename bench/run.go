package main

import (
	"context"
	"errors"
	"fmt"
	"io"
)

// A row collects one contender's rounds of one workload.
type row struct {
	contender *contender
	samples   []sample
	stalls    int // rounds in which a tool did not finish
}

func run(ctx context.Context, o *options, out, progress io.Writer) error {
	ran, show := false, printTable
	if o.benchstat {
		show = printRounds
	}
	var results []result
	for _, w := range workloads {
		field := o.field(w)
		if !o.selects(w) || len(field) == 0 {
			continue
		}
		if !ran {
			printHeading(out, o)
			ran = true
		}
		if w.kind == kindScale {
			if err := runScale(ctx, o, w, field, out); err != nil {
				return err
			}
			continue
		}
		rows, err := runWorkload(ctx, o, w, field, progress)
		if err != nil {
			return err
		}
		results = append(results, result{w, rows})
		if err := show(out, w, rows); err != nil {
			return err
		}
	}
	if !ran {
		return fmt.Errorf("-workloads and -contenders select nothing on %s; the workloads are %s", o.fabric, workloadNames())
	}
	if o.charts != "" {
		if err := writeCharts(o, results); err != nil {
			return err
		}
	}
	if o.benchstat || results == nil {
		return nil
	}
	_, err := io.WriteString(out, legend)
	return err
}

func runWorkload(ctx context.Context, o *options, w *workload, field []*contender, progress io.Writer) ([]row, error) {
	rows := make([]row, len(field))
	for i, c := range field {
		rows[i].contender = c
	}
	for round := range o.rounds {
		for i := range rows {
			// Rotating spreads the machine's drift over all the contenders.
			r := &rows[(round+i)%len(rows)]
			t := trial{o, w, r.contender, round}
			s, err := t.measure(ctx)
			switch {
			case errors.Is(err, errStalled):
				// Another program's fault must not cost the whole run. The table shows it.
				r.stalls++
				_, _ = fmt.Fprintf(progress, "%v: %v\n", t, err)
			case err != nil:
				return nil, fmt.Errorf("%v: %w", t, err)
			default:
				r.samples = append(r.samples, s)
			}
		}
	}
	return rows, nil
}
