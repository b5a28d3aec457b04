package main

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"time"

	"github.com/sluice-rdma/sluice/conn"
)

// watch serves the debug page on a listener of its own, and keeps one connection busy so that
// there is something to see, until ctx ends.
func watch(ctx context.Context, s site, debugAddr string, out io.Writer) error {
	l, err := net.Listen("tcp", debugAddr)
	if err != nil {
		return err
	}
	debug := &http.Server{Handler: debugPage(conn.Connections), ReadHeaderTimeout: time.Minute}
	defer debug.Close()
	go debug.Serve(l) //nolint:errcheck // it ends with Close

	addr, stop, err := s.serve(http.HandlerFunc(echo), nil)
	if err != nil {
		return err
	}
	defer stop()
	client := &http.Client{Transport: s.transport(nil)}
	defer client.CloseIdleConnections()
	fmt.Fprintf(out, "The debug page is at http://%s/ and the echo at http://%s/\n", l.Addr(), addr)
	for ctx.Err() == nil {
		if _, err := post(ctx, client, "http://"+addr); err != nil && ctx.Err() == nil {
			return err
		}
		time.Sleep(100 * time.Millisecond)
	}
	return nil
}
