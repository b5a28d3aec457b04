package main

import (
	"context"
	"errors"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/rpc"
)

func init() {
	for _, fabric := range []string{fabricSHM, fabricRDMA} {
		plain, buffers := sluiceStreams{fabric, false}, sluiceStreams{fabric, true}
		contenders = append(contenders, &contender{
			name: "sluice-stream-" + fabric, fabric: fabric, subject: true,
			runs:    func(w *workload) bool { return w.kind == kindStream },
			program: &program{plain.serve, plain.connect},
		}, &contender{
			name: "sluice-stream-buffers-" + fabric, fabric: fabric, subject: true,
			runs:    func(w *workload) bool { return w.kind == kindStream && w.size > 64<<10 },
			program: &program{buffers.serve, buffers.connect},
		})
	}
}

const methodSink = "sink"

type sluiceStreams struct {
	network string
	buffers bool
}

// streamConfig trusts peers, because iWARP has no READ otherwise.
var streamConfig = rpc.Config{TrustPeers: true}

func (s sluiceStreams) form(st *rpc.Stream, size int) messageStream {
	if s.buffers {
		return bufferStream{st, [][]byte{make([]byte, size)}}
	}
	return st
}

func (s sluiceStreams) serve(w *workload, host string) (listener, error) {
	server := rpc.NewServer(&rpc.ServerConfig{Config: streamConfig})
	server.HandleStream(methodSink, func(_ context.Context, st *rpc.Stream) error { return sinkStream(s.form(st, w.size), w.size) })
	return serveWith(conn.Listen, s.network, host, server.Serve)
}

func (s sluiceStreams) connect(ctx context.Context, w *workload, addr string) (client, error) {
	c, err := rpc.Dial(ctx, s.network, addr, &rpc.ClientConfig{Config: streamConfig})
	if err != nil {
		return nil, err
	}
	st, err := c.OpenStream(context.Background(), methodSink)
	if err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return newStreamClient(s.form(st, w.size), w.size, c), nil
}

// A bufferStream sends in place, and receives every message into the same buffer.
type bufferStream struct {
	stream *rpc.Stream
	into   [][]byte
}

func (b bufferStream) Send(msg []byte) error {
	return b.stream.SendBuffers(rpc.Message{Body: [][]byte{msg}})
}

func (b bufferStream) Recv() ([]byte, error) {
	got, err := b.stream.RecvBuffers(b.into)
	if err != nil {
		return nil, err
	}
	return b.into[0][:got.Size], nil
}
