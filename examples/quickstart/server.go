package main

import (
	"fmt"
	"hash/crc32"
	"io"
	"log"
	"net"
	"os"

	"github.com/sluice-rdma/sluice/conn"
)

// runServer serves the same handler over Sluice and over plain TCP, and RPC
// on a third port.
func runServer() error {
	anyPort := net.JoinHostPort(*host, "0")
	sluice, err := conn.Listen(*network, anyPort)
	if err != nil {
		return err
	}
	defer sluice.Close()
	tcp, err := net.Listen("tcp", anyPort)
	if err != nil {
		return err
	}
	defer tcp.Close()
	calls, err := conn.Listen(*network, anyPort)
	if err != nil {
		return err
	}
	rpcServer := newRPCServer()
	defer rpcServer.Close()

	stopped := make(chan error, 4)
	go func() { stopped <- rpcServer.Serve(calls) }()
	go func() { stopped <- serve(sluice) }()
	go func() { stopped <- serve(tcp) }()
	go func() {
		// Standard input ends when the client does, even if it is killed.
		_, err := io.Copy(io.Discard, os.Stdin)
		stopped <- err
	}()
	fmt.Println(sluice.Addr(), tcp.Addr(), calls.Addr())
	return <-stopped
}

func serve(l net.Listener) error {
	for {
		c, err := l.Accept()
		if err != nil {
			return err
		}
		go func() {
			defer c.Close()
			if err := handle(c); err != nil {
				log.Print("quickstart server: ", err)
			}
		}()
	}
}

func handle(c net.Conn) error {
	ping := make([]byte, pingSize)
	for ping[0] != lastPing {
		if _, err := io.ReadFull(c, ping); err != nil {
			return err
		}
		if _, err := c.Write(ping); err != nil {
			return err
		}
	}
	sum := crc32.New(castagnoli)
	if _, err := io.Copy(sum, c); err != nil {
		return err
	}
	_, err := c.Write(sum.Sum(nil))
	return err
}
