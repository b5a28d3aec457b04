package rpc

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"strconv"
	"sync"
	"testing"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/race"
	"github.com/sluice-rdma/sluice/internal/testenv"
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

// A manualDeadline reports a deadline that the test sets, and ends only when its
// parent does. So a call with it is sent however slow the machine is.
type manualDeadline struct {
	context.Context
	at *atomic.Time
}

func (c manualDeadline) Deadline() (time.Time, bool) { return c.at.Load(), true }

func TestDeadlineReachesTheHandler(t *testing.T) {
	onCarriers(t, func(t *testing.T, on carrier) {
		s := on.serve(t, &ServerConfig{Config: Config{StallTimeout: 24 * time.Hour}}) // to which an hour is near
		c, g := s.client(t, nil), s.gate("wait")
		// begin returns a call's outcome and its handler's context, whose deadline it checks.
		begin := func(ctx manualDeadline) (<-chan error, context.Context) {
			began, want := time.Now(), ctx.at.Load()
			call := startCall(ctx, c, "wait", nil)
			remote := await(t, g.entered)
			got, ok := remote.Deadline()
			if late := got.Sub(want); !ok || late < 0 || late > time.Since(began) {
				t.Fatalf("the handler's deadline is %v, and the caller's %v", got, want)
			}
			return call, remote
		}

		// The caller never gives up, so only the server's own timer can end this call.
		call, remote := begin(manualDeadline{context.Background(), atomic.NewTime(time.Now().Add(time.Millisecond))})
		wantError(t, await(t, call), DeadlineExceeded, sent, "")
		if !errors.Is(remote.Err(), context.DeadlineExceeded) {
			t.Errorf("the handler's context ended with %v", remote.Err())
		}

		// If the caller's deadline passes first, the handler is left to its own, so
		// that it does not see a cancellation.
		parent, cancel := context.WithCancel(context.Background())
		defer cancel()
		ctx := manualDeadline{parent, atomic.NewTime(time.Now().Add(time.Hour))}
		call, remote = begin(ctx)
		ctx.at.Store(time.Now())
		cancel()
		wantError(t, await(t, call), Canceled, sent, "")
		must(t, roundTrip(patient(t), c, "echo", nil)) // the server has read the call's end by now
		if remote.Err() != nil {
			t.Errorf("before its deadline, the handler's context ended with %v", remote.Err())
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
		wantError(t, err, Canceled, sent, "enough")
		if !errors.Is(err, context.Canceled) || !errors.Is(err, cause) {
			t.Errorf("%v does not match its causes", err)
		}
		await(t, child.Done())
		must(t, roundTrip(patient(t), c, "echo", nil))

		wantError(t, roundTrip(ctx, c, "wait", nil), Canceled, notSent, "enough")
		wantError(t, roundTrip(within(t, -1), c, "wait", nil), DeadlineExceeded, notSent, "")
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
	wantError(t, await(t, call), Canceled, sent, "")
}

func TestMetadataHeaderAndPeer(t *testing.T) {
	onCarriers(t, func(t *testing.T, on carrier) {
		s := on.serve(t, nil)
		var local net.Addr
		c := s.client(t, &ClientConfig{Dial: func(ctx context.Context, network, address string) (net.Conn, error) {
			nc, err := on.dial(ctx, network, address)
			if err == nil {
				local = nc.LocalAddr()
			}
			return nc, err
		}})
		g := s.gate("see")
		g.open()
		s.HandleFunc("forward", func(ctx context.Context, req []byte) ([]byte, error) { return c.Call(ctx, "see", req) })

		ctx := WithMetadata(patient(t), Metadata{"a": "old", "": "no key"})
		ctx = WithMetadata(ctx, Metadata{"a": "new", "\x00\xff": ""})
		must(t, roundTrip(ctx, c, "see", nil))
		remote := await(t, g.entered)
		if got := IncomingMetadata(remote); !maps.Equal(got, Metadata{"a": "new", "": "no key", "\x00\xff": ""}) {
			t.Errorf("the handler got the metadata %q", got)
		}
		if got := PeerAddr(remote); got.String() != local.String() {
			t.Errorf("the handler's peer is %v, want %v", got, local)
		}
		if remote.Err() == nil {
			t.Error("a handler's context outlived its call")
		}
		must(t, roundTrip(ctx, c, "forward", nil))
		if got := IncomingMetadata(await(t, g.entered)); got != nil {
			t.Errorf("the metadata %q was passed on", got)
		}
		if PeerAddr(ctx) != nil || IncomingMetadata(ctx) != nil {
			t.Error("a caller's context looks like a handler's")
		}
		reply, err := c.CallBuffers(ctx, "echo-buffers", Message{Header: []byte("head")}, nil)
		if err != nil || string(reply.Header) != "head" || reply.Size != 0 {
			t.Errorf("got %+v, %v", reply, err)
		}
	})
}

func TestStatusCrossesTheWire(t *testing.T) {
	s := fabric.serve(t, nil)
	c := s.client(t, nil)
	unsent := roundTrip(patient(t), c, "missing", nil)
	wantError(t, unsent, Unimplemented, notSent, `"missing"`)
	for _, tc := range []struct {
		err  error
		code Code
		text string
	}{
		{Errorf(NotFound, "no key %d", 7), NotFound, "rpc: not found: no key 7"},
		{Errorf(1<<32-1, "own"), 1<<32 - 1, "code 4294967295: own"},
		{Errorf(OK, "still an error"), Unknown, "still an error"},
		{fmt.Errorf("opening: %w", Errorf(PermissionDenied, "no")), PermissionDenied, "opening"},
		{errors.New("plain"), Unknown, "plain"},
		{errors.New(string(make([]byte, 200*kib))), Unknown, "\x00"},
		{context.Canceled, Canceled, ""},
		{context.DeadlineExceeded, DeadlineExceeded, ""},
		{(*Error)(nil), Internal, "*rpc.Error"},
		{unsent, Unimplemented, "missing"}, // this handler did run
	} {
		s.HandleFunc("fail", func(context.Context, []byte) ([]byte, error) { return []byte("ignored"), tc.err })
		reply, err := c.Call(patient(t), "fail", nil)
		wantError(t, err, tc.code, sent, tc.text)
		if reply != nil || CodeOf(err) != tc.code {
			t.Errorf("got %q with the code %v", reply, CodeOf(err))
		}
	}
	s.HandleFunc("fail", nil)
	wantError(t, roundTrip(patient(t), c, "fail", make([]byte, mib)), Unimplemented, notSent, `"fail"`)
}

func TestInterceptors(t *testing.T) {
	type userKey struct{}
	s := fabric.serve(t, &ServerConfig{Config: Config{Interceptor: func(ctx context.Context, method string, next func(context.Context) error) error {
		user := IncomingMetadata(ctx)["user"]
		if method == "secret" {
			return Errorf(PermissionDenied, "not for %s", user)
		}
		return errors.Join(next(context.WithValue(ctx, userKey{}, user)), ctx.Err())
	}}})
	errLocal := errors.New("refused here")
	var codes []Code
	c := s.client(t, &ClientConfig{Config: Config{Interceptor: func(ctx context.Context, method string, next func(context.Context) error) error {
		if method == "local" {
			return errLocal
		}
		err := next(WithMetadata(ctx, Metadata{"user": "ada"}))
		codes = append(codes, CodeOf(err))
		return err
	}}})
	secret, see := s.gate("secret"), s.gate("see")
	see.open()
	must(t, roundTrip(patient(t), c, "see", nil))
	if ctx := await(t, see.entered); ctx.Value(userKey{}) != "ada" || PeerAddr(ctx) == nil {
		t.Error("the handler did not get the interceptor's context")
	}
	must(t, roundTripBuffers(patient(t), c, "echo-buffers", noise(1, 10)))
	must(t, roundTripBuffers(patient(t), c, "echo-buffers", noise(1, 300*kib)))
	wantError(t, roundTrip(patient(t), c, "secret", make([]byte, mib)), PermissionDenied, sent, "not for ada")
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
	s := fabric.serve(t, &ServerConfig{Config: Config{Interceptor: func(ctx context.Context, _ string, next func(context.Context) error) error {
		entered <- ctx
		return next(context.WithoutCancel(ctx))
	}}})
	gone := make(chan struct{})
	s.HandleBuffers("late", func(_ context.Context, req *Request) (Response, error) {
		<-gone
		pulled <- req.Pull(0, make([]byte, req.Size))
		return Response{}, nil
	})
	ctx, cancel := context.WithCancel(patient(t))
	call := startCall(ctx, s.client(t, nil), "late", make([]byte, mib))
	await(t, entered)
	cancel()
	wantError(t, await(t, call), Canceled, sent, "")
	close(gone)
	wantError(t, await(t, pulled), Canceled, sent, "")
}

func TestCancellingAtAnyMomentSparesOtherCalls(t *testing.T) {
	onCarriers(t, func(t *testing.T, on carrier) {
		c := on.serve(t, &ServerConfig{MaxCalls: 3}).client(t, nil)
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
					if err := roundTrip(ctx, c, "echo", req); err != nil && CodeOf(err) != Canceled {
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
	if race.Enabled || testenv.Modelled() {
		t.Skip("the race detector allocates, and so does the model of a card")
	}
	for _, on := range []carrier{fabric, tcp} {
		s := on.serve(t, nil)
		c, req, ctx := s.client(t, nil), noise(1, 64), patient(t)
		call := func() { must(t, roundTrip(ctx, c, "echo", req)) }
		if n := testenv.Allocs(call); n > 4 {
			t.Errorf("on %s, a small call makes %v allocations", on.name, n)
		}
	}
}

func TestSmallCallAllocatesLittleBesidesItsBodies(t *testing.T) {
	if race.Enabled || testenv.Modelled() {
		t.Skip("the race detector allocates, and so does the model of a card")
	}
	const calls, size = 1000, 64
	c, req, ctx := fabric.serve(t, nil).client(t, nil), noise(1, size), patient(t)
	batch := func() {
		for range calls {
			must(t, roundTrip(ctx, c, "echo", req))
		}
	}
	batch()
	if besides := allocatedBy(batch)/calls - 2*size; besides > 256 {
		t.Errorf("a call allocates %d bytes besides its two bodies", besides)
	}
}

func TestWhatAHandlerKeepsStaysItsOwn(t *testing.T) {
	s := fabric.serve(t, nil)
	var mu sync.Mutex // the race detector cannot see that the calls take turns
	var oldCtx context.Context
	var oldReq *Request
	s.HandleBuffers("keep", func(ctx context.Context, req *Request) (Response, error) {
		mu.Lock()
		defer mu.Unlock()
		if oldCtx == nil {
			oldCtx, oldReq = ctx, req
			return Response{}, nil
		}
		if id, size := IncomingMetadata(oldCtx)["call"], InfoOf(oldCtx).RequestSize; id != "1" || size != 1 || oldCtx.Err() == nil {
			t.Errorf("the first call's context is that of call %q with %d bytes, and has the error %v", id, size, oldCtx.Err())
		}
		wantError(t, Reserve(oldCtx, 1), FailedPrecondition, sent, "after its handler returned")
		wantError(t, oldReq.Pull(0, make([]byte, 1)), InvalidArgument, sent, "after its handler returned")
		return Response{}, nil
	})
	c := s.client(t, nil)
	for i := 1; i <= 20; i++ {
		ctx := WithMetadata(patient(t), Metadata{"call": strconv.Itoa(i)})
		_, err := c.Call(ctx, "keep", make([]byte, i))
		must(t, err)
	}
}
