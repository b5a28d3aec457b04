package rpc

import (
	"context"
	"errors"
	"fmt"
	"log"
	"runtime/debug"
	"sync/atomic"
	"time"
)

// A method runs on the read loop after quickStreak calls in a row that took under
// quickTime each.
const (
	quickTime   = 20 * time.Microsecond
	quickStreak = 16
)

type handler struct {
	method  string
	plain   func(context.Context, []byte) ([]byte, error)
	buffers func(context.Context, *Request) (Response, error)
	streak  atomic.Int32
}

func (h *handler) took(d time.Duration) {
	if streak := h.streak.Load(); d >= quickTime && streak != 0 {
		h.streak.Store(0)
	} else if d < quickTime && streak < quickStreak {
		h.streak.Add(1)
	}
}

// A serverCall is one call as the server sees it, and its handler's context.
type serverCall struct {
	callContext
	s       *serverSession
	id      uint64
	cost    int64
	handler *handler
	// refusal, if set, is the answer, and no handler runs.
	refusal *Error

	header, body []byte
	size         int64
	deferred     bool
	// charged says that the call counts against the session's requests.
	charged bool

	response Response
	plain    [1][]byte // response.Body in the plain form

	// The session's mu guards these. ended says that the client has sent its end.
	// pulled exists once the reply is deferred, and is closed by that end.
	ended  bool
	pulled chan struct{}
}

func (c *serverCall) mayRunInline() bool {
	return c.refusal == nil && !c.deferred && c.handler.streak.Load() >= quickStreak &&
		c.s.out.hasRoom(bulkBacklog) && !c.s.replies.crowded()
}

func (c *serverCall) serve() { c.run(nil) }

var epoch = time.Now()

// run runs the handler and replies. On the read loop, resume takes the loop back
// after the handler, and reports false if another goroutine has it by then.
func (c *serverCall) run(resume func() bool) {
	if c.refusal != nil {
		c.finish(c.refusal, flagNotRun, false)
		return
	}
	start := time.Since(epoch)
	returned := false
	defer func() {
		if !returned { // runtime.Goexit
			c.finish(errorf(Internal, "the handler of %q ended its goroutine", c.handler.method), 0, false)
		}
	}()
	err := c.intercept(resume == nil)
	returned = true
	if !c.deferred {
		c.handler.took(time.Since(epoch) - start)
	}
	onLoop := resume != nil && resume()
	if onLoop && (c.response.Release != nil || segments(c.response.Body).size() > chunkSize || !c.s.out.hasRoom(callBacklog)) {
		go c.finish(err, 0, false) // which may block
		return
	}
	c.finish(err, 0, onLoop)
}

func (c *serverCall) intercept(mayWait bool) (err error) {
	defer func() {
		if v := recover(); v != nil {
			log.Printf("rpc: panic in %q for %v: %v\n%s", c.handler.method, c.conn.RemoteAddr(), v, debug.Stack())
			err = errorf(Internal, "the handler of %q panicked: %v", c.handler.method, v)
		}
	}()
	if c.s.cfg.Interceptor == nil {
		return c.invoke(&c.callContext, mayWait)
	}
	return c.s.cfg.Interceptor(&c.callContext, c.handler.method, func(ctx context.Context) error { return c.invoke(ctx, mayWait) })
}

func (c *serverCall) invoke(ctx context.Context, mayWait bool) (err error) {
	s := c.s
	large := c.deferred && c.handler.plain != nil
	if mayWait && s.replies.crowded() && !s.replies.awaitRoom(ctx.Done()) {
		return interrupted(ctx)
	}
	pullCtx, stopPulls := c.pullContext(ctx)
	defer stopPulls()
	if large && !c.charged {
		if c.charged = s.requests.take(c.size, pullCtx.Done(), nil); !c.charged {
			return interrupted(pullCtx)
		}
	}
	if c.handler.plain == nil {
		req := &Request{Header: c.header, Size: c.size, call: c, ctx: pullCtx}
		defer req.close(stopPulls)
		c.response, err = c.handler.buffers(ctx, req)
		return err
	}
	if large {
		c.body = make([]byte, c.size)
		if err := s.pullRange(pullCtx, c.id, c.size, 0, segments{c.body}); err != nil {
			return err
		}
	}
	c.plain[0], err = c.handler.plain(ctx, c.body)
	c.response.Body = c.plain[:]
	return err
}

// pullContext ends with ctx, and with the call even if an interceptor has detached
// ctx from it: a caller that has gone answers no pull.
func (c *serverCall) pullContext(ctx context.Context) (context.Context, context.CancelFunc) {
	if !c.deferred {
		return ctx, func() {}
	}
	pullCtx, cancel := context.WithCancel(ctx)
	if ctx.Done() == c.Done() {
		return pullCtx, cancel
	}
	stop := context.AfterFunc(&c.callContext, cancel)
	return pullCtx, func() {
		stop()
		cancel()
	}
}

// finish replies, and waits until the reply's memory is free. With hold, the
// reply is small and the read loop will send it.
func (c *serverCall) finish(err error, flags frameFlags, hold bool) {
	s := c.s
	defer s.running.Done()
	if c.charged {
		defer s.requests.give(c.size)
	}
	if c.response.Release != nil {
		defer c.release()
	}
	c.cancel()

	m, body := message{header: c.response.Header}, segments(c.response.Body)
	if err == nil && len(m.header) > s.peer.maxHeader {
		err = errorf(ResourceExhausted, "the reply's header is %d bytes, and the client's MaxHeaderSize is %d", len(m.header), s.peer.maxHeader)
	}
	if err != nil {
		m, body = failure(err, s.peer.maxHeader), nil
	}
	bodyFlags, held := s.attach(&m, body)
	defer held.recycle()
	if bodyFlags&flagDeferred != 0 {
		s.awaitReplyTurn()
		s.replyTurn.Unlock()
		c.deferReply(&m, body)
		return
	}
	// The slot is kept meanwhile, so a client that does not read cannot add calls.
	if !hold {
		s.awaitReplyTurn()
		defer s.replyTurn.Unlock()
	}
	s.mu.Lock()
	s.release(c)
	failed := s.err != nil
	s.mu.Unlock()
	// Otherwise the caller could hear "canceled" just before the connection closes.
	if !failed {
		s.sendMessage(kindReply, flags|bodyFlags, c.id, &m, hold)
	}
}

func (c *serverCall) release() {
	defer func() {
		if v := recover(); v != nil {
			log.Printf("rpc: panic in the Release of %q: %v\n%s", c.handler.method, v, debug.Stack())
		}
	}()
	c.response.Release()
}

func (c *serverCall) deferReply(m *message, body segments) {
	s := c.s
	defer s.closeSource(c.id, s.openSource(c.id, body, c.handler.buffers != nil), nil)
	s.mu.Lock()
	ended := c.ended
	if ended {
		s.release(c)
	} else {
		c.pulled = make(chan struct{})
	}
	s.mu.Unlock()
	if ended {
		s.sendMessage(kindReply, 0, c.id, &message{word: uint64(Canceled)}, false)
		return
	}
	s.replies.force(m.size)
	defer s.replies.give(m.size)
	defer s.stallTimer("pull a reply")()
	s.sendMessage(kindReply, flagDeferred, c.id, m, false)
	select {
	case <-c.pulled:
	case <-s.failed:
	}
}

func failure(err error, maxSize int) (m message) {
	// An error's own methods are the handler's code too.
	defer func() {
		if v := recover(); v != nil {
			m = message{word: uint64(Internal), name: fmt.Appendf(nil, "the handler returned a broken %T", err)}
		}
	}()
	text := err.Error()
	if e, ok := errors.AsType[*Error](err); ok && error(e) == err { //nolint:errorlint // a wrapper's text is kept whole
		text = e.Message
	}
	return message{word: uint64(CodeOf(err)), name: []byte(text[:min(len(text), maxSize)])}
}
