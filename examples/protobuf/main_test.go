package main

import (
	"os"
	"strings"
	"testing"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/rpc"
)

// The first message of the stream is a zero, which protobuf encodes as no bytes.
func TestRun(t *testing.T) {
	var out strings.Builder
	network, host := "tcp", "127.0.0.1"
	if addr := os.Getenv("RDMA_ADDR"); addr != "" {
		network, host = "rdma", addr
	}
	err := run(t.Context(), network, host, &out)
	if want := "4 words\n+0 = 0\n+1 = 1\n+2 = 3\n+3 = 6\n"; err != nil || out.String() != want {
		t.Errorf("got error %v and:\n%swant:\n%s", err, &out, want)
	}
}

func TestWireIsProtobuf(t *testing.T) {
	l, err := conn.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	s := newServer()
	go func() { _ = s.Serve(l) }()
	defer s.Close()
	c, err := rpc.Dial(t.Context(), "tcp", l.Addr().String(), nil)
	if err != nil {
		t.Fatal(err)
	}
	defer c.Close()

	if reply, err := c.Call(t.Context(), countWords.Name, []byte("\x0a\x03a b")); err != nil || string(reply) != "\x08\x02" {
		t.Errorf("got %q and %v, want field 1 with the value 2", reply, err)
	}
	if _, err := c.Call(t.Context(), countWords.Name, []byte("\x0a\x03a")); rpc.CodeOf(err) != rpc.InvalidArgument {
		t.Errorf("a message that is cut short: got %v", err)
	}
	mistyped := rpc.Method[int, int]{Name: countWords.Name, Codec: codec{}}
	if _, err := mistyped.Call(t.Context(), c, new(int)); err == nil || !strings.Contains(err.Error(), "not a protobuf message") {
		t.Errorf("a request that is an int: got %v", err)
	}
}
