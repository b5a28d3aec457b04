package main

import (
	"errors"
	"log"
	"net"
	"time"
)

// A delayLine is a TCP proxy that holds each byte for half of a round trip's delay. It ends TCP's
// own windows at each side, so it shows what a protocol's round trips and windows cost.
type delayLine struct {
	net.Listener
	server listener
}

// delayed puts a delay line before each of p's servers whose workload has a delay.
func delayed(p *program) *program {
	return &program{connect: p.connect, serve: func(w *workload, host string) (listener, error) {
		server, err := p.serve(w, host)
		if err != nil || w.delay == 0 {
			return server, err
		}
		l, err := net.Listen("tcp", net.JoinHostPort(host, "0"))
		if err != nil {
			return nil, errors.Join(err, server.Close())
		}
		line := delayLine{l, server}
		go line.run(w.delay / 2)
		return line, nil
	}}
}

func (l delayLine) Close() error { return errors.Join(l.Listener.Close(), l.server.Close()) }

// run runs in the server process, which any failure ends.
func (l delayLine) run(oneWay time.Duration) {
	for {
		near, err := l.Accept()
		if err != nil {
			return
		}
		far, err := net.Dial("tcp", l.server.Addr().String())
		if err != nil {
			log.Fatal("delay line: ", err)
		}
		go carry(near, far, oneWay)
		go carry(far, near, oneWay)
	}
}

func carry(from, to net.Conn, delay time.Duration) {
	const size, most = 256 << 10, 256
	type packet struct {
		bytes []byte
		due   time.Time
	}
	line, free := make(chan packet, most), make(chan []byte, most+2)
	go func() {
		for p := range line {
			time.Sleep(time.Until(p.due))
			_, _ = to.Write(p.bytes) // the ends find a failure by themselves
			free <- p.bytes[:size]
		}
		_ = to.(*net.TCPConn).CloseWrite() // the same
	}()
	defer close(line)
	for {
		var b []byte
		select {
		case b = <-free:
		default:
			b = make([]byte, size)
		}
		n, err := from.Read(b)
		if err != nil {
			return
		}
		line <- packet{b[:n], time.Now().Add(delay)}
	}
}
