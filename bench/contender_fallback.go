package main

import (
	"context"
	"net"

	"github.com/sluice-rdma/sluice/conn"
)

// Sluice's TCP fallback, which should be level with go-tcp.
func init() {
	tcpOnly := conn.Config{Transports: []conn.Transport{conn.TCP}}
	listen := func(network, address string) (net.Listener, error) {
		return (&conn.ListenConfig{Config: tcpOnly}).Listen(context.Background(), network, address)
	}
	contenders = append(contenders, &contender{
		name: "sluice-fallback", fabric: fabricSHM,
		runs: runsAlone, program: connProgram("tcp", listen, (&conn.Dialer{Config: tcpOnly}).DialContext),
	})
}
