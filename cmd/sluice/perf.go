package main

import (
	"context"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sluice-rdma/sluice/conn"
)

const perfHelp = `Usage: sluice perf --listen ADDRESS
       sluice perf [--json] [--sizes LIST] [--time DURATION] ADDRESS...

Start the first form on one host, and run the second on another. For each size it
measures round trips and one-way throughput, on the best transport and on TCP.
It tries RDMA whatever SLUICE_RDMA_NETS says, and exits with 1 if it gets only TCP.
`

type perfResult struct {
	Transport string `json:"transport"`
	// Device is set for RDMA alone.
	Device         string  `json:"device,omitempty"`
	Size           int     `json:"size"`
	RoundTrips     int     `json:"round_trips"`
	P50            int64   `json:"p50_ns"`
	P99            int64   `json:"p99_ns"`
	P999           int64   `json:"p999_ns"`
	BytesPerSecond float64 `json:"bytes_per_second"`
}

func perf(ctx context.Context, args []string, con console) error {
	flags := flag.NewFlagSet("perf", flag.ContinueOnError)
	listen := flags.Bool("listen", false, "be the server, until SIGINT or SIGTERM")
	asJSON := flags.Bool("json", false, "print the report as JSON")
	sizeList := flags.String("sizes", "64,4K,64K,1M", "`list` of message sizes in bytes, K (KiB) or M (MiB), up to 16M")
	duration := flags.Duration("time", time.Second, "length of each measurement, up to 30s")
	args, err := parse(flags, args, perfHelp, con)
	if err != nil {
		return err
	}
	sizes, err := parseSizes(*sizeList)
	switch {
	case err != nil:
		return err
	case *duration <= 0 || *duration > maxTime:
		return usagef("--time is %v; it must be above 0 and at most %v", *duration, maxTime)
	case len(args) == 0:
		return usagef("give an address")
	case *listen && (len(args) > 1 || flags.NFlag() > 1):
		return usagef("--listen takes one address and no other flag")
	}
	targets := make([]endpoint, len(args))
	for i, arg := range args {
		if targets[i], err = parseEndpoint(arg); err != nil {
			return err
		}
	}
	if *listen {
		return perfServer(ctx, targets[0], con.log)
	}
	m := meter{*duration, deviceKinds(ctx, thisHost()), con.log}
	results, err := m.all(ctx, targets, sizes)
	if len(results) == 0 {
		return err
	}
	if *asJSON {
		return errors.Join(err, writeJSON(con.out, map[string]any{"results": results}))
	}
	_, writeErr := io.WriteString(con.out, perfTable(results))
	return errors.Join(err, writeErr)
}

func parseSizes(list string) (sizes []int, err error) {
	for word := range strings.SplitSeq(list, ",") {
		digits, unit := strings.ToUpper(strings.TrimSpace(word)), 1
		if d, ok := strings.CutSuffix(digits, "K"); ok {
			digits, unit = d, 1<<10
		} else if d, ok := strings.CutSuffix(digits, "M"); ok {
			digits, unit = d, 1<<20
		}
		n, err := strconv.Atoi(digits)
		if err != nil || n < 1 || n > maxSize/unit {
			return nil, usagef("%q is not a size from 1 to 16M", word)
		}
		sizes = append(sizes, n*unit)
	}
	return sizes, nil
}

func perfTable(results []perfResult) string {
	var b strings.Builder
	fmt.Fprintf(&b, "%-16s %9s %12s %10s %10s %10s %10s\n", "transport", "bytes", "round trips", "p50 us", "p99 us", "p99.9 us", "MB/s")
	notes := ""
	for _, r := range results {
		name, note := r.Transport, ""
		if r.Device != "" {
			name += " (" + r.Device + ")"
		}
		switch {
		case r.Device == "software":
			note = "At least one end is software RDMA. These figures say nothing about an RDMA card.\n"
		case r.Device == "unknown":
			note = "The device of one end was not identified, and may be software RDMA.\n"
		case r.Transport == "shm":
			note = "shm is shared memory within one host. Its figures say nothing about an RDMA card.\n"
		}
		if !strings.Contains(notes, note) {
			notes += note
		}
		fmt.Fprintf(&b, "%-16s %9d %12d %10.1f %10.1f %10.1f %10.1f\n", name, r.Size, r.RoundTrips,
			float64(r.P50)/1e3, float64(r.P99)/1e3, float64(r.P999)/1e3, r.BytesPerSecond/1e6)
	}
	return b.String() + notes
}

// A meter is the client's side of the tests.
type meter struct {
	duration time.Duration
	kindOf   func(net.Addr) deviceKind
	log      io.Writer
}

// all returns what it has measured even if it fails.
func (m meter) all(ctx context.Context, targets []endpoint, sizes []int) (results []perfResult, onlyTCP error) {
	// Only filler is sent, so it does not matter who holds the RDMA port.
	probe := conn.Dialer{FallbackDelay: 5 * time.Second}
	probe.RDMANets = []netip.Prefix{netip.MustParsePrefix("0.0.0.0/0"), netip.MustParsePrefix("::/0")}
	var paths []endpoint
	for _, e := range targets {
		if e.only == 0 {
			c, err := e.dial(ctx, probe)
			if err != nil {
				return nil, err
			}
			_ = c.Close()
			if c.Transport() == conn.TCP {
				onlyTCP = fmt.Errorf("%s is reached only by %s", e.address, explain(c, e))
			} else {
				paths = append(paths, endpoint{e.address, c.Transport()})
			}
			e.only = conn.TCP
		}
		paths = append(paths, e)
	}
	for _, size := range sizes {
		for _, e := range paths {
			r := perfResult{Transport: e.only.String(), Size: size}
			for _, mode := range []byte{modeEcho, modeSink} {
				if err := m.test(ctx, e, mode, &r); ctx.Err() != nil {
					return results, errors.New("interrupted")
				} else if err != nil {
					return results, fmt.Errorf("%s, %d bytes: %w", e.only, size, err)
				}
			}
			results = append(results, r)
		}
	}
	return results, onlyTCP
}

func (m meter) test(ctx context.Context, e endpoint, mode byte, r *perfResult) error {
	c, err := e.dial(ctx, conn.Dialer{})
	if err != nil {
		return err
	}
	defer c.Close()
	defer context.AfterFunc(ctx, func() { reset(c) })()
	_ = c.SetDeadline(time.Now().Add(m.duration + perfSlack))
	if _, err := c.Write(binary.LittleEndian.AppendUint32(append([]byte(perfMagic), mode), uint32(r.Size))); err != nil {
		return err
	}
	var answer [len(perfMagic) + 1]byte
	if _, err := io.ReadFull(c, answer[:]); err != nil {
		return fmt.Errorf("%w; check that \"sluice perf --listen\" runs there and is not full", err)
	}
	if string(answer[:4]) != perfMagic || deviceKind(answer[4]) > software {
		return errors.New("the server is not \"sluice perf --listen\"")
	}
	label := r.Transport
	if e.only == conn.RDMA {
		r.Device = [...]string{"hardware", "unknown", "software"}[max(deviceKind(answer[4]), m.kindOf(c.LocalAddr()))]
		label += " (" + r.Device + ")"
	}
	label = fmt.Sprintf("%s, %d bytes", label, r.Size)
	if mode == modeEcho {
		return m.latency(c, label, r)
	}
	return m.throughput(c, label, r)
}

func (m meter) latency(c *conn.Conn, label string, r *perfResult) error {
	const maxSamples = 1 << 20
	buf, samples := make([]byte, r.Size), make([]time.Duration, 0, maxSamples)
	start, nextReport := time.Now(), time.Second
	for now := time.Duration(0); now < m.duration; {
		before := time.Since(start)
		if _, err := c.Write(buf); err != nil {
			return err
		}
		if _, err := io.ReadFull(c, buf); err != nil {
			return err
		}
		now = time.Since(start)
		r.RoundTrips++
		// Past the cap, keep a uniform sample of the whole run.
		if len(samples) < maxSamples {
			samples = append(samples, now-before)
		} else if i := rand.IntN(r.RoundTrips); i < maxSamples {
			samples[i] = now - before
		}
		if now >= min(nextReport, m.duration) {
			fmt.Fprintf(m.log, "%s: %d round trips in %.1f s\n", label, r.RoundTrips, now.Seconds())
			nextReport = now + time.Second
		}
	}
	slices.Sort(samples)
	r.P50, r.P99, r.P999 = permille(samples, 500), permille(samples, 990), permille(samples, 999)
	return nil
}

// permille returns the nearest-rank quantile of sorted, in nanoseconds.
func permille(sorted []time.Duration, p int) int64 {
	return sorted[(len(sorted)*p+999)/1000-1].Nanoseconds()
}

// throughput stops the clock when the server has read the last byte.
func (m meter) throughput(c *conn.Conn, label string, r *perfResult) error {
	buf, sent := make([]byte, r.Size), uint64(0)
	batch := max(1, min(16, 4096/r.Size)) // reading the clock costs about as much as a small write
	start, nextReport := time.Now(), time.Second
	for now := time.Duration(0); now < m.duration; now = time.Since(start) {
		if now >= nextReport {
			fmt.Fprintf(m.log, "%s: %.1f MB sent in %.1f s\n", label, float64(sent)/1e6, now.Seconds())
			nextReport = now + time.Second
		}
		for range batch {
			if _, err := c.Write(buf); err != nil {
				return err
			}
			sent += uint64(r.Size)
		}
	}
	if err := c.CloseWrite(); err != nil {
		return err
	}
	var received uint64
	if err := binary.Read(c, binary.LittleEndian, &received); err != nil {
		return err
	}
	if received != sent {
		return fmt.Errorf("the server counted %d bytes of the %d sent", received, sent)
	}
	r.BytesPerSecond = float64(sent) / time.Since(start).Seconds()
	fmt.Fprintf(m.log, "%s: %.1f MB/s\n", label, r.BytesPerSecond/1e6)
	return nil
}
