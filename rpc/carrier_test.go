package rpc

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"iter"
	"net"
	"net/http"
	"net/http/httptest"
	"sync"
	"syscall"
	"testing"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/testenv"
)

// A pipeListener makes connections with no buffer at all.
type pipeListener struct {
	conns  chan net.Conn
	closed chan struct{}
	once   sync.Once
}

func newPipeListener() *pipeListener {
	return &pipeListener{conns: make(chan net.Conn), closed: make(chan struct{})}
}

func (l *pipeListener) dial(ctx context.Context, _, _ string) (net.Conn, error) {
	near, far := net.Pipe()
	select {
	case l.conns <- far:
		return near, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (l *pipeListener) Accept() (net.Conn, error) {
	select {
	case c := <-l.conns:
		return c, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *pipeListener) Close() error {
	l.once.Do(func() { close(l.closed) })
	return nil
}

func (l *pipeListener) Addr() net.Addr { return &net.UnixAddr{Net: "pipe"} }

func pipe() carrier {
	l := newPipeListener()
	return carrier{name: "pipe", listen: func(string, string) (net.Listener, error) { return l, nil }, dial: l.dial}
}

// A tap shows a client's traffic to functions, either of which may be nil. out gets
// the whole frames of each write but the handshake, and returns what to send. in may change what was read.
type tap struct {
	net.Conn
	out         func([]byte) []byte
	in          func([]byte)
	prefaceSent bool
	// partial is the start of a frame that the last write cut.
	partial []byte
}

func tapped(on carrier, out func([]byte) []byte, in func([]byte)) dialFunc {
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		c, err := on.dial(ctx, network, address)
		return &tap{Conn: c, out: out, in: in}, err
	}
}

func (c *tap) Write(b []byte) (int, error) {
	n := len(b)
	if c.prefaceSent && c.out != nil {
		b = append(c.partial, b...)
		whole := 0
		for _, frame := range frames(b) {
			whole += len(frame)
		}
		c.partial = bytes.Clone(b[whole:])
		if whole == 0 {
			return n, nil
		}
		b = c.out(b[:whole])
	}
	c.prefaceSent = true
	_, err := c.Conn.Write(b)
	return n, err
}

func (c *tap) Read(b []byte) (int, error) {
	n, err := c.Conn.Read(b)
	if c.in != nil {
		c.in(b[:n])
	}
	return n, err
}

// The kinds of frame in docs/protocol.md.
const callFrame, dataFrame = 1, 5

// frames splits a write into its whole frames, and gives each with its kind.
func frames(b []byte) iter.Seq2[byte, []byte] {
	return func(yield func(byte, []byte) bool) {
		for len(b) >= 16 {
			n := 16 + int(binary.LittleEndian.Uint32(b))
			if n > len(b) || !yield(b[4], b[:n]) {
				return
			}
			b = b[n:]
		}
	}
}

func TestUnbufferedConnection(t *testing.T) {
	s := pipe().serve(t, nil)
	c := s.client(t, nil)
	var calls []<-chan error
	for i, size := range []int{0, 1, 64 * kib, 64 * kib, mib + 1, 2 * mib} {
		calls = append(calls, startCall(patient(t), c, "echo", noise(byte(i), size)), startCall(patient(t), c, "echo-buffers", noise(byte(i), size)))
	}
	for _, call := range calls {
		must(t, await(t, call))
	}
	must(t, s.Shutdown(patient(t)))
}

type trickle struct{ net.Conn }

func (c trickle) Read(b []byte) (int, error) { return c.Conn.Read(b[:min(len(b), 1)]) }

func TestInputOneByteAtATime(t *testing.T) {
	s := pipe().serve(t, nil)
	nc, err := s.on.dial(patient(t), "", "")
	must(t, err)
	c := NewClient(trickle{nc}, nil)
	defer c.Close()
	for _, size := range []int{0, 100, 5 * kib} {
		must(t, roundTrip(patient(t), c, "echo", noise(1, size)))
	}
}

func TestWritesAreBatched(t *testing.T) {
	const callers = 20
	var writes atomic.Int32
	proceed := make(chan struct{})
	c := pipe().serve(t, nil)
	client := c.client(t, &ClientConfig{Dial: tapped(c.on, func(b []byte) []byte {
		<-proceed
		writes.Add(1)
		return b
	}, nil)})
	var calls []<-chan error
	for range callers {
		calls = append(calls, startCall(patient(t), client, "echo", []byte{1}))
	}
	testenv.Eventually(t, func() error {
		if client.Stats().SentByStream < callers {
			return errors.New("the calls wait for the first one's write")
		}
		return nil
	})
	close(proceed)
	for _, call := range calls {
		must(t, await(t, call))
	}
	if n := writes.Load(); n > callers/2 {
		t.Errorf("%d calls took %d writes", callers, n)
	}
}

func TestSmallCallPassesAStreamedBody(t *testing.T) {
	s := pipe().serve(t, nil)
	s.HandleFunc("put", func(context.Context, []byte) ([]byte, error) { return nil, nil })
	streaming, proceed := make(chan struct{}), make(chan struct{})
	var chunks, ahead atomic.Int32
	c := s.client(t, &ClientConfig{Dial: tapped(s.on, func(b []byte) []byte {
		for kind := range frames(b) {
			switch kind {
			case callFrame:
				ahead.Store(chunks.Load())
			case dataFrame:
				n := chunks.Inc()
				if n == 1 {
					close(streaming)
					<-proceed
				}
			}
		}
		return b
	}, nil)})
	large := start(func() error {
		_, err := c.Call(patient(t), "put", make([]byte, 4*mib))
		return err
	})
	await(t, streaming)
	small := startCall(patient(t), c, "echo", []byte{1})
	testenv.Eventually(t, func() error {
		if c.Stats().SentByStream%2 == 0 {
			return errors.New("the small call has not been queued")
		}
		return nil
	})
	close(proceed)
	must(t, errors.Join(await(t, small), await(t, large)))
	if n := ahead.Load(); n > 16 {
		t.Errorf("%d of the body's 64 chunks went before the small call", n)
	}
}

func TestSmallCallPassesAHalfPulledBody(t *testing.T) {
	onCarriers(t, func(t *testing.T, on carrier) {
		s := on.serve(t, nil)
		c := s.client(t, nil)
		s.HandleBuffers("halves", func(ctx context.Context, req *Request) (Response, error) {
			body, half := make([]byte, req.Size), req.Size/2
			err := errors.Join(req.Pull(0, body[:half]), roundTrip(ctx, c, "echo", []byte{1}), req.Pull(half, body[half:]))
			return Response{Body: [][]byte{body}}, err
		})
		must(t, roundTripBuffers(patient(t), c, "halves", noise(1, 600*kib)))
	})
}

const foreign = "not a Sluice RPC peer"

func TestDialOfAForeignServer(t *testing.T) {
	dial := func(ctx context.Context, on carrier, address string, stall time.Duration) error {
		c, err := Dial(ctx, on.network, address, &ClientConfig{Config: Config{StallTimeout: stall}, Dial: on.dial})
		if err == nil {
			_ = c.Close()
		}
		return err
	}
	web := httptest.NewServer(http.NotFoundHandler())
	defer web.Close()
	wantError(t, dial(patient(t), tcp, web.Listener.Addr().String(), time.Hour), Unavailable, notSent, foreign+`; check the address, and that both ends or neither use TLS (it sent "HTTP/1.1 400`)
	wantError(t, dial(patient(t), fabric, secure.serve(t, nil).address, time.Hour), Unavailable, notSent, foreign)
	wantError(t, dial(patient(t), secure, fabric.serve(t, nil).address, time.Hour), Unavailable, notSent, "TLS handshake")

	silent, err := net.Listen("tcp", tcp.anyPort)
	must(t, err)
	defer silent.Close()
	wantError(t, dial(patient(t), tcp, silent.Addr().String(), 20*time.Millisecond), Unavailable, notSent, foreign)
	nc, err := net.Dial("tcp", silent.Addr().String())
	must(t, err)
	c := NewClient(nc, nil)
	defer c.Close()
	wantError(t, roundTrip(within(t, 20*time.Millisecond), c, "echo", nil), DeadlineExceeded, notSent, "may not be a Sluice RPC server")

	near, far := net.Pipe()
	must(t, far.Close())
	c = NewClient(near, nil)
	defer c.Close()
	wantError(t, roundTrip(patient(t), c, "echo", nil), Unavailable, notSent, "handshake")
}

func TestForeignClients(t *testing.T) {
	s := tcp.serve(t, nil)
	req, err := http.NewRequestWithContext(patient(t), http.MethodGet, "http://"+s.address, nil)
	must(t, err)
	if resp, err := new(http.Transport).RoundTrip(req); err == nil || errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("an HTTP client got %v, %v", resp, err)
	}
	must(t, roundTrip(patient(t), s.client(t, nil), "echo", nil))

	silent, err := net.Dial("tcp", tcp.serve(t, &ServerConfig{Config: Config{StallTimeout: 20 * time.Millisecond}}).address)
	if err == nil { // the reset can beat the dial
		defer silent.Close()
		must(t, silent.SetDeadline(time.Now().Add(testenv.Patience)))
		_, err = io.Copy(io.Discard, silent)
	}
	if err != nil && !errors.Is(err, syscall.ECONNRESET) {
		t.Errorf("a silent client was not dropped: %v", err)
	}
}
