package rpc

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"sync"
	"syscall"
	"testing"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/testenv"
)

func TestReconnectsWithoutReplay(t *testing.T) {
	onCarriers(t, func(t *testing.T, on carrier) {
		first := on.serve(t, nil)
		c, g := first.client(t, nil), first.gate("wait")
		call := startCall(patient(t), c, "wait", nil)
		remote := await(t, g.entered)
		must(t, first.Close())
		await(t, remote.Done())
		wantError(t, await(t, call), Unavailable, sent, "")
		wantError(t, roundTrip(patient(t), c, "echo", nil), Unavailable, notSent, "refused")

		second := on.serveAt(t, first.address, nil)
		must(t, roundTrip(patient(t), c, "echo", noise(1, 100*kib)))
		if n := second.Stats().Calls; n != 1 {
			t.Errorf("the new server got %d calls, want 1", n)
		}
	})
}

func TestRedialsAreSharedAndBackOff(t *testing.T) {
	t.Parallel()
	s := fabric.serve(t, nil)
	var dials atomic.Int32
	errDown := errors.New("down")
	c := s.client(t, &ClientConfig{Dial: func(ctx context.Context, network, address string) (net.Conn, error) {
		n := dials.Inc()
		if n > 1 {
			return nil, errDown
		}
		return fabric.dial(ctx, network, address)
	}})
	must(t, s.Shutdown(patient(t)))
	began := time.Now()
	var wg sync.WaitGroup
	for range 16 {
		wg.Go(func() {
			for dials.Load() < 6 {
				if err := roundTrip(patient(t), c, "echo", nil); !errors.Is(err, errDown) || !errors.Is(err, ErrNotSent) {
					t.Errorf("got %v", err)
					return
				}
			}
		})
	}
	wg.Wait()
	if took, least := time.Since(began), (10+20+40+80)*time.Millisecond; took < least {
		t.Errorf("five dials took %v, and their pauses are at least %v", took, least)
	}
}

func TestCallsWaitingForADialCanEnd(t *testing.T) {
	s := fabric.serve(t, nil)
	var dialed atomic.Bool
	hanging := make(chan context.Context, 1)
	c := s.client(t, &ClientConfig{Dial: func(ctx context.Context, network, address string) (net.Conn, error) {
		again := dialed.Swap(true)
		if !again {
			return fabric.dial(ctx, network, address)
		}
		hanging <- ctx
		<-ctx.Done()
		return nil, ctx.Err()
	}})
	must(t, s.Shutdown(patient(t)))
	call := startCall(patient(t), c, "echo", nil)
	dial := await(t, hanging)
	wantError(t, roundTrip(within(t, time.Millisecond), c, "echo", nil), DeadlineExceeded, notSent, "")
	must(t, c.Close())
	await(t, dial.Done())
	wantError(t, await(t, call), Unavailable, notSent, "the client is closed")
}

func TestClientClose(t *testing.T) {
	onCarriers(t, func(t *testing.T, on carrier) {
		s := on.serve(t, nil)
		c, g := s.client(t, nil), s.gate("wait")
		call := startCall(context.Background(), c, "wait", nil)
		remote := await(t, g.entered)
		must(t, c.Close())
		wantError(t, await(t, call), Unavailable, sent, "the client is closed")
		await(t, remote.Done())
		err := roundTrip(patient(t), c, "echo", nil)
		wantError(t, err, Unavailable, notSent, "the client is closed")
		if !errors.Is(err, net.ErrClosed) {
			t.Errorf("%v is not net.ErrClosed", err)
		}
	})
}

func TestNewClientDoesNotReconnect(t *testing.T) {
	s := fabric.serve(t, nil)
	nc, err := fabric.dial(patient(t), fabric.network, s.address)
	must(t, err)
	c := NewClient(nc, nil)
	defer c.Close()
	must(t, roundTrip(patient(t), c, "echo", nil))
	must(t, s.Shutdown(patient(t)))
	fabric.serveAt(t, s.address, nil)
	wantError(t, roundTrip(patient(t), c, "echo", nil), Unavailable, notSent, "shutting down")
}

func TestShutdownDrains(t *testing.T) {
	onCarriers(t, func(t *testing.T, on carrier) {
		s := on.serve(t, &ServerConfig{MaxCalls: 2})
		c, g := s.client(t, nil), s.gate("wait")
		s.client(t, nil) // an idle one holds nothing up
		small, large := startCall(patient(t), c, "wait", noise(1, 10)), startCall(patient(t), c, "wait", noise(2, 400*kib))
		remote := await(t, g.entered)
		await(t, g.entered)
		queued := startCall(patient(t), c, "echo", nil)

		if err := s.Shutdown(within(t, 20*time.Millisecond)); !errors.Is(err, context.DeadlineExceeded) || remote.Err() != nil {
			t.Fatalf("with calls in flight, Shutdown gave %v and left their context at %v", err, remote.Err())
		}
		wantError(t, await(t, queued), Unavailable, notSent, "")
		done := start(func() error { return s.Shutdown(patient(t)) })
		g.open()
		must(t, errors.Join(await(t, done), s.Close(), await(t, small), await(t, large)))
	})
}

func TestShutdownDropsAPeerThatNeverSpoke(t *testing.T) {
	t.Parallel()
	l := newPipeListener()
	s := serveOn(t, l, &ServerConfig{Config: Config{StallTimeout: time.Hour}})
	silent, err := l.dial(patient(t), "", "")
	must(t, err)
	defer silent.Close()
	must(t, s.Shutdown(patient(t)))
	if _, err := silent.Read(make([]byte, 1)); err == nil {
		t.Error("the connection is still open")
	}
}

// However the end comes, a call runs at most once, and not at all if it says so.
func TestStoppingUnderLoad(t *testing.T) {
	stops := map[string]func(*service, *Client) error{
		"Shutdown":     func(s *service, _ *Client) error { return s.Shutdown(patient(t)) },
		"Server.Close": func(s *service, _ *Client) error { return s.Close() },
		"Client.Close": func(_ *service, c *Client) error { return c.Close() },
	}
	rounds := 2
	if testenv.InVM() {
		rounds = 1
	}
	onCarriers(t, func(t *testing.T, on carrier) {
		for name, stop := range stops {
			for round := range rounds {
				s := on.serve(t, nil)
				c := s.client(t, nil)
				var runs [8]atomic.Int32
				busy := make(chan struct{})
				signal := sync.OnceFunc(func() { close(busy) })
				s.HandleFunc("count", func(_ context.Context, req []byte) ([]byte, error) {
					n := runs[req[0]].Inc()
					if n > int32(3+10*round) {
						signal()
					}
					return req, nil
				})
				var successes [8]int32
				var errs [8]error
				var wg sync.WaitGroup
				for i := range runs {
					wg.Go(func() {
						req := make([]byte, 1+i/6*300*kib)
						req[0] = byte(i)
						for errs[i] == nil {
							errs[i] = roundTrip(context.Background(), c, "count", req)
							if errs[i] == nil {
								successes[i]++
							}
						}
					})
				}
				await(t, busy)
				again := start(func() error { return stop(s, c) })
				must(t, errors.Join(stop(s, c), await(t, again)))
				wg.Wait()
				must(t, s.Shutdown(patient(t)))
				for i, err := range errs {
					extra, unsent := runs[i].Load()-successes[i], errors.Is(err, ErrNotSent)
					if CodeOf(err) != Unavailable || extra > 1 || unsent && extra != 0 || name == "Shutdown" && !unsent {
						t.Errorf("after %s, a call ran %d times and gave %v", name, extra, err)
					}
				}
			}
		}
	})
}

// A failingListener gives its errors, one for each Accept.
type failingListener struct {
	net.Listener
	errs []error
}

func (l *failingListener) Accept() (_ net.Conn, err error) {
	err, l.errs = l.errs[0], l.errs[1:]
	return nil, err
}

func TestServeEnds(t *testing.T) {
	s := NewServer(nil)
	broken := errors.New("broken")
	if err := s.Serve(&failingListener{newPipeListener(), []error{syscall.EMFILE, syscall.EMFILE, broken}}); !errors.Is(err, broken) {
		t.Errorf("Serve returned %v, want the first lasting error", err)
	}
	must(t, s.Close())
	l := newPipeListener()
	if err := s.Serve(l); !errors.Is(err, ErrServerClosed) {
		t.Errorf("after Close, Serve returned %v", err)
	}
	await(t, l.closed)
}

// Closing a TLS connection writes to it, and waits seconds for a client that does not read.
func TestServerCloseWaitsForNoClient(t *testing.T) {
	cfg, err := tlsConfig()
	must(t, err)
	inBubble(t, ServerConfig{}, func(t *testing.T, s *service) {
		for range 20 {
			own, peer := net.Pipe()
			defer peer.Close()
			s.adopt(tls.Server(own, cfg))
			deaf := tls.Client(peer, &tls.Config{InsecureSkipVerify: true})
			_, err := deaf.Write(rawPreface(0).opening())
			must(t, err)
			_, err = io.ReadFull(deaf, make([]byte, prefaceSize+frameHeaderSize))
			must(t, err)
		}
		elapse(0)
		began := time.Now()
		must(t, s.Close())
		if took := time.Since(began); took > time.Second {
			t.Errorf("Close took %v", took)
		}
	})
}

func TestWaitForServerDoesNotWaitForAWrongAddress(t *testing.T) {
	for _, to := range [][2]string{{"SHM", "127.0.0.1:1"}, {"tcp", "127.0.0.1"}} {
		c, err := Dial(t.Context(), to[0], to[1], &ClientConfig{WaitForServer: true})
		must(t, err)
		wantError(t, roundTrip(patient(t), c, "echo", nil), InvalidArgument, notSent, "")
		must(t, c.Close())
	}
}
