package softqp

import (
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/sluice-rdma/sluice/internal/verbs"
)

var (
	errNoListener = errors.New("nothing listens on that RDMA port")
	errRejected   = errors.New("the peer rejected the request")
	errDestroyed  = fmt.Errorf("the endpoint was used after it was destroyed: %w", syscall.EINVAL)
)

// A state is how far the connection manager has come. A QP fails apart from it.
type state uint8

const (
	resolved   state = iota // a dialer before Connect
	connecting              // a dialer that waits for the answer
	requested               // a request that has not been answered
	connected
	ended // the peer has nothing more to be told
)

type endpoint struct {
	provider      *Provider
	local, remote netip.AddrPort
	binding       *binding // nil for an endpoint that a listener made

	state     state
	peer      *endpoint
	readDepth int
	ready     bool // the handshake got far enough for the QP to send
	cut       bool
	destroyed bool

	cqDepth int
	qp      *qp
	// handler is nil before CreateQP, and again from Disconnect or Destroy on, when
	// internal/ibv stops reading events too.
	handler verbs.Handler
}

func (e *endpoint) Device() verbs.Device          { return device{e.provider} }
func (e *endpoint) Port() (verbs.PortInfo, error) { return devicePort, nil }
func (e *endpoint) LocalAddr() netip.AddrPort     { return e.local }
func (e *endpoint) RemoteAddr() netip.AddrPort    { return e.remote }

// Cut makes the path of ep lose everything in both directions, for good, and reports
// false if ep is another provider's. Work that either end posts from now on completes
// only in a flush, and neither end learns of the other's answer or disconnect. What
// has arrived can still be polled. Any goroutine may call it at any time.
func Cut(ep verbs.Endpoint) bool {
	e, ours := ep.(*endpoint)
	if !ours {
		return false
	}
	e.provider.mu.Lock()
	defer e.provider.mu.Unlock()
	e.cut = true
	if e.peer != nil {
		e.peer.cut = true
	}
	return true
}

func (e *endpoint) CreateCQ(depth int) (int, error) {
	e.provider.mu.Lock()
	defer e.provider.mu.Unlock()
	switch {
	case e.destroyed:
		return 0, errDestroyed
	case e.cqDepth != 0:
		return 0, fmt.Errorf("creating a second CQ: %w", syscall.EINVAL)
	case depth < 1 || depth > limits.MaxCQDepth:
		return 0, fmt.Errorf("creating a CQ of %d: %w", depth, syscall.EINVAL)
	}
	e.cqDepth = depth
	return depth, nil
}

func (e *endpoint) CreateQP(want verbs.Caps, h verbs.Handler) (verbs.QP, verbs.Caps, error) {
	e.provider.mu.Lock()
	defer e.provider.mu.Unlock()
	switch {
	case e.destroyed:
		return nil, verbs.Caps{}, errDestroyed
	case e.cqDepth == 0 || e.qp != nil:
		return nil, verbs.Caps{}, fmt.Errorf("creating a QP without a CQ, or a second one: %w", syscall.EINVAL)
	case min(want.SendDepth, want.RecvDepth, want.InlineSize) < 0,
		max(want.SendDepth, want.RecvDepth) > limits.MaxQueueDepth, want.InlineSize > limits.InlineSize:
		return nil, verbs.Caps{}, fmt.Errorf("creating a QP with %+v: %w", want, syscall.EINVAL)
	}
	e.qp, e.handler = &qp{endpoint: e, mu: &e.provider.mu, caps: want}, h
	e.qp.channel.changed.L = &e.provider.mu
	return e.qp, want, nil
}

// checkGreeting says why e, which must be in state want, cannot send params.
func (e *endpoint) checkGreeting(want state, params verbs.ConnParams) error {
	switch {
	case e.destroyed:
		return errDestroyed
	case e.state != want:
		return fmt.Errorf("the handshake is not at that step, or the peer has given it up: %w", syscall.EINVAL)
	case e.qp == nil || e.qp.failed:
		return fmt.Errorf("a handshake without a working QP: %w", syscall.EINVAL)
	case len(params.Private) > verbs.MaxPrivateSize, params.ReadDepth < 0, params.ReadDepth > limits.MaxReadDepth:
		return fmt.Errorf("%d bytes of private data and a READ depth of %d: %w", len(params.Private), params.ReadDepth, syscall.EINVAL)
	}
	return nil
}

// padded returns private as it arrives on RoCE, in memory that the receiver owns.
func padded(private []byte) []byte {
	b := make([]byte, verbs.MaxPrivateSize)
	copy(b, private)
	return b
}

func (e *endpoint) Connect(params verbs.ConnParams) error {
	p := e.provider
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := e.checkGreeting(resolved, params); err != nil {
		return err
	}
	e.state, e.readDepth = connecting, params.ReadDepth
	switch l := p.listenerAt(e.remote); {
	case e.cut:
	case l == nil:
		e.state = ended
		e.raise(verbs.Event{Kind: verbs.Rejected, Err: errNoListener})
	default:
		e.peer = &endpoint{provider: p, local: e.remote, remote: e.local, state: requested, peer: e}
		p.notify(notice{endpoint: e.peer, listener: l, params: verbs.ConnParams{Private: padded(params.Private), ReadDepth: params.ReadDepth}})
	}
	return nil
}

func (e *endpoint) Accept(params verbs.ConnParams) error {
	e.provider.mu.Lock()
	defer e.provider.mu.Unlock()
	if err := e.checkGreeting(requested, params); err != nil {
		return err
	}
	e.state, e.ready, e.readDepth = connected, true, params.ReadDepth
	switch {
	case e.cut:
	case e.peer.qp.failed: // the dialer cannot make that QP ready, and so turns the answer down
		e.peer.refuse(nil, errRejected)
	default:
		e.peer.state, e.peer.ready = connected, true
		e.peer.raise(verbs.Event{Kind: verbs.Established, Private: padded(params.Private)})
		e.raise(verbs.Event{Kind: verbs.Established})
	}
	return nil
}

func (e *endpoint) Reject(private []byte) error {
	e.provider.mu.Lock()
	defer e.provider.mu.Unlock()
	if e.state != requested || len(private) > verbs.MaxPrivateSize {
		return fmt.Errorf("rejecting no request, or with too much private data: %w", syscall.EINVAL)
	}
	e.refuse(padded(private), errRejected)
	return nil
}

func (e *endpoint) Disconnect() {
	e.provider.mu.Lock()
	defer e.provider.mu.Unlock()
	e.disconnect()
}

// Destroy reports windows that are still open, and ends the connection all the same.
func (e *endpoint) Destroy() error {
	e.provider.mu.Lock()
	defer e.provider.mu.Unlock()
	if e.destroyed {
		return errDestroyed
	}
	e.destroyed = true
	e.disconnect()
	e.refuse(nil, errRejected)
	if e.binding != nil {
		e.provider.unbind(e.binding)
	}
	if e.qp == nil {
		return nil
	}
	e.qp.channel.close()
	if e.qp.windows > 0 {
		return fmt.Errorf("destroying a QP that has %d windows: %w", e.qp.windows, syscall.EBUSY)
	}
	return nil
}

// The caller of each method below holds the provider's lock.

// disconnect leaves an unfinished handshake to Reject or Destroy, as rdma_cm does.
func (e *endpoint) disconnect() {
	e.handler = nil
	if e.qp != nil {
		e.qp.fail()
	}
	if e.state == connected {
		e.end(verbs.Event{Kind: verbs.Disconnected, Err: verbs.ErrDisconnected})
	}
}

// refuse ends the handshake, if that is still under way.
func (e *endpoint) refuse(private []byte, cause error) {
	if e.state == connecting || e.state == requested {
		e.end(verbs.Event{Kind: verbs.Rejected, Private: private, Err: cause})
	}
}

// end sends the peer the last event of the connection. It leaves the peer's QP as it is.
func (e *endpoint) end(ev verbs.Event) {
	e.state = ended
	if e.peer != nil && !e.cut {
		e.peer.state = ended
		e.peer.raise(ev)
	}
}

func (e *endpoint) raise(ev verbs.Event) {
	if e.handler != nil {
		e.provider.notify(notice{endpoint: e, event: ev})
	}
}
