package rpc

import (
	"context"
	"errors"
	"net"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/atomic"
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
		"large bodies":   {ServerConfig{MaxBytesInFlight: 250 * kib}, 100 * kib, 2},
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

func TestUnreadRepliesHoldUpOnlyCallsLikeThem(t *testing.T) {
	inBubble(t, ServerConfig{MaxBytesInFlight: 200 * kib}, func(t *testing.T, s *service) {
		var runs atomic.Int32
		s.HandleFunc("get", func(context.Context, []byte) ([]byte, error) {
			runs.Inc()
			return make([]byte, 80*kib), nil
		})
		c, g := s.frozenClient(t), s.gate("wait")
		var calls []<-chan error
		for range 4 {
			s.markQuick("get")
			calls = append(calls, startCall(t.Context(), c, "get", nil))
			synctest.Wait()
		}
		startCall(t.Context(), c, "wait", nil)
		<-g.entered
		if n := runs.Load(); n != 2 {
			t.Errorf("%d handlers have run, and there is room for two replies", n)
		}
		c.current.Load().conn.(*freezer).thaw()
		for _, call := range calls {
			if err := <-call; !errors.Is(err, errChanged) {
				t.Error(err)
			}
		}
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
