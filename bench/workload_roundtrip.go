package main

import (
	"bytes"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"time"
)

// kindRoundTrip: the client sends a message and waits for its echo.
const kindRoundTrip kind = "round trip"

func init() {
	workloads = append(workloads, &workload{
		name: "rtt-64", title: "64 B round trip", kind: kindRoundTrip, size: 64, figure: latency,
		overConn: &connWorkload{echo, connectPinger},
	})
}

func echo(c net.Conn, size int) error {
	buf := make([]byte, size)
	for {
		if _, err := io.ReadFull(c, buf); err != nil {
			return err
		}
		if _, err := c.Write(buf); err != nil {
			return err
		}
	}
}

type pinger struct {
	net.Conn
	ping, pong []byte
}

func connectPinger(dial func() (net.Conn, error), size int) (client, error) {
	c, err := dial()
	if err != nil {
		return nil, err
	}
	return &pinger{c, make([]byte, size), make([]byte, size)}, nil
}

func (p *pinger) verify() error {
	for range verifiedOperations {
		rand.Read(p.ping)
		if err := p.run(1, nil); err != nil {
			return err
		}
		if !bytes.Equal(p.ping, p.pong) {
			return errors.New("the echo differs from the message")
		}
	}
	return nil
}

func (p *pinger) run(n int, times []time.Duration) error {
	watch := startStopwatch(times)
	for i := range n {
		if _, err := p.Write(p.ping); err != nil {
			return err
		}
		if _, err := io.ReadFull(p.Conn, p.pong); err != nil {
			return err
		}
		watch.lap(i)
	}
	return nil
}
