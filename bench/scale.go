package main

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"text/tabwriter"
	"time"
)

// kindScale is a table of its own: what idle connections cost.
const kindScale kind = "scale"

func init() {
	workloads = append(workloads, &workload{
		name: "scale", title: "Idle connections", kind: kindScale, size: 64, optional: true, unasked: true,
		overConn: &connWorkload{serveOrHold, connectScaleClient},
	})
}

var held sync.Map

// serveOrHold reads a size. Zero starts an echo. Otherwise it takes that many
// bytes, answers, and keeps the connection with no goroutine.
func serveOrHold(c net.Conn, size int) error {
	var burst uint32
	if err := binary.Read(c, binary.LittleEndian, &burst); err != nil {
		return err
	}
	if burst == 0 {
		return echo(c, size)
	}
	if _, err := io.CopyN(io.Discard, c, int64(burst)); err != nil {
		return err
	}
	held.Store(c, nil)
	_, err := c.Write([]byte{0})
	return err
}

// A scaleClient is one busy connection, and the idle ones beside it.
type scaleClient struct {
	client
	dial func() (net.Conn, error)
	idle closers
}

func connectScaleClient(dial func() (net.Conn, error), size int) (client, error) {
	c, err := connectPinger(func() (net.Conn, error) {
		c, err := dial()
		if err == nil {
			_, err = c.Write(make([]byte, 4))
		}
		return c, err
	}, size)
	return &scaleClient{client: c, dial: dial}, err
}

func (c *scaleClient) grow(count, burst int) error {
	message := append(binary.LittleEndian.AppendUint32(nil, uint32(burst)), make([]byte, burst)...)
	for range count {
		idle, err := c.dial()
		if err != nil {
			return err
		}
		c.idle = append(c.idle, idle)
		_, writeErr := idle.Write(message)
		_, readErr := idle.Read(make([]byte, 1))
		if err := errors.Join(writeErr, readErr); err != nil {
			return err
		}
	}
	return nil
}

// roundTrips alternates the busy connection with one between two fresh processes.
func (c *scaleClient) roundTrips(ctx context.Context, t trial) (beside, alone float64, err error) {
	short := *t.options
	short.duration /= 4
	t.options = &short
	var besides, alones []float64
	for range t.rounds {
		n, err := calibrate(c, t.workload, t.duration)
		start := time.Now()
		err = errors.Join(err, c.run(n, nil))
		besides = append(besides, time.Since(start).Seconds()/float64(n))
		s, aloneErr := t.inClient(ctx)
		if err := errors.Join(err, aloneErr); err != nil {
			return 0, 0, err
		}
		alones = append(alones, s.mean)
	}
	return median(besides), median(alones), nil
}

// A scaleSample is the outcome of one step of the scale workload.
type scaleSample struct {
	SetUp          float64 // seconds for each connection
	IdleCPU        float64 // share of a core
	Goroutines     float64
	Resident, Pool float64 // bytes for each end
	Beside, Alone  float64 // seconds for each round trip
}

func kibibytes(bytes float64) string { return fmt.Sprintf("%.1f KiB", bytes/1024) }

// scaleColumns are all costs: less is better.
var scaleColumns = []struct {
	title  string
	of     func(scaleSample) float64
	format func(float64) string
}{
	{"set up", func(s scaleSample) float64 { return s.SetUp }, func(v float64) string { return fmt.Sprintf("%.0f/s", 1/v) }},
	{"idle CPU", func(s scaleSample) float64 { return s.IdleCPU }, func(v float64) string { return fmt.Sprintf("%.2f%%", 100*v) }},
	{"goroutines", func(s scaleSample) float64 { return s.Goroutines }, func(v float64) string { return fmt.Sprintf("%.0f", v) }},
	{"resident/end", func(s scaleSample) float64 { return s.Resident }, kibibytes},
	{"pool/end", func(s scaleSample) float64 { return s.Pool }, kibibytes},
	{"neighbour's round trip", func(s scaleSample) float64 { return s.Beside }, seconds},
	{"alone", func(s scaleSample) float64 { return s.Alone }, seconds},
}

func runScale(ctx context.Context, o *options, w *workload, field []*contender, out io.Writer) error {
	var rows, comparisons strings.Builder
	fmt.Fprintf(&rows, "\n%s (%s)\ncontender\tconnections\tfirst write", w.title, w.name)
	for _, column := range scaleColumns {
		rows.WriteString("\t" + column.title)
	}
	rows.WriteByte('\n')
	for _, step := range []childSpec{
		{Role: roleScale, Count: o.connections / 10, Burst: 1},
		{Role: roleScale, Count: o.connections, Burst: 1},
		{Role: roleScale, Count: o.connections / 10, Burst: 1 << 20},
	} {
		samples, err := runInChildren[scaleSample](ctx, o, w, field, step)
		if err != nil {
			return err
		}
		for i, c := range field {
			fmt.Fprintf(&rows, "%s\t%d\t%s", c.name, step.Count, bytesName(step.Burst))
			for _, column := range scaleColumns {
				rows.WriteString("\t" + column.format(median(valuesOf(samples[i], column.of))))
			}
			rows.WriteByte('\n')
			if c.current == nil {
				continue
			}
			fmt.Fprintf(&comparisons, "%s against %s, %d connections, first write %s:\n", c.current.name, c.name, step.Count, bytesName(step.Burst))
			for _, column := range scaleColumns {
				fmt.Fprintf(&comparisons, "  %s\t%v\n", column.title, compare(valuesOf(samples[i-1], column.of), valuesOf(samples[i], column.of)))
			}
		}
	}
	rows.WriteString("Set-up is one at a time, with the first write and its answer. CPU and goroutines are those added in both processes.\n")
	if o.baseline != nil {
		comparisons.WriteString(comparisonLegend)
	}
	table := tabwriter.NewWriter(out, 0, 0, 3, ' ', 0)
	_, err := io.WriteString(table, rows.String()+comparisons.String())
	return errors.Join(err, table.Flush())
}

// runInChildren returns the rounds of each contender, which take turns.
func runInChildren[S any](ctx context.Context, o *options, w *workload, field []*contender, step childSpec) ([][]S, error) {
	samples := make([][]S, len(field))
	for round := range o.scaleRounds {
		for i := range field {
			at := o.turn(round, i, len(field))
			t := trial{options: o, workload: w, contender: field[at], round: round}
			var s S
			line, err := t.inChild(ctx, nil, step)
			if err == nil {
				err = json.Unmarshal(line, &s)
			}
			if err != nil {
				return nil, fmt.Errorf("%v: %w", t, err)
			}
			samples[at] = append(samples[at], s)
		}
	}
	return samples, nil
}

// measureScale prints a scaleSample. It runs in a fresh process, whose memory it reports.
func measureScale(ctx context.Context, t trial, count, burst int) (err error) {
	server, err := startServer(ctx, t)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, server.stop()) }()
	client, err := t.contender.program.connect(ctx, t.workload, server.addr)
	if err != nil {
		return err
	}
	c := client.(*scaleClient)
	defer func() { err = errors.Join(err, c.idle.Close(), c.Close()) }()
	empty, emptyErr := server.usageOfBoth(requestSettle)

	start := time.Now()
	if err := errors.Join(emptyErr, c.grow(count, burst)); err != nil {
		return err
	}
	setUp := time.Since(start)
	time.Sleep(8 * t.duration) // by default, long enough for borrowed memory to go back
	before, beforeErr := server.usageOfBoth(requestSettle)
	idle := 60 * t.duration // by default, one liveness timeout
	time.Sleep(idle)
	after, afterErr := server.usageOfBoth(requestEnd)
	beside, alone, err := c.roundTrips(ctx, t)
	if err := errors.Join(beforeErr, afterErr, err); err != nil {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(scaleSample{
		SetUp:      setUp.Seconds() / float64(count),
		IdleCPU:    (after.CPU - before.CPU).Seconds() / idle.Seconds(),
		Goroutines: float64(before.Goroutines - empty.Goroutines),
		Resident:   float64(before.Resident-empty.Resident) / float64(2*count),
		Pool:       float64(before.Pool-empty.Pool) / float64(2*count),
		Beside:     beside,
		Alone:      alone,
	})
}
