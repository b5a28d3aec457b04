package rpc

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/race"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

// blocks returns every other block of a new region, and the gaps between them.
func blocks(count, size int) (list, gaps [][]byte) {
	region := make([]byte, 2*count*size)
	for i := range count {
		list, gaps = append(list, region[2*i*size:][:size]), append(gaps, region[(2*i+1)*size:][:size])
	}
	return list, gaps
}

func (s *service) handleStore(store [][]byte) {
	s.HandleBuffers("put", func(_ context.Context, req *Request) (Response, error) { return Response{}, req.Pull(0, store...) })
	s.HandleBuffers("get", func(context.Context, *Request) (Response, error) { return Response{Body: store}, nil })
}

// alwaysPush makes the client's next large request to method go unasked, however slow the machine is.
func (c *Client) alwaysPush(method string) {
	s := c.current.Load()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.pushes[method] = true
}

func TestScatteredBlocks(t *testing.T) {
	onCarriers(t, func(t *testing.T, on carrier) {
		s := on.serve(t, &ServerConfig{Config: readConfig()})
		c := s.client(t, &ClientConfig{Config: readConfig()})
		own, gaps := blocks(256, 4*kib)
		store, storeGaps := blocks(128, 8*kib)
		s.handleStore(store)
		fillPattern(9, append(gaps, storeGaps...)...)
		for round := range int64(3) {
			if round > 0 {
				c.alwaysPush("put")
			}
			fillPattern(round, own...)
			_, err := c.CallBuffers(patient(t), "put", Message{Body: own}, nil)
			must(t, err)
			fillPattern(77, own...)
			_, err = c.CallBuffers(patient(t), "get", Message{}, own)
			if err != nil || !holdsPattern(round, own...) || !holdsPattern(9, append(gaps, storeGaps...)...) {
				t.Fatalf("the blocks came back changed, or their gaps did: %v", err)
			}
		}
		if stats := c.Stats(); (stats.SentByRead == 3*mib && stats.ReceivedByRead == 3*mib) != on.reads() {
			t.Errorf("%+v", stats)
		}
	})
}

func TestBlocksTakeNoAllocationsOfTheirOwn(t *testing.T) {
	if race.Enabled || testenv.InVM() || testenv.Modelled() {
		t.Skip("the race detector allocates, and so do the devices of tests")
	}
	for _, on := range []carrier{fabric, tcp} {
		s := on.serve(t, nil)
		c, ctx := s.client(t, nil), patient(t)
		allocs := func(count int) int {
			own, _ := blocks(count, 256*kib/count)
			store, _ := blocks(count, 256*kib/count)
			s.handleStore(store)
			return testenv.Allocs(func() {
				_, put := c.CallBuffers(ctx, "put", Message{Body: own}, nil)
				_, get := c.CallBuffers(ctx, "get", Message{}, own)
				must(t, errors.Join(put, get))
			})
		}
		if few, many := allocs(2), allocs(512); many > few+32 {
			t.Errorf("on %s, 2 blocks take %d allocations, and 512 take %d", on.name, few, many)
		}
	}
}

// delayed returns a connection whose output arrives a second late.
func delayed(c net.Conn) net.Conn {
	type packet struct {
		b   []byte
		due time.Time
	}
	near, far := net.Pipe()
	cable := make(chan packet, 1<<10)
	go func() {
		defer close(cable)
		for {
			b := make([]byte, opaquePiece)
			n, err := far.Read(b)
			if err != nil {
				return
			}
			cable <- packet{b[:n], time.Now().Add(time.Second)}
		}
	}()
	go func() {
		defer c.Close()
		for p := range cable {
			<-time.After(time.Until(p.due))
			_, _ = c.Write(p.b) // the test sees a loss
		}
	}()
	go io.Copy(far, c) //nolint:errcheck // it ends with the pipes
	return near
}

func TestLargeBodiesTakeOneRoundTrip(t *testing.T) {
	inBubble(t, ServerConfig{}, func(t *testing.T, s *service) {
		store, _ := blocks(256, 16*kib)
		s.handleStore(store)
		s.HandleBuffers("slow", func(_ context.Context, req *Request) (Response, error) {
			<-time.After(time.Second)
			return Response{}, req.Pull(0, store...)
		})
		c := NewClient(delayed(s.on.connect(t, "")), nil)
		defer elapse(time.Minute)
		defer c.Close()
		mustEcho(t, c, 1)
		own, _ := blocks(256, 16*kib)
		for i, step := range []struct {
			method  string
			seconds float64
		}{{"get", 1}, {"put", 2}, {"put", 1}, {"put", 1}, {"slow", 3}, {"slow", 3}} {
			began, req := time.Now(), Message{Body: own}
			if step.method == "get" {
				req.Body = nil
			}
			_, err := c.CallBuffers(t.Context(), step.method, req, own)
			if took := time.Since(began); err != nil || took.Seconds() != step.seconds {
				t.Errorf("call %d, of %s, took %v: %v", i, step.method, took, err)
			}
		}
	})
}

func TestPushThatFindsNoPlaceIsPulled(t *testing.T) {
	const size = 3*maxBytes + 5
	onStreamCarriers(t, func(t *testing.T, on carrier) {
		s := on.serve(t, nil)
		c := s.client(t, &ClientConfig{Config: Config{ReadThreshold: -1}})
		for name, pull := range map[string]func(context.Context, *Request, []byte) error{
			"late": func(ctx context.Context, req *Request, b []byte) error {
				return errors.Join(roundTrip(ctx, c, "echo", nil), req.Pull(0, b))
			},
			"in parts": func(_ context.Context, req *Request, b []byte) error {
				return errors.Join(req.Pull(0, b[:100]), req.Pull(100, b[100:]))
			},
			"backwards": func(_ context.Context, req *Request, b []byte) error {
				return errors.Join(req.Pull(100, b[100:]), req.Pull(0, b[:100]))
			},
		} {
			s.HandleBuffers(name, func(ctx context.Context, req *Request) (Response, error) {
				b := make([]byte, req.Size)
				return Response{Body: [][]byte{b}}, pull(ctx, req, b)
			})
			c.alwaysPush(name)
			must(t, roundTripBuffers(patient(t), c, name, patterned(1, size)))
		}
		c.alwaysPush("none")
		wantError(t, roundTrip(patient(t), c, "none", make([]byte, size)), Unimplemented, notSent, "no method")
		mustEcho(t, c, size)
		wantNothingHeld(t, s, c)
	})
}

func TestHandlerThatLeavesItsPushHoldsUpItsConnectionBriefly(t *testing.T) {
	inBubble(t, ServerConfig{}, func(t *testing.T, s *service) {
		s.HandleBuffers("idle", func(ctx context.Context, _ *Request) (Response, error) {
			<-ctx.Done()
			return Response{}, nil
		})
		c := s.client(t, nil)
		c.alwaysPush("idle")
		startBuffers(t.Context(), c, "idle", vast(1024))
		synctest.Wait()
		began := time.Now()
		mustEcho(t, c, 1)
		elapse(0)
		if took, sent := time.Since(began), c.Stats().SentByStream; took != pushWait || sent > 512*mib {
			t.Errorf("a call waited for %v, and %d bytes were pushed", took, sent)
		}
	})
}

// The peer stops in the middle of a body, while the library is reading into the caller's memory,
// writing from it, or has exposed it. When it goes on, it finds the connection in order.
func TestCancelBesideAPausedPeer(t *testing.T) {
	const size = 32 * mib
	type form struct {
		sends bool
		run   func(context.Context, *Client, []byte) error
	}
	inStream := func(sends bool, f func(*Stream, []byte) error) form {
		return form{sends, func(ctx context.Context, c *Client, b []byte) error {
			st, err := c.OpenStream(ctx, "m")
			if err != nil {
				return err
			}
			return f(st, b)
		}}
	}
	forms := map[string]form{
		"Call put": {true, func(ctx context.Context, c *Client, b []byte) error { return roundTrip(ctx, c, "m", b) }},
		"Call get": {false, func(ctx context.Context, c *Client, _ []byte) error { return roundTrip(ctx, c, "m", nil) }},
		"CallBuffers put": {true, func(ctx context.Context, c *Client, b []byte) error {
			return <-startBuffers(ctx, c, "m", [][]byte{b})
		}},
		"CallBuffers get": {false, func(ctx context.Context, c *Client, b []byte) error {
			_, err := c.CallBuffers(ctx, "m", Message{}, [][]byte{b})
			return err
		}},
		"Send":        inStream(true, func(st *Stream, b []byte) error { return st.Send(b) }),
		"SendBuffers": inStream(true, func(st *Stream, b []byte) error { return st.SendBuffers(Message{Body: [][]byte{b}}) }),
		"Recv":        inStream(false, func(st *Stream, _ []byte) error { return recvError(st) }),
		"RecvBuffers": inStream(false, func(st *Stream, b []byte) error {
			_, err := st.RecvBuffers([][]byte{b})
			return err
		}),
	}
	for _, on := range []carrier{fabric, card} {
		for name, form := range forms {
			t.Run(on.name+"/"+name, func(t *testing.T) {
				t.Parallel()
				// Any touch after the call is fatal.
				b, err := syscall.Mmap(-1, 0, size, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_ANON|syscall.MAP_PRIVATE)
				must(t, err)
				t.Cleanup(func() { must(t, syscall.Munmap(b)) })
				cfg := ClientConfig{Config: readConfig()}
				cfg.StallTimeout = time.Hour
				c, p := on.rawAccept(t, cfg, rawPreface(featureRead).opening())
				ctx, cancel := context.WithCancel(patient(t))
				defer cancel()
				ended := start(func() error { return form.run(ctx, c, b) })
				call := p.expect(kindCall)
				goOn := p.pauseInBody(c, call, form.sends, size, on.reads())
				cancel()
				wantError(t, await(t, ended), Canceled, sent, "")
				must(t, syscall.Mprotect(b, syscall.PROT_NONE))
				goOn()
				next := startCall(patient(t), c, "m", nil)
				p.write(rawMessage(kindReply, 0, p.skipTo(kindCall).id, message{}))
				must(t, await(t, next))
			})
		}
	}
}

// pauseInBody begins to move the body of a call or a stream, and returns the rest of that step.
func (p *rawPeer) pauseInBody(c *Client, call frame, receives bool, size int64, byRead bool) (goOn func()) {
	id, isStream := call.id, call.flags&flagStream != 0
	if receives {
		if isStream {
			id = le.Uint64(p.expect(kindMessage).payload)
		}
		if byRead {
			o := p.obtain(id, 0, pieceSize)
			return func() { p.send(kindRelease, 0, o.id) }
		}
		p.send(kindPull, 0, id, pullRequest{tag: 1, size: size}.encode())
		until(p.t, "the body has begun", func() bool { return c.Stats().SentByStream >= maxBytes })
		return func() {}
	}
	kind := kindReply
	if isStream {
		kind = kindMessage
	}
	p.write(rawMessage(kind, flagDeferred, id, message{word: map[bool]uint64{true: 1}[isStream], size: size}))
	p.send(kindBytes, 0, p.expectPull().tag, encodeCount(maxBytes))
	p.write(make([]byte, maxBytes/2))
	until(p.t, "the body has begun", func() bool { return c.Stats().ReceivedByStream == maxBytes/2 })
	return func() { p.write(append(make([]byte, maxBytes/2), intactMark)) }
}

// skipTo reads past other frames, and checks that bytes end with their mark.
func (p *rawPeer) skipTo(kind frameKind) frame {
	for {
		f, err := p.in.await(p.c.Read)
		must(p.t, err)
		if f.kind == kind {
			return f
		}
		if f.kind == kindBytes {
			b := make([]byte, le.Uint32(f.payload)+1)
			_, err := io.ReadFull(p.c, b[copy(b, p.in.take(len(b))):])
			if err != nil || b[len(b)-1] != intactMark {
				p.t.Fatalf("the bytes end with %d, and %v", b[len(b)-1], err)
			}
		}
	}
}

// shrunk returns a mapped file that has lost its last page or so.
func shrunk(t *testing.T, size int) []byte {
	f, err := os.Create(filepath.Join(t.TempDir(), "blocks"))
	must(t, err)
	defer f.Close()
	must(t, f.Truncate(int64(size)))
	b, err := syscall.Mmap(int(f.Fd()), 0, size, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_SHARED)
	must(t, err)
	t.Cleanup(func() { must(t, syscall.Munmap(b)) })
	must(t, f.Truncate(int64(size-2*os.Getpagesize())))
	return b
}

func TestShrunkFileFailsOnlyItsCall(t *testing.T) {
	onCarriers(t, func(t *testing.T, on carrier) {
		for _, compression := range []Compression{NoCompression, Snappy} {
			for _, size := range []int{chunkSize, mib + chunkSize} {
				bad, good := [][]byte{shrunk(t, size)}, [][]byte{make([]byte, size)}
				cfg := readConfig()
				cfg.Checksum = compression != NoCompression
				s := on.serve(t, &ServerConfig{Config: cfg})
				c := NewClient(on.connect(t, s.address), &ClientConfig{Config: cfg, Compression: compression})
				defer c.Close()
				want := func(what string, err error) {
					t.Helper()
					if !errors.Is(err, syscall.EFAULT) || CodeOf(err) != DataLoss {
						t.Errorf("%s of %d bytes with codec %d gave %v", what, size, compression, err)
					}
					mustEcho(t, c, 100*kib)
				}
				call := func(method string, body, into [][]byte) error {
					_, err := c.CallBuffers(patient(t), method, Message{Body: body}, into)
					return err
				}

				var pulled atomic.Error
				s.HandleBuffers("take", func(_ context.Context, req *Request) (Response, error) {
					pulled.Store(req.Pull(0, bad...))
					return Response{}, nil
				})
				must(t, call("take", good, nil))
				want("a handler's Pull", pulled.Load())
				want("a plain request", roundTrip(patient(t), c, "echo", bad[0]))
				s.handleStore(good)
				want("a request", call("put", bad, nil))
				want("a reply's target", call("get", nil, bad))
				s.handleStore(bad)
				want("a reply", call("get", nil, [][]byte{make([]byte, size)}))

				p := s.streamPair(patient(t), t, c)
				sending := start(func() error {
					err := p.server.SendBuffers(Message{Body: bad})
					p.result <- nil
					return err
				})
				if err := recvError(p.client); CodeOf(err) != DataLoss {
					t.Errorf("a message that failed came as %v", err)
				}
				want("a message", await(t, sending))
				p = s.streamPair(patient(t), t, c)
				want("a plain message", p.client.Send(bad[0]))
				p.result <- nil
				p = s.streamPair(patient(t), t, c)
				must(t, p.server.Send(good[0]))
				_, err := p.client.RecvBuffers(bad)
				want("a message's target", err)
				p.result <- nil
				wantNothingHeld(t, s, c)
			}
		}
	})
}
