package main

import (
	"context"
	"errors"
	"net"
	"os"

	"github.com/sluice-rdma/sluice/cm"
	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/rcqp"
	"github.com/sluice-rdma/sluice/rpc"
)

// Blocks go by rcqp's batches and by rpc's buffer form, on the fabric and kept to TCP.
func init() {
	for _, fabric := range []string{fabricSHM, fabricRDMA} {
		add := func(transport string, s sluiceBlocks, runs func(*workload) bool) {
			contenders = append(contenders,
				&contender{name: "sluice-rcqp-" + transport, fabric: fabric, subject: true, runs: runs, program: delayed(&program{s.serveWindow, s.connectWindow})},
				&contender{name: "sluice-buffers-" + transport, fabric: fabric, subject: true, runs: runs, program: delayed(&program{s.serveCalls, s.connectCalls})})
		}
		add(fabric, sluiceBlocks{network: fabric}, func(w *workload) bool { return movesBlocks(w) && w.delay == 0 })
		if fabric == fabricSHM {
			add("tcp", sluiceBlocks{"sluice", []conn.Transport{conn.TCP}}, movesBlocks)
		}
	}
}

type sluiceBlocks struct {
	network    string
	transports []conn.Transport
}

// iWARP moves no block by itself unless its peers are trusted.
func trustsPeers() bool { return os.Getenv("VM_FABRIC") == "siw" }

func (s sluiceBlocks) serveWindow(w *workload, host string) (listener, error) {
	store, err := newBlockStore(w)
	if err != nil {
		return nil, err
	}
	ctx := context.Background()
	l, err := cm.Listen(ctx, s.network, net.JoinHostPort(host, "0"), &cm.Config{Transports: s.transports, TrustPeers: trustsPeers()})
	if err != nil {
		return nil, err
	}
	go acceptQPs(l, func(q *rcqp.QP) error {
		window, err := q.ExposeWritable(ctx, store.Bytes())
		if err != nil {
			return err
		}
		where, _ := window.Remote().MarshalBinary() // it never fails
		if err := q.Send(ctx, where); err != nil {
			return err
		}
		return echoMessages(q)
	})
	return l, nil
}

func (s sluiceBlocks) connectWindow(ctx context.Context, w *workload, addr string) (client, error) {
	q, err := cm.Dial(ctx, s.network, addr, &cm.Config{Transports: s.transports, TrustPeers: trustsPeers()})
	if err != nil {
		return nil, err
	}
	var remote rcqp.Remote
	m, err := q.Recv(ctx)
	if err == nil {
		err = errors.Join(remote.UnmarshalBinary(m.Bytes()), m.Release())
	}
	if err != nil {
		return nil, errors.Join(err, q.Close())
	}
	batch := make([]rcqp.Transfer, blocksPerBatch)
	return newBlockClient(w, q, func(writes bool, list []byte, blocks [][]byte) error {
		for i, b := range blocks {
			batch[i] = rcqp.Transfer{Local: b, Remote: remote, Offset: int64(placeIn(list[2*i:]) * len(b))}
		}
		if writes {
			return q.WriteBatch(context.Background(), batch)
		}
		return q.ReadBatch(context.Background(), batch)
	})
}

// The header of either call is the list of blocks.
const methodGet, methodPut = "get", "put"

func (s sluiceBlocks) serveCalls(w *workload, host string) (listener, error) {
	store, err := newBlockStore(w)
	if err != nil {
		return nil, err
	}
	blocksOf := func(req *rpc.Request) [][]byte {
		return store.appendBlocks(make([][]byte, 0, blocksPerBatch), req.Header)
	}
	server := rpc.NewServer(&rpc.ServerConfig{Config: rpc.Config{TrustPeers: trustsPeers()}})
	server.HandleBuffers(methodGet, func(_ context.Context, req *rpc.Request) (rpc.Response, error) {
		return rpc.Response{Body: blocksOf(req)}, nil
	})
	server.HandleBuffers(methodPut, func(_ context.Context, req *rpc.Request) (rpc.Response, error) {
		return rpc.Response{}, req.Pull(0, blocksOf(req)...)
	})
	listen := func(network, address string) (net.Listener, error) {
		return (&conn.ListenConfig{Config: conn.Config{Transports: s.transports}}).Listen(context.Background(), network, address)
	}
	return serveWith(listen, s.network, host, server.Serve)
}

func (s sluiceBlocks) connectCalls(ctx context.Context, w *workload, addr string) (client, error) {
	cfg := &rpc.ClientConfig{Config: rpc.Config{TrustPeers: trustsPeers()}}
	cfg.Dial = (&conn.Dialer{Config: conn.Config{Transports: s.transports}}).DialContext
	c, err := rpc.Dial(ctx, s.network, addr, cfg)
	if err != nil {
		return nil, err
	}
	return newBlockClient(w, c, func(writes bool, list []byte, blocks [][]byte) (err error) {
		if writes {
			_, err = c.CallBuffers(context.Background(), methodPut, rpc.Message{Header: list, Body: blocks}, nil)
		} else {
			_, err = c.CallBuffers(context.Background(), methodGet, rpc.Message{Header: list}, blocks)
		}
		return err
	})
}
