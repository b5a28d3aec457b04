package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"
	"sync"
)

const (
	requests = 8
	bodySize = 256 << 10

	// The servers say in these headers what they saw of a request.
	transportHeader = "X-Transport"
	clientHeader    = "X-Client"
)

// http1 sends its requests in turn, on one connection that is kept alive.
func http1(ctx context.Context, s site) (string, error) {
	return echoes(ctx, s, "http", nil, nil)
}

// http2 sends its requests all at once, as streams of one connection.
func http2(ctx context.Context, s site) (string, error) {
	serverTLS, clientTLS, err := selfSigned()
	if err != nil {
		return "", err
	}
	return echoes(ctx, s, "https", serverTLS, clientTLS)
}

func echoes(ctx context.Context, s site, scheme string, serverTLS, clientTLS *tls.Config) (string, error) {
	addr, stop, err := s.serve(http.HandlerFunc(echo), serverTLS)
	if err != nil {
		return "", err
	}
	defer stop()
	transport := s.transport(clientTLS)
	// Requests that find the connection busy wait for it, and do not dial another.
	transport.MaxConnsPerHost = 1
	client := &http.Client{Transport: transport}
	defer client.CloseIdleConnections()

	replies, errs := make([]*http.Response, requests), make([]error, requests)
	var wg sync.WaitGroup
	for i := range requests {
		wg.Go(func() { replies[i], errs[i] = post(ctx, client, scheme+"://"+addr) })
	}
	wg.Wait()
	if err := errors.Join(errs...); err != nil {
		return "", err
	}

	clients := map[string]bool{}
	for _, reply := range replies {
		clients[reply.Header.Get(clientHeader)] = true
	}
	first := replies[0]
	protocol := first.Proto
	if first.TLS != nil {
		protocol += " with " + tls.VersionName(first.TLS.Version)
	}
	return fmt.Sprintf("%s over %s: verified %d echoes of %d KiB; connections used: %d.",
		protocol, first.Header.Get(transportHeader), len(replies), bodySize>>10, len(clients)), nil
}

func echo(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, bodySize))
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Header().Set(transportHeader, transportOf(r).String())
	w.Header().Set(clientHeader, r.RemoteAddr)
	_, _ = w.Write(body) // the client notices a short body
}

// post sends a random body and checks its echo. The reply's body is closed.
func post(ctx context.Context, client *http.Client, url string) (*http.Response, error) {
	body := randomBody()
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, url, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	reply, err := client.Do(req)
	if err != nil {
		return nil, err
	}
	defer reply.Body.Close()
	got, err := io.ReadAll(reply.Body)
	if err != nil {
		return nil, fmt.Errorf("reading the echo from %s: %w", url, err)
	}
	if !bytes.Equal(got, body) {
		return nil, fmt.Errorf("%s answered %q with %d bytes that are not the echo", url, reply.Status, len(got))
	}
	return reply, nil
}

func randomBody() []byte {
	body := make([]byte, bodySize)
	rand.Read(body)
	return body
}
