// Quickstart starts a server in a second process, exchanges checked data with
// it over Sluice and over plain TCP, and prints how each did. Then it makes one
// large RPC, whose body is pulled by READ on RDMA, and otherwise streamed.
//
//	go run ./examples/quickstart
//
// It needs no RDMA device: on one Linux host, Sluice picks shared memory. To
// use a device, give its address:
//
//	go run ./examples/quickstart -network rdma -host 10.1.0.5
package main

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"net"
	"time"

	"github.com/sluice-rdma/sluice/conn"
)

var (
	network  = flag.String("network", "tcp", `"tcp" lets Sluice choose; "rdma" or "shm" demands that transport`)
	host     = flag.String("host", "127.0.0.1", "a local address to listen on")
	duration = flag.Duration("duration", 500*time.Millisecond, "the length of each measurement")
	isServer = flag.Bool("server", false, "be the server process; the client passes this")
)

func main() {
	log.SetFlags(0)
	flag.Parse()
	run := runClient
	if *isServer {
		run = runServer
	}
	if err := run(); err != nil {
		log.Fatal("quickstart: ", err)
	}
}

func runClient() (err error) {
	server, err := startServer()
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, server.stop()) }()

	// Dial is the only difference between the two: the rest takes any net.Conn.
	sluiceConn, err := conn.Dial(*network, server.sluiceAddr)
	if err != nil {
		return err
	}
	defer sluiceConn.Close()
	tcpConn, err := net.Dial("tcp", server.tcpAddr)
	if err != nil {
		return err
	}
	defer tcpConn.Close()

	transport := transportOf(sluiceConn)
	fmt.Printf("Connected to process %d at %v over %v.\n\n", server.cmd.Process.Pid, sluiceConn.RemoteAddr(), transport)

	sluice, err := measure(sluiceConn)
	if err != nil {
		return fmt.Errorf("over Sluice: %w", err)
	}
	tcp, err := measure(tcpConn)
	if err != nil {
		return fmt.Errorf("over TCP: %w", err)
	}

	fmt.Printf("%-14s %18s %18s\n", "", "64 B round trip", "64 KiB writes")
	sluice.print(fmt.Sprintf("Sluice (%v)", transport))
	tcp.print("Go's TCP")
	fmt.Printf("%-14s %17.1fx %17.1fx\n", "Speed-up", tcp.roundTrip/sluice.roundTrip, sluice.throughput/tcp.throughput)
	fmt.Printf("\nVerified %d bytes. The figures include the checks; ./bench measures with more care.\n", sluice.verified+tcp.verified)
	if own, ok := sluiceConn.(*conn.Conn); ok && own.Info().Switches > 0 {
		fmt.Printf("TCP carried a part of Sluice's bytes, because the path changed: %v.\n", own.Info().LastSwitch)
	}

	stats, err := largeCall(*network, server.rpcAddr)
	if err != nil {
		return fmt.Errorf("the large call: %w", err)
	}
	printCall(stats)
	return nil
}

func (r result) print(name string) {
	fmt.Printf("%-14s %15.2f µs %13.0f MB/s\n", name, r.roundTrip*1e6, r.throughput/1e6)
}

// transportOf has a connection join its fast path now, as it would by itself once it is busy.
// It also takes package net's own types, which SLUICE_TRANSPORTS=off gives.
func transportOf(c net.Conn) conn.Transport {
	if own, ok := c.(*conn.Conn); ok {
		return own.Transport()
	}
	return conn.TCP
}
