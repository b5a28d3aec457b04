package rpc

import (
	"context"
	"runtime"
	"strconv"
	"sync"
	"time"

	"go.uber.org/atomic"
)

// A method runs on the read loop while it is free of debt. Each call there saves about
// inlineGain, and a slow one holds up the whole connection, for two ticks at most. So a slow
// call, wherever it ran, adds a debt of as many quick ones as would make up for it. Quick calls
// also build up savings, because a busy host or the collector makes any call slow now and then.
// Those never cover a call that blocks.
const (
	quickTime   = 20 * time.Microsecond
	inlineGain  = 200 * time.Nanosecond
	firstDebt   = 16
	mostDebt    = int32(2 * tickPeriod / inlineGain)
	mostSavings = mostDebt / 2
)

type handler struct {
	method  string
	plain   func(context.Context, []byte) ([]byte, error)
	buffers func(context.Context, *Request) (Response, error)
	stream  func(context.Context, *Stream) error
	debt    atomic.Int32
}

// took records how long one call ran. It writes only on a change, because all
// connections share the handler.
func (h *handler) took(d time.Duration) {
	switch debt := h.debt.Load(); {
	case d >= quickTime && debt < mostDebt:
		h.debt.Store(min(mostDebt, debt+int32(min(d, 2*tickPeriod)/inlineGain)))
	case d < quickTime && debt > -mostSavings:
		h.debt.Dec()
	}
}

// A serverCall is one call as the server sees it.
type serverCall struct {
	*callContext
	id      uint64
	cost    int64
	handler *handler
	// refusal, if set, is the answer, and no handler runs.
	refusal *Error

	header, body []byte
	size         int64
	deferred     bool
	// counted says that a large plain request counts against the session's requests.
	counted bool
	stream  *Stream

	response Response
	plain    [1][]byte // response.Body in the plain form

	// The session's mu guards these. ended says that the client has sent its end.
	// pulled exists once the reply is deferred, and is closed by that end.
	ended  bool
	pulled chan struct{}
}

// serverCalls spares the collector most of a small call's garbage.
var serverCalls = sync.Pool{New: func() any { return new(serverCall) }}

// recycle follows finish. The session may still refer to a call that sent no plain reply,
// and an interceptor may have kept next.
func (c *serverCall) recycle() {
	if c.stream == nil && c.pulled == nil && c.s.cfg.Interceptor == nil {
		*c = serverCall{}
		serverCalls.Put(c)
	}
}

func (c *serverCall) mayRunInline() bool {
	return c.refusal == nil && !c.deferred && c.stream == nil && c.handler.debt.Load() <= 0 &&
		c.s.out.hasRoom(bulkQueueLimit) && !c.s.replies.overdrawn()
}

func (c *serverCall) serve() {
	growStack()
	c.run(nil)
}

// growStack gives a new goroutine the stack that a reply needs, while there is only one frame to
// move. Otherwise the stack is copied deep in the reply, under the session's locks.
//
//go:noinline
func growStack() {
	var frame [2 << 10]byte
	runtime.KeepAlive(&frame)
}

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
	if !c.deferred && c.stream == nil {
		c.handler.took(time.Since(epoch) - start)
	}
	onLoop := resume != nil && resume()
	if onLoop && (c.response.Release != nil || segments(c.response.Body).size() > chunkSize || !c.s.out.hasRoom(callQueueLimit)) {
		go c.finish(err, 0, false) // which may block
		return
	}
	c.finish(err, 0, onLoop)
}

func (c *serverCall) intercept(mayWait bool) (err error) {
	defer func() {
		if v := recover(); v != nil {
			c.s.logPanic(strconv.Quote(c.handler.method), v)
			err = errorf(Internal, "the handler of %q panicked; the server's log has the cause", c.handler.method)
		}
	}()
	if c.s.cfg.Interceptor == nil {
		return c.invoke(c.callContext, mayWait)
	}
	return c.s.cfg.Interceptor(c.callContext, c.handler.method, func(ctx context.Context) error { return c.invoke(ctx, mayWait) })
}

func (c *serverCall) invoke(ctx context.Context, mayWait bool) (err error) {
	s := c.s
	if c.stream != nil {
		return c.serveStream(ctx)
	}
	if mayWait && s.replies.overdrawn() {
		if err := s.replies.awaitRoom(ctx); err != nil {
			return err.public()
		}
	}
	pullCtx, stopPulls := c.pullContext(ctx)
	defer stopPulls()
	if c.handler.plain == nil {
		req := &Request{Header: c.header, Size: c.size, s: s, id: c.id, size: c.size, body: c.body, deferred: c.deferred, ctx: pullCtx}
		defer req.close(stopPulls)
		c.response, err = c.handler.buffers(ctx, req)
	} else {
		if err := c.pullRequest(pullCtx); err != nil {
			return err.public()
		}
		c.plain[0], err = c.handler.plain(ctx, c.body)
		c.response.Body = c.plain[:]
	}
	if err == nil && s.cfg.Interceptor != nil {
		c.sizes.reply.Store(segments(c.response.Body).size())
	}
	return err
}

// pullRequest fetches a large plain request, once.
func (c *serverCall) pullRequest(ctx context.Context) (err *Error) {
	if !c.deferred || c.body != nil {
		return nil
	}
	s := c.s
	if !c.counted {
		if err := s.requests.take(ctx, c.size); err != nil {
			return err
		}
		c.counted = true
	}
	s.mu.Lock()
	h := c.hold()
	s.mu.Unlock()
	c.body, err = s.pullPlain(ctx, c.id, c.size, &h.loan)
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
	stop := context.AfterFunc(c.callContext, cancel)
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
	defer c.recycle()
	defer c.free()
	c.cancel()
	if c.stream != nil {
		c.finishStream(err, flags)
		return
	}

	if size := len(c.response.Header); err == nil && size > s.peer.maxHeader {
		err = errorf(ResourceExhausted, "the reply's header is %d bytes, and the client's MaxHeaderSize is %d", size, s.peer.maxHeader)
	}
	m, body := c.status(err), segments(nil)
	if err == nil {
		m.header, body = c.response.Header, c.response.Body
	}
	bodyFlags, held := s.attach(&m, body)
	defer held.recycle()
	if bodyFlags&flagDeferred == 0 {
		c.reply(flags|bodyFlags, &m, hold)
		return
	}
	s.awaitReplyTurn()
	s.replyTurn.Unlock()
	src := s.openSource(c.id, body, c.handler.buffers != nil)
	defer s.closeSource(c.id, src, nil)
	if c.deferReply(&m) {
		defer s.expect("pull a reply", &s.progress).stop()
		c.awaitEnd()
	}
}

// status returns the reply that stands for err, which may be nil.
func (c *serverCall) status(err error) message {
	if err == nil {
		return message{}
	}
	c.s.stats.errors.Inc()
	return statusMessage(err, c.s.peer.maxHeader)
}

// reply sends one that ends the call.
func (c *serverCall) reply(flags frameFlags, m *message, hold bool) {
	s := c.s
	// The slot is kept meanwhile, so a client that does not read cannot add calls.
	if !hold {
		s.awaitReplyTurn()
		defer s.replyTurn.Unlock()
	}
	s.mu.Lock()
	c.replied = true
	s.release(c)
	failed := s.err != nil
	s.mu.Unlock()
	// Otherwise the caller could hear "canceled" just before the connection closes.
	if !failed {
		s.sendMessage(kindReply, flags, c.id, m, hold)
	}
}

// deferReply sends one that leaves the call open until the client's End. It reports false if
// that has come already.
func (c *serverCall) deferReply(m *message) bool {
	s := c.s
	s.mu.Lock()
	ended := c.ended
	c.replied = true
	if ended {
		s.release(c)
	} else {
		c.pulled = make(chan struct{})
		c.countReply(m.size)
	}
	s.mu.Unlock()
	if ended {
		s.sendMessage(kindReply, 0, c.id, &message{word: uint64(Canceled)}, false)
		return false
	}
	s.sendMessage(kindReply, flagDeferred, c.id, m, false)
	return true
}

func (c *serverCall) awaitEnd() {
	select {
	case <-c.pulled:
	case <-c.s.failed:
	}
}

// free gives back what the call held, once it has replied.
func (c *serverCall) free() {
	if c.response.Release != nil {
		c.release()
	}
	if c.counted {
		c.s.requests.give(c.size)
	}
	if c.held != nil {
		c.endHolding()
	}
}

func (c *serverCall) release() {
	defer func() {
		if v := recover(); v != nil {
			c.s.logPanic("the Release of "+strconv.Quote(c.handler.method), v)
		}
	}()
	c.response.Release()
}
