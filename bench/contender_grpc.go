package main

import (
	"context"
	"errors"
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
		runs:    func(w *workload) bool { return w.kind == kindEchoCall || w.kind == kindService || w.kind == kindStream },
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

// A grpcStream holds the slices that it passes, so that they cost no allocation per message.
type grpcStream struct {
	stream interface {
		SendMsg(any) error
		RecvMsg(any) error
	}
	out, in []byte
}

func (s *grpcStream) Send(msg []byte) error {
	s.out = msg
	return s.stream.SendMsg(&s.out)
}

func (s *grpcStream) Recv() ([]byte, error) {
	err := s.stream.RecvMsg(&s.in)
	return s.in, err
}

func grpcProgram(on carrier) *program { return &program{on.serveGRPC, on.connectGRPC} }

func (on carrier) serveGRPC(w *workload, host string) (listener, error) {
	server := grpc.NewServer(grpc.ForceServerCodecV2(rawCodec{}), grpc.MaxRecvMsgSize(grpcMaxMessageSize))
	server.RegisterService(&grpc.ServiceDesc{
		ServiceName: "Bench",
		Methods: []grpc.MethodDesc{{
			MethodName: "Echo",
			Handler: func(_ any, _ context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
				w.serveCall()
				body := new([]byte)
				return body, decode(body)
			},
		}},
		Streams: []grpc.StreamDesc{{
			StreamName: "Sink", ClientStreams: true, ServerStreams: true,
			Handler: func(_ any, st grpc.ServerStream) error { return sinkStream(&grpcStream{stream: st}, w.size) },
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
	if w.kind == kindStream {
		st, err := c.NewStream(context.Background(), &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, "/Bench/Sink")
		if err != nil {
			return nil, errors.Join(err, c.Close())
		}
		return newStreamClient(&grpcStream{stream: st}, w.size, c), nil
	}
	return newCallClient(w, c, func() caller {
		var req, reply []byte // out here, so that they cost no allocation per call
		return w.echoCaller(func(body []byte) ([]byte, error) {
			req = body
			err := c.Invoke(context.Background(), "/Bench/Echo", &req, &reply)
			return reply, err
		})
	}), nil
}
