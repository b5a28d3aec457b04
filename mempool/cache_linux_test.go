package mempool_test

import (
	"context"
	"errors"
	"testing"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/mempool"
	"github.com/sluice-rdma/sluice/rpc"
)

func TestFullCacheServesNewConnections(t *testing.T) {
	const limit, size = 5 << 20, 1<<20 + 1
	testenv.CheckLeaks(t)
	must(t, mempool.SetLimit(limit))
	t.Cleanup(func() { must(t, mempool.SetLimit(0)) })
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	defer cancel()

	var cache []mempool.Buffer
	for i := range 4 {
		b, err := mempool.GetContext(ctx, size)
		must(t, err)
		b.Bytes()[size-1] = byte(i + 1)
		cache = append(cache, b)
	}
	if _, err := mempool.Get(1); !errors.Is(err, mempool.ErrExhausted) {
		t.Fatalf("the cache has left room: %v", err)
	}
	waited := make(chan error)
	go func() {
		b, err := mempool.GetContext(ctx, limit)
		waited <- errors.Join(err, b.Release())
	}()

	on := testenv.RDMA()
	var lc conn.ListenConfig
	var dialer conn.Dialer
	testenv.Inject(&lc.Config, on.Backend())
	testenv.Inject(&dialer.Config, on.Backend())
	l, err := lc.Listen(ctx, on.Network, on.AnyPort())
	must(t, err)
	server := rpc.NewServer(nil)
	server.HandleBuffers("get", func(_ context.Context, req *rpc.Request) (rpc.Response, error) {
		return rpc.Response{Body: [][]byte{cache[req.Header[0]].Bytes()[:size]}}, nil
	})
	go func() { _ = server.Serve(l) }()
	var clients []*rpc.Client
	for i := range cache { // each call registers more of the cache, before the next connection
		client, err := rpc.Dial(ctx, on.Network, l.Addr().String(), &rpc.ClientConfig{Dial: dialer.DialContext})
		must(t, err)
		clients = append(clients, client)
		into := make([]byte, size)
		_, err = client.CallBuffers(ctx, "get", rpc.Message{Header: []byte{byte(i)}}, [][]byte{into})
		if err != nil || into[size-1] != byte(i+1) {
			t.Errorf("entry %d ends in %d: %v", i, into[size-1], err)
		}
	}
	for _, client := range clients {
		must(t, client.Close())
	}
	must(t, server.Shutdown(ctx))
	for _, b := range cache {
		must(t, b.Release())
	}
	must(t, <-waited)
}
