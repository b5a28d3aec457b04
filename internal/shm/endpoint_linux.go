package shm

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/sluice-rdma/sluice/internal/fdwatch"
	"github.com/sluice-rdma/sluice/internal/hostaddr"
	"github.com/sluice-rdma/sluice/internal/verbs"
)

type endpoint struct {
	fd            int
	memfd         int // -1 once both ends have it
	side          int // the ring that this end produces
	local, remote netip.AddrPort
	stranger      error
	peerReadDepth int
	cqDepth       int
	segment       []byte
	qp            *qp
	handler       verbs.Handler
	// socket owns fd once it is watched.
	socket *fdwatch.File

	// mu guards the fields below, and the reading of the peer's answer from fd.
	mu       sync.Mutex
	awaiting bool // the dialer has had no answer yet
	ended    bool // no more events are due
}

// Resolve connects the socket already, so that a refusal costs nothing more.
func (p provider) Resolve(_ context.Context, local, remote netip.AddrPort) (verbs.Endpoint, error) {
	if err := checkUser(); err != nil && !p.strangers {
		return nil, err
	}
	if !hostaddr.IsLocal(remote.Addr()) {
		return nil, fmt.Errorf("%w: %s is not an address of this host, and shm reaches no other", unix.EHOSTUNREACH, remote.Addr())
	}
	if !local.IsValid() || local.Addr().IsUnspecified() {
		local = netip.AddrPortFrom(remote.Addr(), local.Port())
	} else if !hostaddr.IsLocal(local.Addr()) {
		return nil, fmt.Errorf("%w: %s is not an address of this host", unix.EADDRNOTAVAIL, local.Addr())
	}
	fd, err := newSocket()
	if err != nil {
		return nil, err
	}
	e := &endpoint{fd: fd, memfd: -1, remote: remote}
	e.local, err = bindDialer(fd, local)
	if err == nil {
		err = e.connectSocket()
	}
	if err == nil && !p.strangers {
		err = e.stranger
	}
	if err != nil {
		_ = e.Destroy()
		return nil, err
	}
	return e, nil
}

func (e *endpoint) connectSocket() error {
	for _, name := range namesServing(e.remote) {
		switch err := unix.Connect(e.fd, name); err {
		case nil:
			e.stranger = checkPeer(e.fd)
			return nil
		case unix.ECONNREFUSED:
		case unix.EAGAIN:
			return fmt.Errorf("%w: the listener's backlog is full; its process is stalled", unix.ECONNREFUSED)
		default:
			return sysError("connect", err)
		}
	}
	return fmt.Errorf("%w: no Sluice listener has that port on shm", unix.ECONNREFUSED)
}

func (e *endpoint) Device() verbs.Device          { return device{} }
func (e *endpoint) Port() (verbs.PortInfo, error) { return port, nil }
func (e *endpoint) LocalAddr() netip.AddrPort     { return e.local }
func (e *endpoint) RemoteAddr() netip.AddrPort    { return e.remote }

func (e *endpoint) Stranger() error { return e.stranger }

func (e *endpoint) CreateCQ(depth int) (int, error) {
	if depth < 1 || depth > limits.MaxCQDepth {
		return 0, fmt.Errorf("creating a CQ of %d entries: %w", depth, unix.EINVAL)
	}
	e.cqDepth = depth
	return depth, nil
}

func (e *endpoint) CreateQP(want verbs.Caps, h verbs.Handler) (_ verbs.QP, _ verbs.Caps, err error) {
	if e.cqDepth == 0 || min(want.SendDepth, want.RecvDepth) < 1 ||
		max(want.SendDepth, want.RecvDepth) > limits.MaxQueueDepth || want.InlineSize > limits.InlineSize {
		return nil, verbs.Caps{}, fmt.Errorf("creating a QP: %w", unix.EINVAL)
	}
	if err := readRoom().admits(process.segments.Load()); err != nil {
		return nil, verbs.Caps{}, err
	}
	if e.memfd < 0 {
		e.memfd, err = createSegment()
		if err != nil {
			return nil, verbs.Caps{}, err
		}
	}
	e.segment, err = mapSegment(e.memfd)
	if err != nil {
		return nil, verbs.Caps{}, err
	}
	process.segments.Inc()
	e.handler = h
	e.qp = newQP(e.segment, e.side, want, e.cqDepth, e.fd)
	return e.qp, want, nil
}

func newQP(segment []byte, side int, caps verbs.Caps, cqDepth, socket int) *qp {
	return &qp{
		out:  producer{mem: ringOf(segment, side), ctl: controlOf(segment, side), budget: &process},
		in:   consumer{mem: ringOf(segment, 1-side), ctl: controlOf(segment, 1-side)},
		will: willOf(segment, side), peerWill: willOf(segment, 1-side),
		bell: &doorbell{fd: socket},
		caps: caps, cqDepth: cqDepth, recvs: newRecvQueue(caps.RecvDepth),
	}
}

func (e *endpoint) Connect(p verbs.ConnParams) error {
	e.awaiting = true
	return e.greet(greeting{kind: greetConnect, params: p, dialed: e.remote}, unix.UnixRights(e.memfd))
}

func (e *endpoint) Accept(p verbs.ConnParams) error {
	if p.ReadDepth > e.peerReadDepth {
		return fmt.Errorf("accepting with a READ depth above the peer's: %w", unix.EINVAL)
	}
	e.qp.bell.greeted.Store(true)
	if err := e.greet(greeting{kind: greetAccept, params: p}, nil); err != nil {
		return err
	}
	e.handler.Event(verbs.Event{Kind: verbs.Established})
	return nil
}

func (e *endpoint) greet(g greeting, rights []byte) (err error) {
	e.qp.readDepth = g.params.ReadDepth
	if err := sendGreeting(e.fd, g, rights); err != nil {
		return err
	}
	e.closeMemfd()
	e.mu.Lock()
	defer e.mu.Unlock()
	e.socket, err = fdwatch.Open(e.fd, e.readable, e.qp.rung)
	e.qp.bell.File = e.socket
	return err
}

func (e *endpoint) Reject(private []byte) error {
	return sendGreeting(e.fd, greeting{kind: greetReject, params: verbs.ConnParams{Private: private}}, nil)
}

func (e *endpoint) readable(hangup bool) {
	e.mu.Lock()
	if e.ended {
		e.mu.Unlock()
		return
	}
	var answer verbs.Event
	if e.awaiting {
		answer = e.readAnswer()
	}
	connected := !e.awaiting
	e.ended = hangup || answer.Kind == verbs.Rejected
	e.mu.Unlock()

	if answer.Kind != 0 {
		e.handler.Event(answer)
	}
	if connected {
		e.handler.Completions()
		if hangup {
			e.handler.Event(verbs.Event{Kind: verbs.Disconnected, Err: verbs.ErrDisconnected})
		}
	}
}

func (e *endpoint) readAnswer() verbs.Event {
	g, memfd, err := readGreeting(e.fd)
	if memfd >= 0 {
		_ = unix.Close(memfd)
	}
	switch {
	case err == unix.EAGAIN:
		return verbs.Event{}
	case err == nil && g.kind == greetAccept && g.params.ReadDepth <= e.qp.readDepth:
		e.awaiting, e.qp.readDepth = false, g.params.ReadDepth
		e.qp.bell.greeted.Store(true)
		return verbs.Event{Kind: verbs.Established, Private: g.params.Private}
	case err == nil && g.kind == greetReject:
		return verbs.Event{Kind: verbs.Rejected, Private: g.params.Private, Err: errors.New("the peer rejected the request")}
	case err == nil:
		err = errBadGreeting
	}
	return verbs.Event{Kind: verbs.Rejected, Err: err}
}

func (e *endpoint) Disconnect() {
	e.mu.Lock()
	e.ended = true
	if e.socket != nil {
		e.socket.Stop()
	}
	e.mu.Unlock()
	// Closing would not do, if a child process is between fork and exec.
	_ = unix.Shutdown(e.fd, unix.SHUT_RDWR)
	if e.qp != nil {
		e.qp.failed = true
	}
}

func (e *endpoint) Destroy() (err error) {
	e.Disconnect()
	if e.qp != nil && len(e.qp.windows) > 0 {
		err = fmt.Errorf("destroying a QP that has windows: %w", unix.EBUSY)
	}
	if e.socket != nil {
		e.socket.Close() // which waits for a Wait that is reading the segment
		e.fd = -1
	}
	if e.segment != nil {
		e.qp.out.setExtent(0)
		process.segments.Dec()
		_ = unix.Munmap(e.segment)
		e.segment = nil
	}
	e.closeMemfd()
	if e.fd >= 0 {
		_ = unix.Close(e.fd)
		e.fd = -1
	}
	return err
}

func (e *endpoint) closeMemfd() {
	if e.memfd >= 0 {
		_ = unix.Close(e.memfd)
		e.memfd = -1
	}
}
