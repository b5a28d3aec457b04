package netpollconn

import (
	"cmp"
	"context"
	"log"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/cloudwego/netpoll"
)

// events is a connection's life. With an OnRequest, one goroutine calls it while
// there is input, and closes the connection after the peer has.
type events struct {
	inactive atomic.Bool
	// greeted, if not nil, is closed after OnConnect, which OnDisconnect waits for.
	greeted chan struct{}

	// mu guards the fields below.
	mu           sync.Mutex
	ctx          context.Context
	onRequest    netpoll.OnRequest
	onDisconnect netpoll.OnDisconnect
	onClose      []netpoll.CloseCallback
	serving      bool
	closed       bool
	// handling says that the program's code runs on the serving goroutine. The
	// close callbacks wait for it.
	handling bool
	// closeWhenIdle is set by Shutdown.
	closeWhenIdle bool
	// disconnected runs onDisconnect once, and makes a second caller wait for that.
	disconnected sync.Once
}

func (c *connection) IsActive() bool { return !c.inactive.Load() }

func (c *connection) locked(f func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	f()
}

func (c *connection) SetOnRequest(f netpoll.OnRequest) error {
	c.locked(func() {
		if f == nil {
			return
		}
		if c.onRequest = f; !c.serving {
			c.serving = true
			go c.serve()
		}
	})
	return nil
}

func (c *connection) SetOnDisconnect(f netpoll.OnDisconnect) error {
	c.locked(func() { c.onDisconnect = f })
	return nil
}

func (c *connection) AddCloseCallback(f netpoll.CloseCallback) error {
	if f != nil {
		c.locked(func() { c.onClose = append(c.onClose, f) })
	}
	return nil
}

func (c *connection) peerEnded() {
	if c.inactive.Store(true); c.greeted != nil {
		<-c.greeted
	}
	c.disconnected.Do(func() {
		c.mu.Lock()
		f, ctx, closed := c.onDisconnect, c.context(), c.closed
		c.mu.Unlock()
		if f != nil && !closed {
			c.guard(func() { f(ctx, c) })
		}
	})
	// A loop with no OnRequest has nobody else to close its connections.
	c.mu.Lock()
	abandoned := c.greeted != nil && c.onRequest == nil
	c.mu.Unlock()
	if abandoned {
		_ = c.Close()
	}
}

func (c *connection) context() context.Context { return cmp.Or(c.ctx, context.Background()) }

// Close may be called any number of times.
func (c *connection) Close() (err error) {
	c.mu.Lock()
	first, handling := !c.closed, c.handling
	c.closed = true
	c.mu.Unlock()
	if !first {
		return nil
	}
	c.inactive.Store(true)
	if p, ok := c.source.(*pump); ok {
		p.close()
	}
	err = c.Conn.Close()
	if !handling {
		c.finish()
	}
	return err
}

// finish runs the close callbacks, the newest first.
func (c *connection) finish() {
	var callbacks []netpoll.CloseCallback
	c.locked(func() { callbacks, c.onClose = c.onClose, nil })
	for _, f := range slices.Backward(callbacks) {
		c.guard(func() { _ = f(c) })
	}
	open.Delete(c)
}

// guard keeps a callback's panic from all but its own connection.
func (c *connection) guard(f func()) {
	defer func() {
		if v := recover(); v != nil {
			log.Printf("netpollconn: panic for %v: %v\n%s", c.RemoteAddr(), v, debug.Stack())
			_ = c.Close()
		}
	}()
	f()
}

func (c *connection) serve() {
	c.mu.Lock()
	serving := c.onRequest != nil
	c.serving = serving
	c.mu.Unlock()
	if !serving {
		return
	}
	for c.in.buffered() > 0 || c.source.AwaitArrival() == nil {
		c.mu.Lock()
		f, ctx, closed := c.onRequest, c.context(), c.closed
		c.handling = !closed
		c.mu.Unlock()
		if closed || !c.handle(func() { _ = f(ctx, c) }) {
			return
		}
	}
	c.peerEnded()
	_ = c.Close()
}

// handle runs f once handling is set, and reports whether the connection is still open.
func (c *connection) handle(f func()) (stillOpen bool) {
	defer func() { // which runtime.Goexit runs too
		c.mu.Lock()
		closed, due := c.closed, c.closeWhenIdle && c.drained()
		c.handling = false
		c.mu.Unlock()
		switch {
		case closed:
			c.finish()
		case !stillOpen || due:
			_ = c.Close()
		default:
			return
		}
		stillOpen = false
	}()
	c.guard(f)
	return true
}

// drained reports whether no call of onRequest is due. The caller holds mu.
func (c *connection) drained() bool { return c.onRequest == nil || c.in.Len() == 0 }

// shutDown closes the connection once it has no request.
func (c *connection) shutDown() {
	c.mu.Lock()
	c.closeWhenIdle = true
	idle := !c.handling && c.drained()
	c.mu.Unlock()
	if idle {
		_ = c.Close()
	}
}
