package main

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"time"

	"github.com/cloudwego/netpoll"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/netpollconn"
)

// Each framework runs against itself: on Sluice, and on TCP.
const (
	kindHTTP    kind = "net/http"
	kindGRPC    kind = "gRPC"
	kindNetpoll kind = "netpoll"
)

// A carrier is what a framework listens and dials with.
type carrier struct {
	network string
	listen  func(network, address string) (net.Listener, error)
	dial    func(ctx context.Context, network, address string) (net.Conn, error)
}

var (
	onTCP = carrier{"tcp", net.Listen, new(net.Dialer).DialContext}
	onSHM = carrier{fabricSHM, conn.Listen, conn.DialContext}
)

func init() {
	for _, f := range []struct {
		name    string
		kind    kind
		program func(carrier) *program
	}{{"http", kindHTTP, httpProgram}, {"grpc", kindGRPC, grpcProgram}, {"netpoll", kindNetpoll, netpollProgram}} {
		workloads = append(workloads, &workload{
			name: f.name + "-64", title: "64 B echo through " + string(f.kind) + ", 1 caller",
			kind: f.kind, size: 64, figure: rate, calls: callWorkload{callers: 1},
		})
		for _, on := range []carrier{onSHM, onTCP} {
			contenders = append(contenders, &contender{
				name: f.name + "-on-" + on.network, fabric: fabricSHM, subject: on.network == fabricSHM,
				runs: func(w *workload) bool { return w.kind == f.kind }, program: f.program(on),
			})
		}
	}
}

type closerFunc func()

func (f closerFunc) Close() error {
	f()
	return nil
}

func httpProgram(on carrier) *program {
	echo := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body) // the client checks what comes back
		_, _ = w.Write(body)
	})
	return &program{
		serve: func(_ *workload, host string) (listener, error) {
			return serveWith(on.listen, on.network, host, func(l net.Listener) error { return http.Serve(l, echo) })
		},
		connect: func(ctx context.Context, w *workload, addr string) (client, error) {
			c := http.Client{Transport: &http.Transport{
				DialContext: func(ctx context.Context, _, addr string) (net.Conn, error) { return on.dial(ctx, on.network, addr) },
			}}
			return newCallClient(w, closerFunc(c.CloseIdleConnections), func() caller {
				return echoCaller(w.size, func(body []byte) ([]byte, error) {
					req, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+addr, bytes.NewReader(body))
					if err != nil {
						return nil, err
					}
					resp, err := c.Do(req)
					if err != nil {
						return nil, err
					}
					defer resp.Body.Close()
					return io.ReadAll(resp.Body)
				})
			}), nil
		},
	}
}

func netpollProgram(on carrier) *program {
	dialer := netpollconn.NewDialer(nil)
	newLoop := func(f netpoll.OnRequest) (netpoll.EventLoop, error) { return netpollconn.NewEventLoop(f, nil), nil }
	if on.network == "tcp" {
		dialer = netpoll.NewDialer()
		newLoop = func(f netpoll.OnRequest) (netpoll.EventLoop, error) { return netpoll.NewEventLoop(f) }
	}
	send := func(c netpoll.Connection, message []byte) error {
		p, err := c.Writer().Malloc(len(message))
		copy(p, message)
		return errors.Join(err, c.Reader().Release(), c.Writer().Flush())
	}
	return &program{
		serve: func(w *workload, host string) (listener, error) {
			loop, err := newLoop(func(_ context.Context, c netpoll.Connection) error {
				message, err := c.Reader().Next(w.size)
				if err != nil {
					return err
				}
				return send(c, message)
			})
			if err != nil {
				return nil, err
			}
			return serveWith(on.listen, on.network, host, loop.Serve)
		},
		connect: func(_ context.Context, w *workload, addr string) (client, error) {
			c, err := dialer.DialConnection(on.network, addr, time.Minute)
			if err != nil {
				return nil, err
			}
			return newCallClient(w, c, func() caller {
				return echoCaller(w.size, func(req []byte) ([]byte, error) {
					if err := send(c, req); err != nil {
						return nil, err
					}
					return c.Reader().Next(w.size)
				})
			}), nil
		},
	}
}
