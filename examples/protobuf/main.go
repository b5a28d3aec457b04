// Protobuf makes a typed call and a typed stream whose messages are protocol buffers. The
// codec below is all that it takes. The messages are protobuf's well-known types, so it needs no
// generated code; those that protoc-gen-go makes work the same way.
//
//	go run ./examples/protobuf
//	go run ./examples/protobuf -network rdma -host 10.1.0.5
package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/rpc"
)

// codec is an [rpc.Codec] for protocol buffers.
type codec struct{}

func (codec) Marshal(v any) ([]byte, error) {
	m, ok := v.(proto.Message)
	if !ok {
		return nil, fmt.Errorf("%T is not a protobuf message", v)
	}
	return proto.Marshal(m)
}

func (codec) Unmarshal(data []byte, v any) error {
	m, ok := v.(proto.Message)
	if !ok {
		return fmt.Errorf("%T is not a protobuf message", v)
	}
	return proto.Unmarshal(data, m)
}

// Both ends share these declarations.
var (
	countWords = rpc.Method[wrapperspb.StringValue, wrapperspb.Int64Value]{Name: "count-words", Codec: codec{}}
	runningSum = rpc.Method[wrapperspb.Int64Value, wrapperspb.Int64Value]{Name: "running-sum", Codec: codec{}}
)

func main() {
	log.SetFlags(0)
	network := flag.String("network", "tcp", `"tcp" lets Sluice choose; "rdma" or "shm" demands that transport`)
	host := flag.String("host", "127.0.0.1", "a local address to listen on")
	flag.Parse()
	if err := run(context.Background(), *network, *host, os.Stdout); err != nil {
		log.Fatal("protobuf: ", err)
	}
}

func newServer() *rpc.Server {
	s := rpc.NewServer(nil)
	countWords.Handle(s, func(_ context.Context, text *wrapperspb.StringValue) (*wrapperspb.Int64Value, error) {
		return wrapperspb.Int64(int64(len(strings.Fields(text.GetValue())))), nil
	})
	runningSum.HandleStream(s, func(_ context.Context, st *rpc.TypedStream[wrapperspb.Int64Value, wrapperspb.Int64Value]) error {
		var sum int64
		for {
			n, err := st.Recv()
			if err == io.EOF {
				return nil
			} else if err != nil {
				return err
			}
			sum += n.GetValue()
			if err := st.Send(wrapperspb.Int64(sum)); err != nil {
				return err
			}
		}
	})
	return s
}

func run(ctx context.Context, network, host string, out io.Writer) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel() // which also ends the stream

	l, err := conn.Listen(network, net.JoinHostPort(host, "0"))
	if err != nil {
		return err
	}
	s := newServer()
	go func() { _ = s.Serve(l) }() // if it fails, so do the calls
	defer s.Close()
	c, err := rpc.Dial(ctx, network, l.Addr().String(), nil)
	if err != nil {
		return err
	}
	defer c.Close()

	words, err := countWords.Call(ctx, c, wrapperspb.String("no generator is needed"))
	if err != nil {
		return err
	}
	fmt.Fprintf(out, "%d words\n", words.GetValue())

	st, err := runningSum.OpenStream(ctx, c)
	if err != nil {
		return err
	}
	for n := range int64(4) {
		if err := st.Send(wrapperspb.Int64(n)); err != nil {
			return err
		}
		sum, err := st.Recv()
		if err != nil {
			return err
		}
		fmt.Fprintf(out, "+%d = %d\n", n, sum.GetValue())
	}
	return nil
}
