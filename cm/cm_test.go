package cm_test

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sluice-rdma/sluice/cm"
	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/message"
	"github.com/sluice-rdma/sluice/internal/testenv"
)

func TestNilConfigAndAddresses(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		if on.Backend().RDMA != nil {
			t.Skip("a nil Config cannot reach a stand-in for a device")
		}
		ctx, cancel := context.WithCancel(patient(t))
		defer cancel()
		l, err := cm.Listen(ctx, on.Network, on.AnyPort(), nil)
		noError(t, err)
		defer l.Close()
		a, err := cm.Dial(ctx, on.Network, l.Addr().String(), nil)
		noError(t, err)
		defer a.Close()
		cancel() // which bounded only the calls
		b := accept(t, l)
		wantConnected(t, b, a)
		for _, same := range [][2]net.Addr{{a.RemoteAddr(), l.Addr()}, {b.LocalAddr(), l.Addr()}, {b.RemoteAddr(), a.LocalAddr()}} {
			if same[0].(*net.TCPAddr).Port == 0 || same[0].String() != same[1].String() {
				t.Errorf("got the address %v, want %v", same[0], same[1])
			}
		}
		_, err = cm.Listen(patient(t), on.Network, l.Addr().String(), nil)
		wantError(t, err, syscall.EADDRINUSE, "listen")
	})
}

func TestHandshakeData(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		const full = "sixteen bytes \x00\x00"
		for name, c := range map[string]struct {
			dialer, listener string
			admit            bool
			reply            []byte
			want             string
		}{
			"none":        {},
			"full":        {dialer: full, listener: strings.ToUpper(full), want: strings.ToUpper(full)},
			"no reply":    {dialer: "d", listener: "l", admit: true, want: "l"},
			"reply":       {dialer: "d", listener: "l", admit: true, reply: []byte(full), want: full},
			"empty reply": {listener: "l", admit: true, reply: []byte{}},
		} {
			t.Run(name, func(t *testing.T) {
				cfg, asked := cm.Config{HandshakeData: []byte(c.listener)}, make(chan string, 1)
				if c.admit {
					cfg.Admit = func(peer net.Addr, data []byte) ([]byte, error) {
						asked <- peer.String() + string(data)
						clear(data)
						return c.reply, nil
					}
				}
				l := on.listen(t, cfg)
				clear(cfg.HandshakeData)
				a, b := on.dial(t, l, cm.Config{HandshakeData: []byte(c.dialer)}), accept(t, l)
				clear(a.PeerData())
				if string(a.PeerData()) != c.want || string(b.PeerData()) != c.dialer {
					t.Errorf("the dialer got %q, and the listener %q", a.PeerData(), b.PeerData())
				}
				if c.admit && <-asked != a.LocalAddr().String()+c.dialer {
					t.Error("Admit was not given the dialer's address and data")
				}
			})
		}
	})
}

func TestRejection(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		long := strings.Repeat("x", 46)
		reasons := map[string][2]string{
			"short": {"go away", "go away"},
			"empty": {"", ""},
			"long":  {long + "yz", long + "y"},
			"rune":  {long + "é", long},
		}
		log := make(logLines, 1)
		// With a backlog of one, a rejection that kept its place would refuse the next dial.
		l := on.listen(t, cm.Config{Backlog: 1, Logger: slog.New(slog.NewTextHandler(log, &slog.HandlerOptions{Level: slog.LevelWarn})), Admit: func(_ net.Addr, data []byte) ([]byte, error) {
			if reason, ok := reasons[string(data)]; ok {
				return nil, errors.New(reason[0])
			}
			return append(data, data...), nil
		}})
		for name, reason := range reasons {
			_, err := on.tryDial(t, l.Addr(), cm.Config{HandshakeData: []byte(name)})
			wantError(t, err, syscall.ECONNREFUSED, reason[1])
			if rejected, ok := errors.AsType[*cm.RejectedError](err); !ok || rejected.Reason != reason[1] {
				t.Errorf("got %v, want a RejectedError with %q", err, reason[1])
			}
			log.expect(t, "request refused")
		}
		_, err := on.tryDial(t, l.Addr(), cm.Config{HandshakeData: []byte("too large")})
		wantError(t, err, syscall.ECONNREFUSED, "reply of Admit")
		wantConnected(t, on.dial(t, l, cm.Config{}), accept(t, l))
	})
}

func TestSlowAdmitHoldsUpNoOther(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		entered, release := make(chan struct{}), make(chan struct{})
		l := on.listen(t, cm.Config{Admit: func(_ net.Addr, data []byte) ([]byte, error) {
			if len(data) == 0 {
				return nil, nil
			}
			close(entered)
			<-release
			return nil, errors.New("too late")
		}})
		defer close(release)
		ctx, cancel := context.WithCancel(patient(t))
		defer cancel()
		slow := make(chan error, 1)
		go func() {
			_, err := cm.Dial(ctx, on.Network, l.Addr().String(), on.injected(cm.Config{HandshakeData: []byte("slow")}))
			slow <- err
		}()
		select {
		case <-entered:
		case err := <-slow:
			t.Fatal(err)
		}
		wantConnected(t, on.dial(t, l, cm.Config{}), accept(t, l))
		cancel()
		wantError(t, <-slow, context.Canceled, "dial")
	})
}

func TestBacklog(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		l := on.listen(t, cm.Config{Backlog: 2})
		on.dial(t, l, cm.Config{})
		on.dial(t, l, cm.Config{})
		_, err := on.tryDial(t, l.Addr(), cm.Config{})
		wantError(t, err, syscall.ECONNREFUSED, "backlog")
		if _, rejected := errors.AsType[*cm.RejectedError](err); rejected {
			t.Error("a full backlog looks like the program's rejection")
		}
		accept(t, l)
		on.dial(t, l, cm.Config{})
	})
}

func TestCancelledCalls(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		l := on.listen(t, cm.Config{})
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
		defer cancel()
		_, err := l.Accept(ctx)
		wantError(t, err, context.DeadlineExceeded, "accept")
		_, err = cm.Dial(ctx, on.Network, l.Addr().String(), on.injected(cm.Config{}))
		wantError(t, err, context.DeadlineExceeded, "dial")
		_, err = cm.Listen(ctx, on.Network, on.AnyPort(), on.injected(cm.Config{}))
		wantError(t, err, context.DeadlineExceeded, "listen")

		a := on.dial(t, l, cm.Config{})
		_, err = l.Accept(ctx)
		wantError(t, err, context.DeadlineExceeded, "accept")
		wantConnected(t, a, accept(t, l))
	})
}

func TestListenerClose(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		testenv.CheckLeaks(t)
		l := on.listen(t, cm.Config{})
		a, b := on.dial(t, l, cm.Config{}), accept(t, l)
		waiting := on.dial(t, l, cm.Config{})
		noError(t, l.Close())
		if _, err := waiting.Recv(patient(t)); !errors.Is(err, syscall.ECONNRESET) {
			t.Errorf("a connection that was never accepted got %v", err)
		}
		wantConnected(t, a, b)
		_, err := l.Accept(patient(t))
		wantError(t, err, net.ErrClosed, "accept")
		wantError(t, l.Close(), net.ErrClosed, "close")
		_, err = on.tryDial(t, l.Addr(), cm.Config{})
		wantError(t, err, syscall.ECONNREFUSED, l.Addr().String())
	})
}

func TestCloseEndsAccept(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		l := on.listen(t, cm.Config{})
		go l.Close()
		_, err := l.Accept(patient(t))
		wantError(t, err, net.ErrClosed, "accept")
	})
}

func TestDroppedQPIsClosed(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		l := on.listen(t, cm.Config{})
		a := on.dial(t, l, cm.Config{})
		_, err := l.Accept(patient(t))
		noError(t, err)
		testenv.Eventually(t, func() error {
			runtime.GC()
			ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
			defer cancel()
			if _, err := a.Recv(ctx); err != io.EOF {
				return errors.Join(errors.New("the peer has not closed"), err)
			}
			return nil
		})
	})
}

func TestBadSettings(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		l := on.listen(t, cm.Config{})
		refused := func(network, address string, cfg cm.Config, words string) {
			t.Helper()
			_, err := cm.Dial(patient(t), network, address, on.injected(cfg))
			wantError(t, err, nil, words)
			_, err = cm.Listen(patient(t), network, address, on.injected(cfg))
			wantError(t, err, nil, words)
		}
		for words, cfg := range map[string]cm.Config{
			"MaxMessageSize -1":        {MaxMessageSize: -1},
			"MaxMessageSize 268435457": {MaxMessageSize: 256<<20 + 1},
			"HandshakeData":            {HandshakeData: make([]byte, 17)},
			"Backlog":                  {Backlog: -1},
			"WindowSize":               {WindowSize: 1023},
			"CloseTimeout":             {CloseTimeout: -1},
			"RecvDepth":                {RecvDepth: 2},
			"SendDepth":                {SendDepth: 65},
			"Poll":                     {Poll: "sometimes"},
		} {
			refused(on.Network, l.Addr().String(), cfg, "invalid "+words)
		}
		refused("tcp", l.Addr().String(), cm.Config{}, "use sluice, rdma or shm")
		refused(on.Network, on.Host, cm.Config{}, "missing port")
		if testenv.InVM() {
			_, err := cm.Listen(patient(t), "rdma", "127.0.0.1:0", nil)
			wantError(t, err, nil, "no loopback")
		}
	})
}

func TestStreamAndMessagePeersRefuseEachOther(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		if on.Name == "tcp" {
			t.Skip("a dialer that may use only TCP does not greet")
		}
		var stream conn.Config
		backend.Inject(&stream, on.Backend())
		streams, err := (&conn.ListenConfig{Config: stream}).Listen(patient(t), on.Network, on.AnyPort())
		noError(t, err)
		defer streams.Close()
		go func() {
			if c, err := streams.Accept(); err == nil {
				_, _ = c.Read(make([]byte, 1)) // which finds the greeting
				c.Close()
			}
		}()
		_, err = on.tryDial(t, streams.Addr(), cm.Config{})
		wantError(t, err, syscall.ECONNREFUSED, "use package cm on both ends")

		l := on.listen(t, cm.Config{})
		c, err := (&conn.Dialer{Config: stream}).DialContext(patient(t), on.Network, l.Addr().String())
		if err == nil && on.Network == "sluice" { // whose Dial waits for no answer
			defer c.Close()
			_, err = c.Read(make([]byte, 1))
		}
		wantError(t, err, syscall.ECONNREFUSED, "use package cm on both ends")
		wantConnected(t, on.dial(t, l, cm.Config{}), accept(t, l))
	})
}

func TestProbeIsNoFault(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		log := make(logLines, 1)
		l := on.listen(t, cm.Config{Backlog: 1, Logger: slog.New(slog.NewTextHandler(log, &slog.HandlerOptions{Level: slog.LevelWarn}))})
		probe, err := net.Dial("tcp", l.Addr().String())
		noError(t, err)
		defer probe.Close()
		noError(t, probe.(*net.TCPConn).CloseWrite())
		_, _ = io.Copy(io.Discard, probe) // until the listener has hung up, in whichever way
		wantConnected(t, on.dial(t, l, cm.Config{}), accept(t, l))
		if len(log) > 0 {
			t.Error("the log has", <-log)
		}
	})
}

func TestDialEndsWithItsContext(t *testing.T) {
	everywhere(t, func(t *testing.T, on fabric) {
		mute, err := net.Listen("tcp", on.AnyPort())
		noError(t, err)
		defer mute.Close()
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
		defer cancel()
		_, err = cm.Dial(ctx, "sluice", mute.Addr().String(), on.injected(cm.Config{}))
		wantError(t, err, context.DeadlineExceeded, "dial")
	})
}

func TestBothEndsStartOnTheBestTransport(t *testing.T) {
	l, err := cm.Listen(patient(t), "sluice", "127.0.0.1:0", nil)
	noError(t, err)
	defer l.Close()
	a, err := cm.Dial(patient(t), "sluice", l.Addr().String(), nil)
	noError(t, err)
	defer a.Close()
	if message.Of(a).Stream().Path() == nil || message.Of(accept(t, l)).Stream().Path() == nil {
		t.Error("an end has no fast path")
	}
}
