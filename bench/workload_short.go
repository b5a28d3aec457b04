package main

import (
	"errors"
	"io"
	"net"
)

// kindShort: the client dials, waits for the echo of one message, and closes.
const kindShort kind = "short connection"

func init() {
	workloads = append(workloads, &workload{
		name: "short", title: "Dial, 100 B each way, Close", kind: kindShort, size: 100, figure: latency, unasked: true,
		overConn: &connWorkload{echo, connectShort},
		// Each leaves a port in TIME_WAIT for a minute, and dials slow down as ports run out.
		maxOperations: 1024,
	})
}

// The client holds no connection for Close to interrupt. A trial that times out ends its server.
func connectShort(dial func() (net.Conn, error), size int) (client, error) {
	reply := make([]byte, size)
	call := echoCaller(size, func(req []byte) ([]byte, error) {
		c, err := dial()
		if err != nil {
			return nil, err
		}
		_, err = c.Write(req)
		if err == nil {
			_, err = io.ReadFull(c, reply)
		}
		return reply, errors.Join(err, c.Close())
	})
	return joinCallers(size, closers{}, []caller{call}), nil
}
