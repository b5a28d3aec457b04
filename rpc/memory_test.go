package rpc

import (
	"context"
	"errors"
	"maps"
	"net"
	"runtime"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/limits"
)

// allocatedBy returns how many bytes f allocates.
func allocatedBy(f func()) int64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	f()
	runtime.ReadMemStats(&after)
	return int64(after.TotalAlloc - before.TotalAlloc)
}

func heapWithoutPools() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // which empties the pools
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}

func wantMemory(t *testing.T, s *service, least, most int64) {
	t.Helper()
	synctest.Wait()
	if n := s.Stats().Memory; n < least || n > most {
		t.Errorf("the server counts %d bytes, want %d to %d", n, least, most)
	}
}

func TestServerHeapFollowsArrivedBytes(t *testing.T) {
	for _, arrived := range []int64{0, firstSlice} {
		inBubble(t, ServerConfig{MaxMemory: 1 << 40, MaxBytesInFlight: 1 << 40}, func(t *testing.T, s *service) {
			c, body := s.withholding(t, dataFrame, int(arrived/chunkSize)), vast(1024)
			before := heapWithoutPools()
			for range 8 {
				startBuffers(t.Context(), c, "echo", body)
				synctest.Wait()
			}
			wantMemory(t, s, 8<<30, 8<<30)
			if grown := heapWithoutPools() - before; grown > 9*firstSlice+growth*arrived {
				t.Errorf("after %d bytes of 8 GiB, the heap has grown by %d", arrived, grown)
			}
			elapse(3 * time.Minute)
			wantMemory(t, s, 0, 0)
		})
	}
}

func TestClientHeapFollowsArrivedBytes(t *testing.T) {
	c, p := fabric.rawAccept(t, ClientConfig{}, rawPreface(0).opening())
	n := allocatedBy(func() {
		for range 8 {
			startCall(t.Context(), c, "get", nil)
			p.write(rawMessage(kindReply, flagDeferred, p.expect(kindCall).id, message{size: 1 << 30}))
			p.expectPull()
		}
	})
	if n > 9*firstSlice {
		t.Errorf("replies that were only announced took %d bytes", n)
	}
}

// reserving serves "reserve", which reserves n bytes and then waits at the gate that it returns.
func (s *service) reserving(n int64) *gate {
	g := s.gate("reserve")
	wait := (*s.handlers.Load())["reserve"].plain
	s.HandleFunc("reserve", func(ctx context.Context, req []byte) ([]byte, error) {
		if err := Reserve(ctx, n); err != nil {
			return nil, err
		}
		return wait(ctx, req)
	})
	s.markKnown("reserve")
	return g
}

func TestMaxMemoryIsSharedFairly(t *testing.T) {
	const clients, limit = 4, 40 * mib
	inBubble(t, ServerConfig{MaxMemory: limit, MaxBytesInFlight: limit}, func(t *testing.T, s *service) {
		s.HandleFunc("work", func(ctx context.Context, _ []byte) ([]byte, error) {
			err := Reserve(ctx, mib)
			<-time.After(time.Second)
			return nil, err
		})
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		// The first comes earliest, and asks for the most.
		for i := range clients {
			c := s.client(t, nil)
			for range max(20, 100-100*i) {
				go func() {
					for roundTrip(ctx, c, "work", nil) == nil {
					}
				}()
			}
			wantMemory(t, s, limit/4, limit+mib)
			elapse(300 * time.Millisecond)
		}
		elapse(5 * time.Second)
		const share = limit / (clients + 1)
		s.mu.Lock()
		s.memory.mu.Lock()
		for ss := range s.sessions {
			if held := ss.share.held; held < share-2*mib || held > share+2*mib {
				t.Errorf("a connection holds %d bytes, and its share is %d", held, share)
			}
		}
		s.memory.mu.Unlock()
		s.mu.Unlock()
		cancel()
		elapse(2 * time.Second)
		wantMemory(t, s, 0, 0)
	})
}

func TestBodiesLargerThanMaxMemoryTakeTurns(t *testing.T) {
	inBubble(t, ServerConfig{MaxMemory: mib, MaxBytesInFlight: 3 * mib}, func(t *testing.T, s *service) {
		// A call's reply must not wait for its own request, nor one reservation for another.
		s.HandleFunc("twice", func(ctx context.Context, req []byte) ([]byte, error) {
			for range 2 {
				if err := Reserve(ctx, 2*mib); err != nil {
					return nil, err
				}
			}
			return req, nil
		})
		var calls []<-chan error
		for range 3 {
			c := s.client(t, nil)
			calls = append(calls, startCall(t.Context(), c, "twice", make([]byte, 2*mib)), startCall(t.Context(), c, "twice", nil))
		}
		for _, call := range calls {
			must(t, <-call)
		}
		wantMemory(t, s, 0, 0)
	})
}

func TestSmallCallsPastMaxMemoryFail(t *testing.T) {
	inBubble(t, ServerConfig{MaxMemory: mib}, func(t *testing.T, s *service) {
		c, g := s.client(t, nil), s.gate("wait")
		var calls []<-chan error
		for range 20 {
			calls = append(calls, startCall(t.Context(), c, "wait", make([]byte, 60*kib)))
			synctest.Wait()
		}
		const fits = (freeArrivals + mib/2) / (60 * kib)
		mustEcho(t, s.client(t, nil), 60*kib)
		g.open()
		for _, call := range calls[:fits] {
			must(t, <-call)
		}
		for _, call := range calls[fits:] {
			wantError(t, <-call, ResourceExhausted, notSent, "MaxMemory")
		}
		wantMemory(t, s, 0, 0)
	})
}

// Replies of one cached value can be of any size, and take no memory at all.
func TestVastRepliesLeaveOthersTheirRoom(t *testing.T) {
	inBubble(t, ServerConfig{MaxMemory: 64 * mib}, func(t *testing.T, s *service) {
		body := vast(5 << 10)
		s.HandleBuffers("get", func(context.Context, *Request) (Response, error) { return Response{Body: body}, nil })
		for range 2 {
			go s.frozenClient(t).CallBuffers(t.Context(), "get", Message{}, body) //nolint:errcheck // it never ends
		}
		wantMemory(t, s, 32*mib, 32*mib)
		c, g := s.client(t, nil), s.gate("wait")
		for range 10 {
			startCall(t.Context(), c, "wait", make([]byte, 60*kib))
			startCall(t.Context(), c, "wait", make([]byte, 100*kib))
		}
		synctest.Wait()
		if len(g.entered) != 20 {
			t.Errorf("%d of 20 calls reached their handlers", len(g.entered))
		}
	})
}

// All handlers have begun before any reply shows how large those are, and none calls Reserve.
func TestUnreadRepliesAreBounded(t *testing.T) {
	const clients, calls, size, limit = 12, 16, 256 * kib, 8 * mib
	inBubble(t, ServerConfig{MaxMemory: limit}, func(t *testing.T, s *service) {
		backEnd := make(chan struct{})
		s.HandleFunc("get", func(context.Context, []byte) ([]byte, error) {
			<-backEnd
			return make([]byte, size), nil
		})
		s.markKnown("get")
		for range clients {
			c := s.frozenClient(t)
			for range calls {
				startCall(t.Context(), c, "get", nil)
			}
		}
		healthy := s.client(t, nil)
		synctest.Wait()
		before := heapWithoutPools()
		close(backEnd)
		wantMemory(t, s, limit/2, limit)
		if grown := heapWithoutPools() - before; grown > limit+clients*512*kib {
			t.Errorf("the heap has grown by %d bytes", grown)
		}

		began := time.Now()
		mustEcho(t, healthy, 8)
		if took := time.Since(began); took > 0 {
			t.Errorf("a small call waited for %v", took)
		}
		mustEcho(t, healthy, 4*mib)
		if took := time.Since(began); took > s.cfg.StallTimeout/4 {
			t.Errorf("a large call waited for %v", took)
		}
		elapse(3 * time.Minute)
		wantMemory(t, s, 0, 0)
	})
}

func TestFirstCallsOfAMethodShowHowManyMayRun(t *testing.T) {
	const calls = 4 * leastUntried
	inBubble(t, ServerConfig{MaxMemory: 8 * mib}, func(t *testing.T, s *service) {
		var runs atomic.Int32
		all := make(chan struct{})
		s.HandleFunc("barrier", func(context.Context, []byte) ([]byte, error) {
			if runs.Inc() == calls {
				close(all)
			}
			<-all
			return nil, nil
		})
		s.HandleFunc("get", func(context.Context, []byte) ([]byte, error) {
			<-time.After(time.Second)
			return make([]byte, 200*kib), nil
		})
		c := s.client(t, nil)
		// All these replies at once would not fit, and all those calls must run at once.
		for _, method := range []string{"get", "barrier"} {
			var ends []<-chan error
			for range calls {
				ends = append(ends, start(func() error {
					_, err := c.Call(t.Context(), method, nil)
					return err
				}))
			}
			synctest.Wait()
			if n := runs.Load(); n > leastUntried {
				t.Errorf("%d calls run", n)
			}
			for _, end := range ends {
				must(t, <-end)
			}
		}
	})
}

func TestReplyThatFindsNoRoomFailsOnlyItsCall(t *testing.T) {
	inBubble(t, ServerConfig{MaxMemory: mib}, func(t *testing.T, s *service) {
		var released atomic.Int32
		s.HandleBuffers("get", func(context.Context, *Request) (Response, error) {
			return Response{Body: vast(1), Release: func() { released.Inc() }}, nil
		})
		holder := s.reserving(400 * kib)
		for range 2 {
			startCall(t.Context(), s.client(t, nil), "reserve", nil)
			<-holder.entered
		}
		c := s.client(t, nil)
		_, err := c.CallBuffers(t.Context(), "get", Message{}, vast(1))
		wantError(t, err, ResourceExhausted, sent, "no room for its reply")
		// The next knows its size, and waits.
		again := start(func() error {
			_, err := c.CallBuffers(t.Context(), "get", Message{}, vast(1))
			return err
		})
		elapse(time.Second)
		if n := released.Load(); n != 1 || len(again) > 0 {
			t.Errorf("%d replies have been released, and %d calls have not waited", n, len(again))
		}
		holder.open()
		must(t, <-again)
	})
}

func TestDefaultMemoryFollowsTheProcess(t *testing.T) {
	for process, want := range map[int64]int64{mib: mib, 128 * mib: 16 * mib, 1 << 40: 1 << 30} {
		if got := defaultMemory(process); got != want {
			t.Errorf("with %d bytes, the server's budget is %d", process, got)
		}
	}
	if cfg := NewServer(nil).cfg; cfg.MaxMemory != defaultMemory(limits.Memory()) || cfg.MaxBytesInFlight != cfg.MaxMemory/4 {
		t.Errorf("the budgets are %d and %d", cfg.MaxMemory, cfg.MaxBytesInFlight)
	}
}

func TestLargeBodiesLeaveRoomForSmallCalls(t *testing.T) {
	inBubble(t, ServerConfig{MaxMemory: 16 * mib}, func(t *testing.T, s *service) {
		s.reserving(100 * kib)
		for range 8 {
			c := s.client(t, nil)
			for range 32 {
				startCall(t.Context(), c, "reserve", nil)
			}
			synctest.Wait()
		}
		c, g := s.client(t, nil), s.gate("wait")
		for range 16 {
			startCall(t.Context(), c, "wait", make([]byte, 60*kib))
		}
		synctest.Wait()
		if len(g.entered) != 16 {
			t.Errorf("%d of 16 small calls reached their handlers", len(g.entered))
		}
	})
}

func TestReserve(t *testing.T) {
	inBubble(t, ServerConfig{MaxBytesInFlight: 16 * mib}, func(t *testing.T, s *service) {
		c, g := s.client(t, nil), s.reserving(8*mib)
		first, cancel := context.WithCancel(t.Context())
		startCall(first, c, "reserve", nil)
		ended := <-g.entered
		for range 3 {
			startCall(t.Context(), c, "reserve", nil)
		}
		wantMemory(t, s, 16*mib, 16*mib)
		cancel()
		wantMemory(t, s, 16*mib, 16*mib)
		if len(g.entered) != 2 {
			t.Errorf("%d more handlers have room, want 2", len(g.entered))
		}
		wantError(t, roundTrip(t.Context(), c, "reserve", nil), ResourceExhausted, sent, "MaxBytesInFlight")
		wantError(t, Reserve(ended, 1), FailedPrecondition, sent, "after its handler returned")
		wantError(t, Reserve(<-g.entered, -1), InvalidArgument, sent, "not -1")
		wantError(t, Reserve(t.Context(), 1), InvalidArgument, sent, "handler's context")
		must(t, c.Close())
		wantMemory(t, s, 0, 0)
	})
}

func TestReserveDoesNotWaitForItsOwnCall(t *testing.T) {
	inBubble(t, ServerConfig{MaxBytesInFlight: 3 * mib}, func(t *testing.T, s *service) {
		s.HandleFunc("twice", func(ctx context.Context, _ []byte) ([]byte, error) {
			return nil, errors.Join(Reserve(ctx, 2*mib), Reserve(ctx, 2*mib))
		})
		must(t, roundTrip(t.Context(), s.client(t, nil), "twice", nil))
	})
}

// Each call holds the room of its request, and together they leave none that another may grow into.
func TestCallsThatHoldMemoryDoNotAllWaitForMore(t *testing.T) {
	inBubble(t, ServerConfig{MaxMemory: 16 * mib}, func(t *testing.T, s *service) {
		s.HandleFunc("grow", func(ctx context.Context, req []byte) ([]byte, error) {
			<-time.After(time.Second)
			return req, Reserve(ctx, int64(len(req)))
		})
		s.markKnown("grow")
		var clients []*Client
		for range 8 {
			clients = append(clients, s.client(t, nil))
		}
		var calls []<-chan error
		for _, c := range slices.Repeat(clients, 12) {
			calls = append(calls, startCall(t.Context(), c, "grow", make([]byte, 256*kib)))
			synctest.Wait()
		}
		for _, call := range calls {
			must(t, <-call)
		}
		wantMemory(t, s, 0, 0)
	})
}

func TestRepliesThatVaryALittleAllFindRoom(t *testing.T) {
	inBubble(t, ServerConfig{MaxMemory: 16 * mib}, func(t *testing.T, s *service) {
		var count atomic.Int64
		blob := make([]byte, 256*kib)
		s.HandleFunc("get", func(context.Context, []byte) ([]byte, error) {
			<-time.After(time.Second)
			return blob[:200*kib+count.Inc()*100], nil
		})
		get := func(c *Client) <-chan error {
			return start(func() error {
				_, err := c.Call(t.Context(), "get", nil)
				return err
			})
		}
		must(t, <-get(s.client(t, nil)))
		var calls []<-chan error
		for range 8 {
			c := s.client(t, nil)
			for range 16 {
				calls = append(calls, get(c))
			}
		}
		for _, call := range calls {
			must(t, <-call)
		}
	})
}

func TestLostConnectionGivesBackItsCallsMemory(t *testing.T) {
	inBubble(t, ServerConfig{}, func(t *testing.T, s *service) {
		s.HandleBuffers("get", func(context.Context, *Request) (Response, error) { return Response{Body: vast(1)}, nil })
		c := s.frozenClient(t)
		for range 10 {
			startCall(t.Context(), c, "get", make([]byte, 60*kib))
		}
		wantMemory(t, s, 10*mib+1, 11*mib)
		elapse(3 * time.Minute)
		wantMemory(t, s, 0, 0)
	})
}

// The client reads no reply, so the refusals wait at the server.
func TestRefusedCallsKeepNoBodies(t *testing.T) {
	const calls = 400
	s := pipe().serve(t, &ServerConfig{Config: Config{StallTimeout: time.Hour}, MaxMemory: mib, MaxCalls: calls, MaxBytesInFlight: calls * mib})
	c, body := s.deaf(t), make([]byte, chunkSize)
	before := heapWithoutPools()
	for id := range uint64(calls) {
		_, err := c.Write(rawMessage(kindCall, 0, id+1, message{name: []byte("echo"), size: chunkSize, inline: body}))
		must(t, err)
	}
	if grown := heapWithoutPools() - before; grown > 10*mib {
		t.Errorf("the heap has grown by %d bytes", grown)
	}
}

func TestUnreadHeadersAndErrorsAreBounded(t *testing.T) {
	const calls = 400
	for _, fails := range []bool{false, true} {
		s := pipe().serve(t, &ServerConfig{Config: Config{StallTimeout: time.Hour}, MaxMemory: mib})
		var ran atomic.Int32
		s.HandleBuffers("stat", func(context.Context, *Request) (Response, error) {
			defer ran.Inc()
			if fails {
				return Response{}, &Error{Code: NotFound, Details: string(make([]byte, 60*kib))}
			}
			return Response{Header: make([]byte, 60*kib)}, nil
		})
		f := newFreezer(s.on.connect(t, s.address))
		c := NewClient(f, nil)
		mustEcho(t, c, 0)
		f.frozen.Store(true)
		before := heapWithoutPools()
		for range calls {
			startCall(t.Context(), c, "stat", nil)
		}
		until(t, "all have run", func() bool { return ran.Load() == calls })
		until(t, "the heap is small", func() bool { return heapWithoutPools()-before < 10*mib })
		must(t, errors.Join(c.Close(), s.Close(), s.Shutdown(patient(t))))
	}
}

// Each client asks for all that it can, and takes no reply.
func TestWorstCaseMemory(t *testing.T) {
	cfg := ServerConfig{MaxMemory: 8 * mib, MaxConnections: 4, MaxCalls: 48, MaxStreams: 1, MaxBytesInFlight: 64 * mib}
	cfg.MaxBodySize, cfg.MaxHeaderSize = 2*mib, kib
	const reply = mib
	shared := cfg.MaxMemory
	worst := shared + int64(cfg.MaxConnections*(4*mib+3*cfg.MaxHeaderSize+(cfg.MaxCalls+cfg.MaxStreams)*16*kib))
	inBubble(t, cfg, func(t *testing.T, s *service) {
		s.gate("wait")
		s.HandleFunc("get", func(ctx context.Context, _ []byte) ([]byte, error) {
			if err := Reserve(ctx, reply); err != nil {
				return nil, err
			}
			return make([]byte, reply), nil
		})
		large, small, into := vast(2), [][]byte{make([]byte, chunkSize)}, vast(1)
		before := heapWithoutPools()
		for range cfg.MaxConnections {
			c := s.frozenClient(t)
			for range cfg.MaxCalls / 3 {
				go c.CallBuffers(t.Context(), "get", Message{}, into) //nolint:errcheck // it never ends
				startBuffers(t.Context(), c, "wait", large)
				startBuffers(t.Context(), c, "wait", small)
			}
		}
		wantMemory(t, s, cfg.MaxMemory/2, cfg.MaxMemory)
		if grown := heapWithoutPools() - before; grown > worst {
			t.Errorf("the heap has grown by %d bytes, and the worst case is %d", grown, worst)
		}
		elapse(3 * time.Minute)
		must(t, s.Close())
		wantMemory(t, s, 0, 0)
	})
}

func TestIdleConnectionsGiveUpTheirBuffers(t *testing.T) {
	const clients = 16
	inBubble(t, ServerConfig{}, func(t *testing.T, s *service) {
		var all []*Client
		for range clients {
			near, far := net.Pipe()
			s.adopt(far)
			c := NewClient(near, nil)
			defer c.Close()
			mustEcho(t, c, 8)
			all = append(all, c)
		}
		before := heapWithoutPools()
		for _, c := range all {
			mustEcho(t, c, chunkSize)
			mustEcho(t, c, 300*kib)
		}
		elapse(time.Second)
		if each := (heapWithoutPools() - before) / clients; each > 32*kib {
			t.Errorf("after large calls, an idle connection keeps %d bytes more", each)
		}
	})
}

// Replies that have all found the writer's room must not wait uncounted for their turn.
func TestRepliesThatWaitForTheirTurnAreCounted(t *testing.T) {
	inBubble(t, ServerConfig{}, func(t *testing.T, s *service) {
		mustEcho(t, s.client(t, nil), 0)
		s.mu.Lock()
		session := slices.Collect(maps.Keys(s.sessions))[0]
		s.mu.Unlock()
		for range 2 * callQueueLimit / chunkSize {
			c := &serverCall{callContext: &callContext{s: session}}
			if !c.countReply(chunkSize, 0, false) {
				t.Fatal("a reply was refused")
			}
			defer c.endHolding()
		}
		wantMemory(t, s, callQueueLimit-chunkSize, callQueueLimit)
	})
}

func TestRepliesThatHaveDoubledLeaveRoomForOthers(t *testing.T) {
	inBubble(t, ServerConfig{MaxMemory: 16 * mib}, func(t *testing.T, s *service) {
		size, blob := atomic.NewInt64(256*kib), make([]byte, 512*kib)
		s.HandleFunc("get", func(context.Context, []byte) ([]byte, error) {
			<-time.After(time.Second)
			return blob[:size.Load()], nil
		})
		s.HandleFunc("other", func(context.Context, []byte) ([]byte, error) { return blob[:100*kib], nil })
		reader := s.client(t, nil)
		_, err := reader.Call(t.Context(), "get", nil)
		must(t, err)
		size.Store(512 * kib)
		for range 2 {
			c := s.frozenClient(t)
			for range 16 {
				startCall(t.Context(), c, "get", nil)
			}
		}
		elapse(1100 * time.Millisecond)
		_, err = reader.Call(t.Context(), "other", nil)
		must(t, err)
	})
}

func TestOneVastReplyIsSoonForgotten(t *testing.T) {
	h := &handler{plain: echo}
	c := &serverCall{handler: h}
	c.noteReply(256 * mib)
	for range 12 {
		c.noteReply(100 * kib)
	}
	if need := c.need(); need < 100*kib || need > 200*kib {
		t.Errorf("a call starts with room for %d bytes", need)
	}
}
