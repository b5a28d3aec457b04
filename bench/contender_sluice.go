package main

import "github.com/sluice-rdma/sluice/conn"

// Each fabric's name is also the network that demands it, so a row can never
// be a silent fallback to TCP. The settings are the defaults.
func init() {
	for _, fabric := range []string{fabricSHM, fabricRDMA} {
		contenders = append(contenders, &contender{
			name: "sluice-" + fabric, fabric: fabric, subject: true,
			runs: runsOverConn, program: connProgram(fabric, conn.Listen, conn.DialContext),
		})
	}
}
