// Hertz runs a server and a client of CloudWeGo's HTTP framework on Sluice, through
// package netpollconn. Only server.WithTransport and client.WithDialer differ from a
// program on TCP, and transport.go has what they take.
//
//	go run ./examples/hertz
//	go run ./examples/hertz -network rdma -host 10.1.0.5
package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"time"

	"github.com/cloudwego/hertz/pkg/app"
	"github.com/cloudwego/hertz/pkg/app/client"
	"github.com/cloudwego/hertz/pkg/app/server"
	"github.com/cloudwego/hertz/pkg/common/config"
	"github.com/cloudwego/hertz/pkg/common/hlog"
	"github.com/cloudwego/hertz/pkg/protocol"

	"github.com/sluice-rdma/sluice/conn"
)

const (
	transportHeader = "X-Transport"
	maxBody         = 16 << 20
)

func main() {
	log.SetFlags(0)
	hlog.SetLevel(hlog.LevelWarn)
	network := flag.String("network", "tcp", `"tcp" or "sluice" lets Sluice choose; "rdma" or "shm" demands that transport`)
	host := flag.String("host", "127.0.0.1", "a local address to listen on")
	flag.Parse()
	if err := run(context.Background(), *network, *host, os.Stdout); err != nil {
		log.Fatal("hertz: ", err)
	}
}

// newServer listens on a free port. A server with a fixed one can leave that to the
// transport, with server.WithNetwork and server.WithHostPorts.
func newServer(network, host string, options ...config.Option) (h *server.Hertz, url string, err error) {
	l, err := conn.Listen(network, net.JoinHostPort(host, "0"))
	if err != nil {
		return nil, "", err
	}
	h = server.New(append(options, server.WithListener(l), server.WithTransport(newTransport), server.WithMaxRequestBodySize(maxBody))...)
	h.POST("/echo", func(_ context.Context, c *app.RequestContext) {
		c.Header(transportHeader, transportOf(c.GetConn()).String())
		c.Response.SetBody(c.Request.Body())
	})
	return h, "http://" + l.Addr().String(), nil
}

// echo verifies a body of the given size, and returns the transport that the server saw.
func echo(ctx context.Context, c *client.Client, url string, size int) (string, error) {
	body := make([]byte, size)
	_, _ = rand.Read(body)
	request, reply := protocol.NewRequest("POST", url+"/echo", nil), new(protocol.Response)
	request.SetBody(body)
	if err := c.Do(ctx, request, reply); err != nil {
		return "", err
	}
	if !bytes.Equal(reply.Body(), body) {
		return "", fmt.Errorf("the reply, of status %d and %d bytes, is not the echo of the %d that were sent", reply.StatusCode(), len(reply.Body()), size)
	}
	return reply.Header.Get(transportHeader), nil
}

func run(ctx context.Context, network, host string, out io.Writer) (err error) {
	c, err := client.NewClient(client.WithDialer(dialer{network}), client.WithDialTimeout(time.Minute), client.WithClientReadTimeout(time.Minute))
	if err != nil {
		return err
	}
	h, url, err := newServer(network, host)
	if err != nil {
		return err
	}
	served := make(chan error, 1)
	go func() { served <- h.Run() }()
	defer func() {
		c.CloseIdleConnections()
		err = errors.Join(err, h.Shutdown(ctx), h.Close(), <-served)
	}()

	for _, size := range []int{1, 4 << 10, 4 << 20} {
		transport, err := echo(ctx, c, url, size)
		if err != nil {
			return err
		}
		fmt.Fprintf(out, "Verified an echo of %d B over %s.\n", size, transport)
	}
	return nil
}
