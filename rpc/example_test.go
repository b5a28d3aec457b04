package rpc_test

import (
	"bytes"
	"context"
	"fmt"
	"log"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/mempool"
	"github.com/sluice-rdma/sluice/rpc"
)

func Example() {
	l, err := conn.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	server := rpc.NewServer(nil)
	server.HandleFunc("upper", func(_ context.Context, req []byte) ([]byte, error) {
		if len(req) == 0 {
			return nil, rpc.Errorf(rpc.InvalidArgument, "the text is empty")
		}
		return bytes.ToUpper(req), nil
	})
	go func() { _ = server.Serve(l) }()
	defer server.Close()

	ctx := context.Background()
	client, err := rpc.Dial(ctx, "tcp", l.Addr().String(), nil)
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	reply, err := client.Call(ctx, "upper", []byte("hello"))
	fmt.Println(string(reply), err)
	_, err = client.Call(ctx, "upper", nil)
	fmt.Println(rpc.CodeOf(err))
	// Output:
	// HELLO <nil>
	// invalid argument
}

func ExampleClient_CallBuffers() {
	l, err := conn.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	server := rpc.NewServer(nil)
	// The handler pulls only the half of the body that it answers with.
	server.HandleBuffers("second-half", func(_ context.Context, req *rpc.Request) (rpc.Response, error) {
		buf, err := mempool.Get(int(req.Size / 2))
		if err != nil {
			return rpc.Response{}, err
		}
		half := buf.Bytes()[:req.Size/2]
		err = req.Pull(req.Size-int64(len(half)), half)
		return rpc.Response{Header: req.Header, Body: [][]byte{half}, Release: func() { _ = buf.Release() }}, err
	})
	go func() { _ = server.Serve(l) }()
	defer server.Close()

	ctx := context.Background()
	client, err := rpc.Dial(ctx, "tcp", l.Addr().String(), nil)
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	memory := make([]byte, 3<<19)
	region, err := mempool.Register(memory)
	if err != nil {
		log.Fatal(err)
	}
	defer region.Close()
	body, into := memory[:1<<20], memory[1<<20:]
	copy(body[1<<19:], "middle")

	reply, err := client.CallBuffers(ctx, "second-half", rpc.Message{Header: []byte("key"), Body: [][]byte{body}}, [][]byte{into})
	fmt.Println(string(reply.Header), reply.Size, string(into[:6]), err)
	// Output: key 524288 middle <nil>
}
