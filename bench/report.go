package main

import (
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
Ratio: how many times faster Sluice is than that row. Range: the slowest and the fastest round.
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

var (
	cpuTime    = figure{"CPU time", func(s sample) float64 { return s.cpu }, latency.format}
	latency    = figure{"mean", meanOf, func(mean float64, _ int) string { return seconds(mean) }}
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
	fmt.Fprintf(&b, "contender\t%s\tratio\trange\tp50\tp99\tCPU/op\tallocs/op\n", w.figure.title)
	var notes string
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
		fmt.Fprintln(&b, strings.Join([]string{
			r.contender.name,
			headline(median(means)),
			known("%.2fx", ratio),
			headline(slices.Max(means)) + " .. " + headline(slices.Min(means)),
			seconds(median(r.values(func(s sample) float64 { return s.p50 }))),
			seconds(median(r.values(func(s sample) float64 { return s.p99 }))),
			seconds(median(r.values(func(s sample) float64 { return s.cpu }))),
			known("%.3f", median(r.values(func(s sample) float64 { return s.allocs }))),
		}, "\t"))
	}
	table := tabwriter.NewWriter(out, 0, 0, 3, ' ', 0)
	if _, err := io.WriteString(table, b.String()+notes); err != nil {
		return err
	}
	return table.Flush()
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
			b.WriteByte('\n')
		}
	}
	_, err := io.WriteString(out, b.String())
	return err
}

func (r row) values(of func(sample) float64) []float64 {
	values := make([]float64, len(r.samples))
	for i, s := range r.samples {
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
