package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/mempool"
	"github.com/sluice-rdma/sluice/rpc"
)

func init() {
	for _, fabric := range []string{fabricSHM, fabricRDMA} {
		add := func(name string, subject bool, readThreshold int64, kinds ...kind) {
			s := sluiceRPC{fabric, readThreshold}
			contenders = append(contenders, &contender{
				name: name, fabric: fabric, subject: subject,
				runs:    func(w *workload) bool { return slices.Contains(kinds, w.kind) },
				program: &program{s.serve, s.connect},
			})
		}
		kinds := []kind{kindEchoCall, kindService}
		if fabric == fabricRDMA {
			kinds = append(kinds, kindPull)
			add("sluice-rpc-read", true, 1, kindThreshold)
			add("sluice-rpc-stream", false, -1, kindThreshold)
		}
		add("sluice-rpc-"+fabric, true, 0, kinds...)
	}
}

const (
	methodEcho        = "echo"
	methodEchoBuffers = "echo-buffers"
	// methodPull answers a call that has a header with the body's CRC.
	methodPull = "pull"
)

type sluiceRPC struct {
	network       string
	readThreshold int64
}

// claimsRead reports whether the row stands for bodies that go by READ.
func (s sluiceRPC) claimsRead(w *workload) bool { return s.readThreshold > 0 || w.kind == kindPull }

// config trusts peers where READ is the point, because iWARP has none otherwise.
func (s sluiceRPC) config(w *workload) rpc.Config {
	return rpc.Config{ReadThreshold: s.readThreshold, TrustPeers: s.claimsRead(w)}
}

func (s sluiceRPC) serve(w *workload, host string) (listener, error) {
	server := rpc.NewServer(&rpc.ServerConfig{Config: s.config(w)})
	server.HandleFunc(methodEcho, func(_ context.Context, req []byte) ([]byte, error) {
		w.serveCall()
		return req, nil
	})
	server.HandleBuffers(methodEchoBuffers, echoBuffers)
	server.HandleBuffers(methodPull, pullBody)
	return serveWith(conn.Listen, s.network, host, server.Serve)
}

func echoBuffers(_ context.Context, req *rpc.Request) (rpc.Response, error) {
	buf, err := mempool.Get(int(req.Size))
	if err != nil {
		return rpc.Response{}, err
	}
	body := buf.Bytes()[:req.Size]
	return rpc.Response{Body: [][]byte{body}, Release: func() { _ = buf.Release() }}, req.Pull(0, body)
}

func pullBody(_ context.Context, req *rpc.Request) (rpc.Response, error) {
	buf, err := mempool.Get(int(req.Size))
	if err != nil {
		return rpc.Response{}, err
	}
	var resp rpc.Response
	body := buf.Bytes()[:req.Size]
	err = req.Pull(0, body)
	if err == nil && len(req.Header) > 0 {
		resp.Header = checksum(body)
	}
	return resp, errors.Join(err, buf.Release())
}

func checksum(b []byte) []byte { return binary.LittleEndian.AppendUint32(nil, crc32.ChecksumIEEE(b)) }

type sluiceClient struct {
	*callClient
	rpc        *rpc.Client
	claimsRead bool

	// mu is held while calls run, so that Close cannot take their buffers away.
	mu      sync.Mutex
	buffers []mempool.Buffer
	err     error // why no call may run
}

func (s sluiceRPC) connect(ctx context.Context, w *workload, addr string) (client, error) {
	r, err := rpc.Dial(ctx, s.network, addr, &rpc.ClientConfig{Config: s.config(w)})
	if err != nil {
		return nil, err
	}
	c := &sluiceClient{rpc: r, claimsRead: s.claimsRead(w)}
	c.callClient = newCallClient(w, r, func() caller {
		switch {
		case w.kind == kindPull:
			return c.pullCaller(c.borrow(w.size))
		case w.calls.buffers:
			return c.bufferEchoCaller(c.borrow(w.size), c.borrow(w.size))
		}
		return w.echoCaller(func(req []byte) ([]byte, error) { return r.Call(context.Background(), methodEcho, req) })
	})
	if err := c.err; err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

// borrow leaves a failure in c.err.
func (c *sluiceClient) borrow(size int) []byte {
	buf, err := mempool.Get(size)
	if err != nil {
		c.err = err
		return nil
	}
	c.buffers = append(c.buffers, buf)
	return buf.Bytes()[:size]
}

func (c *sluiceClient) pullCaller(body []byte) caller {
	req := rpc.Message{Body: [][]byte{body}}
	return func(checked bool) error {
		var want []byte
		req.Header = nil
		if checked {
			rand.Read(body)
			req.Header, want = []byte{1}, checksum(body)
		}
		reply, err := c.rpc.CallBuffers(context.Background(), methodPull, req, nil)
		if err == nil && !bytes.Equal(reply.Header, want) {
			return errors.New("the server's checksum differs from that of the body")
		}
		return err
	}
}

func (c *sluiceClient) bufferEchoCaller(body, echo []byte) caller {
	req, into := rpc.Message{Body: [][]byte{body}}, [][]byte{echo}
	return func(checked bool) error {
		if checked {
			rand.Read(body)
		}
		reply, err := c.rpc.CallBuffers(context.Background(), methodEchoBuffers, req, into)
		if err == nil && (reply.Size != int64(len(body)) || checked && !bytes.Equal(echo, body)) {
			return errEchoDiffers
		}
		return err
	}
}

func (c *sluiceClient) verify() error { return c.guarded(c.callClient.verify) }

func (c *sluiceClient) run(n int, times []time.Duration) error {
	return c.guarded(func() error { return c.callClient.run(n, times) })
}

// guarded keeps the buffers while calls run, and refuses to let streamed bodies
// pass for READ. A piece streams when the pool is short for a moment, so a tenth may.
func (c *sluiceClient) guarded(calls func() error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err != nil {
		return c.err
	}
	err := calls()
	if err != nil || !c.claimsRead {
		return err
	}
	stats := c.rpc.Stats()
	read, streamed := stats.SentByRead+stats.ReceivedByRead, stats.SentByStream+stats.ReceivedByStream
	switch {
	case stats.ReadOff != "":
		return errors.New("this row needs READ, which is off: " + stats.ReadOff)
	case streamed > (read+streamed)/10:
		return fmt.Errorf("this row needs READ, but %d of %d bytes were streamed; check ulimit -l and ReadThreshold", streamed, read+streamed)
	}
	return nil
}

func (c *sluiceClient) Close() error {
	err := c.callClient.Close()
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, buf := range c.buffers {
		err = errors.Join(err, buf.Release())
	}
	c.buffers, c.err = nil, net.ErrClosed
	return err
}
