package main

import (
	"bytes"
	"context"
	"fmt"
	"net/netip"
	"sync"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

// maxBareConns is the most connections that one trial has.
const maxBareConns = 2

// A bareListener takes the connections of one trial, which present its token.
type bareListener struct {
	inner    verbs.Listener
	token    []byte
	requests chan verbs.Endpoint

	// mu guards closed, and sending on requests.
	mu     sync.Mutex
	closed bool
}

func listenBare(p verbs.Provider, addr netip.Addr, token string) (*bareListener, error) {
	inner, err := p.Bind(netip.AddrPortFrom(addr, 0), false)
	if err != nil {
		return nil, err
	}
	l := &bareListener{inner: inner, token: []byte(token), requests: make(chan verbs.Endpoint, maxBareConns)}
	if err := inner.Listen(l); err != nil {
		l.close()
		return nil, err
	}
	return l, nil
}

// Request implements verbs.ListenHandler.
func (l *bareListener) Request(ep verbs.Endpoint, peer verbs.ConnParams) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed || len(l.requests) == cap(l.requests) || !bytes.HasPrefix(peer.Private, l.token) {
		go refuse(ep)
		return
	}
	l.requests <- ep
}

// Dropped implements verbs.ListenHandler. The dialer reports the failure.
func (l *bareListener) Dropped(error) {}

// Failed implements verbs.ListenHandler. The dialer reports the failure.
func (l *bareListener) Failed(error) {}

func refuse(ep verbs.Endpoint) {
	_ = ep.Reject(nil) // destroying it refuses too
	_ = ep.Destroy()   // nothing was posted
}

func (l *bareListener) next(ctx context.Context) (verbs.Endpoint, error) {
	select {
	case ep := <-l.requests:
		return ep, nil
	case <-ctx.Done():
		return nil, fmt.Errorf("no connection came: %w", ctx.Err())
	}
}

func (l *bareListener) close() {
	_ = l.inner.Close() // it holds no memory of ours
	l.mu.Lock()
	l.closed = true
	close(l.requests)
	l.mu.Unlock()
	for ep := range l.requests {
		refuse(ep)
	}
}
