package main

import (
	"slices"
	"strconv"
	"strings"
)

// UCX's streams, held to its shared-memory transports. Both ends spin.
func init() {
	contenders = append(contenders, &contender{
		name: "ucx", fabric: fabricSHM, runs: runsAlone,
		tool: &tool{
			debianPackage: "ucx-utils",
			commands: func(t trial, port string, n int) (server, client []string, err error) {
				test := "stream_bw"
				if t.workload.kind == kindRoundTrip {
					test = "stream_lat"
				}
				server = []string{"ucx_perftest", "-p", port}
				return server, slices.Concat(server, []string{
					t.host, "-t", test, "-s", strconv.Itoa(t.workload.size), "-n", strconv.Itoa(n), "-w", strconv.Itoa(n / 4), "-f", "-v",
				}), nil
			},
			env:       []string{"UCX_TLS=sm,self"},
			listening: []string{"ss", "-Hltn"},
			parse:     parseUCX,
		},
	})
}

// parseUCX reads the overall message rate, which counts both messages of a round trip.
func parseUCX(w *workload, output string) (sample, error) {
	fields, err := resultUnder(strings.ReplaceAll(output, ",", " "), "avg_mr overall_mr", 8)
	if err != nil {
		return sample{}, err
	}
	perSecond, err := positive(fields[7])
	if w.kind == kindRoundTrip {
		perSecond /= 2
	}
	return meanOnly(1 / perSecond), err
}
