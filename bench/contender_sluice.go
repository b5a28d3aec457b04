package main

import (
	"context"
	"fmt"
	"net"
	"os"
	"time"

	"github.com/sluice-rdma/sluice/conn"
)

// kindJoin: a connection that is on TCP turns busy, until it is on its fast path.
const kindJoin kind = "join"

// The rows sluice-tcp and sluice-sluice are named for the network that they dial, and are what
// a program gets. The rows sluice-shm and sluice-rdma dial the network that demands the fabric.
func init() {
	for _, fabric := range []string{fabricSHM, fabricRDMA} {
		add := func(network string, runs func(*workload) bool, p *program) {
			contenders = append(contenders, &contender{name: "sluice-" + network, fabric: fabric, subject: true, runs: runs, program: p})
		}
		for _, network := range []string{"tcp", "sluice"} {
			add(network, func(w *workload) bool { return runsOverConn(w) || w.kind == kindJoin }, joiningProgram(fabric, network))
		}
		add(fabric, func(w *workload) bool { return runsOverConn(w) && w.kind != kindShort }, connProgram(fabric, conn.Listen, conn.DialContext))
		// The server is package net's, so this row pays for looking for a peer that is not there.
		add("tcp-to-plain", func(w *workload) bool { return w.kind == kindShort }, connProgram("tcp", net.Listen, dialerFor(fabric).DialContext))
	}
}

// dialerFor has the default settings, but for those without which RDMA would not be chosen.
func dialerFor(fabric string) *conn.Dialer {
	if fabric == fabricSHM {
		return new(conn.Dialer)
	}
	return &conn.Dialer{
		Config: conn.Config{
			Transports:   []conn.Transport{conn.RDMA, conn.TCP}, // on one host, shared memory would win
			AutoRDMANets: os.Getenv("SLUICE_RDMA_NETS") == "",
		},
		FallbackDelay: 5 * time.Second, // the emulated VM is slow
	}
}

// joiningProgram is for a network on which a connection may stay on TCP.
func joiningProgram(fabric, network string) *program {
	dialer := dialerFor(fabric)
	listen := func(network, address string) (net.Listener, error) {
		return (&conn.ListenConfig{Config: dialer.Config}).Listen(context.Background(), network, address)
	}
	dialAndAsk := func(ctx context.Context, network, address string) (net.Conn, error) {
		c, err := dialer.DialContext(ctx, network, address)
		if err != nil {
			return nil, err
		}
		return onFastPath(c, fabric)
	}
	asking, silent := connProgram(network, listen, dialAndAsk), connProgram(network, listen, dialer.DialContext)
	return &program{asking.serve, func(ctx context.Context, w *workload, addr string) (client, error) {
		if w.unasked {
			return silent.connect(ctx, w, addr)
		}
		return asking.connect(ctx, w, addr)
	}}
}

// onFastPath makes c join now, and closes it if it does not get the fabric, so that no figure
// is silently TCP's.
func onFastPath(c net.Conn, fabric string) (net.Conn, error) {
	own, ok := c.(*conn.Conn)
	if !ok {
		_ = c.Close()
		return nil, fmt.Errorf("the connection is a %T; SLUICE_TRANSPORTS must not be off", c)
	}
	if got := own.Transport(); got.String() != fabric {
		defer c.Close()
		return nil, fmt.Errorf("the connection is on %v, and not on %s: %v", got, fabric, own.Fallbacks())
	}
	return steadyConn{own, own.Info().Switches}, nil
}

// A steadyConn fails its Close if it has changed its path, since its figures are then partly TCP's.
type steadyConn struct {
	*conn.Conn
	// switches is the count when it had joined.
	switches uint64
}

func (c steadyConn) Close() error {
	info, err := c.Info(), c.Conn.Close()
	if info.Switches > c.switches {
		return fmt.Errorf("the connection left its fast path during the measurement: %+v", info)
	}
	return err
}
