package rpc

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/stream"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

// This file has the helpers of the tests that know the wire.

func rawMust(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func rawContext(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), testenv.Patience)
	t.Cleanup(cancel)
	return ctx
}

func rawAwait[T any](t testing.TB, c <-chan T, what string) (v T) {
	t.Helper()
	select {
	case v = <-c:
	case <-time.After(testenv.Patience):
		t.Fatalf("timed out waiting for %s", what)
	}
	return v
}

// rawConfig turns READ on for the current fabric.
func rawConfig() Config { return Config{TrustPeers: !testenv.ConfinesKeys()} }

// rawNoise has a prime length, so that bytes in the wrong place show.
var rawNoise = func() []byte {
	b := make([]byte, 65521)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}()

// rawFill writes an endless text into the buffers, from its byte number at on.
func rawFill(at int64, buffers ...[]byte) {
	for _, b := range buffers {
		for len(b) > 0 {
			n := copy(b, rawNoise[at%int64(len(rawNoise)):])
			b, at = b[n:], at+int64(n)
		}
	}
}

// rawHolds reports whether the buffers are as rawFill leaves them.
func rawHolds(at int64, buffers ...[]byte) bool {
	for _, b := range buffers {
		for len(b) > 0 {
			want := rawNoise[at%int64(len(rawNoise)):]
			n := min(len(b), len(want))
			if !bytes.Equal(b[:n], want[:n]) {
				return false
			}
			b, at = b[n:], at+int64(n)
		}
	}
	return true
}

func rawText(at int64, size int) []byte {
	b := make([]byte, size)
	rawFill(at, b)
	return b
}

func rawListen(ctx context.Context, t testing.TB) net.Listener {
	t.Helper()
	l, err := new(conn.ListenConfig).Listen(ctx, testenv.Current().Network, testenv.Current().AnyPort())
	rawMust(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return l
}

// rawServe starts a server with the plain method "echo".
func rawServe(ctx context.Context, t testing.TB, cfg ServerConfig) (*Server, string) {
	t.Helper()
	s, l := NewServer(&cfg), rawListen(ctx, t)
	s.HandleFunc("echo", func(_ context.Context, req []byte) ([]byte, error) { return req, nil })
	served := make(chan error, 1)
	go func() { served <- s.Serve(l) }()
	t.Cleanup(func() {
		_ = s.Close()
		if err := errors.Join(s.Shutdown(rawContext(t)), <-served); !errors.Is(err, ErrServerClosed) || errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("stopping the server: %v", err)
		}
	})
	return s, l.Addr().String()
}

func rawDial(ctx context.Context, t testing.TB, address string) net.Conn {
	t.Helper()
	c, err := conn.DialContext(ctx, testenv.Current().Network, address)
	rawMust(t, err)
	return c
}

// rawClient returns a client that cannot hide a lost connection by dialling again.
func rawClient(ctx context.Context, t testing.TB, address string, cfg ClientConfig) *Client {
	t.Helper()
	c := NewClient(rawDial(ctx, t, address), &cfg)
	t.Cleanup(func() { _ = c.Close() })
	rawEcho(t, c, 8)
	return c
}

func rawEcho(t testing.TB, c *Client, size int) {
	t.Helper()
	reply, err := c.Call(rawContext(t), "echo", rawText(7, size))
	if err != nil || len(reply) != size || !rawHolds(7, reply) {
		t.Fatalf("an echo of %d bytes gave %d other bytes, and %v", size, len(reply), err)
	}
}

// A rawPeer speaks the wire one frame at a time, and keeps none of its rules.
type rawPeer struct {
	t  testing.TB
	c  *conn.Conn
	in reader
}

func rawPreface(features uint32) preface {
	return preface{oldest: version, newest: version, features: features, maxHeader: 1 << 10, maxCalls: 16, maxBody: 1 << 40, maxBytes: 1 << 30}
}

// rawGreet does the handshake, which is the same in both roles.
func rawGreet(t testing.TB, c net.Conn, greeting []byte) *rawPeer {
	t.Helper()
	p := &rawPeer{t: t, c: c.(*conn.Conn), in: reader{maxPayload: 1 << 20}}
	t.Cleanup(func() {
		_ = p.c.SetLinger(0)
		_ = c.Close()
	})
	rawMust(t, c.SetDeadline(time.Now().Add(testenv.Patience)))
	p.write(greeting)
	for p.in.start == 0 {
		_, err := p.in.fill(c.Read)
		rawMust(t, err)
		_, p.in.start, err = parsePreface(p.in.buffered())
		rawMust(t, err)
	}
	return p
}

func rawConnect(t testing.TB, address string, features uint32) *rawPeer {
	t.Helper()
	return rawGreet(t, rawDial(rawContext(t), t, address), rawPreface(features).encode())
}

// rawAccept returns a real client, and the peer that plays its server.
func rawAccept(t testing.TB, cfg ClientConfig, greeting []byte) (*Client, *rawPeer) {
	t.Helper()
	l := rawListen(rawContext(t), t)
	accepted := make(chan net.Conn, 1)
	go func() {
		if c, err := l.Accept(); err == nil {
			accepted <- c
		}
	}()
	client := NewClient(rawDial(rawContext(t), t, l.Addr().String()), &cfg)
	t.Cleanup(func() { _ = client.Close() })
	return client, rawGreet(t, rawAwait(t, accepted, "the client"), greeting)
}

// write ignores errors, because the other end may have dropped the peer already.
func (p *rawPeer) write(b []byte) { _, _ = p.c.Write(b) }

func (p *rawPeer) send(kind frameKind, flags frameFlags, id uint64, parts ...[]byte) {
	p.write(appendFrame(nil, kind, flags, id, parts...))
}

func rawMessage(kind frameKind, flags frameFlags, id uint64, m message) []byte {
	head := m.head()
	return appendFrame(nil, kind, flags, id, head[:], m.name, m.metadata, m.header, m.inline)
}

// call makes a call with no body, or with a deferred one.
func (p *rawPeer) call(id uint64, method string, size int64) {
	var flags frameFlags
	if size > 0 {
		flags = flagDeferred
	}
	p.write(rawMessage(kindCall, flags, id, message{name: []byte(method), size: size}))
}

func (p *rawPeer) data(tag uint64, c chunk) {
	head := c.head()
	p.send(kindData, c.flags(), tag, head[:], c.bytes)
}

func (p *rawPeer) expect(kind frameKind) frame {
	p.t.Helper()
	for {
		f, ok, err := p.in.next()
		if ok && f.kind != kind {
			p.t.Fatalf("got a frame of kind %d, want %d: %.100q", f.kind, kind, f.payload)
		} else if ok {
			return f
		} else if err == nil {
			_, err = p.in.fill(p.c.Read)
		}
		rawMust(p.t, err)
	}
}

func (p *rawPeer) expectPull() pullRequest {
	p.t.Helper()
	req, err := parsePull(p.expect(kindPull).payload)
	rawMust(p.t, err)
	return req
}

// obtain pulls a range of the body of call id, and returns the offer of it.
func (p *rawPeer) obtain(id uint64, offset int64, size int) offer {
	p.t.Helper()
	p.send(kindPull, flagMayRead, id, pullRequest{1, offset, size}.encode())
	o, err := parseOffer(p.expect(kindExpose).payload)
	if err != nil || o.size != size {
		p.t.Fatalf("a pull of %d bytes got the offer %+v, and %v", size, o, err)
	}
	return o
}

// read issues a READ. It returns its target even if it fails.
func (p *rawPeer) read(addr uint64, key uint32, size int) ([]byte, error) {
	p.t.Helper()
	q, dst := stream.Of(p.c).QP(), make([]byte, size)
	dev := q.Endpoint().Device()
	region, err := q.Pool().Pin(dev, dst, verbs.LocalWrite|verbs.RemoteWrite)
	rawMust(p.t, err)
	q.Lock()
	err = q.Read(dst, region, addr, key)
	q.Unlock()
	rawMust(p.t, q.Pool().Unpin(dev, region))
	return dst, err
}
