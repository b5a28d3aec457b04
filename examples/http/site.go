package main

import (
	"context"
	"crypto/tls"
	"errors"
	"log"
	"net"
	"net/http"
	"time"

	"github.com/sluice-rdma/sluice/conn"
)

// A site is where the servers listen and how the clients reach them. This file
// holds all that net/http needs to know of Sluice.
type site struct{ network, host string }

// serve starts a server on a free port, with TLS if config is not nil.
func (s site) serve(handler http.Handler, config *tls.Config) (addr string, stop func(), err error) {
	l, err := conn.Listen(s.network, net.JoinHostPort(s.host, "0"))
	if err != nil {
		return "", nil, err
	}
	server := &http.Server{
		Handler:           handler,
		TLSConfig:         config,
		ReadHeaderTimeout: time.Minute,
		ConnContext: func(ctx context.Context, c net.Conn) context.Context {
			return context.WithValue(ctx, connKey{}, c)
		},
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		var err error
		if config != nil {
			err = server.ServeTLS(l, "", "")
		} else {
			err = server.Serve(l)
		}
		if !errors.Is(err, http.ErrServerClosed) {
			log.Print("http: ", err)
		}
	}()
	return l.Addr().String(), func() { server.Close(); <-done }, nil
}

func (s site) transport(config *tls.Config) *http.Transport {
	return &http.Transport{
		// To let Sluice always choose, this can be just conn.DialContext.
		DialContext: func(ctx context.Context, _, addr string) (net.Conn, error) {
			return conn.DialContext(ctx, s.network, addr)
		},
		TLSClientConfig: config,
		// Any custom dialer turns HTTP/2 off without this.
		ForceAttemptHTTP2: true,
	}
}

type connKey struct{}

// transportOf tells a handler which transport its connection has. Asking has a client on this host
// join at once, so a server with many short connections should use [conn.Connections] instead.
func transportOf(r *http.Request) conn.Transport {
	c, _ := r.Context().Value(connKey{}).(net.Conn)
	if secured, ok := c.(*tls.Conn); ok {
		c = secured.NetConn()
	}
	return transportOfConn(c)
}

// transportOfConn also takes package net's own types, which SLUICE_TRANSPORTS=off gives.
func transportOfConn(c net.Conn) conn.Transport {
	if own, ok := c.(*conn.Conn); ok {
		return own.Transport()
	}
	return conn.TCP
}
