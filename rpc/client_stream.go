package rpc

import (
	"context"
	"io"
	"sync"
	"time"
)

// OpenStream starts a stream to method. ctx bounds the whole stream, and its deadline, its
// cancellation and its metadata reach the handler. OpenStream does not wait for the handler, so
// a refusal, such as of an unknown method, comes from Recv.
//
// The caller must end ctx or call Recv until it fails, or else the stream stays open.
func (c *Client) OpenStream(ctx context.Context, method string) (*Stream, error) {
	if c.invalid != nil {
		return nil, c.invalidError()
	}
	counted := &sizes{stream: true}
	if c.cfg.Interceptor == nil {
		st, err := c.openStream(ctx, method, counted, nil)
		return st, err.public()
	}

	// The interceptors last as long as the stream, and so run on a goroutine of their own.
	var verdict error
	opened, decided := make(chan *Stream, 1), make(chan struct{})
	go func() {
		defer close(decided)
		// The caller has one stream only, so an interceptor that tries again gets the same end.
		var end func() error
		verdict = c.cfg.Interceptor(context.WithValue(ctx, infoKey{}, counted), method, func(ctx context.Context) error {
			if end != nil {
				return end()
			}
			over := make(chan error, 1)
			st, err := c.openStream(ctx, method, counted, over)
			if err != nil {
				return err.public()
			}
			st.verdict = func() error {
				<-decided
				return verdict
			}
			end = sync.OnceValue(func() error { return <-over })
			opened <- st
			return end()
		})
	}()
	select {
	case st := <-opened:
		return st, nil
	case <-decided:
	}
	switch {
	case len(opened) > 0:
		return <-opened, nil
	case verdict == nil:
		return nil, errorf(Internal, "an interceptor returned nil, and the stream was not opened").unsent()
	}
	return nil, verdict
}

// openStream sends how the stream ended to over, if that is not nil.
func (c *Client) openStream(ctx context.Context, method string, counted *sizes, over chan<- error) (st *Stream, err *Error) {
	err = c.attempt(ctx, func(s *clientSession) (taken bool, err *Error) {
		st, err = s.openStream(ctx, method, counted, over)
		return err == nil, err
	})
	return st, err
}

func (s *clientSession) openStream(ctx context.Context, method string, counted *sizes, over chan<- error) (*Stream, *Error) {
	m := message{name: []byte(method), metadata: appendMetadata(nil, outgoingMetadata(ctx))}
	if err := s.check(ctx, &m); err != nil {
		return nil, err.unsent()
	}
	st := newStream(&s.session, 0, &counted.request, &counted.reply)
	// Nothing can end the stream while it is locked, and half made.
	st.mu.Lock()
	defer st.mu.Unlock()
	id, isReader, err := s.admit(ctx, slot{stream: st, places: &s.streamPlaces})
	if err != nil {
		return nil, err.unsent()
	}
	if deadline, ok := ctx.Deadline(); ok {
		m.word = uint64(max(1, time.Until(deadline)))
	}
	s.sendStatus(kindCall, flagStream, id, m)
	if isReader {
		go s.readLoop()
	}
	stop := context.AfterFunc(ctx, func() { st.abort(interrupted(ctx)) })
	st.over = func() {
		stop()
		s.endStream(ctx, st)
		st.mu.Lock()
		end := forCaller(st.inEnd)
		st.mu.Unlock()
		if end == io.EOF {
			end = nil
		} else {
			s.stats.errors.Inc()
		}
		if over != nil {
			over <- end
		}
	}
	return st, nil
}

// endStream tells the server that the stream is given up, or that its last messages are taken.
func (s *clientSession) endStream(ctx context.Context, st *Stream) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.streams, st.id)
	sl, open := s.slots.get(st.id)
	if !open {
		return
	}
	s.out.send(kindEnd, endFlags(ctx), st.id)
	if sl.pulling {
		s.free(st.id, sl)
	} else {
		sl.stream = nil
		s.slots.replace(st.id, sl)
	}
}

// replyArrived takes in how the handler ended. With deferred, its large messages can still be had.
func (st *Stream) replyArrived(status *Error, deferred bool) {
	end := io.EOF
	if status != nil {
		end = status
	}
	st.mu.Lock()
	st.endInput(end)
	st.endOutput(end)
	st.endLoans(end)
	if !deferred {
		st.endPulls(errWithdrawn)
	}
	st.unlock()
}
