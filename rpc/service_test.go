package rpc

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/atomic"
	"golang.org/x/net/netutil"
)

func TestPeer(t *testing.T) {
	onCarriers(t, func(t *testing.T, on carrier) {
		s := on.serve(t, nil)
		c, g := s.client(t, &ClientConfig{Credentials: Metadata{"token": "t"}}), s.gate("wait")
		g.open()
		must(t, roundTrip(patient(t), c, "wait", nil))
		p := PeerOf(await(t, g.entered))
		if p.Conn.LocalAddr().String() != s.address || p.Credentials["token"] != "t" {
			t.Errorf("the peer is %+v, at %v", p, p.Conn.LocalAddr())
		}
		if secured := p.TLS != nil && p.TLS.HandshakeComplete && p.TLS.ServerName == "sluice.test"; secured != (on.name == secure.name) {
			t.Errorf("the TLS state is %+v", p.TLS)
		}
		if uid, ok := p.UID(); ok != (on.network == "shm") || ok && uid != os.Geteuid() {
			t.Errorf("the uid is %d, %v", uid, ok)
		}
	})
	if PeerOf(t.Context()) != nil || Draining(t.Context()) != nil {
		t.Error("a context that is no handler's has a peer or a server")
	}
}

func TestAuthenticate(t *testing.T) {
	type userKey struct{}
	var book logBook
	var asked atomic.Int32
	cfg := ServerConfig{Config: book.config(), Authenticate: func(ctx context.Context, p *Peer) (context.Context, error) {
		asked.Inc()
		switch p.Credentials["user"] {
		case "":
			return nil, errors.New("no user")
		case "banned":
			return nil, &Error{Code: PermissionDenied, Message: "banned", Details: "for good"}
		case "panic":
			panic("secret")
		case "slow":
			<-ctx.Done()
			return nil, ctx.Err()
		}
		return context.WithValue(ctx, userKey{}, p.Credentials["user"]), nil
	}}
	inBubble(t, cfg, func(t *testing.T, s *service) {
		s.HandleFunc("who", func(ctx context.Context, _ []byte) ([]byte, error) {
			return []byte(ctx.Value(userKey{}).(string)), ctx.Err()
		})
		for _, user := range []string{"ann", "bob"} {
			c := s.client(t, &ClientConfig{Credentials: Metadata{"user": user}})
			for range 2 {
				must(t, roundTrip(t.Context(), c, "who", []byte(user)))
				elapse(time.Hour)
			}
		}
		if asked.Load() != 2 {
			t.Errorf("two connections were authenticated %d times", asked.Load())
		}
		dial := func(user string) error {
			_, err := Dial(t.Context(), "", "", &ClientConfig{Config: Config{StallTimeout: time.Hour}, Dial: s.on.dial, Credentials: Metadata{"user": user}})
			return err
		}
		wantError(t, dial(""), Unauthenticated, notSent, "no user")
		if e, ok := errors.AsType[*Error](dial("banned")); !ok || e.Code != PermissionDenied || e.Details != "for good" {
			t.Errorf("a refusal came as %#v", e)
		}
		wantError(t, dial("panic"), Internal, notSent, "Authenticate panicked; its log")
		wantError(t, dial("slow"), Unavailable, notSent, "Authenticate did not finish")
		if err := dial(strings.Repeat("x", maxCredentials)); !strings.Contains(err.Error(), "invalid Credentials") {
			t.Errorf("oversized credentials gave %v", err)
		}
		synctest.Wait()
		book.want(t, 4, "WARN", "connection refused")
		book.want(t, 1, "ERROR", "secret")

		slow := start(func() error { return dial("slow") })
		synctest.Wait()
		began := time.Now()
		must(t, errors.Join(s.Close(), s.Shutdown(t.Context())))
		if CodeOf(<-slow) != Unavailable || time.Since(began) > 0 {
			t.Errorf("Authenticate outlived its server by %v", time.Since(began))
		}
	})
}

func TestMaxConnectionsKeepsReadOn(t *testing.T) {
	s := card.serve(t, &ServerConfig{Config: readConfig(), MaxConnections: 1})
	cfg := &ClientConfig{Config: readConfig(), Dial: card.dial}
	c := s.client(t, cfg)
	mustEcho(t, c, 300*kib)
	_, err := Dial(patient(t), card.network, s.address, cfg)
	wantError(t, err, Unavailable, notSent, "MaxConnections of 1")
	if st := s.Stats(); st.Connections != 1 || st.ReadOff != "" || st.ReceivedByRead != 300*kib {
		t.Errorf("at its limit, the server has %+v", st)
	}
	must(t, c.Close())
	cfg.WaitForServer = true
	mustEcho(t, s.client(t, cfg), 8)
}

func TestSilentClientsBeyondMaxConnectionsAreBounded(t *testing.T) {
	var book logBook
	inBubble(t, ServerConfig{Config: book.config(), MaxConnections: 1}, func(t *testing.T, s *service) {
		c := s.client(t, nil)
		for range maxExcess + 2 {
			defer s.on.connect(t, "").Close()
		}
		synctest.Wait()
		book.want(t, 2, "connection refused", "MaxConnections")
		mustEcho(t, c, 8)
	})
}

func TestWrappedListenerSaysThatReadIsOff(t *testing.T) {
	var book logBook
	cfg := book.config()
	cfg.TrustPeers = readConfig().TrustPeers
	l := fabric.listener(t, fabric.anyPort)
	s := &service{serveOn(t, netutil.LimitListener(l, 2), &ServerConfig{Config: cfg}), fabric, l.Addr().String()}
	for range 2 {
		mustEcho(t, s.client(t, &ClientConfig{Config: readConfig()}), 8)
	}
	book.want(t, 1, "WARN", "READ is off", "limitListenerConn", "MaxConnections")
	if why := s.Stats().ReadOff; !strings.Contains(why, "MaxConnections") {
		t.Errorf("ReadOff is %q", why)
	}
}

func TestWaitForServer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var running atomic.Pointer[service]
		c, err := Dial(t.Context(), "", "", &ClientConfig{WaitForServer: true, Dial: func(ctx context.Context, _, _ string) (net.Conn, error) {
			if s := running.Load(); s != nil {
				return s.on.dial(ctx, "", "")
			}
			return nil, errors.New("nobody listens")
		}})
		must(t, err)
		defer c.Close()
		wantError(t, roundTrip(within(t, time.Minute), c, "echo", nil), DeadlineExceeded, notSent, "waited for the server: nobody listens")
		for range 2 {
			call := startCall(t.Context(), c, "echo", nil)
			elapse(time.Minute)
			s := pipe().serve(t, nil)
			g := s.gate("wait")
			running.Store(s)
			must(t, <-call)

			call = startCall(t.Context(), c, "wait", nil)
			<-g.entered
			running.Store(nil)
			must(t, s.Close())
			wantError(t, <-call, Unavailable, sent, "")
		}
		running.Store(pipe().serve(t, &ServerConfig{Authenticate: func(context.Context, *Peer) (context.Context, error) { return nil, io.EOF }}))
		wantError(t, roundTrip(t.Context(), c, "echo", nil), Unauthenticated, notSent, "")

		running.Store(nil)
		call := startCall(t.Context(), c, "echo", nil)
		elapse(time.Minute)
		must(t, c.Close())
		wantError(t, <-call, Unavailable, notSent, "client is closed")
	})
}

func TestCodesAndDetails(t *testing.T) {
	inBubble(t, ServerConfig{}, func(t *testing.T, s *service) {
		c := s.client(t, &ClientConfig{Config: Config{MaxHeaderSize: kib}})
		fail := func(err error) *Error {
			s.HandleFunc("fail", func(context.Context, []byte) ([]byte, error) { return nil, err })
			e, _ := errors.AsType[*Error](roundTrip(t.Context(), c, "fail", nil))
			return e
		}
		for number, code := range map[uint32]Code{6: AlreadyExists, 9: FailedPrecondition, 10: Aborted, 11: OutOfRange, 16: Unauthenticated} {
			want := Error{Code: code, Message: "no", Details: "\x00\xff"}
			if got := fail(&want); *got != want || uint32(code) != number || strings.HasPrefix(code.String(), "code") {
				t.Errorf("code %d, %#v, came as %#v", number, want, got)
			}
		}
		if got := fail(fmt.Errorf("outer: %w", &Error{Code: Aborted, Details: "d"})); got.Code != Aborted || got.Details != "d" {
			t.Errorf("a wrapped error came as %#v", got)
		}
		wantError(t, fail(&Error{Code: Aborted, Message: "no", Details: strings.Repeat("d", kib)}), Aborted, sent, "details exceed the client's MaxHeaderSize) no")
	})
}

func TestErrorfWraps(t *testing.T) {
	one, two := Errorf(NotFound, "key: %w", io.EOF), Errorf(NotFound, "%w, %w", io.EOF, os.ErrExist)
	if one.Error() != "rpc: not found: key: EOF" || !errors.Is(one, io.EOF) || !errors.Is(two, io.EOF) || !errors.Is(two, os.ErrExist) {
		t.Errorf("got %v, and %v", one, two)
	}
}

func TestCallsDoNotShareErrors(t *testing.T) {
	inBubble(t, ServerConfig{}, func(t *testing.T, s *service) {
		c := s.client(t, nil)
		s.gate("wait")
		calls := []<-chan error{startCall(t.Context(), c, "wait", nil), startCall(t.Context(), c, "wait", nil)}
		synctest.Wait()
		must(t, c.Close())
		for _, err := range []error{<-calls[0], <-calls[1], roundTrip(t.Context(), c, "echo", nil), roundTrip(t.Context(), c, "echo", nil)} {
			e, _ := errors.AsType[*Error](err)
			if e.Code != Unavailable {
				t.Errorf("one caller's change reached another: %v", e)
			}
			e.Code = Internal
		}
	})
}

func TestInterceptorsRunInOrderAndSeeSizes(t *testing.T) {
	seen := make(chan string, 12)
	noting := func(names ...string) (cfg Config) {
		for _, name := range names {
			cfg.Interceptors = append(cfg.Interceptors, func(ctx context.Context, _ string, next func(context.Context) error) error {
				seen <- fmt.Sprint(name, InfoOf(ctx))
				err := next(ctx)
				seen <- fmt.Sprint(name, InfoOf(ctx))
				return err
			})
		}
		cfg.Interceptor, cfg.Interceptors[0] = cfg.Interceptors[0], nil
		return cfg
	}
	inBubble(t, ServerConfig{Config: noting("d", "e")}, func(t *testing.T, s *service) {
		s.HandleFunc("half", func(_ context.Context, req []byte) ([]byte, error) { return req[:len(req)/2], nil })
		c := s.client(t, &ClientConfig{Config: noting("a", "b", "c")})
		for _, size := range []int64{10, 200 * kib} {
			_, err := c.Call(t.Context(), "half", make([]byte, size))
			must(t, err)
			var want, got []string
			for i, name := range "abcdeedcba" {
				want = append(want, fmt.Sprint(string(name), CallInfo{RequestSize: size, ReplySize: int64(i/5) * size / 2}))
				got = append(got, <-seen)
			}
			if !slices.Equal(got, want) {
				t.Errorf("the interceptors saw %v, want %v", got, want)
			}
		}
	})
}

func TestLoggerSaysWhyAPeerWasDropped(t *testing.T) {
	var book logBook
	inBubble(t, ServerConfig{Config: book.config()}, func(t *testing.T, s *service) {
		s.HandleFunc("panic", func(context.Context, []byte) ([]byte, error) { panic("secret") })
		c := s.client(t, nil)
		if err := roundTrip(t.Context(), c, "panic", nil); CodeOf(err) != Internal || strings.Contains(err.Error(), "secret") {
			t.Errorf("a panic gave %v", err)
		}
		must(t, c.Close())
		synctest.Wait()
		book.want(t, 1, "ERROR", "secret", "service_test.go")
		book.want(t, 0, "WARN")

		defer s.on.connect(t, "").Close()
		startBuffers(t.Context(), s.withholding(t, dataFrame, 0), "echo", vast(1))
		elapse(time.Minute)
		book.want(t, 1, "WARN", "dropped", "remote=pipe", "did not answer within 30s")
		book.want(t, 1, "WARN", "dropped", "did not send a body")
	})
}
