package main

import "net"

// Go's defaults: no Nagle delay, and socket buffers that the kernel tunes.
func init() {
	contenders = append(contenders, &contender{
		name: "go-tcp", fabric: fabricSHM,
		runs: runsOverConn, program: connProgram("tcp", net.Listen, new(net.Dialer).DialContext),
	})
}
