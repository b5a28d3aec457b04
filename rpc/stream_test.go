package rpc

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"slices"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/internal/testenv"
)

// onStreamCarriers adds a connection with no buffer to the carriers.
func onStreamCarriers(t *testing.T, test func(*testing.T, carrier)) {
	onCarriers(t, test)
	if !testenv.InVM() && !testenv.Modelled() {
		t.Run("pipe", func(t *testing.T) { test(t, pipe()) })
	}
}

// serveStreams adds the method "echo-stream", and returns a client too.
func (on carrier) serveStreams(t *testing.T, server ServerConfig, client ClientConfig) (*service, *Client) {
	t.Helper()
	server.TrustPeers, client.TrustPeers = readConfig().TrustPeers, readConfig().TrustPeers
	s := on.serve(t, &server)
	s.HandleStream("echo-stream", echoStream)
	return s, s.client(t, &client)
}

func echoStream(_ context.Context, st *Stream) error {
	for {
		msg, err := st.Recv()
		if err == io.EOF {
			return nil
		}
		if err == nil {
			err = st.Send(msg)
		}
		if err != nil {
			return err
		}
	}
}

func openStream(ctx context.Context, t *testing.T, c *Client, method string) *Stream {
	t.Helper()
	st, err := c.OpenStream(ctx, method)
	must(t, err)
	return st
}

// A streamPair is both ends of one stream. Its handler returns what is sent to result.
type streamPair struct {
	client, server *Stream
	handlerCtx     context.Context
	cancel         context.CancelFunc
	result         chan error
}

func (s *service) streamPair(ctx context.Context, t *testing.T, c *Client) *streamPair {
	t.Helper()
	p, entered := &streamPair{result: make(chan error, 1)}, make(chan struct{})
	s.HandleStream("pair", func(ctx context.Context, st *Stream) error {
		p.server, p.handlerCtx = st, ctx
		close(entered)
		select {
		case err := <-p.result:
			return err
		case <-t.Context().Done():
			return nil
		}
	})
	ctx, p.cancel = context.WithCancel(ctx)
	t.Cleanup(p.cancel)
	p.client = openStream(ctx, t, c, "pair")
	await(t, entered)
	return p
}

func sendPatterns(st *Stream, sizes ...int) error {
	for i, size := range sizes {
		msg := patterned(int64(i), size)
		if err := st.Send(msg); err != nil {
			return err
		}
		clear(msg) // which is the caller's again
	}
	return nil
}

func recvPatterns(st *Stream, sizes ...int) error {
	for i, size := range sizes {
		msg, err := st.Recv()
		if err != nil {
			return fmt.Errorf("message %d: %w", i, err)
		}
		if len(msg) != size || !holdsPattern(int64(i), msg) {
			return fmt.Errorf("message %d has %d bytes, which are not the %d that were sent", i, len(msg), size)
		}
	}
	return nil
}

// echoPatterns sends and receives at once.
func echoPatterns(st *Stream, sizes ...int) error {
	sending := start(func() error { return sendPatterns(st, sizes...) })
	return errors.Join(recvPatterns(st, sizes...), <-sending)
}

func recvError(st *Stream) error {
	_, err := st.Recv()
	return err
}

func wantEOF(t *testing.T, err error) {
	t.Helper()
	if err != io.EOF {
		t.Errorf("got %v, want io.EOF", err)
	}
}

// wantNothingHeld waits until neither end has anything left of its streams.
func wantNothingHeld(t *testing.T, s *service, c *Client) {
	t.Helper()
	testenv.Eventually(t, func() error {
		client := c.current.Load()
		client.mu.Lock()
		held := int64(client.slots.len + len(client.streams) + len(client.sources) + len(client.pulls) + len(client.exposing))
		client.mu.Unlock()
		s.mu.Lock()
		defer s.mu.Unlock()
		for ss := range s.sessions {
			ss.mu.Lock()
			held += int64(ss.calls.len+len(ss.streams)+len(ss.sources)+len(ss.pulls)+len(ss.exposing)+ss.openStreams) + ss.arrivals.held
			ss.mu.Unlock()
		}
		if memory := s.memory.inUse(); held != 0 || memory != 0 {
			return fmt.Errorf("%d things and %d bytes are still held", held, memory)
		}
		return nil
	})
}

func repeated(n, size int) []int { return slices.Repeat([]int{size}, n) }

// fillWindow sends messages of size until Send waits, and returns that Send's end.
func fillWindow(t *testing.T, st *Stream, size int) <-chan error {
	t.Helper()
	ended := start(func() error {
		for msg := make([]byte, size); ; {
			if err := st.Send(msg); err != nil {
				return err
			}
		}
	})
	until(t, "the stream is full", func() bool {
		st.mu.Lock()
		defer st.mu.Unlock()
		return st.inFlight+costOfMessage(0, int64(size)) > streamWindow || st.copied == maxCopied
	})
	return ended
}

func TestStreamCarriesBothWaysBesideCalls(t *testing.T) {
	sizes := append([]int{0, 1, chunkSize, chunkSize + 1, 300 * kib, 7, 0}, repeated(600, 500)...)
	if !testenv.InVM() {
		sizes = append(sizes, maxCopied+1, 2)
	}
	onStreamCarriers(t, func(t *testing.T, on carrier) {
		s, c := on.serveStreams(t, ServerConfig{}, ClientConfig{})
		a, b := openStream(patient(t), t, c, "echo-stream"), openStream(patient(t), t, c, "echo-stream")
		first, second := start(func() error { return echoPatterns(a, sizes...) }), start(func() error { return echoPatterns(b, sizes[2:]...) })
		mustEcho(t, c, 8)
		mustEcho(t, c, 300*kib)
		must(t, errors.Join(await(t, first), await(t, second)))
		for _, st := range []*Stream{a, b} {
			must(t, errors.Join(st.CloseSend(), st.CloseSend()))
			wantError(t, st.Send(nil), FailedPrecondition, sent, "CloseSend")
			wantEOF(t, recvError(st))
			wantEOF(t, recvError(st))
		}
		wantNothingHeld(t, s, c)
		if got := c.Stats(); got.Calls != 4 || got.Errors != 0 || s.Stats().Errors != 0 {
			t.Errorf("%+v", got)
		}
	})
}

func TestStreamThatNobodyReads(t *testing.T) {
	onStreamCarriers(t, func(t *testing.T, on carrier) {
		s, c := on.serveStreams(t, ServerConfig{MaxCalls: 1}, ClientConfig{})
		before := liveHeap()
		var pairs []*streamPair
		var senders []<-chan error
		for _, size := range []int{0, chunkSize, chunkSize + 1, mib} {
			p := s.streamPair(patient(t), t, c)
			pairs, senders = append(pairs, p), append(senders, fillWindow(t, p.client, size), fillWindow(t, p.server, size))
		}
		mustEcho(t, c, 300*kib)
		must(t, echoPatterns(openStream(pairs[0].handlerCtx, t, c, "echo-stream"), 1, 300*kib, chunkSize))
		if live := liveHeap(); live > before+20*mib {
			t.Errorf("eight full directions hold %d KiB", (live-before)/kib)
		}
		if n := pairs[2].client.sent.Load() / (chunkSize + 1); n != maxCopies {
			t.Errorf("%d large messages are open", n)
		}
		for i, p := range pairs {
			p.cancel()
			wantError(t, await(t, senders[2*i]), Canceled, sent, "")
			wantError(t, await(t, senders[2*i+1]), Canceled, sent, "")
			p.result <- nil
		}
		wantNothingHeld(t, s, c)
	})
}

func TestStreamsThatAreIdleHoldNoMemory(t *testing.T) {
	s, c := fabric.serveStreams(t, ServerConfig{MaxMemory: mib}, ClientConfig{})
	for range 24 {
		must(t, echoPatterns(openStream(patient(t), t, c, "echo-stream"), 60*kib))
	}
	if held := s.Stats().Memory; held != 0 {
		t.Errorf("%d bytes are in use", held)
	}
}

func TestStreamBufferForm(t *testing.T) {
	const large = 600*kib + 1
	onStreamCarriers(t, func(t *testing.T, on carrier) {
		s, c := on.serveStreams(t, ServerConfig{}, ClientConfig{})
		p := s.streamPair(patient(t), t, c)
		for _, ends := range [][2]*Stream{{p.client, p.server}, {p.server, p.client}} {
			for _, size := range []int{100, large} {
				sending := start(func() error { return ends[0].SendBuffers(Message{[]byte("key"), scatter(patterned(3, size))}) })
				into := make([]byte, size+1)
				got, err := ends[1].RecvBuffers(scatter(into[:size-1]))
				wantError(t, err, ResourceExhausted, sent, "the buffers for it hold")
				again, err := ends[1].RecvBuffers(scatter(into))
				must(t, errors.Join(err, await(t, sending)))
				if got.Size != int64(size) || again.Size != got.Size || string(again.Header) != "key" || !holdsPattern(3, into[:size]) || into[size] != 0 {
					t.Errorf("%d bytes came as %+v and %+v", size, got, again)
				}
			}
			must(t, errors.Join(sendPatterns(ends[0], large), recvPatterns(ends[1], large)))
			wantError(t, ends[0].SendBuffers(Message{Header: make([]byte, maxMessageHeader+1)}), ResourceExhausted, notSent, "header")
		}
		for _, stats := range []Stats{c.Stats(), s.Stats()} {
			if byRead := stats.ReceivedByRead > 3*large/2; byRead != on.reads() {
				t.Errorf("%+v", stats)
			}
		}
		p.result <- nil
		wantEOF(t, recvError(p.client))
		wantNothingHeld(t, s, c)
	})
}

func TestStreamStatusFollowsItsMessages(t *testing.T) {
	sizes := []int{1, 300 * kib, 2, chunkSize + 1}
	onStreamCarriers(t, func(t *testing.T, on carrier) {
		s, c := on.serveStreams(t, ServerConfig{Config: Config{Logger: slog.New(slog.DiscardHandler)}}, ClientConfig{})
		for _, status := range []error{nil, &Error{Code: NotFound, Message: "gone", Details: "why"}} {
			p := s.streamPair(WithMetadata(patient(t), Metadata{"k": "v"}), t, c)
			if _, ok := p.handlerCtx.Deadline(); !ok || IncomingMetadata(p.handlerCtx)["k"] != "v" {
				t.Error("the deadline or the metadata is missing")
			}
			must(t, sendPatterns(p.server, sizes...))
			unread := start(func() error { return p.client.SendBuffers(Message{Body: [][]byte{make([]byte, mib)}}) })
			p.result <- status
			ends := []error{await(t, unread), p.client.Send(nil)}
			must(t, recvPatterns(p.client, sizes...))
			for _, end := range append(ends, recvError(p.client)) {
				if e, _ := errors.AsType[*Error](end); status == nil {
					wantEOF(t, end)
				} else if e == nil || *e != (Error{Code: NotFound, Message: "gone", Details: "why"}) {
					t.Errorf("got %#v", end)
				}
			}
			wantError(t, p.server.Send(nil), FailedPrecondition, sent, "after its handler returned")
		}
		s.HandleStream("exit", func(context.Context, *Stream) error { panic("secret") })
		wantError(t, recvError(openStream(patient(t), t, c, "exit")), Internal, sent, "panicked")
		wantError(t, recvError(openStream(patient(t), t, c, "none")), Unimplemented, notSent, "no method")
		wantError(t, recvError(openStream(patient(t), t, c, "echo")), Unimplemented, notSent, "use Call")
		wantError(t, roundTrip(patient(t), c, "exit", nil), Unimplemented, notSent, "use OpenStream")
		wantNothingHeld(t, s, c)
	})
}

// Each ending must release every call that waits, in either direction, and all that they hold.
func TestStreamEndings(t *testing.T) {
	endings := map[string]struct {
		end  func(*service, *Client, *streamPair)
		code Code
	}{
		"cancel":       {func(_ *service, _ *Client, p *streamPair) { p.cancel() }, Canceled},
		"client close": {func(_ *service, c *Client, _ *streamPair) { _ = c.Close() }, Unavailable},
		"server close": {func(s *service, _ *Client, _ *streamPair) { _ = s.Close() }, Unavailable},
	}
	for name, ending := range endings {
		t.Run(name, func(t *testing.T) {
			onStreamCarriers(t, func(t *testing.T, on carrier) {
				s, c := on.serveStreams(t, ServerConfig{}, ClientConfig{})
				p := s.streamPair(patient(t), t, c)
				must(t, sendPatterns(p.client, 1, 300*kib))
				atClient := []<-chan error{
					start(func() error { return p.client.SendBuffers(Message{Body: [][]byte{make([]byte, mib)}}) }),
					start(func() error { return recvError(p.client) }),
				}
				mustEcho(t, c, 1)
				ending.end(s, c, p)
				for _, call := range atClient {
					wantError(t, await(t, call), ending.code, sent, "")
				}
				await(t, p.handlerCtx.Done())
				if err := await(t, start(func() error { return p.server.Send(make([]byte, maxCopied+1)) })); err == nil || err == io.EOF {
					t.Errorf("the handler's Send gave %v", err)
				}
				p.result <- nil
				wantNothingHeld(t, s, c)
			})
		})
	}
}

func TestStreamDeadline(t *testing.T) {
	t.Parallel()
	onStreamCarriers(t, func(t *testing.T, on carrier) {
		s, c := on.serveStreams(t, ServerConfig{}, ClientConfig{})
		ended := make(chan error, 1)
		s.HandleStream("wait", func(_ context.Context, st *Stream) error {
			err := recvError(st)
			ended <- err
			return err
		})
		st := openStream(within(t, stallTimeout()/10), t, c, "wait")
		wantError(t, recvError(st), DeadlineExceeded, sent, "")
		wantError(t, await(t, ended), DeadlineExceeded, sent, "")
		_, err := c.OpenStream(within(t, -time.Second), "wait")
		wantError(t, err, DeadlineExceeded, notSent, "")
		wantNothingHeld(t, s, c)
	})
}

func TestStreamNeverGivesItsHandlersEndInPlaceOfLostMessages(t *testing.T) {
	for _, result := range []error{nil, Errorf(OutOfRange, "no more rows")} {
		onStreamCarriers(t, func(t *testing.T, on carrier) {
			s, c := on.serveStreams(t, ServerConfig{}, ClientConfig{})
			p := s.streamPair(patient(t), t, c)
			must(t, sendPatterns(p.server, 1, 70*kib, 2))
			p.result <- result
			await(t, p.client.loans.Done())
			must(t, s.Close())
			await(t, c.current.Load().closed)
			must(t, recvPatterns(p.client, 1))
			for range 2 {
				wantError(t, recvError(p.client), Unavailable, sent, "")
			}
		})
	}
}

func TestStreamSaysWhyTheServerHasWithdrawnAMessage(t *testing.T) {
	stop, cancel := context.WithCancel(t.Context())
	defer cancel()
	limit := func(_ context.Context, _ string, next func(context.Context) error) error { return next(stop) }
	s, c := fabric.serveStreams(t, ServerConfig{Config: Config{Interceptor: limit}}, ClientConfig{})
	p := s.streamPair(patient(t), t, c)
	must(t, sendPatterns(p.server, 1, mib))
	cancel()
	await(t, p.server.loans.Done())
	p.result <- Errorf(OutOfRange, "no more rows")
	await(t, p.client.loans.Done())
	must(t, recvPatterns(p.client, 1))
	wantError(t, recvError(p.client), Canceled, sent, "")
}

func TestStreamThatFailsUnderASlowHandlerKeepsTheConnection(t *testing.T) {
	stop, cancel := context.WithCancel(t.Context())
	defer cancel()
	limit := func(_ context.Context, _ string, next func(context.Context) error) error { return next(stop) }
	s, c := fabric.serveStreams(t, ServerConfig{Config: Config{Interceptor: limit}}, ClientConfig{})
	p := s.streamPair(patient(t), t, c)
	must(t, sendPatterns(p.server, mib))
	cancel()
	await(t, p.client.pulls.Done()) // else a pull would wait for StallTimeout, and drop the server
	wantError(t, recvError(p.client), Canceled, sent, "")
	mustEcho(t, c, 1)
	p.result <- Errorf(Aborted, "at last")
	wantNothingHeld(t, s, c)
}

func TestStreamDrains(t *testing.T) {
	onStreamCarriers(t, func(t *testing.T, on carrier) {
		s, c := on.serveStreams(t, ServerConfig{}, ClientConfig{})
		p := s.streamPair(patient(t), t, c)
		shutdown := start(func() error { return s.Shutdown(patient(t)) })
		await(t, Draining(p.handlerCtx))
		must(t, errors.Join(sendPatterns(p.client, 5), recvPatterns(p.server, 5), sendPatterns(p.server, 300*kib, 9)))
		p.result <- nil
		await(t, p.client.loans.Done())
		if len(shutdown) > 0 {
			t.Error("Shutdown did not wait for the last messages")
		}
		must(t, recvPatterns(p.client, 300*kib, 9))
		must(t, await(t, shutdown))
		wantEOF(t, recvError(p.client))
	})
}

func TestStreamInterceptors(t *testing.T) {
	onStreamCarriers(t, func(t *testing.T, on carrier) {
		seen := make(chan CallInfo, 4)
		watch := func(ctx context.Context, method string, next func(context.Context) error) error {
			if method == "forbidden" {
				return Errorf(PermissionDenied, "no")
			}
			err := next(ctx)
			seen <- InfoOf(ctx)
			return err
		}
		again := func(ctx context.Context, _ string, next func(context.Context) error) error {
			if err := next(ctx); err == nil {
				return nil
			}
			return fmt.Errorf("twice: %w", next(ctx))
		}
		s, c := on.serveStreams(t, ServerConfig{Config: Config{Interceptor: watch}}, ClientConfig{Config: Config{Interceptors: []Interceptor{watch, again}}})
		p := s.streamPair(patient(t), t, c)
		must(t, errors.Join(sendPatterns(p.client, 3, 100*kib), recvPatterns(p.server, 3, 100*kib), sendPatterns(p.server, 5)))
		p.result <- Errorf(Aborted, "enough")
		must(t, recvPatterns(p.client, 5))
		wantError(t, await(t, start(func() error { return recvError(p.client) })), Aborted, sent, "twice: rpc: aborted: enough")
		for range 2 {
			if got := await(t, seen); got != (CallInfo{true, 3 + 100*kib, 5}) {
				t.Errorf("an interceptor saw %+v", got)
			}
		}
		_, err := c.OpenStream(patient(t), "forbidden")
		wantError(t, err, PermissionDenied, sent, "no")
		wantNothingHeld(t, s, c)
	})
}

func TestStreamEndsUnderAnInterceptorThatDetachesItsContext(t *testing.T) {
	detach := func(ctx context.Context, _ string, next func(context.Context) error) error {
		return next(context.WithoutCancel(ctx))
	}
	s, c := fabric.serveStreams(t, ServerConfig{Config: Config{Interceptor: detach}}, ClientConfig{})
	p := s.streamPair(patient(t), t, c)
	p.cancel()
	wantError(t, await(t, start(func() error { return recvError(p.server) })), Canceled, sent, "")
}

// The reply lets the client use its memory again, which a READ may still be reading.
func TestStreamReplyWaitsForAPullThatOutlivesTheHandler(t *testing.T) {
	s, c := fabric.serveStreams(t, ServerConfig{}, ClientConfig{})
	p := s.streamPair(patient(t), t, c)
	p.server.receiving.Lock() // as a pull does
	p.result <- nil
	await(t, p.server.pulls.Done())
	mustEcho(t, c, 300*kib)
	if p.client.loans.Err() != nil {
		t.Error("the client has the reply")
	}
	p.server.receiving.Unlock()
	wantEOF(t, recvError(p.client))
}

func TestStreamCompression(t *testing.T) {
	onStreamCarriers(t, func(t *testing.T, on carrier) {
		s, _ := on.serveStreams(t, ServerConfig{}, ClientConfig{})
		for _, compression := range []Compression{Snappy, Zstd} {
			c := s.client(t, &ClientConfig{Config: Config{Checksum: true, TrustPeers: s.cfg.TrustPeers}, Compression: compression})
			st := openStream(patient(t), t, c, "echo-stream")
			for _, size := range []int{10 * kib, 300 * kib} {
				msg, before := bytes.Repeat([]byte("text"), size/4), [2]Stats{c.Stats(), s.Stats()}
				must(t, st.Send(msg))
				if got, err := st.Recv(); err != nil || !bytes.Equal(got, msg) {
					t.Fatalf("the echo differs: %v", err)
				}
				for i, after := range []Stats{c.Stats(), s.Stats()} {
					if saved := after.SavedByCompression - before[i].SavedByCompression; saved < uint64(size/2) {
						t.Errorf("codec %d saved %d of %d bytes", compression, saved, size)
					}
				}
			}
		}
	})
}

func TestStreamChecksum(t *testing.T) {
	for _, size := range []int{100, 100 * kib} {
		on := pipe()
		damage := tapped(on, func(b []byte) []byte {
			for kind, f := range frames(b) {
				if len(f) > 100 && (kind == byte(kindMessage) || kind == dataFrame) {
					f[len(f)-1]++
				}
			}
			return b
		}, nil)
		s, c := on.serveStreams(t, ServerConfig{}, ClientConfig{Config: Config{Checksum: true}, Dial: damage})
		st := openStream(patient(t), t, c, "echo-stream")
		must(t, sendPatterns(st, size))
		wantError(t, recvError(st), DataLoss, sent, "CRC32C")
		mustEcho(t, c, 1)
		wantNothingHeld(t, s, c)
	}
}

func TestStreamLimits(t *testing.T) {
	onStreamCarriers(t, func(t *testing.T, on carrier) {
		s, c := on.serveStreams(t, ServerConfig{Config: Config{MaxBodySize: 100}, MaxStreams: 1}, ClientConfig{Config: Config{MaxBodySize: 50}})
		p := s.streamPair(patient(t), t, c)
		wantError(t, p.client.Send(make([]byte, 101)), ResourceExhausted, notSent, "MaxBodySize is 100")
		wantError(t, p.server.Send(make([]byte, 51)), ResourceExhausted, notSent, "MaxBodySize is 50")
		must(t, errors.Join(sendPatterns(p.client, 100), recvPatterns(p.server, 100)))
		_, err := c.OpenStream(within(t, 10*time.Millisecond), "echo-stream")
		wantError(t, err, DeadlineExceeded, notSent, "")
		mustEcho(t, c, 1)

		// A client's limit is not for its own buffers.
		for range 2 {
			must(t, p.server.SendBuffers(Message{Body: [][]byte{make([]byte, 51)}}))
		}
		_, err = p.client.RecvBuffers([][]byte{make([]byte, 51)})
		must(t, err)
		wantError(t, recvError(p.client), ResourceExhausted, sent, "MaxBodySize is 50")
		p.result <- nil
		must(t, echoPatterns(openStream(patient(t), t, c, "echo-stream"), 50))
	})
}

// A handler that only waits for its context must not leave the client waiting for credit.
func TestStreamBeyondTheServersMemory(t *testing.T) {
	s, c := fabric.serveStreams(t, ServerConfig{MaxMemory: mib}, ClientConfig{})
	s.HandleStream("deaf", func(ctx context.Context, _ *Stream) error {
		<-ctx.Done()
		return ctx.Err()
	})
	ctx, cancel := context.WithCancel(patient(t))
	defer cancel()
	ends := make(chan error, 5)
	for range cap(ends) {
		st := openStream(ctx, t, c, "deaf")
		go func() { ends <- sendPatterns(st, repeated(10, 60*kib)...) }()
	}
	wantError(t, await(t, ends), ResourceExhausted, sent, "MaxMemory")
	cancel()
	wantNothingHeld(t, s, c)
}
