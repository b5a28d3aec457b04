package rpc

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"sync"
	"time"

	"go.uber.org/atomic"

	"github.com/sluice-rdma/sluice/conn"
	"github.com/sluice-rdma/sluice/internal/backend"
	"github.com/sluice-rdma/sluice/internal/coarse"
	"github.com/sluice-rdma/sluice/internal/vector"
)

// The pause after a failed dial doubles from minBackoff to maxBackoff.
const (
	minBackoff = 20 * time.Millisecond
	maxBackoff = 2 * time.Second
)

var errClientClosed = unavailable(fmt.Errorf("the client is closed (%w)", net.ErrClosed))

// A Client makes calls on one connection at a time. It is safe for concurrent use.
type Client struct {
	stats counters // first, for the alignment of its 64-bit atomics

	cfg     ClientConfig
	number  uint64
	clock   *coarse.Clock
	invalid error
	// dial is nil for a client that cannot reconnect.
	dial    func(context.Context) (net.Conn, error)
	life    context.Context
	close   context.CancelFunc
	current atomic.Pointer[clientSession]

	// mu guards the fields below.
	mu sync.Mutex
	// sessions also has those that a server is draining.
	sessions map[*clientSession]struct{}
	redial   *redial
	backoff  time.Duration
	nextDial time.Time
}

// A redial is one attempt, which all waiting calls share.
type redial struct {
	done chan struct{}
	err  *Error
}

var lastClient atomic.Uint64

func newClient(cfg *ClientConfig) *Client {
	c := &Client{number: lastClient.Inc(), clock: coarse.New(tickPeriod), sessions: map[*clientSession]struct{}{}}
	c.cfg, c.invalid = completeClientConfig(cfg)
	c.life, c.close = context.WithCancel(context.Background())
	return c
}

// Dial connects to a server, and waits for its handshake. A nil cfg means the
// defaults. ctx bounds only this first connection.
//
// When the connection is lost, the calls on it fail, and none is ever sent again.
// The next call dials anew, after a pause of up to two seconds if dials have been
// failing, and fails with [ErrNotSent] if that dial does. [ClientConfig.WaitForServer]
// makes both Dial and the calls patient instead.
func Dial(ctx context.Context, network, address string, cfg *ClientConfig) (*Client, error) {
	c := newClient(cfg)
	if c.invalid != nil {
		return nil, c.invalid
	}
	dial := c.cfg.Dial
	if dial == nil {
		dial = conn.DialContext
	}
	c.dial = func(ctx context.Context) (net.Conn, error) {
		return dial(backend.WithTrust(ctx, c.cfg.TrustPeers), network, address)
	}
	if c.cfg.WaitForServer {
		return c, nil
	}
	if err := c.connect(ctx); err != nil {
		_ = c.Close()
		return nil, err.public()
	}
	return c, nil
}

// NewClient returns a client that owns c, and fails every call once c is lost. A
// nil cfg means the defaults. It does not wait for the handshake.
func NewClient(c net.Conn, cfg *ClientConfig) *Client {
	client := newClient(cfg)
	if c == nil {
		client.invalid = errors.New("rpc: NewClient was given a nil connection")
	} else if client.invalid != nil {
		_ = c.Close()
	} else {
		client.current.Store(client.adopt(c))
	}
	return client
}

func (c *Client) adopt(nc net.Conn) *clientSession {
	s := newClientSession(nc, c)
	c.mu.Lock()
	c.sessions[s] = struct{}{}
	c.mu.Unlock()
	if c.life.Err() != nil {
		s.fail(errClientClosed.cause)
	}
	go s.start()
	return s
}

func (c *Client) forget(s *clientSession) {
	<-s.closed
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.sessions, s)
}

func (c *Client) connect(ctx context.Context) *Error {
	nc, err := c.dial(ctx)
	if err != nil {
		e := unavailable(err)
		if ctx.Err() != nil {
			e.Code = CodeOf(ctx.Err())
		} else if c.cfg.WaitForServer && (errors.As(err, new(net.UnknownNetworkError)) || errors.As(err, new(*net.AddrError))) {
			e.Code = InvalidArgument // which no wait will mend
		}
		return e.unsent()
	}
	s := c.adopt(nc)
	if err := s.awaitHandshake(ctx); err != nil {
		s.abort(err)
		return err
	}
	c.current.Store(s)
	return nil
}

// session returns the current session, and dials again if that is unusable. The
// session may still fail before the caller uses it.
func (c *Client) session(ctx context.Context) (*clientSession, *Error) {
	s := c.current.Load()
	if s != nil && s.usable.Load() {
		return s, nil
	}
	if c.life.Err() != nil {
		return nil, errClientClosed.unsent()
	}
	if c.dial == nil {
		return s, s.awaitHandshake(ctx)
	}
	c.mu.Lock()
	s = c.current.Load()
	if s != nil && s.usable.Load() {
		c.mu.Unlock()
		return s, nil
	}
	if c.redial == nil {
		c.redial = &redial{done: make(chan struct{})}
		go c.reconnect(c.redial, time.Until(c.nextDial))
	}
	attempt := c.redial
	c.mu.Unlock()
	select {
	case <-attempt.done:
		if attempt.err != nil {
			return nil, attempt.err
		}
		return c.current.Load(), nil
	case <-ctx.Done():
		return nil, interrupted(ctx).unsent()
	}
}

func (c *Client) reconnect(attempt *redial, pause time.Duration) {
	defer close(attempt.done)
	select {
	case <-time.After(pause):
		ctx, cancel := context.WithTimeout(c.life, c.cfg.StallTimeout)
		attempt.err = c.connect(ctx)
		if attempt.err != nil && ctx.Err() != nil {
			attempt.err = attempt.err.unsent() // a copy, because the session may be logging it
			attempt.err.Code = Unavailable     // the waiting calls' own contexts have not ended
		}
		cancel()
	case <-c.life.Done():
	}
	if c.life.Err() != nil {
		attempt.err = errClientClosed.unsent()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.redial = nil
	if attempt.err == nil {
		c.backoff = 0
	}
	// Even a success pauses, in case the server drops every connection at once.
	c.backoff = min(max(2*c.backoff, minBackoff), maxBackoff)
	c.nextDial = time.Now().Add(c.backoff/2 + rand.N(c.backoff/2))
}

// Close fails the calls in flight and closes the connection. A second call does nothing.
func (c *Client) Close() error {
	c.close()
	c.mu.Lock()
	sessions := c.sessions
	c.sessions = map[*clientSession]struct{}{}
	c.mu.Unlock()
	for s := range sessions {
		s.fail(errClientClosed.cause)
	}
	for s := range sessions {
		<-s.closed
	}
	return nil
}

// Stats returns the client's counters.
func (c *Client) Stats() Stats {
	stats := c.stats.snapshot()
	c.mu.Lock()
	defer c.mu.Unlock()
	stats.Connections = len(c.sessions)
	return stats
}

// Call calls method and returns the reply, which the caller may keep. req is not
// used after Call returns, which it does as soon as ctx ends. ctx's deadline, its
// cancellation and its metadata reach the handler.
//
// A failure is an [*Error], unless an interceptor made it.
func (c *Client) Call(ctx context.Context, method string, req []byte) ([]byte, error) {
	call := c.newCall(method)
	defer call.recycle()
	call.plain[0] = req
	call.request.Body = call.plain[:]
	if err := c.run(ctx, call); err != nil {
		return nil, err
	}
	return call.body, nil
}

// A Message is a request, or a stream's message, in the buffer form.
type Message struct {
	// Header is small, and reaches the handler before the body does.
	Header []byte
	// Body is the bytes of these buffers, in order.
	Body [][]byte
}

// A Reply describes the answer to a call, or a stream's message, in the buffer form.
type Reply struct {
	Header []byte
	// Size is how many bytes of the caller's buffers the body filled.
	Size int64
}

// CallBuffers is like [Client.Call], but the server reads a large body from the
// caller's own memory, and the reply's body lands in the buffers of into. If they
// are too small, the call fails with [ResourceExhausted], and Reply has the size.
//
// Any memory works. On an RDMA device, that of mempool.Get and mempool.Register is registered
// once, and other memory may be copied. If it fails, as a mapped file does that has shrunk, the
// call's error matches syscall.EFAULT.
//
// Nothing touches the buffers after CallBuffers returns, which it does as soon as ctx ends. Only
// a READ that is under way delays that, by a quarter of a second at most.
func (c *Client) CallBuffers(ctx context.Context, method string, req Message, into [][]byte) (Reply, error) {
	call := c.newCall(method)
	defer call.recycle()
	call.request, call.into, call.buffers = req, into, true
	err := c.run(ctx, call)
	return call.reply, err
}

func (c *Client) invalidError() error {
	return (&Error{Code: InvalidArgument, Message: c.invalid.Error(), cause: c.invalid}).unsent()
}

func (c *Client) run(ctx context.Context, call *call) error {
	if c.invalid != nil {
		return c.invalidError()
	}
	if c.cfg.Interceptor == nil {
		return c.invoke(ctx, call)
	}
	counted := new(sizes)
	counted.request.Store(vector.Size(call.request.Body))
	return c.cfg.Interceptor(context.WithValue(ctx, infoKey{}, counted), call.method, func(ctx context.Context) error {
		err := c.invoke(ctx, call)
		counted.reply.Store(call.reply.Size)
		return err
	})
}

func (c *Client) invoke(ctx context.Context, call *call) error {
	return c.attempt(ctx, func(s *clientSession) (bool, *Error) { return s.call(ctx, call) }).public()
}

// attempt runs try on a session, and again on the next if no handler can have seen it. try
// reports whether it got as far as the connection.
func (c *Client) attempt(ctx context.Context, try func(*clientSession) (taken bool, err *Error)) *Error {
	c.stats.calls.Inc()
	// A session can end between being chosen and taking the call.
	const tries = 3
	var absent *Error
	for n := 1; ; n++ {
		s, err := c.session(ctx)
		lost := false
		if err == nil {
			var taken bool
			taken, err = try(s)
			if err == nil {
				return nil
			}
			lost = !taken && !s.usable.Load()
		}
		switch {
		case ctx.Err() != nil && absent != nil && err.notSent:
			err = interrupted(ctx).unsent()
			err.Message += " while it waited for the server: " + absent.Message
		case c.dial == nil || ctx.Err() != nil || c.life.Err() != nil:
		case c.cfg.WaitForServer && err.Code == Unavailable && err.notSent && (s == nil || !s.usable.Load()):
			absent = err
			continue
		case lost && n < tries:
			continue
		}
		c.stats.errors.Inc()
		return err
	}
}
