package main

import (
	"context"
	"errors"
	"io"
	"log"
	"net"
)

// A connWorkload runs on any net.Conn, so every such contender runs the same
// loops with the same buffers.
type connWorkload struct {
	// handle serves one connection. It returns io.EOF when the client is done, and
	// nil if it has kept the connection.
	handle  func(c net.Conn, size int) error
	connect func(dial func() (net.Conn, error), size int) (client, error)
}

func runsOverConn(w *workload) bool { return w.overConn != nil && w.kind != kindJoin }

// runsAlone is for a contender that spins, or that has only one connection.
func runsAlone(w *workload) bool { return w.kind == kindRoundTrip || w.kind == kindWrite }

// connProgram makes a contender out of a way to listen and a way to dial.
func connProgram(
	network string,
	listen func(network, address string) (net.Listener, error),
	dial func(ctx context.Context, network, address string) (net.Conn, error),
) *program {
	return &program{
		serve: func(w *workload, host string) (listener, error) {
			l, err := listen(network, net.JoinHostPort(host, "0"))
			if err == nil {
				go acceptAll(l, w)
			}
			return l, err
		},
		connect: func(ctx context.Context, w *workload, addr string) (client, error) {
			return w.overConn.connect(func() (net.Conn, error) { return dial(ctx, network, addr) }, w.size)
		},
	}
}

// acceptAll runs in the server process, which any failure ends.
func acceptAll(l net.Listener, w *workload) {
	for {
		c, err := l.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			log.Fatal("server: ", err)
		}
		go func() {
			err := w.overConn.handle(c, w.size)
			if err == io.EOF {
				c.Close()
			} else if err != nil {
				log.Fatal("server: ", err)
			}
		}()
	}
}
