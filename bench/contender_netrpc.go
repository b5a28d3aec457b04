package main

import (
	"context"
	"net"
	"net/rpc"
)

// The standard library's RPC, with its default codec, gob.
func init() {
	contenders = append(contenders, &contender{
		name: "net-rpc-tcp", fabric: fabricSHM,
		runs:    func(w *workload) bool { return w.kind == kindEchoCall },
		program: &program{serveNetRPC, connectNetRPC},
	})
}

type netRPCService struct{}

func (netRPCService) Echo(req []byte, reply *[]byte) error {
	*reply = req
	return nil
}

func serveNetRPC(_ *workload, host string) (listener, error) {
	server := rpc.NewServer()
	if err := server.RegisterName("Bench", netRPCService{}); err != nil {
		return nil, err
	}
	// Server.Accept would log the listener's closing as a failure.
	return serveWith(net.Listen, "tcp", host, func(l net.Listener) error {
		for {
			c, err := l.Accept()
			if err != nil {
				return err
			}
			go server.ServeConn(c)
		}
	})
}

func connectNetRPC(ctx context.Context, w *workload, addr string) (client, error) {
	socket, err := new(net.Dialer).DialContext(ctx, "tcp", addr)
	if err != nil {
		return nil, err
	}
	c := rpc.NewClient(socket)
	return newCallClient(w, c, func() caller {
		var req, reply []byte // out here, so that they cost no allocation per call
		return echoCaller(w.size, func(body []byte) ([]byte, error) {
			// Like the other contenders, it returns a new slice each time.
			req, reply = body, nil
			err := c.Call("Bench.Echo", &req, &reply)
			return reply, err
		})
	}), nil
}
