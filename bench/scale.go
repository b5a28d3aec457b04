package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"text/tabwriter"
	"time"
)

// kindScale is a table of its own: what idle connections cost.
const kindScale kind = "scale"

func init() {
	workloads = append(workloads, &workload{
		name: "scale", title: "Idle connections", kind: kindScale, size: 64, optional: true,
		overConn: &connWorkload{serveOrHold, connectCrowd},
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

// A crowd is one busy connection, and the idle ones beside it.
type crowd struct {
	client
	dial func() (net.Conn, error)
	idle closers
}

func connectCrowd(dial func() (net.Conn, error), size int) (client, error) {
	c, err := connectPinger(func() (net.Conn, error) {
		c, err := dial()
		if err == nil {
			_, err = c.Write(make([]byte, 4))
		}
		return c, err
	}, size)
	return &crowd{client: c, dial: dial}, err
}

func (c *crowd) grow(count, burst int) error {
	message := append(binary.LittleEndian.AppendUint32(nil, uint32(burst)), make([]byte, burst)...)
	for range count {
		idle, err := c.dial()
		if err != nil {
			return err
		}
		c.idle = append(c.idle, idle)
		_, writeErr := idle.Write(message)
		if _, err := idle.Read(make([]byte, 1)); errors.Join(writeErr, err) != nil {
			return errors.Join(writeErr, err)
		}
	}
	return nil
}

// roundTrips alternates the busy connection with one between two fresh processes.
func (c *crowd) roundTrips(ctx context.Context, t trial) (beside, alone float64, err error) {
	short := *t.options
	short.duration /= 4
	t.options = &short
	var besides, alones []float64
	for range t.rounds {
		n, err := calibrate(c, t.workload.size, t.duration)
		start := time.Now()
		err = errors.Join(err, c.run(n, nil))
		besides = append(besides, time.Since(start).Seconds()/float64(n))
		s, aloneErr := t.inClient(ctx)
		if alones = append(alones, s.mean); errors.Join(err, aloneErr) != nil {
			return 0, 0, errors.Join(err, aloneErr)
		}
	}
	return median(besides), median(alones), nil
}

func runScale(ctx context.Context, o *options, w *workload, field []*contender, out io.Writer) error {
	var b strings.Builder
	fmt.Fprintf(&b, "\n%s (%s)\ncontender\tconnections\tfirst write\tset up\tidle CPU\tgoroutines\tresident/end\tpool/end\tneighbour's round trip\n", w.title, w.name)
	for _, c := range field {
		for _, step := range [][2]int{{o.crowd / 10, 1}, {o.crowd, 1}, {o.crowd / 10, 1 << 20}} {
			t := trial{o, w, c, 0}
			line, err := t.inChild(ctx, nil, childSpec{Role: roleScale, Count: step[0], Burst: step[1]})
			if err != nil {
				return fmt.Errorf("%v: %w", t, err)
			}
			b.Write(line)
		}
	}
	b.WriteString("Set-up is one at a time, with the first write and its answer. CPU and goroutines are those added in both processes.\n")
	table := tabwriter.NewWriter(out, 0, 0, 3, ' ', 0)
	_, err := io.WriteString(table, b.String())
	return errors.Join(err, table.Flush())
}

// measureScale prints one row. It runs in a fresh process, whose memory it reports.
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
	c := client.(*crowd)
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

	perEnd := func(bytes int64) string { return fmt.Sprintf("%.1f KiB", float64(bytes)/float64(2*count<<10)) }
	fmt.Printf("%s\t%d\t%s\t%.0f/s\t%.2f%%\t%d\t%s\t%s\t%s, alone %s\n", t.contender.name, count, bytesName(burst),
		float64(count)/setUp.Seconds(), 100*(after.CPU-before.CPU).Seconds()/idle.Seconds(), before.Goroutines-empty.Goroutines,
		perEnd(before.Resident-empty.Resident), perEnd(before.Pool-empty.Pool), seconds(beside), seconds(alone))
	return errors.Join(beforeErr, afterErr, err)
}
