package rpc

import (
	"context"
	"runtime"
	"strconv"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/internal/vector"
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
	timedEvery  = 7
)

type handler struct {
	// lastReply is the size of its largest recent reply. It fades slowly with large ones, and fast with small ones. It is first for alignment.
	lastReply atomic.Int64

	method  string
	plain   func(context.Context, []byte) ([]byte, error)
	buffers func(context.Context, *Request) (Response, error)
	stream  func(context.Context, *Stream) error
	debt    atomic.Int32

	// known says that a call has shown how large the replies are, and then shown is closed. untried
	// counts the calls before that, and answered their replies.
	known             atomic.Bool
	shown             chan struct{}
	untried, answered atomic.Int32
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
	// remote is the request if that is large.
	remote *remoteBody
	stream *Stream

	response Response
	plain    [1][]byte // response.Body in the plain form
	// promised is this call's part of the session's.
	promised int64

	// The session's mu guards these. ended says that the client has sent its end.
	// onEnd exists once the reply is deferred, and is called with that end.
	ended bool
	onEnd func()
}

// serverCalls spares the collector most of a small call's garbage.
var serverCalls = sync.Pool{New: func() any { return new(serverCall) }}

// recycle follows finish. The session may still refer to a call that sent no plain reply,
// and an interceptor may have kept next.
func (c *serverCall) recycle() {
	if c.stream == nil && c.onEnd == nil && c.s.cfg.Interceptor == nil {
		*c = serverCall{}
		serverCalls.Put(c)
	}
}

func (c *serverCall) mayRunInline() bool {
	return c.refusal == nil && c.remote == nil && c.stream == nil && c.handler.debt.Load() <= 0 &&
		c.s.out.hasRoom(bulkQueueLimit) && c.tryAdmit()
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
	// Two looks at the clock are much of a quick call, so a method with all its savings gets few.
	var start time.Duration
	timed := c.remote == nil && c.stream == nil && (c.handler.debt.Load() > -mostSavings || resume == nil || c.s.inlined.Load()%timedEvery == 0)
	if timed {
		start = time.Since(epoch)
	}
	returned := false
	defer func() {
		if !returned { // runtime.Goexit
			c.finish(errorf(Internal, "the handler of %q ended its goroutine", c.handler.method), 0, false)
		}
	}()
	err := c.intercept()
	returned = true
	if timed {
		c.handler.took(time.Since(epoch) - start)
	}
	onLoop := resume != nil && resume()
	if onLoop && (c.response.Release != nil || vector.Size(c.response.Body) > chunkSize || !c.s.out.hasRoom(callQueueLimit)) {
		go c.finish(err, 0, false) // which may block
		return
	}
	c.finish(err, 0, onLoop)
}

func (c *serverCall) intercept() (err error) {
	defer func() {
		if v := recover(); v != nil {
			c.s.logPanic(strconv.Quote(c.handler.method), v)
			err = errorf(Internal, "the handler of %q panicked; the server's log has the cause", c.handler.method)
		}
	}()
	if c.s.cfg.Interceptor == nil {
		return c.invoke(c.callContext)
	}
	return c.s.cfg.Interceptor(c.callContext, c.handler.method, func(ctx context.Context) error { return c.invoke(ctx) })
}

func (c *serverCall) invoke(ctx context.Context) (err error) {
	s := c.s
	if c.stream != nil {
		return c.serveStream(ctx)
	}
	if err := c.admit(ctx); err != nil {
		return err.public()
	}
	pullCtx, stopPulls := c.pullContext(ctx)
	defer stopPulls()
	if c.handler.plain == nil {
		req := &Request{Header: c.header, Size: c.size, size: c.size, body: c.body, remote: c.remote, ctx: pullCtx}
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
		c.sizes.reply.Store(vector.Size(c.response.Body))
	}
	return err
}

// pullRequest fetches a large plain request, once.
func (c *serverCall) pullRequest(ctx context.Context) (err *Error) {
	if c.remote != nil && c.body == nil {
		c.body, err = c.remote.fetchAll(ctx)
	}
	return err
}

// pullContext ends with ctx, and with the call even if an interceptor has detached
// ctx from it: a caller that has gone answers no pull.
func (c *serverCall) pullContext(ctx context.Context) (context.Context, context.CancelFunc) {
	if c.remote == nil {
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
