package engine_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"runtime"
	"testing"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/engine"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/mempool"
	"github.com/sluice-rdma/sluice/rpc"
)

// These benchmarks count the work of one end for each operation, which does not
// depend on the device's speed. The other end is a process of its own.
//
//	go test -run None -bench Costs ./internal/engine ./internal/ibv
//	make test-rdma FABRICS=rxe PKG=./internal/engine RUN=None TESTFLAGS=-test.bench=Costs

const peerVariable = "SLUICE_TEST_PEER"

func init() {
	role, f := os.Getenv(peerVariable), testenv.Current()
	if role == "" {
		return
	}
	l, err := conn.Listen(f.Network, f.AnyPort())
	if err != nil {
		panic(err)
	}
	fmt.Println(l.Addr())
	if role == "rpc" {
		server := rpc.NewServer(&rpc.ServerConfig{Config: rpc.Config{TrustPeers: true}})
		server.HandleFunc("echo", func(_ context.Context, req []byte) ([]byte, error) { return req, nil })
		panic(server.Serve(l))
	}
	c, err := l.Accept()
	for buf := make([]byte, 64<<10); err == nil; {
		if role == "source" {
			_, err = c.Write(buf)
		} else if n, readErr := c.Read(buf); readErr != nil || role == "sink" {
			err = readErr
		} else {
			_, err = c.Write(buf[:n])
		}
	}
	os.Exit(0)
}

func dialPeer(b *testing.B, role string) net.Conn {
	cmd := exec.Command(os.Args[0])
	cmd.Env = append(os.Environ(), peerVariable+"="+role)
	out, err := cmd.StdoutPipe()
	check(b, err)
	check(b, cmd.Start())
	b.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	var address string
	_, err = fmt.Fscanln(out, &address)
	check(b, err)
	c, err := conn.Dial(testenv.Current().Network, address)
	check(b, err)
	b.Cleanup(func() { _ = c.Close() })
	return c
}

func count(b *testing.B, c net.Conn, operation func() error) {
	for range 50 {
		check(b, operation())
	}
	s := engine.Of(c.(*conn.Conn))
	before, cgoBefore := s.Counters(), runtime.NumCgoCall()
	b.ReportAllocs()
	for b.Loop() {
		if err := operation(); err != nil {
			b.Fatal(err)
		}
	}
	after := s.Counters()
	polls, empty := after.Polls-before.Polls, after.EmptyPolls-before.EmptyPolls
	cgo := uint64(runtime.NumCgoCall() - cgoBefore)
	for unit, n := range map[string]uint64{
		"cgo-but-empty-polls": cgo - min(cgo, empty), "polls": polls - empty, "empty-polls": empty,
		"posts": after.Posts - before.Posts, "sends": after.FramesSent - before.FramesSent, "completions": after.Completions - before.Completions,
		"arms": after.Arms - before.Arms, "parks": after.Parks - before.Parks, "yields": after.Yields - before.Yields,
		"recopied-B": after.BytesCopiedOut + after.BytesBuffered - before.BytesCopiedOut - before.BytesBuffered,
	} {
		b.ReportMetric(float64(n)/float64(b.N), unit+"/op")
	}
}

func BenchmarkCosts(b *testing.B) {
	small, large := make([]byte, 64), make([]byte, 64<<10)
	b.Run("ping-pong", func(b *testing.B) {
		c := dialPeer(b, "echo")
		count(b, c, func() error {
			if _, err := c.Write(small); err != nil {
				return err
			}
			return errorOf(io.ReadFull(c, small))
		})
	})
	b.Run("bulk-write", func(b *testing.B) {
		c := dialPeer(b, "sink")
		count(b, c, func() error { return errorOf(c.Write(large)) })
	})
	b.Run("bulk-read", func(b *testing.B) {
		c := dialPeer(b, "source")
		count(b, c, func() error { return errorOf(io.ReadFull(c, large)) })
	})
	call := func(b *testing.B, operation func(*rpc.Client) error) {
		c := dialPeer(b, "rpc")
		client := rpc.NewClient(c, &rpc.ClientConfig{Config: rpc.Config{TrustPeers: true}})
		defer client.Close()
		count(b, c, func() error { return operation(client) })
	}
	b.Run("rpc-64", func(b *testing.B) {
		call(b, func(c *rpc.Client) error { return errorOf(c.Call(context.Background(), "echo", small)) })
	})
	b.Run("rpc-1m-buffers", func(b *testing.B) {
		buf, err := mempool.Get(2 << 20)
		check(b, err)
		defer func() { check(b, buf.Release()) }()
		req, into := rpc.Message{Body: [][]byte{buf.Bytes()[:1<<20]}}, [][]byte{buf.Bytes()[1<<20:]}
		call(b, func(c *rpc.Client) error { return errorOf(c.CallBuffers(context.Background(), "echo", req, into)) })
	})
}

// A card leaves one copy to each end. Its source or its target is usually not in the cache.
func BenchmarkCostsOfCopying(b *testing.B) {
	const size = 64 << 10
	hot, cold := make([]byte, size), bytes.Repeat([]byte{1}, 256<<20)
	b.SetBytes(size)
	for at := 0; b.Loop(); at = (at + size) % len(cold) {
		copy(hot, cold[at:])
	}
}
