package main

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// A chart has message sizes along it, and both of its axes are logarithmic. A point is the
// fastest round: where the machine's speed changes, medians would join different states.
type chart struct {
	file, title string
	kind        kind
	value       func(mean float64, size int) float64
	label       func(float64) string
}

var charts = []chart{
	{"latency.svg", "Round trip, best round (lower is better)", kindRoundTrip, func(mean float64, _ int) float64 { return mean }, seconds},
	{
		"throughput.svg", "Throughput of one-way writes, best round (higher is better)", kindWrite,
		func(mean float64, size int) float64 { return float64(size) / mean },
		func(v float64) string { return scaled(v, "B/s", "kB/s", "MB/s", "GB/s") },
	},
}

// These stay apart for readers who are colour-blind.
var colours = []string{"#d55e00", "#666666", "#0072b2", "#56b4e9", "#009e73", "#cc79a7", "#e69f00", "#000000"}

type point struct{ size, value float64 }

type line struct {
	name   string
	points []point
}

func (c chart) lines(results []result) (lines []line) {
	for _, res := range results {
		if res.workload.kind != c.kind {
			continue
		}
		for _, r := range res.rows {
			if len(r.samples) == 0 {
				continue
			}
			i := slices.IndexFunc(lines, func(l line) bool { return l.name == r.contender.name })
			if i < 0 {
				i, lines = len(lines), append(lines, line{name: r.contender.name})
			}
			mean := slices.Min(r.values(meanOf))
			lines[i].points = append(lines[i].points, point{float64(res.workload.size), c.value(mean, res.workload.size)})
		}
	}
	return lines
}

func (c chart) draw(lines []line, caption string) string {
	const left, right, top, bottom = 80, 590, 60, 330
	low, high := point{math.Inf(1), math.Inf(1)}, point{}
	var sizes []float64
	for _, l := range lines {
		for _, p := range l.points {
			low, high = point{min(low.size, p.size), min(low.value, p.value)}, point{max(high.size, p.size), max(high.value, p.value)}
			sizes = append(sizes, p.size)
		}
	}
	slices.Sort(sizes)
	lowest, highest := math.Floor(math.Log10(low.value)), math.Floor(math.Log10(high.value))+1
	x := func(size float64) float64 {
		return left + (right-left)*math.Log2(size/low.size)/max(1, math.Log2(high.size/low.size))
	}
	y := func(v float64) float64 { return bottom - (bottom-top)*(math.Log10(v)-lowest)/(highest-lowest) }

	var b strings.Builder
	text := func(x, y float64, attributes, s string) {
		fmt.Fprintf(&b, "<text x=\"%.0f\" y=\"%.0f\" %s>%s</text>\n", x, y, attributes, s)
	}
	b.WriteString(`<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 380" width="720" font-family="sans-serif" font-size="12">` +
		"\n" + `<rect width="720" height="380" fill="white"/>` + "\n")
	text(left, 24, `font-size="15" font-weight="bold"`, c.title)
	text(left, 42, `fill="#555"`, caption)
	for power := lowest; power <= highest; power++ {
		v := math.Pow(10, power)
		fmt.Fprintf(&b, "<path d=\"M%d %.0fH%d\" stroke=\"#ddd\"/>\n", left, y(v), right)
		text(left-8, y(v)+4, `text-anchor="end"`, strings.NewReplacer(".00 ", " ", ".0 ", " ").Replace(c.label(v)))
	}
	for _, size := range slices.Compact(sizes) {
		text(x(size), bottom+18, `text-anchor="middle"`, bytesName(int(size)))
	}
	text((left+right)/2, bottom+38, `text-anchor="middle" fill="#555"`, "message size")
	for i, l := range slices.Backward(lines) { // Sluice is drawn last, and thickest
		style := fmt.Sprintf(`fill="none" stroke="%s" stroke-width="%g"`, colours[i%len(colours)], 3-1.5*float64(min(i, 1)))
		fmt.Fprintf(&b, `<polyline %s points="`, style)
		for _, p := range l.points {
			fmt.Fprintf(&b, "%.0f,%.0f ", x(p.size), y(p.value))
		}
		fmt.Fprintf(&b, "\"/>\n<path d=\"M%d %dh18\" %s/>\n", right+14, top+8+20*i, style)
		text(right+38, float64(top+12+20*i), "", l.name)
	}
	return b.String() + "</svg>\n"
}

func writeCharts(o *options, results []result) error {
	caption := "Two processes on one host, over shared memory or loopback. Not an RDMA card."
	if o.fabric == fabricRDMA {
		caption = "RDMA"
		if os.Getenv("VM_FABRIC") != "" {
			caption = "Software RDMA in an emulated VM. Not an RDMA card."
		}
	}
	if err := os.MkdirAll(o.charts, 0o777); err != nil {
		return err
	}
	for _, c := range charts {
		if lines := c.lines(results); len(lines) > 0 {
			if err := os.WriteFile(filepath.Join(o.charts, c.file), []byte(c.draw(lines, caption)), 0o666); err != nil {
				return err
			}
		}
	}
	return nil
}
