// Grpc runs a gRPC server and client on Sluice, with a unary and a streaming call.
// It uses gRPC's own health service, so it needs no generated code. Only the
// listener in serve and the dialer in newClient differ from a program on TCP.
//
//	go run ./examples/grpc
//	go run ./examples/grpc -network rdma -host 10.1.0.5
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"time"

	"go.uber.org/atomic"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/sluice-rdma/sluice/conn"
)

func main() {
	log.SetFlags(0)
	network := flag.String("network", "tcp", `"tcp" lets Sluice choose; "rdma" or "shm" demands that transport`)
	host := flag.String("host", "127.0.0.1", "a local address to listen on")
	flag.Parse()
	if err := run(context.Background(), *network, *host, os.Stdout); err != nil {
		log.Fatal("grpc: ", err)
	}
}

// keepaliveTimeout is gRPC's default for the Timeout of its keepalive parameters, which is what
// it would set TCP_USER_TIMEOUT to. Change them together.
const keepaliveTimeout = 20 * time.Second

// serve starts server on a free port. stop returns what ended it.
func serve(server *grpc.Server, network, host string) (addr string, stop func() error, err error) {
	lc := conn.ListenConfig{Control: setUserTimeout}
	l, err := lc.Listen(context.Background(), network, net.JoinHostPort(host, "0"))
	if err != nil {
		return "", nil, err
	}
	served := make(chan error, 1)
	go func() { served <- server.Serve(l) }()
	return l.Addr().String(), func() error { server.Stop(); return <-served }, nil
}

// newClient makes a client that dials with Sluice. gRPC hides its connections, so
// the dialer is the place to learn their transport: it shows each to dialled.
func newClient(network, addr string, dialled func(net.Conn), opts ...grpc.DialOption) (*grpc.ClientConn, error) {
	d := conn.Dialer{Control: setUserTimeout}
	dial := func(ctx context.Context, addr string) (net.Conn, error) {
		c, err := d.DialContext(ctx, network, addr)
		if err == nil {
			dialled(c)
		}
		return c, err
	}
	opts = append(opts, grpc.WithContextDialer(dial), grpc.WithTransportCredentials(insecure.NewCredentials()))
	// The passthrough scheme hands the address to the dialer as it is.
	return grpc.NewClient("passthrough:///"+addr, opts...)
}

func run(ctx context.Context, network, host string, out io.Writer) (err error) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()

	server, service := grpc.NewServer(), health.NewServer()
	healthpb.RegisterHealthServer(server, service)
	addr, stop, err := serve(server, network, host)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, stop()) }()

	var latest atomic.String
	cc, err := newClient(network, addr, func(c net.Conn) { latest.Store(transportOf(c).String()) })
	if err != nil {
		return err
	}
	defer cc.Close()
	client := healthpb.NewHealthClient(cc)

	reply, err := client.Check(ctx, &healthpb.HealthCheckRequest{})
	if err != nil {
		return err
	}
	fmt.Fprintf(out, "Check over %v: %v\n", latest.Load(), reply.GetStatus())

	// The stream brings the present status, and then the change that Shutdown makes.
	updates, err := client.Watch(ctx, &healthpb.HealthCheckRequest{})
	if err != nil {
		return err
	}
	for range 2 {
		update, err := updates.Recv()
		if err != nil {
			return err
		}
		fmt.Fprintf(out, "Watch over %v: %v\n", latest.Load(), update.GetStatus())
		service.Shutdown()
	}
	return nil
}

// transportOf has a connection join its fast path now, as it would by itself once it is busy.
// It also takes package net's own types, which SLUICE_TRANSPORTS=off gives.
func transportOf(c net.Conn) conn.Transport {
	if own, ok := c.(*conn.Conn); ok {
		return own.Transport()
	}
	return conn.TCP
}
