//go:build linux

package soak

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"testing"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/rpc"
)

// A world is an echo server and an RPC server, with one lasting connection to each.
type world struct {
	checked     atomic.Int64 // first for alignment
	fabric      testenv.Fabric
	echo, calls string
	stream      net.Conn
	client      *rpc.Client
	noise       []byte
	shaky       *shakyWorld
}

var rpcConfig = rpc.Config{Checksum: true, TrustPeers: true, StallTimeout: testenv.Patience}

func newWorld(t *testing.T) *world {
	must := func(err error) {
		if err != nil {
			t.Fatal(err)
		}
	}
	w := &world{fabric: testenv.Current(), noise: make([]byte, 4<<20)}
	_, _ = rand.NewChaCha8([32]byte{}).Read(w.noise)
	listen := func(address *string) net.Listener {
		l, err := (&conn.ListenConfig{Config: w.config()}).Listen(t.Context(), "sluice", w.fabric.AnyPort())
		must(err)
		t.Cleanup(func() { _ = l.Close() })
		*address = l.Addr().String()
		return l
	}
	go echoAll(listen(&w.echo))
	server := rpc.NewServer(&rpc.ServerConfig{Config: rpcConfig})
	server.HandleFunc("echo", func(_ context.Context, req []byte) ([]byte, error) { return req, nil })
	go server.Serve(listen(&w.calls)) //nolint:errcheck // its failure fails the calls
	dialer := conn.Dialer{Config: w.config()}
	var streamErr, clientErr error
	w.stream, streamErr = dialer.Dial(w.fabric.Network, w.echo)
	w.client, clientErr = rpc.Dial(t.Context(), w.fabric.Network, w.calls, &rpc.ClientConfig{Config: rpcConfig, Dial: dialer.DialContext})
	must(errors.Join(streamErr, clientErr))
	t.Cleanup(func() { must(errors.Join(w.stream.Close(), w.client.Close(), server.Close())) })
	w.shaky = newShakyWorld(t, w)
	return w
}

// config allows the fabric and TCP.
func (w *world) config() conn.Config {
	if w.fabric.Network == "shm" {
		return conn.Config{Transports: []conn.Transport{conn.SHM, conn.TCP}}
	}
	return onRDMA(w.fabric.Backend())
}

func onRDMA(set backend.Set) conn.Config {
	cfg := conn.Config{Transports: []conn.Transport{conn.RDMA, conn.TCP}, RDMANets: []netip.Prefix{netip.MustParsePrefix(testenv.RDMA().Host + "/32")}}
	backend.Inject(&cfg, set)
	return cfg
}

func echoAll(l net.Listener) {
	for {
		c, err := l.Accept()
		if err != nil {
			return
		}
		go func() {
			defer c.Close()
			if _, err := io.Copy(c, c); err != nil {
				_ = c.(*conn.Conn).SetLinger(0)
			}
		}()
	}
}

func (w *world) someBytes(r *rand.Rand) []byte {
	n := r.IntN([]int{100, 100, 4 << 10, 100 << 10, 2 << 20}[r.IntN(5)])
	return w.noise[r.IntN(len(w.noise)-n):][:n]
}

var errWrongBytes = errors.New("a wrong byte came back")

func (w *world) check(got, sent []byte) error {
	w.checked.Add(int64(len(got)))
	if !bytes.HasPrefix(sent, got) {
		return errWrongBytes
	}
	return nil
}

func (w *world) roundTrip(r *rand.Rand, c net.Conn) error {
	sent, step := w.someBytes(r), 1+r.IntN(128<<10)
	written := make(chan error, 1)
	go func() {
		var err error
		for rest := sent; len(rest) > 0 && err == nil; rest = rest[min(len(rest), step):] {
			_, err = c.Write(rest[:min(len(rest), step)])
		}
		written <- err
	}()
	if r.IntN(20) == 0 { // which has the echo overflow to TCP
		time.Sleep(10 * time.Millisecond)
	}
	got := make([]byte, len(sent))
	n, err := io.ReadFull(c, got)
	return errors.Join(err, <-written, w.check(got[:n], sent))
}

func (w *world) useLastingStream(r *rand.Rand) error { return w.roundTrip(r, w.stream) }

// dial gives a connection that has joined, or one that joins when it is busy.
func (w *world) dial(r *rand.Rand, address string) (net.Conn, error) {
	d := conn.Dialer{Config: w.config()}
	d.RecvDepth, d.SendDepth = 3+r.IntN(20), 1+r.IntN(20)
	return d.Dial([]string{w.fabric.Network, "tcp", "sluice"}[r.IntN(3)], address)
}

func (w *world) churn(r *rand.Rand) error {
	c, err := w.dial(r, w.echo)
	if err != nil {
		return err
	}
	err = errors.Join(w.roundTrip(r, c), c.(*conn.Conn).CloseWrite())
	rest, endErr := io.ReadAll(c)
	return errors.Join(err, endErr, w.check(rest, nil), c.Close())
}

// doomed dials, and resets the connection a moment later.
func (w *world) doomed(r *rand.Rand, address string) (net.Conn, error) {
	c, err := w.dial(r, address)
	if err == nil {
		soon(r, func() { _, _ = c.(*conn.Conn).SetLinger(0), c.Close() })
	}
	return c, err
}

func soon(r *rand.Rand, f func()) { time.AfterFunc(time.Duration(r.IntN(20000))*time.Microsecond, f) }

func (w *world) breakStream(r *rand.Rand) error {
	c, err := w.doomed(r, w.echo)
	if err != nil {
		return err
	}
	defer c.Close()
	for err == nil {
		err = w.roundTrip(r, c)
	}
	if errors.Is(err, errWrongBytes) || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return err
	}
	return nil
}

func (w *world) call(r *rand.Rand) error { return w.callOn(r, w.client) }

func (w *world) callOn(r *rand.Rand, c *rpc.Client) (err error) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	if r.IntN(10) == 0 {
		defer time.AfterFunc(time.Duration(r.IntN(2000))*time.Microsecond, cancel).Stop()
	}
	sent := w.someBytes(r)
	got := make([]byte, len(sent))
	if r.IntN(2) == 0 {
		got, err = c.Call(ctx, "echo", sent)
	} else {
		_, err = c.CallBuffers(ctx, "echo", rpc.Message{Body: [][]byte{sent}}, [][]byte{got})
	}
	switch {
	case err == nil && len(got) == len(sent):
		return w.check(got, sent)
	case err == nil:
		return errWrongBytes
	case ctx.Err() != nil && rpc.CodeOf(err) == rpc.Canceled:
		return nil
	}
	return err
}

func (w *world) breakClient(r *rand.Rand) error {
	c, err := w.doomed(r, w.calls)
	if err != nil {
		return err
	}
	client := rpc.NewClient(c, &rpc.ClientConfig{Config: rpcConfig})
	defer client.Close()
	for err == nil {
		err = w.callOn(r, client)
	}
	if rpc.CodeOf(err) != rpc.Unavailable {
		return err
	}
	return nil
}
