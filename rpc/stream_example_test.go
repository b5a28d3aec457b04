package rpc_test

import (
	"context"
	"fmt"
	"io"
	"log"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/rpc"
)

func ExampleClient_OpenStream() {
	l, err := conn.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	server := rpc.NewServer(nil)
	server.HandleStream("total", func(_ context.Context, st *rpc.Stream) error {
		for total := 0; ; {
			msg, err := st.Recv()
			if err == io.EOF {
				return nil
			} else if err != nil {
				return err
			}
			total += len(msg)
			if err := st.Send(fmt.Append(nil, total, " bytes so far")); err != nil {
				return err
			}
		}
	})
	go func() { _ = server.Serve(l) }()
	defer server.Close()

	ctx, cancel := context.WithCancel(context.Background())
	defer cancel() // which ends the stream, however this function returns
	client, err := rpc.Dial(ctx, "tcp", l.Addr().String(), nil)
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	st, err := client.OpenStream(ctx, "total")
	if err != nil {
		log.Fatal(err)
	}
	for _, word := range []string{"one", "three"} {
		if err := st.Send([]byte(word)); err != nil {
			break // Recv has the reason
		}
	}
	_ = st.CloseSend()
	for {
		msg, err := st.Recv()
		if err != nil {
			fmt.Println(err)
			break
		}
		fmt.Println(string(msg))
	}
	// Output:
	// 3 bytes so far
	// 8 bytes so far
	// EOF
}

func ExampleMethod() {
	type Terms struct{ A, B int }
	type Sum struct{ Value int }
	add := rpc.Method[Terms, Sum]{Name: "add"}

	l, err := conn.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	server := rpc.NewServer(nil)
	add.Handle(server, func(_ context.Context, req *Terms) (*Sum, error) { return &Sum{req.A + req.B}, nil })
	go func() { _ = server.Serve(l) }()
	defer server.Close()

	ctx := context.Background()
	client, err := rpc.Dial(ctx, "tcp", l.Addr().String(), nil)
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	sum, err := add.Call(ctx, client, &Terms{2, 3})
	fmt.Println(sum, err)
	// Output: &{5} <nil>
}
