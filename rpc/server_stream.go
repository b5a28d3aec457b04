package rpc

import (
	"context"
	"errors"
)

var errHandlerReturned = errorf(FailedPrecondition, "the stream was used after its handler returned")

// HandleStream is like [Server.HandleFunc] for streams. The stream ends when f returns, and the
// client's Recv then gives f's error, or io.EOF for nil, after the messages that f has sent.
//
// ctx also ends when the stream fails. [Server.Shutdown] waits for f, which learns of it through [Draining].
func (s *Server) HandleStream(method string, f func(ctx context.Context, st *Stream) error) {
	s.handle(&handler{method: method, stream: f})
}

// acceptStream makes the call a stream. It needs the reader role.
func (c *serverCall) acceptStream() {
	c.sizes.stream, c.stream = true, newStream(&c.s.session, c.id, &c.sizes.reply, &c.sizes.request)
	c.stream.server, c.stream.stopHandler = c.s, c.cancel
	c.s.lastStream = c.stream // in place of an ended one that may have had this id
}

// serveStream ends the stream with ctx, and with the call even if an interceptor has detached ctx from it.
func (c *serverCall) serveStream(ctx context.Context) error {
	st := c.stream
	defer context.AfterFunc(ctx, func() { st.abort(interrupted(ctx)) })()
	defer context.AfterFunc(c.callContext, func() { st.abort(interrupted(c.callContext)) })()
	return c.handler.stream(ctx, st)
}

// handlerReturned reports whether the client has large messages left to take. If the stream had
// failed, it says why, because messages may be missing whatever the handler returned.
func (st *Stream) handlerReturned() (lent bool, failure *Error) {
	st.mu.Lock()
	failure = st.failure
	st.dropInput(errHandlerReturned)
	st.endOutput(errHandlerReturned)
	lent = st.lent.Len() > 0 && st.loans.Err() == nil
	st.mu.Unlock()
	// The client takes back its memory when it has the reply, so no pull may be under way.
	st.receiving.Lock()
	defer st.receiving.Unlock()
	return lent, failure
}

// finishStream is the rest of finish, for a stream.
func (c *serverCall) finishStream(err error, flags frameFlags) {
	s, st := c.s, c.stream
	defer st.abort(errHandlerReturned)
	lent, failure := st.handlerReturned()
	if failure != nil && (err == nil || errors.Is(err, context.Canceled)) {
		err = failure
	}
	m := c.countedStatus(err, false)
	if !lent {
		c.reply(flags, &m, false)
		return
	}
	taken, onEnd := context.WithCancel(s.life)
	defer onEnd()
	if c.deferReply(flags, &m, onEnd) {
		<-taken.Done()
	}
}
