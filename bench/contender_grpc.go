package main

import (
	"context"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/mem"
)

// gRPC's defaults, but for the size of a message. It carries raw bytes as Sluice
// does, so it pays for no protobuf.
func init() {
	contenders = append(contenders, &contender{
		name: "grpc-tcp", fabric: fabricSHM,
		runs:    func(w *workload) bool { return w.kind == kindEchoCall },
		program: grpcProgram(onTCP),
	})
}

const grpcMaxMessageSize = 1 << 30

// A rawCodec's messages are *[]byte. It sends without a copy, and gives the
// recipient a slice to keep.
type rawCodec struct{}

func (rawCodec) Name() string { return "raw" }

func (rawCodec) Marshal(v any) (mem.BufferSlice, error) {
	return mem.BufferSlice{mem.SliceBuffer(*v.(*[]byte))}, nil
}

func (rawCodec) Unmarshal(data mem.BufferSlice, v any) error {
	*v.(*[]byte) = data.Materialize()
	return nil
}

func grpcProgram(on carrier) *program { return &program{on.serveGRPC, on.connectGRPC} }

func (on carrier) serveGRPC(_ *workload, host string) (net.Listener, error) {
	server := grpc.NewServer(grpc.ForceServerCodecV2(rawCodec{}), grpc.MaxRecvMsgSize(grpcMaxMessageSize))
	server.RegisterService(&grpc.ServiceDesc{
		ServiceName: "Bench",
		Methods: []grpc.MethodDesc{{
			MethodName: "Echo",
			Handler: func(_ any, _ context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
				body := new([]byte)
				return body, decode(body)
			},
		}},
	}, nil)
	return serveWith(on.listen, on.network, host, server.Serve)
}

func (on carrier) connectGRPC(_ context.Context, w *workload, addr string) (client, error) {
	c, err := grpc.NewClient("passthrough:///"+addr,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) { return on.dial(ctx, on.network, addr) }),
		grpc.WithDefaultCallOptions(grpc.ForceCodecV2(rawCodec{}), grpc.MaxCallRecvMsgSize(grpcMaxMessageSize)))
	if err != nil {
		return nil, err
	}
	return newCallClient(w, c, func() caller {
		var req, reply []byte // out here, so that they cost no allocation per call
		return echoCaller(w.size, func(body []byte) ([]byte, error) {
			req = body
			err := c.Invoke(context.Background(), "/Bench/Echo", &req, &reply)
			return reply, err
		})
	}), nil
}
