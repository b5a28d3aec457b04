package rpc

import (
	"context"
	"net"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestSizeLimits(t *testing.T) {
	for _, limit := range []int{100, 100 * kib} {
		cfg := Config{MaxBodySize: int64(limit), MaxHeaderSize: kib}
		s := fabric.serve(t, &ServerConfig{Config: cfg})
		c, ctx := s.client(t, &ClientConfig{Config: cfg}), patient(t)
		s.HandleBuffers("grow", func(_ context.Context, req *Request) (Response, error) {
			return Response{Header: append(req.Header, req.Header...), Body: [][]byte{make([]byte, req.Size+1)}}, nil
		})
		header := func(method string, n int) error {
			_, err := c.CallBuffers(ctx, method, Message{Header: make([]byte, n)}, [][]byte{{0}})
			return err
		}
		wantError(t, roundTrip(ctx, c, "echo", make([]byte, limit+1)), ResourceExhausted, notSent, "server's MaxBodySize")
		wantError(t, roundTrip(ctx, c, "grow", make([]byte, limit)), ResourceExhausted, sent, "client's MaxBodySize")
		wantError(t, header("echo", kib-3), ResourceExhausted, notSent, "server's MaxHeaderSize")
		wantError(t, header("grow", kib/2+1), ResourceExhausted, sent, "client's MaxHeaderSize")
		long := strings.Repeat("x", kib+1)
		wantError(t, roundTrip(ctx, c, long, nil), ResourceExhausted, notSent, "MaxHeaderSize")
		wantError(t, roundTrip(WithMetadata(ctx, Metadata{"k": long}), c, "echo", nil), ResourceExhausted, notSent, "MaxHeaderSize")

		must(t, roundTrip(ctx, c, "echo", noise(1, limit)))
		must(t, header("echo", kib-4))
		must(t, header("grow", kib/2))
		_, err := c.CallBuffers(ctx, "grow", Message{Body: [][]byte{make([]byte, limit)}}, [][]byte{make([]byte, limit+1)})
		must(t, err)
	}
}

func TestDefaultSizeLimits(t *testing.T) {
	c := fabric.serve(t, nil).client(t, nil)
	req := Message{Header: make([]byte, 64*kib-len("echo-buffers")), Body: [][]byte{make([]byte, 64*kib)}}
	_, err := c.CallBuffers(patient(t), "echo-buffers", req, [][]byte{make([]byte, 64*kib)})
	must(t, err)
	_, err = c.CallBuffers(patient(t), "echo-buffers!", req, nil)
	wantError(t, err, ResourceExhausted, notSent, "is 65536")
	req.Header = nil
	for len(req.Body) <= 16*kib {
		req.Body = append(req.Body, req.Body[0])
	}
	_, err = c.CallBuffers(patient(t), "echo", req, nil)
	wantError(t, err, ResourceExhausted, notSent, "is 1073741824")
}

func TestCallsPastALimitWait(t *testing.T) {
	for name, tc := range map[string]struct {
		cfg        ServerConfig
		size, fits int
	}{
		"calls":          {ServerConfig{MaxCalls: 3}, 1, 3},
		"default calls":  {ServerConfig{}, 1, 1024},
		"small bodies":   {ServerConfig{MaxBytesInFlight: 25 * kib}, 10 * kib, 2},
		"large bodies":   {ServerConfig{MaxBytesInFlight: 250 * kib}, 100 * kib, 2},
		"one small body": {ServerConfig{MaxBytesInFlight: 1}, 10 * kib, 1},
		"one large body": {ServerConfig{MaxBytesInFlight: kib}, 100 * kib, 1},
	} {
		t.Run(name, func(t *testing.T) {
			s := fabric.serve(t, &tc.cfg)
			c, g, req := s.client(t, nil), s.gate("wait"), noise(1, tc.size)
			ctx := patient(t)
			first, cancel := context.WithCancel(ctx)
			cancelled := startCall(first, c, "wait", req)
			await(t, g.entered)
			var calls []<-chan error
			for range tc.fits + 1 {
				calls = append(calls, startCall(ctx, c, "wait", req))
			}
			for range tc.fits - 1 {
				await(t, g.entered)
			}
			err := roundTrip(within(t, 50*time.Millisecond), c, "wait", req)
			if CodeOf(err) != DeadlineExceeded || len(g.entered) > 0 {
				t.Errorf("past the limit, %d handlers ran, and a call gave %v", len(g.entered), err)
			}
			if tc.size <= 64*kib {
				wantError(t, err, DeadlineExceeded, notSent, "")
				if n := s.Stats().Calls; n != uint64(tc.fits) {
					t.Errorf("the server holds %d calls", n)
				}
			} else if st := s.Stats(); st.ReceivedByStream+st.ReceivedByRead != uint64(tc.fits*tc.size) {
				t.Errorf("the server took in more than fits: %+v", st)
			}
			// A cancellation gets through a full connection, and makes room.
			cancel()
			wantError(t, await(t, cancelled), Canceled, sent, "")
			await(t, g.entered)
			g.open()
			for _, call := range calls {
				must(t, await(t, call))
			}
		})
	}
}

func TestUnpulledRepliesHoldUpNewCalls(t *testing.T) {
	s := tcp.serve(t, &ServerConfig{MaxBytesInFlight: 100 * kib})
	g, req := s.gate("wait"), noise(1, 80*kib)
	s.HandleFunc("get", func(context.Context, []byte) ([]byte, error) { return req, nil })
	g.open()
	// The tap drops every pull, so the replies stay with the server.
	pulls := make(chan struct{}, 2)
	c := s.client(t, &ClientConfig{Dial: tapped(tcp, func(b []byte) (kept []byte) {
		for kind, frame := range frames(b) {
			if kind == pullFrame {
				pulls <- struct{}{}
			} else {
				kept = append(kept, frame...)
			}
		}
		return kept
	}, nil)})
	ctx, cancel := context.WithCancel(patient(t))
	defer cancel()
	for range 2 {
		startCall(ctx, c, "get", nil)
		await(t, pulls)
	}
	s.markQuick("wait")
	wantError(t, roundTrip(within(t, 200*time.Millisecond), c, "wait", nil), DeadlineExceeded, sent, "")
	if len(g.entered) > 0 {
		t.Error("a handler ran while too many bytes of replies were waiting")
	}
	call := startCall(patient(t), c, "wait", nil)
	cancel()
	must(t, await(t, call))
}

func TestOneLargeReplyHoldsUpNoCall(t *testing.T) {
	inBubble(t, ServerConfig{MaxBytesInFlight: mib}, func(t *testing.T, s *service) {
		s.HandleBuffers("get", func(context.Context, *Request) (Response, error) { return Response{Body: vast(2)}, nil })
		c := s.withholding(t, pullFrame, 0)
		startCall(t.Context(), c, "get", nil)
		synctest.Wait()
		must(t, roundTrip(within(t, time.Second), c, "echo", nil))
	})
}

func TestInvalidSettings(t *testing.T) {
	for name, cfg := range map[string]Config{
		"MaxBodySize": {MaxBodySize: -1}, "MaxHeaderSize": {MaxHeaderSize: 1}, "StallTimeout": {StallTimeout: -1},
	} {
		wantInvalidServer(t, name, ServerConfig{Config: cfg})
		wantInvalidClient(t, name, ClientConfig{Config: cfg})
	}
	wantInvalidServer(t, "MaxCalls", ServerConfig{MaxCalls: -1})
	wantInvalidServer(t, "MaxBytesInFlight", ServerConfig{MaxBytesInFlight: -1})
	wantInvalidClient(t, "Compression", ClientConfig{Compression: 9})

	c := NewClient(nil, nil)
	wantError(t, roundTrip(patient(t), c, "echo", nil), InvalidArgument, notSent, "nil connection")
	must(t, c.Close())
}

func wantInvalidServer(t *testing.T, name string, cfg ServerConfig) {
	t.Helper()
	if err := NewServer(&cfg).Serve(newPipeListener()); !strings.Contains(err.Error(), name) {
		t.Errorf("with an invalid %s, Serve gave %v", name, err)
	}
}

func wantInvalidClient(t *testing.T, name string, cfg ClientConfig) {
	t.Helper()
	cfg.Dial = newPipeListener().dial
	if _, err := Dial(patient(t), "", "", &cfg); err == nil || !strings.Contains(err.Error(), name) {
		t.Errorf("with an invalid %s, Dial gave %v", name, err)
	}
	near, far := net.Pipe()
	defer far.Close()
	c := NewClient(near, &cfg)
	wantError(t, roundTrip(patient(t), c, "echo", nil), InvalidArgument, notSent, name)
	must(t, c.Close())
}
