package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"os"
	"slices"
	"strings"
	"text/tabwriter"
	"time"
)

// kindMemory is a table of its own: what stays resident for connections that do little.
const kindMemory kind = "memory"

// A lightLoad is connections that each echo one message in every period.
type lightLoad struct {
	connections int
	period      time.Duration
}

func init() {
	add := func(name string, size int, load lightLoad) {
		workloads = append(workloads, &workload{
			name: "memory-" + name, optional: true, unasked: true, kind: kindMemory, size: size, load: load,
			overConn: &connWorkload{echo, connectMemoryClient},
		})
	}
	add("64k-250", 64<<10, lightLoad{250, time.Second / 4})
	add("64k-1000", 64<<10, lightLoad{1000, time.Second / 4})
	// Two cores can carry this load on 10,000, so the pair shows how memory grows.
	add("4k-1000", 4<<10, lightLoad{1000, time.Second})
	add("4k-10000", 4<<10, lightLoad{10000, time.Second})
}

const memoryLegend = `Both: the two processes together, with a page that they share counted once (Pss). Server: all that it has mapped in (Rss).
Idle: after one echo each and a rest. Loaded: the most seen under the load. After: when it has rested again.
Idle and after follow a garbage collection. Each end has a buffer of one message, and the server a goroutine for each connection.
Left out: the kernel's own memory, such as TCP's socket buffers, and shared pages that neither process has mapped in.
Carried: the share of the load's rate that was reached. Times TCP's: of both processes.
`

// A footprint is resident memory, in bytes.
type footprint struct{ Both, Server float64 }

type memorySample struct {
	Idle, Loaded, After footprint
	Carried             float64
}

func runMemory(ctx context.Context, o *options, steps []*workload, out io.Writer) error {
	if o.remote != "" {
		return errors.New("the memory workloads run on one host, so they do not go with -remote")
	}
	var rows strings.Builder
	rows.WriteString("\nResident memory (memory-*)\ncontender\tconnections\tload on each\tboth: idle\tloaded\tafter\tserver: idle\tloaded\tafter\tcarried\tloaded, times TCP's\n")
	var err error
	for _, w := range steps {
		err = addMemoryRows(ctx, o, w, &rows)
		if err != nil {
			break // the rows so far took long, so they are still printed
		}
	}
	table := tabwriter.NewWriter(out, 0, 0, 3, ' ', 0)
	_, writeErr := io.WriteString(table, rows.String()+memoryLegend)
	return errors.Join(err, writeErr, table.Flush())
}

func addMemoryRows(ctx context.Context, o *options, w *workload, rows *strings.Builder) error {
	field, count := o.field(w), min(w.load.connections, o.connections)
	samples, err := runInChildren[memorySample](ctx, o, w, field, childSpec{Role: roleMemory, Count: count})
	if err != nil {
		return err
	}
	loaded := func(i int) float64 {
		if i < 0 {
			return math.NaN()
		}
		return median(valuesOf(samples[i], func(s memorySample) float64 { return s.Loaded.Both }))
	}
	tcp := slices.IndexFunc(field, func(c *contender) bool { return c.name == plainTCP })
	for i, c := range field {
		fmt.Fprintf(rows, "%s\t%d\t%s every %v", c.name, count, bytesName(w.size), w.load.period)
		for column := range 6 {
			fmt.Fprintf(rows, "\t%.1f MiB", median(valuesOf(samples[i], func(s memorySample) float64 {
				return [...]float64{s.Idle.Both, s.Loaded.Both, s.After.Both, s.Idle.Server, s.Loaded.Server, s.After.Server}[column]
			}))/(1<<20))
		}
		fmt.Fprintf(rows, "\t%.0f%%", 100*median(valuesOf(samples[i], func(s memorySample) float64 { return s.Carried })))
		fmt.Fprintf(rows, "\t%s\n", known("%.2fx", loaded(i)/loaded(tcp)))
	}
	return nil
}

// measureMemory prints a memorySample. It runs in a fresh process, whose memory it reports.
func measureMemory(ctx context.Context, t trial, count int) (err error) {
	server, err := startServer(ctx, t)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, server.stop()) }()
	client, err := t.contender.program.connect(ctx, t.workload, server.addr)
	if err != nil {
		return err
	}
	c := client.(*memoryClient)
	defer func() { err = errors.Join(err, c.Close()) }()
	if err := c.grow(count); err != nil {
		return err
	}
	rested := func() (footprint, error) {
		time.Sleep(8 * t.duration) // by default, long enough for borrowed memory to go back
		_, settleErr := server.usageOfBoth(requestSettle)
		f, err := server.footprint()
		return f, errors.Join(settleErr, err)
	}
	var s memorySample
	s.Idle, err = rested()
	if err != nil {
		return err
	}

	period := t.workload.load.period
	echoes := max(1, int(20*t.duration/period)) // by default, 10 s
	length, start := time.Duration(echoes)*period, time.Now()
	done := make(chan error, 1)
	go func() { done <- c.load(echoes, period) }()
	s.Loaded, err = server.peakFootprint(length/20, done)
	if err != nil {
		return err
	}
	s.Carried = min(1, length.Seconds()/time.Since(start).Seconds())
	s.After, err = rested()
	if err != nil {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(s)
}

// peakFootprint looks at intervals, and once more when done gives the load's result.
func (s *serverProcess) peakFootprint(interval time.Duration, done <-chan error) (peak footprint, err error) {
	for running := true; running; {
		select {
		case loadErr := <-done:
			running, err = false, errors.Join(err, loadErr)
		case <-time.After(interval):
		}
		f, readErr := s.footprint()
		peak, err = footprint{max(peak.Both, f.Both), max(peak.Server, f.Server)}, cmp.Or(err, readErr)
	}
	return peak, err
}

func (s *serverProcess) footprint() (footprint, error) {
	own, _, ownErr := resident(os.Getpid())
	share, whole, err := resident(s.cmd.Process.Pid)
	return footprint{float64(own + share), float64(whole)}, errors.Join(ownErr, err)
}

// resident returns a process's bytes in RAM. In share, a page that two processes map counts half.
func resident(pid int) (share, whole int64, err error) {
	rollup, err := os.ReadFile(fmt.Sprintf("/proc/%d/smaps_rollup", pid))
	if err != nil {
		return 0, 0, fmt.Errorf("measuring memory needs Linux: %w", err)
	}
	_, fields, _ := strings.Cut(string(rollup), "\nRss:")
	_, err = fmt.Sscanf(fields, "%d kB\nPss: %d", &whole, &share)
	return share << 10, whole << 10, err
}

// A memoryClient starts with no connection. Each of its callers has one.
type memoryClient struct {
	*callClient
	dial  func() (net.Conn, error)
	conns closers
}

func connectMemoryClient(dial func() (net.Conn, error), size int) (client, error) {
	c := &memoryClient{dial: dial}
	c.callClient = joinCallers(size, &c.conns, nil)
	return c, nil
}

// grow adds connections, each of which echoes one message.
func (c *memoryClient) grow(count int) error {
	for i := range count {
		conn, err := c.dial()
		if err != nil {
			return fmt.Errorf("connection %d of %d; raise ulimit -n, or lower -connections: %w", i+1, count, err)
		}
		message := make([]byte, c.size)
		p := &pinger{conn, message, message}
		c.conns, c.callers = append(c.conns, conn), append(c.callers, func(bool) error { return p.run(1, nil) })
		if err := p.run(1, nil); err != nil {
			return err
		}
	}
	return nil
}

// load spreads the connections' turns evenly over the period.
func (c *memoryClient) load(echoes int, period time.Duration) (err error) {
	results, start := make(chan error), time.Now()
	for i, call := range c.callers {
		first := start.Add(period * time.Duration(i) / time.Duration(len(c.callers)))
		go func() {
			var err error
			for n := 0; n < echoes && err == nil; n++ {
				time.Sleep(time.Until(first.Add(time.Duration(n) * period)))
				err = call(false)
			}
			results <- err
		}()
	}
	for range c.callers {
		err = cmp.Or(err, <-results)
	}
	return err
}
