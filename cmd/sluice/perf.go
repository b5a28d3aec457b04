package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"
)

const perfHelp = `Usage: sluice perf --listen ADDRESS
       sluice perf [--json] [--sizes LIST] [--time DURATION] [--check] [--report FILE] ADDRESS...

Start the first form on one host, and run the second on another. For each size it
measures round trips and one-way throughput, on the best transport and on TCP.
It tries RDMA whatever SLUICE_RDMA_NETS says, and exits with 1 if it gets only TCP.
The report says how each end waited, by spinning or by parking, and why.

With --check or --report it also checks the RDMA devices of both hosts: MTU, inline
sends, keys and traffic class. It times their slow verbs, and compares READ with
streaming.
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
	// Overflows counts the times that the client found the fast path full, and went on over TCP.
	Overflows uint64 `json:"overflows,omitempty"`
	// These say how each end waited just after the tests. TCP has neither.
	ClientWaiting string `json:"client_waiting,omitempty"`
	ServerWaiting string `json:"server_waiting,omitempty"`
}

func perf(ctx context.Context, args []string, con console, h host) error {
	flags := flag.NewFlagSet("perf", flag.ContinueOnError)
	listen := flags.Bool("listen", false, "be the server, until SIGINT or SIGTERM")
	asJSON := flags.Bool("json", false, "print the report as JSON")
	sizeList := flags.String("sizes", "64,4K,64K,1M", "`list` of message sizes in bytes, K (KiB) or M (MiB), up to 16M")
	duration := flags.Duration("time", time.Second, "length of each measurement, up to 30s")
	checks := flags.Bool("check", false, "also check and time the devices of both hosts")
	reportName := flags.String("report", "", "do as --check, and write everything to this `file`, to attach to a bug")
	args, err := parse(flags, args, perfHelp+addressHelp, con)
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
		targets[i], err = parseEndpoint(arg)
		if err != nil {
			return err
		}
		targets[i].backend = h.backend
	}
	if *listen {
		return perfServer(ctx, h, targets[0], con.log)
	}
	report, err := createReport(*reportName, "perf")
	if err != nil {
		return err
	}
	paths, pathErr := findPaths(ctx, targets)
	var out perfOutput
	out.Results, err = meter{*duration, deviceKinds(ctx, h), con.log}.all(ctx, paths, sizes)
	err = errors.Join(pathErr, err)
	if *checks || report != nil {
		out.checkPair(ctx, inspector{host: h, twoHosts: true, duration: *duration, log: con.log}, targets, paths, err)
		if err == nil && !out.Checks.passed() {
			err = errCheckFailed
		}
	}
	for _, s := range out.findings() {
		report.section(s.title, s.body)
	}
	report.section("Streams", perfTable(out.Results))
	return errors.Join(err, out.print(con.out, *asJSON), report.finish(con))
}

// perfOutput is all that a client has found. Without --check it has only Results.
type perfOutput struct {
	Results      []perfResult   `json:"results"`
	Client       *survey        `json:"client,omitempty"`
	Server       *survey        `json:"server,omitempty"`
	Checks       findings       `json:"checks,omitempty"`
	Measurements []measurements `json:"measurements,omitempty"`
}

type section struct{ title, body string }

// findings returns what --check adds to the table.
func (o *perfOutput) findings() (sections []section) {
	if o.Client != nil {
		sections = append(sections, section{"The client's host", o.Client.facts() + "\n" + o.Client.Checks.text()})
	}
	if o.Server != nil {
		sections = append(sections, section{"The server's host", o.Server.facts() + "\n" + o.Server.Checks.text()})
	}
	text := o.Checks.text()
	for _, m := range o.Measurements {
		text += m.text()
	}
	if text != "" {
		sections = append(sections, section{"Checks between the hosts", text})
	}
	return sections
}

func (o *perfOutput) print(w io.Writer, asJSON bool) error {
	switch {
	case len(o.Results)+len(o.Checks) == 0:
		return nil
	case asJSON:
		return writeJSON(w, o)
	}
	text := perfTable(o.Results)
	for _, s := range o.findings() {
		text += "\n" + s.title + ":\n" + s.body
	}
	_, err := io.WriteString(w, text)
	return err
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
	if len(results) == 0 {
		return ""
	}
	var b strings.Builder
	fmt.Fprintf(&b, "%-16s %9s %12s %10s %10s %10s %10s\n", "transport", "bytes", "round trips", "p50 us", "p99 us", "p99.9 us", "MB/s")
	notes := ""
	for _, r := range results {
		name := r.Transport
		if r.Device != "" {
			name += " (" + r.Device + ")"
		}
		lines := []string{caveat(r.Transport, r.Device)}
		if r.Overflows > 0 {
			lines = append(lines, fmt.Sprintf("At %d bytes, %s was full %d times, and TCP carried the bytes meanwhile.\n", r.Size, r.Transport, r.Overflows))
		}
		if r.ClientWaiting != "" {
			lines = append(lines, "Waiting on the client: "+r.ClientWaiting+".\n",
				"Waiting on the server: "+r.ServerWaiting+".\n")
		}
		for _, line := range lines {
			if !strings.Contains(notes, line) {
				notes += line
			}
		}
		fmt.Fprintf(&b, "%-16s %9d %12d %10.1f %10.1f %10.1f %10.1f\n", name, r.Size, r.RoundTrips,
			float64(r.P50)/1e3, float64(r.P99)/1e3, float64(r.P999)/1e3, r.BytesPerSecond/1e6)
	}
	return b.String() + notes
}
