package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/rpc"
)

const (
	selfTestSize    = 1 << 20
	selfTestTimeout = 30 * time.Second
)

// selfTests checks each port against itself, with in as the pattern for its inspector.
func (d *diagnosis) selfTests(ctx context.Context, in inspector, ports []usablePort) {
	if len(ports) == 0 {
		d.Checks.add("self-test", failed, "there is no usable port to test")
	}
	for _, p := range ports {
		fmt.Fprintf(in.log, "testing %s on %s\n", p.name, p.addr)
		detail, err := within(ctx, selfTestTimeout, func(ctx context.Context) (string, error) {
			return selfTest(ctx, in.host.backend, p)
		})
		if err != nil {
			d.Checks.add(p.name+" self-test", failed, "%v", err)
		} else {
			d.Checks.add(p.name+" self-test", good, "%s", detail)
		}
		found, m := in.against(p.addr).run(ctx, p.name, p.name+" ")
		d.Checks, d.Measurements = append(d.Checks, found...), append(d.Measurements, m)
	}
}

// against returns an inspector whose server runs in this process, on addr.
func (in inspector) against(addr netip.Addr) *inspector {
	server := responder{in.host, addr, []conn.Transport{conn.RDMA}}
	in.local = addr
	in.open = func(ctx context.Context) (io.ReadWriteCloser, netip.Addr, error) {
		near, far := net.Pipe()
		done := make(chan struct{})
		go func() {
			defer close(done)
			defer far.Close()
			_ = server.serve(ctx, far) // it fails only when the client has gone
		}()
		return localControl{near, done}, addr, nil
	}
	return &in
}

// A localControl waits in Close for its server, so that two checks never share the memlock limit.
type localControl struct {
	net.Conn
	done <-chan struct{}
}

func (c localControl) Close() error {
	err := c.Conn.Close()
	<-c.done
	return err
}

// selfTest sends random bytes from a port's address to itself, and says what passed.
func selfTest(ctx context.Context, set backend.Set, p usablePort) (string, error) {
	data := make([]byte, selfTestSize)
	_, _ = rand.Read(data)
	local := netip.AddrPortFrom(p.addr, 0)
	dialer := conn.Dialer{LocalAddr: net.TCPAddrFromAddrPort(local)}
	var lc conn.ListenConfig
	backend.Inject(&dialer.Config, set)
	backend.Inject(&lc.Config, set)
	try := func(test func(l net.Listener, c net.Conn) error) error {
		l, err := lc.Listen(ctx, "rdma", local.String())
		if err != nil {
			return err
		}
		defer l.Close()
		c, err := dialer.DialContext(ctx, "rdma", l.Addr().String())
		if err != nil {
			return err
		}
		defer c.Close()
		defer context.AfterFunc(ctx, func() { _, _ = l.Close(), c.Close() })()
		return test(l, c)
	}
	if err := try(func(l net.Listener, c net.Conn) error { return echoStream(l, c.(*conn.Conn), data) }); err != nil {
		return "", fmt.Errorf("stream: %w", err)
	}
	if err := try(func(l net.Listener, c net.Conn) error { return echoCall(ctx, l, c, data, !p.confines) }); err != nil {
		return "", fmt.Errorf("RPC by READ: %w", err)
	}
	detail := fmt.Sprintf("%d MiB came back intact as a stream, and as an RPC by READ", selfTestSize>>20)
	if !p.confines {
		detail += " (with TrustPeers, because the device cannot confine keys)"
	}
	return detail, nil
}

var errCorrupt = errors.New("the bytes that came back differ from those sent; do not use this device")

func echoStream(l net.Listener, c *conn.Conn, data []byte) error {
	peer, err := l.Accept()
	if err != nil {
		return err
	}
	defer peer.Close()
	errs := make(chan error, 2)
	send := func(dst *conn.Conn, src io.Reader) {
		_, err := io.Copy(struct{ io.Writer }{dst}, struct{ io.Reader }{src})
		errs <- errors.Join(err, dst.CloseWrite())
	}
	go send(c, bytes.NewReader(data))
	go send(peer.(*conn.Conn), peer)
	got, err := io.ReadAll(c)
	if err != nil {
		return err
	}
	switch err := errors.Join(<-errs, <-errs); {
	case err != nil:
		return err
	case !bytes.Equal(got, data):
		return errCorrupt
	}
	// The stream itself would outlive a device that fails.
	if info := c.Info(); info.Switches > 0 {
		return fmt.Errorf("the RDMA path ended, and TCP took over (%s: %s)", info.LastSwitch.Cause, info.LastSwitch.Detail)
	}
	return nil
}

func echoCall(ctx context.Context, l net.Listener, c net.Conn, data []byte, trust bool) error {
	cfg := rpc.Config{TrustPeers: trust, ReadThreshold: selfTestSize / 8, MaxBodySize: selfTestSize}
	server := rpc.NewServer(&rpc.ServerConfig{Config: cfg})
	defer server.Close()
	server.HandleBuffers("echo", func(_ context.Context, req *rpc.Request) (rpc.Response, error) {
		body := make([]byte, min(req.Size, selfTestSize))
		return rpc.Response{Body: [][]byte{body}}, req.Pull(0, body)
	})
	go func() { _ = server.Serve(l) }() // its failure fails the call
	client := rpc.NewClient(c, &rpc.ClientConfig{Config: cfg})
	defer client.Close()
	got := make([]byte, len(data))
	if _, err := client.CallBuffers(ctx, "echo", rpc.Message{Body: [][]byte{data}}, [][]byte{got}); err != nil {
		return err
	}
	switch stats := client.Stats(); {
	case !bytes.Equal(got, data):
		return errCorrupt
	case stats.ReadOff != "":
		return errors.New(stats.ReadOff)
	case stats.ReceivedByRead == 0 || server.Stats().ReceivedByRead == 0:
		return errors.New("a body was streamed, because its memory could not be registered; raise the memlock limit")
	}
	return nil
}
