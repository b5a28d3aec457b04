package netpollconn

import (
	"cmp"
	"context"
	"log"
	"runtime/debug"
	"slices"
	"sync"

	"github.com/cloudwego/netpoll"
	"go.uber.org/atomic"
)

// events holds a connection's callbacks and their state. With an OnRequest, one
// goroutine calls it while there is input, and closes the connection after the
// peer has.
type events struct {
	inactive atomic.Bool
	// connected is closed after OnConnect, so that OnDisconnect comes later. It is
	// nil unless an event loop accepted the connection.
	connected chan struct{}
	// loopCloses says that the event loop has an OnConnect. As in netpoll, it then closes the connection after
	// the peer has, even with no OnRequest.
	loopCloses bool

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
	// sawEnd says that a read met the input's end before Close, so that onDisconnect is still due.
	sawEnd bool
	// closeWhenIdle is set by Shutdown.
	closeWhenIdle bool
	// disconnected runs onDisconnect once, and makes a second caller wait for that.
	disconnected sync.Once
}

func (c *connection) IsActive() bool { return !c.inactive.Load() }

func (c *connection) isClosed() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.closed
}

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
		c.onRequest = f
		if !c.serving {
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

// peerEnded runs when no more input can arrive.
func (c *connection) peerEnded() {
	c.inactive.Store(true)
	c.loans.connectionEnded() // the program may drop the connection without a Close
	if c.connected != nil {
		<-c.connected
	}
	c.disconnected.Do(func() {
		c.mu.Lock()
		f, ctx, due := c.onDisconnect, c.context(), !c.closed || c.sawEnd
		c.mu.Unlock()
		if f != nil && due {
			c.guard(func() { f(ctx, c) })
		}
	})
	c.mu.Lock()
	abandoned := c.loopCloses && c.onRequest == nil
	c.mu.Unlock()
	if abandoned {
		_ = c.Close()
	}
}

// noteRead takes a read's error, on which the program may close before peerEnded has run.
func (c *connection) noteRead(err error) {
	if err != nil && !timedOut(err) {
		c.locked(func() { c.sawEnd = c.sawEnd || !c.closed })
	}
}

func (c *connection) context() context.Context { return cmp.Or(c.ctx, context.Background()) }

// Close may be called any number of times. The slices that the program holds stay
// valid; see loans.
func (c *connection) Close() (err error) {
	c.mu.Lock()
	first, handling := !c.closed, c.handling
	c.closed = true
	c.mu.Unlock()
	if !first {
		return nil
	}
	c.inactive.Store(true)
	c.loans.connectionEnded()
	if p, ok := c.source.(*prefetcher); ok {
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
}

// guard runs a callback. If that panics, it logs the panic and closes only this connection.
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
	for c.awaitRequest() == nil {
		c.mu.Lock()
		f, ctx, closed := c.onRequest, c.context(), c.closed
		c.handling = !closed
		c.mu.Unlock()
		if closed {
			return
		}
		stillOpen := c.handle(func() { _ = f(ctx, c) })
		if !stillOpen {
			return
		}
	}
	c.peerEnded()
	_ = c.Close()
}

// handle runs a callback, and reports whether the connection is still open. The
// caller has set handling, and handle clears it.
func (c *connection) handle(f func()) (stillOpen bool) {
	defer func() { // deferred, so that it also runs if f calls runtime.Goexit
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
func (c *connection) drained() bool { return c.onRequest == nil || c.unread(1, false) == 0 }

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
