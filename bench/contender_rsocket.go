package main

import (
	"slices"
	"strconv"
)

// rstream spins by default. With -T b it spins briefly and then sleeps.
func init() {
	for _, mode := range []struct{ name, option string }{{"rsocket-poll", "n"}, {"rsocket-block", "b"}} {
		contenders = append(contenders, &contender{
			name: mode.name, fabric: fabricRDMA,
			runs: runsAlone,
			tool: &tool{
				debianPackage: "rdmacm-utils",
				commands: func(t trial, port string, n int) (server, client []string, err error) {
					// Each iteration sends a burst one way, and then the same burst back.
					iterations, burst := n, 1
					if t.workload.kind == kindWrite {
						iterations, burst = 1, (n+1)/2
					}
					common := []string{
						"rstream", "-T", mode.option, "-p", port, "-S", strconv.Itoa(t.workload.size),
						"-I", strconv.Itoa(iterations), "-C", strconv.Itoa(burst),
					}
					return slices.Concat(common, []string{"-b", t.host}), slices.Concat(common, []string{"-s", t.host}), nil
				},
				listening: []string{"rdma", "resource", "show", "cm_id"},
				parse:     parseRstream,
			},
		})
	}
}

// parseRstream reads usec/xfer, the time of one message in one direction. The
// other columns are rounded too far to use.
func parseRstream(w *workload, output string) (sample, error) {
	fields, err := resultUnder(output, "time Gb/sec usec/xfer", 8)
	if err != nil {
		return sample{}, err
	}
	micros, err := positive(fields[7])
	if w.kind == kindRoundTrip {
		micros *= 2
	}
	return meanOnly(micros / 1e6), err
}
