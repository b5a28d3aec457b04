package main

import (
	"bytes"
	"crypto/rand"
	"errors"
	"io"
	"log"
	"net"
	"sync"
	"time"
)

const (
	// kindEchoCall: each caller makes a call, and waits for its body to come back.
	kindEchoCall kind = "echo call"
	// kindPull: the server pulls each call's body with READ, and returns none.
	kindPull kind = "pull"
)

// A callWorkload says how a workload's calls are made. All share one connection.
type callWorkload struct {
	callers int
	buffers bool        // in Sluice's buffer form
	mix     []sizeShare // if set, it replaces the workload's one size
	handle  func()      // if set, the server runs it in each call
	// perSecond, if set, is the rate at which calls are due, whatever the answers do.
	perSecond int
}

// echoCaller makes one of w's callers out of any library's echo call.
func (w *workload) echoCaller(call func(req []byte) ([]byte, error)) caller {
	if w.calls.mix != nil {
		return mixedCaller(w.calls.mix, call)
	}
	return echoCaller(w.size, call)
}

// serveCall is what a handler does before it answers.
func (w *workload) serveCall() {
	if w.calls.handle != nil {
		w.calls.handle()
	}
}

func init() {
	workloads = append(workloads,
		&workload{name: "rpc-64", title: "64 B echo calls, 1 caller", kind: kindEchoCall, size: 64, figure: rate, calls: callWorkload{callers: 1}},
		&workload{name: "rpc-64x64", title: "64 B echo calls, 64 callers", kind: kindEchoCall, size: 64, figure: rate, calls: callWorkload{callers: 64}},
		&workload{name: "rpc-1m", title: "1 MiB echo calls, 1 caller", kind: kindEchoCall, size: 1 << 20, figure: rate, calls: callWorkload{callers: 1}},
		// Several callers, because ib_read_bw keeps several READs in flight.
		&workload{
			name: "rpc-pull-1m", title: "1 MiB bodies one way in the buffer form, 4 callers", kind: kindPull, size: 1 << 20,
			figure: throughput, calls: callWorkload{callers: 4, buffers: true},
		},
	)
}

// A caller makes one call at a time. With checked, it sends fresh bytes and
// makes sure that each arrived.
type caller func(checked bool) error

var errEchoDiffers = errors.New("the echo differs from the request")

// echoCaller makes a caller out of any library's echo call.
func echoCaller(size int, call func(req []byte) ([]byte, error)) caller {
	req := make([]byte, size)
	return func(checked bool) error {
		if checked {
			rand.Read(req)
		}
		reply, err := call(req)
		if err == nil && (len(reply) != size || checked && !bytes.Equal(reply, req)) {
			return errEchoDiffers
		}
		return err
	}
}

// A callClient runs callers side by side, so every library runs the same loop.
type callClient struct {
	size      int
	callers   []caller
	hangUp    func() error
	perSecond int // as in callWorkload
}

func newCallClient(w *workload, connection io.Closer, newCaller func() caller) *callClient {
	var callers []caller
	for range w.calls.callers {
		callers = append(callers, newCaller())
	}
	c := joinCallers(w.size, connection, callers)
	c.perSecond = w.calls.perSecond
	return c
}

func joinCallers(size int, connection io.Closer, callers []caller) *callClient {
	return &callClient{size: size, callers: callers, hangUp: sync.OnceValue(connection.Close)}
}

func (c *callClient) Close() error { return c.hangUp() }

// verifiedBytes keeps the check of large bodies short on a slow fabric.
const verifiedBytes = 8 << 20

func (c *callClient) verify() error {
	return c.share(max(len(c.callers), min(verifiedOperations, verifiedBytes/c.size)), nil, true)
}

func (c *callClient) run(n int, times []time.Duration) error {
	if c.perSecond > 0 {
		return c.runOpenLoop(n, times)
	}
	return c.share(n, times, false)
}

// share gives each caller an equal part of n calls.
func (c *callClient) share(n int, times []time.Duration, checked bool) error {
	results := make(chan error, len(c.callers))
	for i, call := range c.callers {
		from, to := n*i/len(c.callers), n*(i+1)/len(c.callers)
		var own []time.Duration
		if times != nil {
			own = times[from:to]
		}
		go func() { results <- call.repeat(to-from, own, checked) }()
	}
	var first error
	for range c.callers {
		err := <-results
		if first == nil {
			first = err
		}
	}
	return first
}

func (call caller) repeat(n int, times []time.Duration, checked bool) error {
	watch := startStopwatch(times)
	for i := range n {
		if err := call(checked); err != nil {
			return err
		}
		watch.lap(i)
	}
	return nil
}

// serveWith listens on any port of host, and runs a library's accept loop there.
// It runs in the server process, which any failure ends.
func serveWith(listen func(network, address string) (net.Listener, error), network, host string, serve func(net.Listener) error) (listener, error) {
	l, err := listen(network, net.JoinHostPort(host, "0"))
	if err != nil {
		return nil, err
	}
	go func() {
		err := serve(l)
		if !errors.Is(err, net.ErrClosed) {
			log.Fatal("server: ", err)
		}
	}()
	return l, nil
}
