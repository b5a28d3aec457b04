package main

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// perftest is raw verbs: no stream, no copy and no flow control.
func init() {
	for _, mode := range []struct {
		name    string
		options []string
	}{{"poll", nil}, {"event", []string{"--events"}}} {
		contenders = append(contenders,
			perftest("ib_send_lat", mode.name, kindRoundTrip, parseSendLat, mode.options...),
			perftest("ib_send_bw", mode.name, kindWrite, parseBandwidth, append(mode.options, "--noPeak")...),
			perftest("ib_read_bw", mode.name, kindPull, parseBandwidth, append(mode.options, "--noPeak")...),
		)
	}
	contenders = append(contenders, perftestOfBlocks("ib_read_bw", kindReadBlocks), perftestOfBlocks("ib_write_bw", kindWriteBlocks))
}

// perftestOfBlocks counts a batch's worth of the tool's messages as one operation.
func perftestOfBlocks(command string, k kind) *contender {
	ofOneBlock := func(w *workload) *workload { return &workload{size: w.blockSize()} }
	c := perftest(command, "blocks", k, func(w *workload, output string) (sample, error) {
		s, err := parseBandwidth(ofOneBlock(w), output)
		return meanOnly(s.mean * blocksPerBatch), err
	}, "--noPeak")
	commands := c.tool.commands
	c.runs = func(w *workload) bool { return w.kind == k && w.delay == 0 }
	c.tool.commands = func(t trial, port string, n int) (server, client []string, err error) {
		t.workload = ofOneBlock(t.workload)
		return commands(t, port, n*blocksPerBatch)
	}
	return c
}

func perftest(command, mode string, k kind, parse func(*workload, string) (sample, error), options ...string) *contender {
	return &contender{
		name: command + "-" + mode, fabric: fabricRDMA,
		runs: func(w *workload) bool { return w.kind == k },
		tool: &tool{
			debianPackage: "perftest",
			// Version 6.06 of "ib_send_lat -e" overruns its own CQ, and then waits for ever.
			hangsOnRXE: func(*workload) bool { return k == kindRoundTrip && mode == "event" },
			commands: func(t trial, port string, n int) (server, client []string, err error) {
				p, err := findRoCEPort(t.host)
				server = slices.Concat([]string{
					command, "-F", "-p", port, "-s", strconv.Itoa(t.workload.size), "-n", strconv.Itoa(n),
					"-d", p.device, "-i", p.number, "-x", p.gid,
				}, options)
				return server, slices.Concat(server, []string{t.host}), err
			},
			listening: []string{"ss", "-Hltn"},
			parse:     parse,
		},
	}
}

type rocePort struct{ device, number, gid string }

// findRoCEPort returns the port which has host as its address. Of two such GIDs it
// takes the later, which is RoCE v2.
func findRoCEPort(host string) (p rocePort, err error) {
	want, err := netip.ParseAddr(host)
	if err != nil {
		return p, fmt.Errorf("perftest and UCX need -host as an IP address: %w", err)
	}
	paths, err := filepath.Glob("/sys/class/infiniband/*/ports/*/gids/*")
	if err != nil {
		return p, err
	}
	for _, path := range paths {
		gid, err := os.ReadFile(path)
		if err == nil && net.ParseIP(strings.TrimSpace(string(gid))).Equal(want.AsSlice()) {
			part := strings.Split(path, "/")
			p = rocePort{part[4], part[6], part[8]}
		}
	}
	if p.device == "" {
		return p, fmt.Errorf("no RoCE port has the address %s; leave perftest and UCX out with -contenders", host)
	}
	return p, nil
}

// parseSendLat doubles each time: ib_send_lat measures round trips, and prints
// half of each. Its mean leaves out the two slowest.
func parseSendLat(_ *workload, output string) (sample, error) {
	fields, err := resultUnder(output, "t_typical[usec] t_avg[usec] t_stdev[usec] 99% percentile[usec] 99.9% percentile[usec]", 9)
	if err != nil {
		return sample{}, err
	}
	p50, err50 := positive(fields[4])
	mean, errMean := positive(fields[5])
	p99, err99 := positive(fields[7])
	s := meanOnly(2 * mean / 1e6)
	s.p50, s.p99 = 2*p50/1e6, 2*p99/1e6
	return s, errors.Join(err50, errMean, err99)
}

// parseBandwidth reads the bandwidth or the message rate, whichever was printed
// with more digits. What older versions call MB is 2^20 bytes.
func parseBandwidth(w *workload, output string) (sample, error) {
	fields, err := resultUnder(strings.ReplaceAll(output, "[MB/", "[MiB/"), "BW average[MiB/sec] MsgRate[Mpps]", 5)
	if err != nil {
		return sample{}, err
	}
	if w.size > 10<<10 {
		mebibytes, err := positive(fields[3])
		return meanOnly(float64(w.size) / (mebibytes * (1 << 20))), err
	}
	millions, err := positive(fields[4])
	return meanOnly(1 / (millions * 1e6)), err
}
