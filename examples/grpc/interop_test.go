package main

import (
	"context"
	"net"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/interop"
	testpb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/orca"

	"github.com/sluice-rdma/sluice/conn"
)

const caseTimeout = 2 * time.Minute

// An interopCase gets a function that makes a new client with each call.
type interopCase func(ctx context.Context, dial dialFunc)

type dialFunc func(...grpc.DialOption) *grpc.ClientConn

// These are grpc-go's cases that need no credentials, under their names there. Two
// cannot run: pick_first_unary needs a server ID that interop.NewTestServer does
// not send, and orca_oob a reporting interval that only grpc-go itself may set.
var interopCases = []struct {
	name string
	run  interopCase
}{
	{"empty_unary", onService(interop.DoEmptyUnaryCall)},
	{"large_unary", onService(interop.DoLargeUnaryCall)},
	{"client_streaming", onService(interop.DoClientStreaming)},
	{"server_streaming", onService(interop.DoServerStreaming)},
	{"ping_pong", onService(interop.DoPingPong)},
	{"empty_stream", onService(interop.DoEmptyStream)},
	{"timeout_on_sleeping_server", onService(interop.DoTimeoutOnSleepingServer)},
	{"cancel_after_begin", onService(interop.DoCancelAfterBegin)},
	{"cancel_after_first_response", onService(interop.DoCancelAfterFirstResponse)},
	{"custom_metadata", onService(interop.DoCustomMetadata)},
	{"status_code_and_message", onService(interop.DoStatusCodeAndMessage)},
	{"special_status_message", onService(interop.DoSpecialStatusMessage)},
	{"unimplemented_method", func(ctx context.Context, dial dialFunc) {
		interop.DoUnimplementedMethod(ctx, dial())
	}},
	{"unimplemented_service", func(ctx context.Context, dial dialFunc) {
		interop.DoUnimplementedService(ctx, testpb.NewUnimplementedServiceClient(dial()))
	}},
	{"orca_per_rpc", func(ctx context.Context, dial dialFunc) {
		balancer := grpc.WithDefaultServiceConfig(`{"loadBalancingConfig": [{"test_backend_metrics_load_balancer": {}}]}`)
		interop.DoORCAPerRPCTest(ctx, testpb.NewTestServiceClient(dial(balancer)))
	}},
	{"rpc_soak", func(ctx context.Context, dial dialFunc) {
		shared := dial()
		soak(ctx, func() *grpc.ClientConn { return shared })
	}},
	{"channel_soak", func(ctx context.Context, dial dialFunc) {
		soak(ctx, func() *grpc.ClientConn { return dial() })
	}},
}

func onService(do func(context.Context, testpb.TestServiceClient, ...grpc.CallOption)) interopCase {
	return func(ctx context.Context, dial dialFunc) { do(ctx, testpb.NewTestServiceClient(dial())) }
}

func soak(ctx context.Context, channel func() *grpc.ClientConn) {
	interop.DoSoakTest(ctx, interop.SoakTestConfig{
		RequestSize:                      100 << 10,
		ResponseSize:                     100 << 10,
		NumWorkers:                       2,
		Iterations:                       6,
		PerIterationMaxAcceptableLatency: caseTimeout,
		OverallTimeout:                   caseTimeout,
		ChannelForTest:                   func() (*grpc.ClientConn, func()) { return channel(), func() {} },
	})
}

// A case that fails prints why and ends the process, as package interop does.
func TestInterop(t *testing.T) {
	network, host, want := testSite(t)
	server := grpc.NewServer(orca.CallMetricsServerOption(nil))
	testpb.RegisterTestServiceServer(server, interop.NewTestServer())
	// The balancer of orca_per_rpc subscribes to this service, and logs an error without it.
	if err := orca.Register(server, orca.ServiceOptions{ServerMetricsProvider: orca.NewServerMetricsRecorder()}); err != nil {
		t.Fatal(err)
	}
	addr, stop, err := serve(server, network, host)
	if err != nil {
		t.Fatal(err)
	}
	defer func() {
		if err := stop(); err != nil {
			t.Errorf("Serve: %v", err)
		}
	}()

	for _, c := range interopCases {
		t.Run(c.name, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), caseTimeout)
			defer cancel()
			var (
				mu      sync.Mutex
				clients []*grpc.ClientConn
				conns   []*conn.Conn
			)
			dialled := func(c net.Conn) {
				mu.Lock()
				defer mu.Unlock()
				conns = append(conns, c.(*conn.Conn))
			}
			c.run(ctx, func(opts ...grpc.DialOption) *grpc.ClientConn {
				cc, err := newClient(network, addr, dialled, opts...)
				if err != nil {
					panic(err) // the soak cases call this from goroutines of their own
				}
				// Connect first, or the cases that give up at once would never reach Sluice.
				if _, err := testpb.NewTestServiceClient(cc).EmptyCall(ctx, &testpb.Empty{}); err != nil {
					t.Errorf("connecting: %v", err)
				}
				mu.Lock()
				defer mu.Unlock()
				clients = append(clients, cc)
				return cc
			})

			for _, cc := range clients {
				defer cc.Close()
				if _, err := testpb.NewTestServiceClient(cc).EmptyCall(ctx, &testpb.Empty{}); err != nil {
					t.Errorf("a call after the case: %v", err)
				}
			}
			mu.Lock()
			defer mu.Unlock()
			// gRPC would hide a broken connection by dialling again.
			if len(conns) == 0 || len(conns) != len(clients) {
				t.Errorf("%d clients made %d connections, want one each", len(clients), len(conns))
			}
			for _, c := range conns {
				if c.Transport() != want {
					t.Errorf("connected over %v, want %v; fallbacks: %v", c.Transport(), want, c.Fallbacks())
				}
			}
		})
	}
}
