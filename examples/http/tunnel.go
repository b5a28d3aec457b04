package main

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httputil"
	"net/url"

	"github.com/sluice-rdma/sluice/conn"
)

// In this protocol the server reads to the end of the stream, and only then sends
// it all back. So it works only if a half-close passes through every hop.
const protocol = "echo-after-eof"

// tunnel speaks that protocol to a backend, through a reverse proxy.
func tunnel(ctx context.Context, s site) (string, error) {
	backendAddr, stopBackend, err := s.serve(http.HandlerFunc(upgrade), nil)
	if err != nil {
		return "", err
	}
	defer stopBackend()
	proxyAddr, stopProxy, err := s.serve(&httputil.ReverseProxy{
		Rewrite:   func(r *httputil.ProxyRequest) { r.SetURL(&url.URL{Scheme: "http", Host: backendAddr}) },
		Transport: s.transport(nil),
	}, nil)
	if err != nil {
		return "", err
	}
	defer stopProxy()

	c, err := conn.DialContext(ctx, s.network, proxyAddr)
	if err != nil {
		return "", err
	}
	defer c.Close()
	defer context.AfterFunc(ctx, func() { c.Close() })()
	transport := transportOfConn(c) // after its close, a short connection could only say TCP

	if _, err := fmt.Fprintf(c, "GET / HTTP/1.1\r\nHost: %s\r\nConnection: Upgrade\r\nUpgrade: %s\r\n\r\n", proxyAddr, protocol); err != nil {
		return "", err
	}
	r := bufio.NewReader(c)
	reply, err := http.ReadResponse(r, nil)
	if err != nil {
		return "", fmt.Errorf("upgrading: %w", err)
	}
	if reply.StatusCode != http.StatusSwitchingProtocols {
		return "", fmt.Errorf("the proxy answered the upgrade with %q", reply.Status)
	}

	body := randomBody()
	if _, err := c.Write(body); err != nil {
		return "", err
	}
	if err := c.(interface{ CloseWrite() error }).CloseWrite(); err != nil {
		return "", err
	}
	got, err := io.ReadAll(r)
	if err != nil {
		return "", fmt.Errorf("reading after the half-close: %w", err)
	}
	if !bytes.Equal(got, body) {
		return "", fmt.Errorf("the %d bytes that followed the half-close are not the %d that were sent", len(got), len(body))
	}
	return fmt.Sprintf("ReverseProxy over %v, then %s: verified %d KiB that came back after a half-close.",
		transport, reply.Header.Get(transportHeader), len(got)>>10), nil
}

func upgrade(w http.ResponseWriter, r *http.Request) {
	if r.Header.Get("Upgrade") != protocol {
		http.Error(w, "send the header Upgrade: "+protocol, http.StatusBadRequest)
		return
	}
	w.Header().Set("Connection", "Upgrade")
	w.Header().Set("Upgrade", protocol)
	w.Header().Set(transportHeader, transportOf(r).String())
	w.WriteHeader(http.StatusSwitchingProtocols)
	if err := echoAfterEOF(w); err != nil {
		log.Print("http: backend: ", err)
	}
}

func echoAfterEOF(w http.ResponseWriter) error {
	c, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return err
	}
	defer c.Close()
	// One byte more than the client sends, so that it is EOF that ends the read.
	body, err := io.ReadAll(io.LimitReader(buffered, bodySize+1))
	if err != nil {
		return err
	}
	_, err = c.Write(body)
	return err
}
