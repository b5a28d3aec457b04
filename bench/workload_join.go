package main

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/sluice-rdma/sluice/conn"
)

// A baseline is built without this file if its revision has no conn.Connections, so no other
// file may need it.

const (
	// joinRest is how long a connection is quiet before it turns busy.
	joinRest = 50 * time.Millisecond
	// joinLimit is ample even for the emulated VM.
	joinLimit = 10 * time.Second
)

func init() {
	workloads = append(workloads, &workload{
		name: "join", title: "From turning busy with 64 B round trips to being on the fast path", optional: true,
		kind: kindJoin, size: 64, figure: latency, unasked: true, overConn: &connWorkload{echo, connectJoiner},
	})
}

// A joiner makes a new connection for each operation. It holds none for Close to interrupt,
// and a trial that times out ends its server.
type joiner struct {
	closers
	dial func() (net.Conn, error)
	size int
}

func connectJoiner(dial func() (net.Conn, error), size int) (client, error) {
	return &joiner{dial: dial, size: size}, nil
}

// verify leaves the check to each operation, so that the first connection to a server is measured too.
func (*joiner) verify() error { return nil }

func (j *joiner) run(n int, times []time.Duration) error {
	for i := range n {
		took, err := j.join()
		if err != nil {
			return err
		}
		if times != nil {
			times[i] = took
		}
	}
	return nil
}

func (*joiner) operationsIn(d time.Duration) int { return operationsIn(d, joinRest.Seconds()) }

func (j *joiner) join() (took time.Duration, err error) {
	c, err := j.dial()
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, c.Close()) }()
	p, local := &pinger{c, make([]byte, j.size), make([]byte, j.size)}, c.LocalAddr().String()
	if err := p.run(1, nil); err != nil {
		return 0, err
	}
	time.Sleep(joinRest)
	if hasJoined(local) {
		return 0, errors.New("the connection joined while it was quiet")
	}
	start := time.Now()
	for !hasJoined(local) {
		if time.Since(start) > joinLimit {
			return 0, fmt.Errorf("the connection is still on TCP after %v of round trips", joinLimit)
		}
		if err := p.run(1, nil); err != nil {
			return 0, err
		}
	}
	took = time.Since(start)
	return took, p.verify()
}

// hasJoined does not ask the connection itself, which would make it join.
func hasJoined(local string) bool {
	return slices.ContainsFunc(conn.Connections(), func(s conn.Status) bool {
		return s.Info.Path != conn.TCP && s.LocalAddr.String() == local
	})
}
