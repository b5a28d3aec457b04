// Http runs net/http on Sluice: HTTP/1.1, HTTP/2 over TLS, and an upgraded,
// half-closed connection through httputil.ReverseProxy. Only conn.Listen and the
// transport's DialContext differ from a program on TCP.
//
//	go run ./examples/http
//	go run ./examples/http -network rdma -host 10.1.0.5
//
// With -debug it goes on until it is interrupted, and serves a page that lists the
// connections and can move them to TCP and back:
//
//	go run ./examples/http -debug 127.0.0.1:6060
package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"time"
)

func main() {
	log.SetFlags(0)
	var s site
	flag.StringVar(&s.network, "network", "tcp", `"tcp" lets Sluice choose; "rdma" or "shm" demands that transport`)
	flag.StringVar(&s.host, "host", "127.0.0.1", "a local address to listen on")
	debugAddr := flag.String("debug", "", "an `address` for the debug page, which only operators should be able to reach")
	flag.Parse()
	err := run(context.Background(), s, os.Stdout)
	if err == nil && *debugAddr != "" {
		err = watch(context.Background(), s, *debugAddr, os.Stdout)
	}
	if err != nil {
		log.Fatal("http: ", err)
	}
}

func run(ctx context.Context, s site, out io.Writer) error {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	for _, demo := range []func(context.Context, site) (string, error){http1, http2, tunnel} {
		summary, err := demo(ctx, s)
		if err != nil {
			return err
		}
		fmt.Fprintln(out, summary)
	}
	return nil
}
