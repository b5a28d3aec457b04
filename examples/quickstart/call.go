package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"github.com/sluice-rdma/sluice/mempool"
	"github.com/sluice-rdma/sluice/rpc"
)

const (
	methodEcho = "echo"
	bodySize   = 4 << 20
)

// largeCall sends a body in the buffer form, and checks its echo. On RDMA, each end
// pulls the body straight out of the other's pool buffer.
func largeCall(network, addr string) (stats rpc.Stats, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	client, err := rpc.Dial(ctx, network, addr, nil)
	if err != nil {
		return stats, err
	}
	defer client.Close()

	buf, err := mempool.Get(2 * bodySize)
	if err != nil {
		return stats, err
	}
	defer func() { err = errors.Join(err, buf.Release()) }()
	body, echo := buf.Bytes()[:bodySize], buf.Bytes()[bodySize:]
	rand.Read(body)

	reply, err := client.CallBuffers(ctx, methodEcho, rpc.Message{Body: [][]byte{body}}, [][]byte{echo})
	if err != nil {
		return stats, err
	}
	if !bytes.Equal(echo[:reply.Size], body) {
		return stats, errors.New("the body came back changed")
	}
	return client.Stats(), nil
}

func newRPCServer() *rpc.Server {
	server := rpc.NewServer(&rpc.ServerConfig{Config: rpc.Config{MaxBodySize: bodySize}})
	server.HandleBuffers(methodEcho, echoBody)
	return server
}

// echoBody learns the size first, and chooses where the body lands.
func echoBody(_ context.Context, req *rpc.Request) (rpc.Response, error) {
	buf, err := mempool.Get(bodySize)
	if err != nil {
		return rpc.Response{}, err
	}
	body := buf.Bytes()[:req.Size]
	// The client reads the reply in place, so the buffer is held until Release.
	return rpc.Response{Body: [][]byte{body}, Release: func() { _ = buf.Release() }}, req.Pull(0, body)
}

func printCall(stats rpc.Stats) {
	fmt.Printf("\nAn RPC sent %d MiB and verified the echo: %d bytes moved by READ, and %d by stream.\n",
		bodySize>>20, stats.SentByRead+stats.ReceivedByRead, stats.SentByStream+stats.ReceivedByStream)
	if stats.ReadOff != "" {
		fmt.Printf("READ is off: %s.\n", stats.ReadOff)
	}
}
