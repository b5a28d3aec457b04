package main

import "fmt"

// The sizes workloads are the points of the charts.
func init() {
	for size := 64; size <= 1<<20; size *= 4 {
		workloads = append(workloads,
			&workload{
				name: fmt.Sprint("sizes-rtt-", size), title: bytesName(size) + " round trip", optional: true,
				kind: kindRoundTrip, size: size, figure: latency, overConn: &connWorkload{echo, connectPinger},
			},
			&workload{
				name: fmt.Sprint("sizes-write-", size), title: bytesName(size) + " writes", optional: true,
				kind: kindWrite, size: size, figure: throughput, overConn: &connWorkload{sink, connectWriter},
			})
	}
}

func bytesName(n int) string {
	switch {
	case n >= 1<<20:
		return fmt.Sprint(n>>20, " MiB")
	case n >= 1<<10:
		return fmt.Sprint(n>>10, " KiB")
	}
	return fmt.Sprint(n, " B")
}
