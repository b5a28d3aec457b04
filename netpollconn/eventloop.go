package netpollconn

import (
	"cmp"
	"context"
	"errors"
	"net"
	"sync"
	"time"

	"github.com/cloudwego/netpoll"
)

// Config holds an event loop's settings, which are those of netpoll's options
// With... of the same names. The zero value works.
type Config struct {
	OnPrepare    netpoll.OnPrepare
	OnConnect    netpoll.OnConnect
	OnDisconnect netpoll.OnDisconnect

	ReadTimeout, WriteTimeout, IdleTimeout time.Duration
}

type eventLoop struct {
	cfg       Config
	onRequest netpoll.OnRequest
	// running counts the connections that have not finished closing.
	running sync.WaitGroup

	// mu guards the fields below.
	mu        sync.Mutex
	listeners map[*net.Listener]struct{} // a listener itself may not be comparable
	conns     map[*connection]struct{}
	stopped   bool
}

// NewEventLoop returns a loop that serves any listener, such as one from
// conn.Listen. It calls onRequest, on a goroutine for each connection, for as long
// as that has unread bytes. A nil cfg means the defaults.
func NewEventLoop(onRequest netpoll.OnRequest, cfg *Config) netpoll.EventLoop {
	e := &eventLoop{onRequest: onRequest, listeners: map[*net.Listener]struct{}{}, conns: map[*connection]struct{}{}}
	if cfg != nil {
		e.cfg = *cfg
	}
	return e
}

// unlessStopped runs f under the lock, and reports whether it did.
func (e *eventLoop) unlessStopped(f func()) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.stopped {
		return false
	}
	f()
	return true
}

// Serve closes l, and returns nil after Shutdown.
func (e *eventLoop) Serve(l net.Listener) error {
	defer l.Close()
	added := e.unlessStopped(func() { e.listeners[&l] = struct{}{} })
	if !added {
		return nil
	}
	for {
		c, err := l.Accept()
		if t, ok := errors.AsType[interface {
			error
			Temporary() bool
		}](err); ok && t.Temporary() {
			time.Sleep(50 * time.Millisecond) // out of descriptors, until a connection ends
			continue
		}
		if err != nil {
			running := e.unlessStopped(func() { delete(e.listeners, &l) })
			if running {
				return err
			}
			return nil
		}
		admitted := e.unlessStopped(func() { e.admit(c) })
		if !admitted {
			_ = c.Close()
		}
	}
}

// admit starts to serve a connection. The caller holds mu.
func (e *eventLoop) admit(accepted net.Conn) {
	c := newConnection(accepted)
	c.onRequest, c.onDisconnect, c.handling = e.onRequest, e.cfg.OnDisconnect, true
	c.onClose = []netpoll.CloseCallback{func(netpoll.Connection) error {
		e.mu.Lock()
		defer e.mu.Unlock()
		delete(e.conns, c)
		e.running.Done()
		return nil
	}}
	e.conns[c] = struct{}{}
	e.running.Add(1)
	c.serving, c.connected, c.loopCloses = true, make(chan struct{}), e.cfg.OnConnect != nil
	c.start()
	go func() {
		stillOpen := c.handle(func() { e.runOnConnect(c) })
		if stillOpen {
			c.serve()
		}
	}()
}

// runOnConnect applies the timeouts, and calls OnPrepare and then OnConnect.
func (e *eventLoop) runOnConnect(c *connection) {
	defer close(c.connected)
	_, _, _ = c.SetReadTimeout(e.cfg.ReadTimeout), c.SetWriteTimeout(e.cfg.WriteTimeout), c.SetIdleTimeout(e.cfg.IdleTimeout)
	ctx := context.Background()
	if e.cfg.OnPrepare != nil {
		ctx = cmp.Or(e.cfg.OnPrepare(c), ctx)
	}
	if e.cfg.OnConnect != nil && !c.isClosed() {
		ctx = e.cfg.OnConnect(ctx, c)
	}
	c.locked(func() { c.ctx = ctx })
}

// Shutdown closes each connection as soon as it has no request. Those that still
// have one when ctx ends are closed after it.
func (e *eventLoop) Shutdown(ctx context.Context) error {
	e.unlessStopped(func() {
		e.stopped = true
		for l := range e.listeners {
			e.running.Go(func() { _ = (*l).Close() })
		}
		for c := range e.conns {
			go c.shutDown()
		}
	})
	done := make(chan struct{})
	go func() {
		e.running.Wait()
		close(done)
	}()
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
