package rpc

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
)

func (s *serverSession) handshake() error {
	cfg := &s.server.cfg
	own, readOff := s.offer()
	own.maxCalls, own.maxStreams = cfg.MaxCalls, cfg.MaxStreams
	if !cfg.DisableCompression {
		own.features |= featureSnappy | featureZstd
	}
	timeout := s.boundHandshake()
	readErr := s.identify()
	timeout.stop() // the time that Authenticate takes is not the client's fault
	var status *Error
	if readErr == nil {
		status = s.screen()
	}
	defer s.expect("read the handshake", noProgress).stop()
	if status != nil {
		return s.refuse(own, status)
	}
	if readErr != nil {
		_, _ = s.conn.Write(own.encode()) // so that a client of another version can name this one
		return readErr
	}
	if _, err := s.conn.Write(own.opening()); err != nil {
		return err
	}
	s.agree(own, readOff)
	// A client offers READ only on a bare fast path, so this wrapper is not one that both ends need.
	if readOff == readOffWrapped && s.peer.features&featureRead != 0 {
		s.server.warnWrapped.Do(func() {
			cmp.Or(cfg.Logger, slog.Default()).Warn("rpc: READ is off", "conn", fmt.Sprintf("%T", s.conn), "reason", readOff)
		})
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.handshakeDone = true
	if s.draining {
		s.out.send(kindGoAway, 0, 0)
	}
	return nil
}

// identify reads the client's part of the handshake.
func (s *serverSession) identify() error {
	hello, err := s.readOpening()
	if err != nil {
		return err
	}
	if len(hello.payload) > maxCredentials {
		return violation("it sent %d bytes of credentials, and the limit is %d", len(hello.payload), maxCredentials)
	}
	credentials, err := parseMetadata(hello.payload)
	if err != nil {
		return err
	}
	s.client = newPeer(s.conn, credentials)
	return nil
}

// screen says why the connection is refused, or returns nil.
func (s *serverSession) screen() (status *Error) {
	cfg := &s.server.cfg
	if s.excess {
		return s.server.errFull()
	}
	if cfg.Authenticate == nil {
		return nil
	}
	defer func() {
		if v := recover(); v != nil {
			s.logPanic("Authenticate", v)
			status = errorf(Internal, "the server's Authenticate panicked; its log has the cause")
		}
	}()
	ctx, cancel := context.WithTimeout(context.Background(), cfg.StallTimeout)
	defer cancel()
	go func() {
		select {
		case <-s.failed:
			cancel()
		case <-ctx.Done():
		}
	}()
	values, err := cfg.Authenticate(ctx, s.client)
	if err != nil && ctx.Err() != nil { // which is no verdict on the client
		return errorf(Unavailable, "the server's Authenticate did not finish within its StallTimeout of %v", cfg.StallTimeout)
	}
	if err != nil {
		m := statusMessage(err, s.peer.maxHeader)
		if Code(m.word) == Unknown {
			m.word = uint64(Unauthenticated)
		}
		return statusOf(&m, 0)
	}
	if values != nil {
		s.values = context.WithoutCancel(values)
	}
	return nil
}

func (s *serverSession) refuse(own preface, status *Error) error {
	m := statusMessage(status, s.peer.maxHeader)
	_, _ = s.conn.Write(m.append(own.encode(), kindHello, 0, 0, nil)) // the client may be gone
	return refusal{status}
}
