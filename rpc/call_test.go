package rpc_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/internal/race"
	"github.com/sluice-rdma/sluice/internal/testenv"
	"github.com/sluice-rdma/sluice/rpc"
)

func TestConcurrentCalls(t *testing.T) {
	onCarriers(t, func(t *testing.T, on carrier) {
		c := on.serve(t, nil).client(t, nil)
		rounds := 60
		if testenv.InVM() {
			rounds = 20
		}
		var callers []<-chan error
		for i := range 32 {
			callers = append(callers, start(func() (err error) {
				ctx := patient(t)
				for n := 0; n < rounds && err == nil; n++ {
					if req := noise(byte(i), n*7); n%2 == 0 {
						err = roundTrip(context.Background(), c, "echo", req)
					} else {
						err = roundTripBuffers(ctx, c, "echo-buffers", req)
					}
				}
				return err
			}))
		}
		for _, done := range callers {
			must(t, await(t, done))
		}
	})
}

// A call that is made while other callers are waking waits for theirs to join it.
// Here none of them calls again, and nothing else is sent that could take it along.
func TestABatchGoesThoughNoCallFillsIt(t *testing.T) {
	c := fabric.serve(t, nil).client(t, nil)
	ctx := patient(t)
	for round := range 100 {
		var callers [8]<-chan error
		for i := range callers {
			callers[i] = start(func() error {
				if err := roundTrip(ctx, c, "echo", noise(byte(i), 10)); err != nil || i != round%len(callers) {
					return err
				}
				return roundTrip(ctx, c, "echo", nil)
			})
		}
		for _, done := range callers {
			must(t, await(t, done))
		}
	}
}

func TestCallsFinishInAnyOrder(t *testing.T) {
	onCarriers(t, func(t *testing.T, on carrier) {
		s := on.serve(t, nil)
		c := s.client(t, nil)
		var gates [4]*gate
		var calls [4]<-chan error
		for i := range gates {
			gates[i] = s.gate(fmt.Sprint(i))
			calls[i] = startCall(patient(t), c, fmt.Sprint(i), noise(byte(i), 10))
			await(t, gates[i].entered)
		}
		for _, i := range []int{2, 3, 0, 1} {
			gates[i].open()
			must(t, await(t, calls[i]))
		}
	})
}

func TestDeadlineReachesTheHandler(t *testing.T) {
	onCarriers(t, func(t *testing.T, on carrier) {
		s := on.serve(t, nil)
		c, g := s.client(t, nil), s.gate("wait")
		for range 10 {
			ctx := within(t, 20*time.Millisecond)
			err := roundTrip(ctx, c, "wait", nil)
			if !errors.Is(err, context.DeadlineExceeded) {
				t.Fatalf("the call ended with %v", err)
			}
			if errors.Is(err, rpc.ErrNotSent) {
				continue
			}
			remote := await(t, g.entered)
			await(t, remote.Done())
			want, _ := ctx.Deadline()
			if got, ok := remote.Deadline(); !ok || got.Before(want) || got.After(time.Now()) || !errors.Is(remote.Err(), context.DeadlineExceeded) {
				t.Fatalf("the handler's deadline was %v after the caller's, and its context ended with %v", got.Sub(want), remote.Err())
			}
		}
	})
}

func TestCancellationReachesTheHandler(t *testing.T) {
	onCarriers(t, func(t *testing.T, on carrier) {
		s := on.serve(t, nil)
		c, g := s.client(t, nil), s.gate("wait")
		ctx, cancel := context.WithCancelCause(context.Background())
		call := startCall(ctx, c, "wait", nil)
		remote := await(t, g.entered)
		if _, ok := remote.Deadline(); ok || remote.Err() != nil {
			t.Error("the handler's context has a deadline, or has ended")
		}
		child, stop := context.WithCancel(remote)
		defer stop()
		cause := errors.New("enough")
		cancel(cause)
		err := await(t, call)
		if wantError(t, err, rpc.Canceled, sent, "enough"); !errors.Is(err, context.Canceled) || !errors.Is(err, cause) {
			t.Errorf("%v does not match its causes", err)
		}
		await(t, child.Done())
		must(t, roundTrip(patient(t), c, "echo", nil))

		wantError(t, roundTrip(ctx, c, "wait", nil), rpc.Canceled, notSent, "enough")
		wantError(t, roundTrip(within(t, -1), c, "wait", nil), rpc.DeadlineExceeded, notSent, "")
	})
}

// A group of calls is often cancelled with the error of the first that fails.
func TestCauseDoesNotMakeACallLookUnsent(t *testing.T) {
	s := fabric.serve(t, nil)
	c, g := s.client(t, nil), s.gate("wait")
	ctx, cancel := context.WithCancelCause(patient(t))
	call := startCall(ctx, c, "wait", nil)
	await(t, g.entered)
	cancel(roundTrip(ctx, c, "missing", nil))
	wantError(t, await(t, call), rpc.Canceled, sent, "")
}

func TestMetadataHeaderAndPeer(t *testing.T) {
	onCarriers(t, func(t *testing.T, on carrier) {
		s := on.serve(t, nil)
		var local net.Addr
		c := s.client(t, &rpc.ClientConfig{Dial: func(ctx context.Context, network, address string) (net.Conn, error) {
			nc, err := on.dial(ctx, network, address)
			if err == nil {
				local = nc.LocalAddr()
			}
			return nc, err
		}})
		g := s.gate("see")
		g.open()
		s.HandleFunc("forward", func(ctx context.Context, req []byte) ([]byte, error) { return c.Call(ctx, "see", req) })

		ctx := rpc.WithMetadata(patient(t), rpc.Metadata{"a": "old", "": "no key"})
		ctx = rpc.WithMetadata(ctx, rpc.Metadata{"a": "new", "\x00\xff": ""})
		must(t, roundTrip(ctx, c, "see", nil))
		remote := await(t, g.entered)
		if got := rpc.IncomingMetadata(remote); !maps.Equal(got, rpc.Metadata{"a": "new", "": "no key", "\x00\xff": ""}) {
			t.Errorf("the handler got the metadata %q", got)
		}
		if got := rpc.PeerAddr(remote); got.String() != local.String() {
			t.Errorf("the handler's peer is %v, want %v", got, local)
		}
		if remote.Err() == nil {
			t.Error("a handler's context outlived its call")
		}
		must(t, roundTrip(ctx, c, "forward", nil))
		if got := rpc.IncomingMetadata(await(t, g.entered)); got != nil {
			t.Errorf("the metadata %q was passed on", got)
		}
		if rpc.PeerAddr(ctx) != nil || rpc.IncomingMetadata(ctx) != nil {
			t.Error("a caller's context looks like a handler's")
		}
		reply, err := c.CallBuffers(ctx, "echo-buffers", rpc.Message{Header: []byte("head")}, nil)
		if err != nil || string(reply.Header) != "head" || reply.Size != 0 {
			t.Errorf("got %+v, %v", reply, err)
		}
	})
}

func TestStatusCrossesTheWire(t *testing.T) {
	s := fabric.serve(t, nil)
	c := s.client(t, nil)
	unsent := roundTrip(patient(t), c, "missing", nil)
	wantError(t, unsent, rpc.Unimplemented, notSent, `"missing"`)
	for _, tc := range []struct {
		err  error
		code rpc.Code
		text string
	}{
		{rpc.Errorf(rpc.NotFound, "no key %d", 7), rpc.NotFound, "rpc: not found: no key 7"},
		{rpc.Errorf(1<<32-1, "own"), 1<<32 - 1, "code 4294967295: own"},
		{rpc.Errorf(rpc.OK, "still an error"), rpc.Unknown, "still an error"},
		{fmt.Errorf("opening: %w", rpc.Errorf(rpc.PermissionDenied, "no")), rpc.PermissionDenied, "opening"},
		{errors.New("plain"), rpc.Unknown, "plain"},
		{errors.New(string(make([]byte, 200*kib))), rpc.Unknown, "\x00"},
		{context.Canceled, rpc.Canceled, ""},
		{context.DeadlineExceeded, rpc.DeadlineExceeded, ""},
		{(*rpc.Error)(nil), rpc.Internal, "*rpc.Error"},
		{unsent, rpc.Unimplemented, "missing"}, // this handler did run
	} {
		s.HandleFunc("fail", func(context.Context, []byte) ([]byte, error) { return []byte("ignored"), tc.err })
		reply, err := c.Call(patient(t), "fail", nil)
		if wantError(t, err, tc.code, sent, tc.text); reply != nil || rpc.CodeOf(err) != tc.code {
			t.Errorf("got %q with the code %v", reply, rpc.CodeOf(err))
		}
	}
	s.HandleFunc("fail", nil)
	wantError(t, roundTrip(patient(t), c, "fail", make([]byte, mib)), rpc.Unimplemented, notSent, `"fail"`)
}

func TestInterceptors(t *testing.T) {
	type userKey struct{}
	s := fabric.serve(t, &rpc.ServerConfig{Config: rpc.Config{Interceptor: func(ctx context.Context, method string, next func(context.Context) error) error {
		user := rpc.IncomingMetadata(ctx)["user"]
		if method == "secret" {
			return rpc.Errorf(rpc.PermissionDenied, "not for %s", user)
		}
		return errors.Join(next(context.WithValue(ctx, userKey{}, user)), ctx.Err())
	}}})
	errLocal := errors.New("refused here")
	var codes []rpc.Code
	c := s.client(t, &rpc.ClientConfig{Config: rpc.Config{Interceptor: func(ctx context.Context, method string, next func(context.Context) error) error {
		if method == "local" {
			return errLocal
		}
		err := next(rpc.WithMetadata(ctx, rpc.Metadata{"user": "ada"}))
		codes = append(codes, rpc.CodeOf(err))
		return err
	}}})
	secret, see := s.gate("secret"), s.gate("see")
	see.open()
	must(t, roundTrip(patient(t), c, "see", nil))
	if ctx := await(t, see.entered); ctx.Value(userKey{}) != "ada" || rpc.PeerAddr(ctx) == nil {
		t.Error("the handler did not get the interceptor's context")
	}
	must(t, roundTripBuffers(patient(t), c, "echo-buffers", noise(1, 10)))
	must(t, roundTripBuffers(patient(t), c, "echo-buffers", noise(1, 300*kib)))
	wantError(t, roundTrip(patient(t), c, "secret", make([]byte, mib)), rpc.PermissionDenied, sent, "not for ada")
	if err := roundTrip(patient(t), c, "local", nil); !errors.Is(err, errLocal) {
		t.Errorf("got %v", err)
	}
	if got := fmt.Sprint(codes); got != "[ok ok ok permission denied]" || len(secret.entered) > 0 || s.Stats().Calls != 4 {
		t.Errorf("the client saw %s, and the server %d calls", got, s.Stats().Calls)
	}
}

// A cancelled caller no longer serves its body, whatever context the handler has.
func TestPullEndsWithItsCallUnderADetachedContext(t *testing.T) {
	entered, pulled := make(chan context.Context, 1), make(chan error, 1)
	s := fabric.serve(t, &rpc.ServerConfig{Config: rpc.Config{Interceptor: func(ctx context.Context, _ string, next func(context.Context) error) error {
		entered <- ctx
		return next(context.WithoutCancel(ctx))
	}}})
	gone := make(chan struct{})
	s.HandleBuffers("late", func(_ context.Context, req *rpc.Request) (rpc.Response, error) {
		<-gone
		pulled <- req.Pull(0, make([]byte, req.Size))
		return rpc.Response{}, nil
	})
	ctx, cancel := context.WithCancel(patient(t))
	call := startCall(ctx, s.client(t, nil), "late", make([]byte, mib))
	await(t, entered)
	cancel()
	wantError(t, await(t, call), rpc.Canceled, sent, "")
	close(gone)
	wantError(t, await(t, pulled), rpc.Canceled, sent, "")
}

func TestCancellingAtAnyMomentSparesOtherCalls(t *testing.T) {
	onCarriers(t, func(t *testing.T, on carrier) {
		c := on.serve(t, &rpc.ServerConfig{MaxCalls: 3}).client(t, nil)
		rounds := 40
		if testenv.InVM() {
			rounds = 10
		}
		var wg sync.WaitGroup
		for i, size := range []int{0, 64, 64, 5 * kib, 70 * kib, 300 * kib} {
			wg.Go(func() {
				req := noise(byte(i), size)
				for n := range rounds {
					ctx, cancel := context.WithCancel(context.Background())
					time.AfterFunc(time.Duration(n*n)*10*time.Millisecond/time.Duration(rounds*rounds), cancel)
					if err := roundTrip(ctx, c, "echo", req); err != nil && rpc.CodeOf(err) != rpc.Canceled {
						t.Errorf("a cancelled call of %d bytes: %v", size, err)
					}
					if err := roundTrip(patient(t), c, "echo", req[:min(size, 64)]); err != nil {
						t.Errorf("the call after it: %v", err)
					}
				}
			})
		}
		wg.Wait()
	})
}

// The count covers both ends, so each is within it.
func TestSmallCallAllocations(t *testing.T) {
	if race.Enabled {
		t.Skip("the race detector allocates")
	}
	runs := 300
	if testenv.InVM() {
		runs = 30
	}
	for _, on := range []carrier{fabric, tcp} {
		s := on.serve(t, nil)
		c, req, ctx := s.client(t, nil), noise(1, 64), patient(t)
		call := func() { must(t, roundTrip(ctx, c, "echo", req)) }
		if n := testing.AllocsPerRun(runs, call); n > 4 {
			t.Errorf("on %s, a small call makes %v allocations", on.name, n)
		}
	}
}
