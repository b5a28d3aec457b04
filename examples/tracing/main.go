// Tracing carries OpenTelemetry's trace context from a client to a server's handlers, for a call
// and a stream. intercept.go has the two interceptors that do it.
//
// It uses only OpenTelemetry's API, with a tracer that passes the context on and records
// nothing. A service would take the tracer and the propagator from otel.Tracer and
// otel.GetTextMapPropagator.
//
//	go run ./examples/tracing
//	go run ./examples/tracing -network rdma -host 10.1.0.5
package main

import (
	"context"
	"crypto/rand"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"time"

	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
	"go.opentelemetry.io/otel/trace/noop"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/rpc"
)

func main() {
	log.SetFlags(0)
	network := flag.String("network", "tcp", `"tcp" lets Sluice choose; "rdma" or "shm" demands that transport`)
	host := flag.String("host", "127.0.0.1", "a local address to listen on")
	flag.Parse()
	if err := run(newTrace(context.Background()), noop.Tracer{}, *network, *host, os.Stdout); err != nil {
		log.Fatal("tracing: ", err)
	}
}

// newTrace stands in for the span of the request that a service is working on.
func newTrace(ctx context.Context) context.Context {
	config := trace.SpanContextConfig{TraceFlags: trace.FlagsSampled}
	rand.Read(config.TraceID[:])
	rand.Read(config.SpanID[:])
	return trace.ContextWithSpanContext(ctx, trace.NewSpanContext(config))
}

func traceID(ctx context.Context) []byte {
	return []byte(trace.SpanContextFromContext(ctx).TraceID().String())
}

func run(ctx context.Context, tracer trace.Tracer, network, host string, out io.Writer) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	t := tracing{tracer, propagation.TraceContext{}}

	s := rpc.NewServer(&rpc.ServerConfig{Config: rpc.Config{Interceptors: []rpc.Interceptor{t.server}}})
	s.HandleFunc("call", func(ctx context.Context, _ []byte) ([]byte, error) { return traceID(ctx), nil })
	s.HandleStream("stream", func(ctx context.Context, st *rpc.Stream) error { return st.Send(traceID(ctx)) })
	l, err := conn.Listen(network, net.JoinHostPort(host, "0"))
	if err != nil {
		return err
	}
	go func() { _ = s.Serve(l) }() // if it fails, so do the calls
	defer s.Close()

	c, err := rpc.Dial(ctx, network, l.Addr().String(), &rpc.ClientConfig{Config: rpc.Config{Interceptors: []rpc.Interceptor{t.client}}})
	if err != nil {
		return err
	}
	defer c.Close()
	fmt.Fprintf(out, "The client is in trace %s\n", traceID(ctx))

	id, err := c.Call(ctx, "call", nil)
	if err != nil {
		return err
	}
	fmt.Fprintf(out, "The call's handler is in trace %s\n", id)

	st, err := c.OpenStream(ctx, "stream")
	if err != nil {
		return err
	}
	for {
		id, err := st.Recv()
		if err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
		fmt.Fprintf(out, "The stream's handler is in trace %s\n", id)
	}
}
