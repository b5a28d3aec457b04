package main

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/cloudwego/hertz/pkg/app"
	"github.com/cloudwego/hertz/pkg/app/client"
	"github.com/cloudwego/hertz/pkg/app/server"
	"github.com/cloudwego/hertz/pkg/common/config"
	"github.com/cloudwego/hertz/pkg/common/hlog"
	"github.com/cloudwego/hertz/pkg/protocol"
	"github.com/cloudwego/hertz/pkg/protocol/http1/resp"
	"go.uber.org/atomic"
)

func TestMain(m *testing.M) {
	hlog.SetLevel(hlog.LevelWarn)
	m.Run()
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func fastest() string {
	if runtime.GOOS == "linux" {
		return "shm"
	}
	return "tcp"
}

func TestRun(t *testing.T) {
	for _, c := range []struct{ network, setting, want string }{
		{"tcp", "", ""}, {"sluice", "", ""}, {"tcp", "tcp", "tcp"}, {"tcp", "off", "tcp"},
	} {
		t.Setenv("SLUICE_TRANSPORTS", c.setting)
		var out strings.Builder
		err := run(t.Context(), c.network, "127.0.0.1", &out)
		if err != nil || strings.Count(out.String(), " over "+cmp.Or(c.want, fastest())+".\n") != 3 {
			t.Errorf("%+v: %v, after:\n%s", c, err, &out)
		}
	}
}

func TestRunOnRDMA(t *testing.T) {
	addr := os.Getenv("RDMA_ADDR")
	if addr == "" {
		t.Skip("needs lab/rdma-vm")
	}
	var out strings.Builder
	if err := run(t.Context(), "rdma", addr, &out); err != nil || strings.Count(out.String(), " over rdma.\n") != 3 {
		t.Errorf("%v, after:\n%s", err, &out)
	}
}

// A site is a running server, with handler at /test, and its client.
type site struct {
	*server.Hertz
	url      string
	client   *client.Client
	accepted atomic.Int32
	served   chan error
}

func newSite(t *testing.T, streams bool, handler app.HandlerFunc, options ...config.Option) *site {
	t.Setenv("SLUICE_TRANSPORTS", "")
	s := &site{served: make(chan error, 1)}
	var err error
	s.Hertz, s.url, err = newServer("tcp", "127.0.0.1", append(options, server.WithStreamBody(streams), server.WithExitWaitTime(time.Minute),
		server.WithOnAccept(func(net.Conn) context.Context {
			s.accepted.Inc()
			return context.Background()
		}))...)
	check(t, err)
	s.POST("/test", func(ctx context.Context, c *app.RequestContext) {
		if got := transportOf(c.GetConn()).String(); got != fastest() {
			t.Errorf("the request came over %s", got)
		}
		handler(ctx, c)
	})
	s.client, err = client.NewClient(client.WithDialer(dialer{"tcp"}), client.WithResponseBodyStream(streams),
		client.WithDialTimeout(time.Minute), client.WithClientReadTimeout(time.Minute))
	check(t, err)
	go func() { s.served <- s.Run() }()
	t.Cleanup(func() {
		s.client.CloseIdleConnections()
		check(t, cmp.Or(s.Close(), <-s.served))
	})
	return s
}

func TestCallersKeepTheirConnections(t *testing.T) {
	const callers = 8
	s := newSite(t, false, nil)
	var all sync.WaitGroup
	for range callers {
		all.Go(func() {
			for _, size := range []int{0, 1, 2047, 4097, 70 << 10, 5 << 20, 100} {
				if transport, err := echo(t.Context(), s.client, s.url, size); err != nil || transport != fastest() {
					t.Errorf("%d bytes over %q: %v", size, transport, err)
				}
			}
		})
	}
	all.Wait()
	if n := s.accepted.Load(); n > callers {
		t.Errorf("%d callers made %d connections", callers, n)
	}
}

// Each side gets a piece before the other has made the next, so neither body was buffered.
func TestBodiesStream(t *testing.T) {
	const pieces = 8
	piece := make([]byte, 300<<10)
	_, _ = rand.Read(piece)
	taken := make(chan struct{}, pieces)
	send := func(w io.Writer, flush func() error) error {
		for range pieces {
			_, err := w.Write(piece)
			if err := cmp.Or(err, flush()); err != nil {
				return err
			}
			select {
			case <-taken:
			case <-t.Context().Done():
			}
		}
		return nil
	}
	receive := func(r io.Reader) error {
		got := make([]byte, len(piece))
		for i := range pieces {
			if _, err := io.ReadFull(r, got); err != nil || !bytes.Equal(got, piece) {
				return fmt.Errorf("piece %d differs: %w", i, err)
			}
			taken <- struct{}{}
		}
		if rest, err := io.ReadAll(r); err != nil || len(rest) > 0 {
			return fmt.Errorf("%d bytes follow: %w", len(rest), err)
		}
		return nil
	}
	s := newSite(t, true, func(_ context.Context, c *app.RequestContext) {
		err := receive(c.RequestBodyStream())
		c.Response.HijackWriter(resp.NewChunkedBodyWriter(&c.Response, c.GetWriter()))
		if err := cmp.Or(err, send(c, c.Flush)); err != nil {
			t.Error(err)
		}
	})
	body, source := io.Pipe()
	go func() { source.CloseWithError(send(source, func() error { return nil })) }()
	request, reply := protocol.NewRequest("POST", s.url+"/test", nil), new(protocol.Response)
	request.SetBodyStream(body, -1)
	check(t, s.client.Do(t.Context(), request, reply))
	check(t, cmp.Or(receive(reply.BodyStream()), reply.CloseBodyStream()))
}

func TestShutdownLetsARequestFinish(t *testing.T) {
	entered, stopping := make(chan struct{}), make(chan struct{})
	s := newSite(t, false, func(_ context.Context, c *app.RequestContext) {
		close(entered)
		<-stopping
		c.Response.SetBody(make([]byte, 2<<20))
	})
	answered := make(chan error, 1)
	reply := new(protocol.Response)
	go func() { answered <- s.client.Do(t.Context(), protocol.NewRequest("POST", s.url+"/test", nil), reply) }()
	<-entered
	stopped := make(chan error, 1)
	go func() { stopped <- s.Shutdown(t.Context()) }()
	s.served <- <-s.served // the listener has closed
	if len(stopped) > 0 {
		t.Error("Shutdown returned during a request")
	}
	close(stopping)
	check(t, cmp.Or(<-answered, <-stopped))
	if len(reply.Body()) != 2<<20 {
		t.Errorf("the reply has %d bytes", len(reply.Body()))
	}
}

func TestHandlerLearnsThatItsClientHasGone(t *testing.T) {
	entered, ended := make(chan struct{}), make(chan struct{})
	s := newSite(t, false, func(ctx context.Context, _ *app.RequestContext) {
		close(entered)
		<-ctx.Done()
		close(ended)
	}, server.WithSenseClientDisconnection(true))
	c, err := dialer{"tcp"}.DialTimeout("tcp", strings.TrimPrefix(s.url, "http://"), time.Minute, nil)
	check(t, err)
	_, err = io.WriteString(c, "POST /test HTTP/1.1\r\nHost: test\r\nContent-Length: 0\r\n\r\n")
	check(t, err)
	<-entered
	check(t, c.Close())
	<-ended
}
