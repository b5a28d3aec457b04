package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"runtime"
	"slices"
	"strings"
	"text/tabwriter"
)

const legend = `
Ratio: how many times faster Sluice, in the first row, is than that row. Range: the slowest and the fastest round.
p50 and p99: one round trip, RPC or Write call, from a separate pass; they include one clock read.
CPU and allocations: both processes together. "-": the contender does not report it.
`

// A figure is the headline of a workload, derived from a time per operation.
type figure struct {
	title  string
	of     func(sample) float64
	format func(mean float64, size int) string
}

func meanOf(s sample) float64 { return s.mean }

func throttledOf(s sample) float64 { return s.throttled }

var (
	cpuTime    = figure{"CPU time", func(s sample) float64 { return s.cpu }, latency.format}
	latency    = figure{"mean", meanOf, func(mean float64, _ int) string { return seconds(mean) }}
	tail       = figure{"p99", func(s sample) float64 { return s.p99 }, latency.format}
	throughput = figure{"throughput", meanOf, func(mean float64, size int) string {
		return scaled(float64(size)/mean, "B/s", "kB/s", "MB/s", "GB/s")
	}}
	rate = figure{"rate", meanOf, func(mean float64, _ int) string { return scaled(1/mean, "op/s", "kop/s", "Mop/s") }}
)

func printHeading(out io.Writer, o *options) {
	heading := fmt.Sprintf("%s on %s/%s with %d CPUs; fabric %s; medians of %d rounds of %v\n",
		runtime.Version(), runtime.GOOS, runtime.GOARCH, runtime.GOMAXPROCS(0), o.fabric, o.rounds, o.duration)
	if device := os.Getenv("VM_FABRIC"); device != "" {
		heading += "This is an emulated VM with software RDMA (" + device + "). It says nothing about an RDMA card.\n"
	}
	_, _ = io.WriteString(out, heading) // a broken output fails the first table
}

func printTable(out io.Writer, w *workload, rows []row) error {
	mean := w.figure.of
	headline := func(mean float64) string { return w.figure.format(mean, w.size) }
	subject := math.NaN()
	if rows[0].contender.subject {
		subject = median(rows[0].values(mean))
	}

	var b strings.Builder
	fmt.Fprintf(&b, "\n%s (%s)\n", w.title, w.name)
	fmt.Fprintf(&b, "contender\t%s\tratio\trange\tp50\tp99\tCPU/op\tallocs/op", w.figure.title)
	enforced := w.setting.quota > 0 && slices.ContainsFunc(rows, func(r row) bool { return !math.IsNaN(median(r.values(throttledOf))) })
	var notes string
	if enforced {
		b.WriteString("\tthrottled/op\tthrottled")
		notes = "Each process has a control group of its own. Throttled: the sum of their cpu.stat, and its share of the time measured.\n"
	} else if w.setting.quota > 0 {
		notes = "The quota is shown to both processes, and not enforced.\n"
	}
	b.WriteByte('\n')
	for _, r := range rows {
		if r.stalls > 0 {
			notes += fmt.Sprintf("%s gave no result in %d of %d rounds, which are left out.\n", r.contender.name, r.stalls, r.stalls+len(r.samples))
		}
		means := r.values(mean)
		if len(means) == 0 {
			continue
		}
		ratio := median(means) / subject
		if r.contender == rows[0].contender {
			ratio = math.NaN()
		}
		cells := []string{
			r.contender.name,
			headline(median(means)),
			known("%.2fx", ratio),
			headline(slices.Max(means)) + " .. " + headline(slices.Min(means)),
			seconds(median(r.values(func(s sample) float64 { return s.p50 }))),
			seconds(median(r.values(func(s sample) float64 { return s.p99 }))),
			seconds(median(r.values(func(s sample) float64 { return s.cpu }))),
			known("%.3f", median(r.values(func(s sample) float64 { return s.allocs }))),
		}
		if enforced {
			share := median(r.values(func(s sample) float64 { return s.throttled / s.mean }))
			cells = append(cells, seconds(median(r.values(throttledOf))), known("%.1f%%", 100*share))
		}
		fmt.Fprintln(&b, strings.Join(cells, "\t"))
	}
	for i, r := range rows {
		if r.contender.current == nil {
			continue
		}
		current := rows[i-1]
		versus := func(of func(sample) float64) comparison { return compare(current.values(of), r.values(of)) }
		notes += fmt.Sprintf("%s against %s: %s %v", current.contender.name, r.contender.name, w.figure.title, versus(mean))
		if w.figure.title != cpuTime.title {
			notes += fmt.Sprintf("; CPU/op %v", versus(cpuTime.of))
		}
		notes += fmt.Sprintf("; p99 %v\n", versus(func(s sample) float64 { return s.p99 }))
	}
	if w.unasked {
		notes += costsBesideTCP(w, rows)
	} else if movesBlocks(w) {
		notes += speedsBesideOthers(rows)
	}
	table := tabwriter.NewWriter(out, 0, 0, 3, ' ', 0)
	if _, err := io.WriteString(table, b.String()+notes); err != nil {
		return err
	}
	return table.Flush()
}

// costsBesideTCP gives each of Sluice's rows as a multiple of plain TCP's in the same round.
func costsBesideTCP(w *workload, rows []row) (notes string) {
	tcp := slices.IndexFunc(rows, func(r row) bool { return r.contender.name == plainTCP })
	for _, r := range rows {
		if tcp < 0 || !r.contender.usesSluice() {
			continue
		}
		times := func(f figure) string { return compare(rows[tcp].values(f.of), r.values(f.of)).figures() }
		notes += fmt.Sprintf("%s takes %s of %s's CPU time", r.contender.name, times(cpuTime), plainTCP)
		if w.figure.title != cpuTime.title {
			notes += fmt.Sprintf(", and %s of its time", times(w.figure))
		}
		notes += ".\n"
	}
	return notes
}

// printBesideReference compares each row with itself in the reference workload.
func printBesideReference(out io.Writer, res, reference result) {
	of := res.workload.figure.of
	for _, r := range res.rows {
		i := slices.IndexFunc(reference.rows, func(other row) bool { return other.contender.name == r.contender.name })
		if i >= 0 {
			// A broken output has failed the table.
			_, _ = fmt.Fprintf(out, "%s against itself in %s: %s %v\n", r.contender.name, reference.workload.name,
				res.workload.figure.title, compare(r.values(of), reference.rows[i].values(of)))
		}
	}
}

// printBesideUCX sums up the tables in which UCX has a result. Its best interface is chosen
// anew for each table, and for each of the two ratios.
func printBesideUCX(out io.Writer, results []result) error {
	var b strings.Builder
	for _, res := range results {
		rivals := slices.DeleteFunc(slices.Clone(res.rows), func(r row) bool { return !r.contender.isUCX() || len(r.samples) == 0 })
		if len(rivals) == 0 {
			continue
		}
		versus := func(own row, pick func([]float64) float64) string {
			cost := func(r row) float64 { return pick(r.values(meanOf)) }
			best := slices.MinFunc(rivals, func(a, b row) int { return cmp.Compare(cost(a), cost(b)) })
			return fmt.Sprintf("%.2fx\t%s", cost(best)/cost(own), best.contender.name)
		}
		for _, r := range res.rows {
			if r.contender.subject {
				fmt.Fprintf(&b, "%s\t%s\t%s\t%s\n", res.workload.name, r.contender.name, versus(r, median), versus(r, slices.Min))
			}
		}
	}
	if b.Len() == 0 {
		return nil
	}
	table := tabwriter.NewWriter(out, 0, 0, 3, ' ', 0)
	_, err := io.WriteString(table, "\nHow many times faster Sluice is than UCX's best interface\nworkload\tcontender\tmedians\tagainst\tbest rounds\tagainst\n"+b.String())
	return errors.Join(err, table.Flush())
}

// printRounds prints each round as "go test -bench" would, for benchstat.
func printRounds(out io.Writer, w *workload, rows []row) error {
	var b strings.Builder
	for _, r := range rows {
		for _, s := range r.samples {
			fmt.Fprintf(&b, "Benchmark%s/contender=%s 1 %.6g ns/op", strings.ToUpper(w.name[:1])+strings.ReplaceAll(w.name[1:], "-", "_"), r.contender.name, s.mean*1e9)
			if !math.IsNaN(s.cpu) {
				fmt.Fprintf(&b, " %.6g p50-ns %.6g p99-ns %.6g cpu-ns/op %.3f allocs/op", s.p50*1e9, s.p99*1e9, s.cpu*1e9, s.allocs)
			}
			if !math.IsNaN(s.throttled) {
				fmt.Fprintf(&b, " %.6g throttled-ns/op", s.throttled*1e9)
			}
			b.WriteByte('\n')
		}
	}
	_, err := io.WriteString(out, b.String())
	return err
}

func (r row) values(of func(sample) float64) []float64 { return valuesOf(r.samples, of) }

func valuesOf[S any](samples []S, of func(S) float64) []float64 {
	values := make([]float64, len(samples))
	for i, s := range samples {
		values[i] = of(s)
	}
	return values
}

func median(values []float64) float64 {
	n := len(values)
	if n == 0 {
		return math.NaN()
	}
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(n-1)/2] + sorted[n/2]) / 2
}

func known(format string, v float64) string {
	if math.IsNaN(v) {
		return "-"
	}
	return fmt.Sprintf(format, v)
}

func seconds(s float64) string { return scaled(s*1e9, "ns", "µs", "ms", "s") }

// scaled prints v to three digits, in units that are each 1000 times the last.
func scaled(v float64, units ...string) string {
	for v >= 999.5 && len(units) > 1 {
		v, units = v/1000, units[1:]
	}
	format := "%.2f "
	if v >= 99.95 {
		format = "%.0f "
	} else if v >= 9.995 {
		format = "%.1f "
	}
	return known(format+units[0], v)
}
