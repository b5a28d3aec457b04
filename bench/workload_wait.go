package main

// The wait workloads are round trips in the conditions that change how Sluice waits.
func init() {
	add := func(name, condition string, s setting) {
		workloads = append(workloads, &workload{
			name: "wait-" + name, title: "64 B round trip, each process " + condition, optional: true,
			kind: kindLoaded, size: 64, figure: latency, setting: s, overConn: &connWorkload{echo, connectPinger},
		})
	}
	add("quota-4", "under a quota of 4 CPUs", setting{quota: 4})
	add("quota-1", "under a quota of one CPU", setting{quota: 1})
	add("quota-half", "under a quota of half a CPU", setting{quota: 0.5})
	add("one-proc", "with GOMAXPROCS=1", setting{env: "GOMAXPROCS=1"})
	add("poll-never", "with SLUICE_POLL=never", setting{env: "SLUICE_POLL=never"})
}
